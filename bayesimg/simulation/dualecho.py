"""A simulated dual-echo ASL run with a block design."""

import numpy as np

from bayesimg.arrays import Floats
from bayesimg.models.drift import build_dct_basis
from bayesimg.models.dualecho import Experiment
from bayesimg.models.hrf_basis import build_canonical_basis
from bayesimg.models.stimulus import Condition
from bayesimg.simulation.noise import draw_voxelwise_ar1_noise

TR, VOLUME_COUNT = 3.0, 120
TASK_BLOCKS = Condition("task", np.arange(30.0, 340, 60), np.full(6, 30.0), np.ones(6))
EXPERIMENT = Experiment(
    (0.009, 0.030),
    np.arange(VOLUME_COUNT) % 2 == 0,
    build_canonical_basis().build_regressors(TASK_BLOCKS, TR * np.arange(VOLUME_COUNT)),
    build_dct_basis(VOLUME_COUNT, 3),
)


def simulate_dual_echo(
    rng: np.random.Generator, activity: Floats, noise_sd: float
) -> tuple[Floats, dict[str, Floats]]:
    """Return the series [echo, volume, voxel] and its ground truth, for `activity` in [0, 1].

    The noise is correlated between echoes, and larger in the second by a voxelwise factor.
    """

    def draw_uniform(low: float, high: float) -> Floats:
        return rng.uniform(low, high, len(activity))

    truth = {
        "static": draw_uniform(900, 1300),
        "flow": draw_uniform(6, 14),
        "r2star": draw_uniform(18, 32),
    }
    truth["dstatic1"] = activity * draw_uniform(-6, 2)
    truth["dflow1"] = activity * truth["flow"] * draw_uniform(0.4, 0.8)
    truth["dr2star1"] = activity * draw_uniform(-0.8, -0.3)
    static, flow, rate = (
        (truth[name] + EXPERIMENT.task * truth[f"d{name}1"]).astype(np.float32)
        for name in ("static", "flow", "r2star")
    )
    magnetisation = static - flow * np.asarray(EXPERIMENT.labelled)[:, None]
    noise = draw_voxelwise_ar1_noise(rng, (VOLUME_COUNT, 2, len(activity)))
    shared, independent = noise_sd * noise.swapaxes(0, 1)
    errors = shared, draw_uniform(1, 2) * (0.4 * shared + 0.9 * independent)
    signals = (magnetisation * np.exp(-time * rate) for time in EXPERIMENT.echo_times)
    return np.array([a + b for a, b in zip(signals, errors, strict=True)], np.float32), truth
