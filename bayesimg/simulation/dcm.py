"""A simulated attention-to-motion experiment with three regions."""

import numpy as np

from bayesimg.analyses.dcm.fit import Session
from bayesimg.analyses.dcm.specification import Specification, build_networks
from bayesimg.arrays import Floats
from bayesimg.models.balloon import ECHO_TIME
from bayesimg.models.drift import build_cosine_drift
from bayesimg.models.network import Network, NetworkForwardModel, Stimulus
from bayesimg.models.stimulus import Condition
from bayesimg.simulation.noise import draw_ar1_noise

TR, VOLUME_COUNT = 2.0, 300
REGIONS = ("V1", "V5", "SPC")
_COMMON_CONNECTIONS = "Photic -> V1\nV1 <-> V5 <-> SPC\nV1 -> V5 by Motion\n"
MODELS = {
    "forward": _COMMON_CONNECTIONS + "V1 -> V5 by Attention\n",
    "backward": _COMMON_CONNECTIONS + "SPC -> V5 by Attention\n",
}
MEAN_PARAMETERS = {
    "Photic -> V1": 0.8,
    "V1 -> V5": 0.15,
    "V5 -> SPC": 0.25,
    "V5 -> V1": 0.05,
    "SPC -> V5": -0.1,
    "V1 -> V5 by Motion": 0.25,
    "V1 -> V5 by Attention": 0.2,
}


def build_attention_experiment() -> tuple[list[Network], list[Condition]]:
    """Return the networks of `MODELS`, and blocks of static, moving and attended dots."""
    onsets = 10.0 + 39.0 * np.arange(15)
    block_types = np.arange(len(onsets)) % 3
    conditions = [
        Condition(
            name, times := onsets[block_types >= k], np.full(len(times), 20.0), np.ones(len(times))
        )
        for k, name in enumerate(("Photic", "Motion", "Attention"))
    ]
    return build_networks([*map(Specification.from_text, MODELS.values())], REGIONS, conditions)


def draw_subject_parameters(rng: np.random.Generator, network: Network) -> Floats:
    """Draw a subject's free parameters around `MEAN_PARAMETERS`."""
    means = np.array([MEAN_PARAMETERS.get(name, 0.0) for name in network.parameter_names])
    return means + 0.04 * rng.standard_normal(len(means))


def simulate_dcm_session(
    rng: np.random.Generator,
    network: Network,
    parameters: Floats,
    conditions: list[Condition],
    noise_sd: float = 0.4,
    ar_coefficient: float = 0.3,
    *,
    use_full_balloon: bool = False,
) -> Session:
    """Return a session in percent signal change, with drift and AR(1) noise of `noise_sd`."""
    stimulus, times = Stimulus.from_conditions(conditions, TR / 16), TR * np.arange(VOLUME_COUNT)
    region_times = np.tile(times, (len(network.regions), 1))
    model = NetworkForwardModel(network, stimulus, region_times, ECHO_TIME, exact=use_full_balloon)
    signal = model(parameters[None])[..., 0].T
    confounds = np.column_stack([np.ones(VOLUME_COUNT), build_cosine_drift(VOLUME_COUNT, TR)])
    drift = confounds[:, :4] @ rng.normal(0, 0.3, (4, signal.shape[1]))
    return Session(
        signal + drift + noise_sd * draw_ar1_noise(rng, signal.shape, ar_coefficient),
        stimulus,
        times,
        confounds,
    )
