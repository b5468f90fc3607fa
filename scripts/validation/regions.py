"""Rows for the commands that analyse regions."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.random import Generator

from bayesimg.analyses.dcm import fit_dcm
from bayesimg.analyses.decode import Experiment, decode
from bayesimg.models.drift import build_cosine_drift
from bayesimg.simulation import dcm as network
from bayesimg.simulation import patterns
from validation.artefacts import TEMPORAL_NOISE_MODELS, draw_short_memory_noise, smooth_in_space
from validation.scores import Row, compute_coverage_and_bias


def validate_dcm(rng: Generator) -> Iterator[Row]:
    """Fit 200 subjects a row. Attention, the false positive, has no effect in any of them."""
    (model, _), conditions = network.build_attention_experiment()
    absent = list(model.parameter_names).index("V1 -> V5 by Attention")
    # The drives are excluded, since they are in the units of the rescaled series.
    scored = np.isin(model.parameter_names, list(network.MEAN_PARAMETERS)) & (
        np.array(model.parameter_fields) != "C"
    )
    cases = {name: (noise, False, 0.0) for name, noise in TEMPORAL_NOISE_MODELS.items()}
    cases["full Balloon"] = draw_short_memory_noise, True, 0.0
    cases["timing wrong by 1 s"] = draw_short_memory_noise, False, 1.0
    for name, (noise, balloon, shift) in cases.items():
        estimates, false = [], []
        for _ in range(200):
            truth = network.draw_subject_parameters(rng, model)
            truth[absent] = 0
            clean = network.simulate_dcm_session(
                rng, model, truth, conditions, 0.0, use_full_balloon=balloon
            )
            series = clean.series + 0.4 * noise(rng, clean.series.shape)
            result = fit_dcm(model, replace(clean, series=series, times=clean.times + shift))
            estimates.append(np.array([result.posterior.mean, result.sd, truth])[:, scored])
            false.append(result.sign_probability[absent] > 0.975)
        yield Row(
            "connections",
            name,
            *compute_coverage_and_bias(*np.hstack(estimates)),
            np.mean(false),
            0.05,
        )


def validate_decode(rng: Generator) -> Iterator[Row]:
    """Decode blocks from 100 regions a row, of 27 voxels of smooth noise in two runs."""
    scans, shape = 80, (3, 3, 3)
    positions = 3.0 * np.argwhere(np.ones(shape))
    confounds, runs = (
        np.tile(build_cosine_drift(scans, patterns.TR), (2, 1)),
        np.repeat([0, 1], scans),
    )
    for name, noise in TEMPORAL_NOISE_MODELS.items():
        false = []
        for _ in range(100):
            target = np.concatenate(
                [patterns.simulate_block_contrast(rng, scans) for _ in range(2)]
            )
            series = smooth_in_space(noise(rng, (2 * scans, *shape))).reshape(2 * scans, -1)
            experiment = Experiment.of(target, confounds, runs)
            false.append(decode(series, experiment, positions, jobs=1).validation.p < 0.05)
        yield Row("held-out p", name, false=np.mean(false), claimed=0.05)
