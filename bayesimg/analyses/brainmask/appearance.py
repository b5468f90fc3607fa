"""Learn from the image itself what lies at each depth beneath and beyond the brain's surface."""

import numpy as np
from numpy.typing import NDArray
from scipy import special

from bayesimg.analyses.brainmask.template import CONTEXT_COUNT, PROFILE_RADIUS_MM
from bayesimg.arrays import Floats, Integers

# Categories of intensity: that of bone and air, of brain tissue, and of fat and arteries.
DARK, TISSUE, BRIGHT = range(3)
# Samples of which a table entry needs about this many to depart from its depth's average.
_PSEUDO_COUNT = 30.0
_MIN_PROBABILITY = 0.03
_GAP_WIDTH_MM = 3


def select_depths[T: np.generic](profiles: NDArray[T], low_mm: int, high_mm: int) -> NDArray[T]:
    """Return the samples from `low_mm` to `high_mm` of `profiles`, [..., depth], centred on 0."""
    centre = profiles.shape[-1] // 2
    return profiles[..., centre + low_mm : centre + high_mm + 1]


def _average_locally(values: Floats, basis: Floats) -> Floats:
    """Average the finite `values`, [vertex, sample], over about 20 mm of the surface."""
    sums = np.column_stack([np.nansum(values, axis=1), np.isfinite(values).sum(axis=1)])
    totals, counts = (basis @ (basis.T @ sums.astype(np.float32))).T
    overall = np.float32(sums[:, 0].sum() / max(sums[:, 1].sum(), 1))
    return ((totals + overall) / (counts + 1))[:, None]


def _compute_quantile(values: Floats, level: float) -> float:
    finite = values[np.isfinite(values)]
    return float(np.quantile(finite, level)) if finite.size else 1.0


def classify_samples(profiles: Floats, basis: Floats) -> Floats:
    """Return the samples' memberships, [category, vertex, depth], which are 0 outside the image."""
    # Dividing by the local mean removes the bias field. The floor applies where signal drops out.
    level = _average_locally(select_depths(profiles, -16, -4), basis)
    relative = profiles / np.maximum(level, max(0.2 * _compute_quantile(level, 0.5), 1e-6))
    cortex = float(np.clip(_compute_quantile(select_depths(relative[::4], -5, -2), 0.5), 0.6, 1))
    # A thin skull is less dark than a thick one, by partial volume.
    gap = _average_locally(select_depths(relative, -3, 8).min(axis=1, keepdims=True), basis)
    contrast = np.maximum(cortex - gap, 0.4 * cortex)
    upper = max(_compute_quantile(select_depths(relative[::4], -16, -6), 0.99), 1.0)
    dark = special.expit((cortex - contrast / 2 - relative) / (0.12 * contrast))
    bright = special.expit((relative / upper - 1.15) / 0.06) * (1 - dark)
    memberships = np.array([dark, 1 - dark - bright, bright])
    memberships[:, np.isnan(profiles)] = 0
    return memberships


def estimate_appearance(memberships: Floats, contexts: Integers) -> Floats:
    """Return each category's probability, [category, context, depth], around the current surface.

    Frequencies adapt to the contrast, to atrophy and to the thickness of skull and scalp. They do
    not locate the surface, so two constraints do: the brain is mostly tissue, and in every MR
    contrast it is surrounded by a dark gap of cortical bone.
    """
    radius = memberships.shape[2] // 2
    depths = np.arange(-radius, radius + 1)
    cells = (select_depths(contexts, -radius, radius) * len(depths) + depths + radius).ravel()
    counts = np.array(
        [np.bincount(cells, row.ravel(), CONTEXT_COUNT * len(depths)) for row in memberships]
    ).reshape(3, CONTEXT_COUNT, -1)
    pooled = counts.sum(axis=1, keepdims=True) + 1
    counts += _PSEUDO_COUNT * pooled / pooled.sum(axis=0)
    table = counts / counts.sum(axis=0)

    def move_towards(category: int, minimum: Floats) -> None:
        weights = np.maximum(minimum - table[category], 0) / (1 + 1e-9 - table[category])
        table[:] *= 1 - weights
        table[category] += weights

    is_gap = (depths > 0) & (depths <= _GAP_WIDTH_MM)
    move_towards(TISSUE, np.outer([0, 0, 0.4, 0.7, 0.9, 0, 0, 0, 0, 0, 0], depths < 0))
    move_towards(DARK, np.outer([0, 0, 0, 0, 0, 0.9, 0.9, 0.9, 0.7, 0.3, 0], is_gap))
    margin = PROFILE_RADIUS_MM - radius
    table = np.pad(table, [(0, 0), (0, 0), (margin, margin)], "edge") + _MIN_PROBABILITY
    return table / table.sum(axis=0)
