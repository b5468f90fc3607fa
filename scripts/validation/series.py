"""Rows for the commands that fit functional runs."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.random import Generator
from scipy import ndimage

from bayesimg.analyses import hrf, prf
from bayesimg.analyses.glm import Design, glm
from bayesimg.analyses.glm.priors import PRIORS
from bayesimg.analyses.ica import estimate_order, fit_joint
from bayesimg.arrays import Floats
from bayesimg.models.drift import build_cosine_drift
from bayesimg.models.hrf_basis import build_canonical_basis
from bayesimg.simulation import bold, fmri
from bayesimg.simulation.ica_sources import simulate_ica_run
from bayesimg.simulation.phantom import draw_smooth_field
from validation.artefacts import (
    TEMPORAL_NOISE_MODELS,
    draw_drift_noise,
    draw_short_memory_noise,
    smooth_in_space,
)
from validation.scores import Z_AT_ONE_PERCENT, Row, compute_coverage_and_bias

_VOLUMES, _TR = 200, 2.0
_TIMES = _TR * np.arange(_VOLUMES)


def validate_glm(rng: Generator) -> Iterator[Row]:
    """Fit two kinds of block, one noise SD high. Each row pools eight runs of 2,000 voxels."""
    scan = fmri.simulate_functional_scan(rng, 30.0, 0.0, _VOLUMES)
    design = Design.from_matrices(scan.regressors, nuisance=build_cosine_drift(_VOLUMES, _TR))
    late = build_canonical_basis().build_regressors(scan.conditions[0], _TIMES - 2)[:, 0]
    cases = {name: (noise, scan.regressors[:, 0]) for name, noise in TEMPORAL_NOISE_MODELS.items()}
    cases["response 2 s late"] = draw_short_memory_noise, late
    active = np.arange(2000) < 400
    for name, (noise, response) in cases.items():
        scores = []
        for _ in range(8):
            series = 100 + np.outer(response, active) + noise(rng, (_VOLUMES, len(active)))
            mean, variance = glm(series.T[:, None, None], design, jobs=1).posterior.contrast([1, 0])
            mean, sd = mean[0], np.sqrt(variance[0, 0])
            false = np.mean((mean > Z_AT_ONE_PERCENT * sd)[~active])
            scores.append([*compute_coverage_and_bias(mean[active], sd[active], 1), false])
        yield Row("effect", name, *np.mean(scores, axis=0), 0.01)
    yield from _find_peaks(rng, scan.regressors[:, 0])
    yield from _validate_textured_effects(rng, scan.regressors[:, 0])


def _find_peaks(rng: Generator, response: Floats) -> Iterator[Row]:
    """Score the other priors above half the height of a few blurred balls, in three runs a row."""
    shape, design = (28, 28, 24), Design.from_matrices(response[:, None])
    cases = {
        "broad weak peaks": (4.0, 0.6, False),
        "the same in smooth noise": (4.0, 0.6, True),
        "narrow strong peaks": (1.8, 2.0, False),
    }
    scores: dict[tuple[str, str], list[list[float]]] = {}
    for name, (radius, height, smooth) in [*cases.items()] * 3:
        centres = rng.uniform(4, np.subtract(shape, 4), (3, 3))
        distance = np.linalg.norm(np.indices(shape).T[..., None, :] - centres, axis=-1).min(-1).T
        truth = height * ndimage.gaussian_filter(1.0 * (distance < radius), radius / 4)
        noise = draw_short_memory_noise(rng, (_VOLUMES, *shape))
        data = (
            np.moveaxis(smooth_in_space(noise) if smooth else noise, 0, 3)
            + truth[..., None] * response
        )
        for prior in PRIORS[1:]:
            posterior = glm(100 + data, design, prior=prior, jobs=1).posterior
            (mean,), ((variance,),) = posterior.contrast([1])
            effect, sd = posterior.voxels.gather(truth), np.sqrt(variance)
            active, false = (
                effect > height / 2,
                np.mean((mean > Z_AT_ONE_PERCENT * sd)[effect == 0]),
            )
            result = compute_coverage_and_bias(mean[active], sd[active], effect[active])
            scores.setdefault((prior, name), []).append([*result, false])
    for prior, name in itertools.product(PRIORS[1:], cases):
        yield Row(f"effect, `{prior}`", name, *np.mean(scores[prior, name], axis=0), 0.01)


def _validate_textured_effects(rng: Generator, response: Floats) -> Iterator[Row]:
    """Score the other priors over a whole map that varies at two scales, and has no plateau."""
    shape, design = (28, 28, 24), Design.from_matrices(response[:, None])
    truth = 0.2 * sum(draw_smooth_field(rng, shape, sd) for sd in (1.0, 3.0))
    noise = draw_short_memory_noise(rng, (_VOLUMES, *shape))
    cases = {"model": noise, "smooth noise": smooth_in_space(noise)}
    for prior, name in itertools.product(PRIORS[1:], cases):
        data = 100 + np.moveaxis(cases[name], 0, 3) + truth[..., None] * response
        posterior = glm(data, design, prior=prior, jobs=1).posterior
        (mean,), ((variance,),) = posterior.contrast([1])
        # The bias of a shrunken map about 0 measures only its SNR.
        coverage, _ = compute_coverage_and_bias(
            mean, np.sqrt(variance), posterior.voxels.gather(truth)
        )
        yield Row(f"textured effect, `{prior}`", name, coverage)


def validate_hrf(rng: Generator) -> Iterator[Row]:
    """Fit double gammas 1.5 noise SDs high. A false positive is a log Bayes factor over 3."""
    conditions, active = (
        bold.simulate_impulse_events(rng, ["event"], _TR * _VOLUMES),
        np.arange(2000) < 1000,
    )
    simulated = bold.simulate_hrf_signals(rng, conditions, _TIMES, 1.5 * active[None])
    for name, noise in TEMPORAL_NOISE_MODELS.items():
        series = bold.BASELINE + simulated.signal + noise(rng, simulated.signal.shape)
        maps = hrf.hrf(series.T, conditions, hrf.Settings(_TR), jobs=1)
        result = maps.mean("height_event")[active], maps.sd("height_event")[active]
        false = np.mean(maps.get_map("log_bayes_factor")[~active] > 3)
        yield Row("height", name, *compute_coverage_and_bias(*result, 1.5), false)


def validate_prf(rng: Generator) -> Iterator[Row]:
    """Fit Gaussians whose signals peak at 5 noise SDs, with false positives as for `hrf`."""
    movie, active, usual = (
        bold.make_sweeping_bar_apertures(),
        np.arange(800) < 400,
        prf.Settings(1.5, 20.0),
    )
    simulated = bold.simulate_prf_signals(rng, movie, usual.width, usual.tr, 5.0 * active)
    cases = {name: (noise, usual) for name, noise in TEMPORAL_NOISE_MODELS.items()}
    cases["timing wrong by 1.5 s"] = draw_short_memory_noise, replace(usual, slice_time_ref=1.0)
    for name, (noise, settings) in cases.items():
        series = bold.BASELINE + simulated.signal + noise(rng, simulated.signal.shape)
        maps = prf.prf(series.T, movie, settings, jobs=1)
        result = maps.mean("size")[active], maps.sd("size")[active], simulated.truth["size"][active]
        false = np.mean(maps.get_map("log_bayes_factor")[~active] > 3)
        yield Row("size", name, *compute_coverage_and_bias(*result), false)


def validate_dim(rng: Generator) -> Iterator[Row]:
    """Count the runs of smooth noise, of 20 a row, whose order is too high.

    A spike over the whole image is a component, and each run that has spikes has two.
    """
    slow = np.linalg.qr(build_cosine_drift(80, _TR))[0]
    cases = TEMPORAL_NOISE_MODELS | {
        "drift, high-pass filtered": lambda rng, shape: np.tensordot(
            np.eye(80) - slow @ slow.T, draw_drift_noise(rng, shape), 1
        ),
        "tails of t(4)": lambda rng, shape: rng.standard_t(4, shape),
    }
    for name, noise in cases.items():
        runs = (100 + smooth_in_space(noise(rng, (80, 16, 16, 16))).T for _ in range(20))
        orders = np.array([estimate_order(run, jobs=1).order.best() for run in runs])
        yield Row("a component too many", name, false=np.mean(orders > 2 * (name == "spikes")))


def validate_ica(rng: Generator) -> Iterator[Row]:
    """Fit five runs at 6 mm, each with ten networks and an artefact that follows the task."""
    runs = [simulate_ica_run(rng, 6.0) for _ in range(5)]
    for name, noise in TEMPORAL_NOISE_MODELS.items():
        scores = []
        for run in runs:
            clean = 100 + run.maps @ run.time_courses.T
            series = clean + smooth_in_space(noise(rng, clean.T.shape)).T
            joint = fit_joint(series, run.time_courses[:, -1:], mask=run.head.mask, jobs=1)
            result, effect = joint.effects[0], joint.voxels.gather(run.maps[..., -1])
            active, false = effect > 0, np.mean(result.z[effect == 0] > Z_AT_ONE_PERCENT)
            sd = np.sqrt(result.variance[active])
            scores.append(
                [*compute_coverage_and_bias(result.mean[active], sd, effect[active]), false]
            )
        yield Row("effect, in the joint model", name, *np.mean(scores, axis=0), 0.01)
