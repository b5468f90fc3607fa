"""Rows for the commands that start from maps of effects, statistics or evidence."""

from collections.abc import Iterator

import numpy as np
from numpy.random import Generator
from scipy import ndimage, stats
from scipy.special import ndtr

from bayesimg.analyses.bms import bms
from bayesimg.analyses.group import Study, fit_group
from bayesimg.analyses.mixture import fit_mixture
from bayesimg.analyses.ppm import Effect, ppm
from bayesimg.arrays import Floats, Mask
from bayesimg.parallel.runner import Runner
from bayesimg.simulation.evidence import simulate_evidence
from bayesimg.simulation.statistic_map import simulate_statistic_map
from bayesimg.stats.thresholds import FALSE_DISCOVERY_RATE, ExpectedErrorRates, Threshold
from validation.artefacts import draw_white_noise, smooth_in_space
from validation.scores import Z_AT_ONE_PERCENT, Row, compute_bias

_SPACING = (4.0, 4.0, 4.0)
_FDR = Threshold(FALSE_DISCOVERY_RATE, 0.05)
_BRAIN_WIDE = "smooth, a quarter brain-wide and a quarter regional"


def _add_long_range_noise(noise: Floats) -> Floats:
    """Make unit-variance noise from a smooth field, a field of 20 mm SD, and one offset."""
    regional = ndimage.gaussian_filter(noise, 20 / _SPACING[0], mode="wrap", axes=(1, 2, 3))
    regional -= regional.mean()
    offset = noise.mean() * noise.size**0.5
    return 0.5**0.5 * smooth_in_space(noise) + 0.5 * regional / regional.std() + 0.5 * offset


_Z_NOISE = {
    "model": lambda noise: noise,
    "smooth": smooth_in_space,
    "smooth, 20% wider than stated": lambda noise: 1.2 * smooth_in_space(noise),
    "smooth, tails of t(8)": lambda noise: 0.75**0.5 * stats.t.ppf(ndtr(smooth_in_space(noise)), 8),
    _BRAIN_WIDE: _add_long_range_noise,
}


def validate_group(rng: Generator) -> Iterator[Row]:
    """Test the mean of 20 subjects, whose first-level variances are about that between them."""
    shape = 20, 20_000
    variances = rng.lognormal(0, 0.9, (20, 1)) * rng.lognormal(0, 0.2, shape)
    outliers = np.where(np.arange(20) < 2, 5, 1)[:, None]
    for name, (between, stated) in {
        "model": (draw_white_noise(rng, shape), variances),
        "no variance between subjects": (0, variances),
        "two outliers": (outliers * draw_white_noise(rng, shape), variances),
        "skewed away from the test": (1 - rng.exponential(1, shape), variances),
        "variances stated at half": (draw_white_noise(rng, shape), variances / 2),
    }.items():
        copes = 1 + between + np.sqrt(variances) * draw_white_noise(rng, shape)
        effect, null = (fit_group(Study.of(copes - c, stated), jobs=1) for c in (0, 1))
        covered, false = np.mean(np.abs(null.z) < 1.96), np.mean(null.z > Z_AT_ONE_PERCENT)
        yield Row("mean", name, covered, compute_bias(effect.cope, 1), false, 0.01)


def _simulate_z_maps(rng: Generator, noise: str) -> Iterator[tuple[Floats, Mask, Mask]]:
    """Yield z maps, each with its mask and where it has no positive effect."""
    # A map has one draw of brain-wide noise, so its error rate varies more.
    for _ in range(40 if noise == _BRAIN_WIDE else 8):
        simulated = simulate_statistic_map(rng, _SPACING[0], smoothing_mm=0)
        z = simulated.effect + _Z_NOISE[noise](draw_white_noise(rng, (1, *simulated.z.shape)))[0]
        yield z, simulated.head.mask, simulated.effect <= 0


def _simulate_null_maps(rng: Generator) -> Iterator[tuple[Floats, Mask]]:
    """Yield 40 z maps of long-range noise alone, each with its mask."""
    mask = simulate_statistic_map(rng, _SPACING[0]).head.mask
    for _ in range(40):
        yield _add_long_range_noise(draw_white_noise(rng, (1, *mask.shape)))[0], mask


def validate_mixture(rng: Generator) -> Iterator[Row]:
    """Threshold z maps at 4 mm, of which 6% is active at about 3, at a probability of 0.5."""
    for name in _Z_NOISE:
        scores = []
        for z, mask, null in _simulate_z_maps(rng, name):
            chances = fit_mixture(z, mask, spacing=_SPACING).probability(1)[mask]
            passed, bias = (
                Threshold().select_voxels(chances),
                compute_bias(chances.sum(), np.sum(~null[mask])),
            )
            claimed = ExpectedErrorRates.from_probabilities(chances, passed).false_discovery_rate
            scores.append([bias, null[mask][passed].mean(), claimed])
        yield Row("discoveries, active volume", name, None, *np.mean(scores, axis=0))
    fits = (fit_mixture(z, mask, spacing=_SPACING) for z, mask in _simulate_null_maps(rng))
    false = np.mean([fit.find_discoveries(_FDR)[1].mask.any() for fit in fits])
    yield Row("null maps with a discovery", _BRAIN_WIDE, false=false, claimed=_FDR.level)


def validate_ppm(rng: Generator) -> Iterator[Row]:
    """Threshold such maps, as effects with an SD of 1, at a false discovery rate of 5%."""
    for name in _Z_NOISE:
        false = []
        for z, mask, null in _simulate_z_maps(rng, name):
            maps = ppm(Effect.of(z, np.ones_like(z), mask=mask, spacing=_SPACING))
            passed = maps.select_voxels(_FDR)
            false.append(maps.effect.voxels.gather(null)[passed].sum() / max(passed.sum(), 1))
        yield Row("discoveries", name, false=np.mean(false), claimed=_FDR.level)
    effects = (Effect.of(z, 1, mask=mask, spacing=_SPACING) for z, mask in _simulate_null_maps(rng))
    false = [ppm(effect).select_voxels(_FDR).any() for effect in effects]
    yield Row("null maps with a discovery", _BRAIN_WIDE, false=np.mean(false), claimed=_FDR.level)


def validate_bms(rng: Generator) -> Iterator[Row]:
    """Count the groups of 20 that name a winner among three equally frequent models."""
    evidence = simulate_evidence(rng, np.full((3, 5000), 1 / 3), 20, 2.0)[1]
    outlier = evidence.copy()
    outlier[0, 0] += 100
    for name, stated in {
        "model": evidence,
        "one extreme subject": outlier,
        "log evidences three times too large": 3 * evidence,
    }.items():
        yield Row(
            "a winner",
            name,
            false=np.mean(bms(stated, Runner(1)).select_winner() > 0),
            claimed=0.05,
        )
