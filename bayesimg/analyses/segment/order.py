"""Order the classes as CSF, grey matter and white matter, for any contrast."""

import numpy as np

from bayesimg.arrays import Floats, Integers, Mask
from bayesimg.errors import InputError
from bayesimg.logs import get_logger

log = get_logger(__name__)

_CONTRASTS = {1: "T1", 2: "T2", 3: "PD"}
# Anatomy overrides intensity above these ratios of surface to interior preference.
_MIN_CSF_WHITE_RATIO, _MIN_GREY_WHITE_RATIO = 3.0, 1.5
# A class must cover this fraction of the surface to be cortex.
_MIN_CORTEX_SURFACE_FRACTION = 0.1


def _order_by_adjacency(means: Floats, neighbour_means: Floats) -> Integers:
    """Order three classes along the first channel. The one adjacent to both others is second."""
    order = np.argsort(means[:, 0])
    if means.shape[1] == 1:
        return order
    totals = neighbour_means.sum(axis=1, dtype=float) + 1
    adjacency = neighbour_means @ neighbour_means.T / np.sqrt(np.outer(totals, totals))
    middle = np.argmin([adjacency[1, 2], adjacency[0, 2], adjacency[0, 1]])
    return np.insert(order[order != middle], 1, middle)


def find_tissue_order(
    means: Floats,
    neighbour_means: Floats,
    surface_mask: Mask,
    contrast: int | None,
    *,
    has_tissue_classes: bool,
) -> tuple[Integers, str]:
    """Return the order and its source, given `neighbour_means`, [class, sample].

    The inside of a brain holds more white matter than CSF, and its surface holds less white matter
    than either of the others. Without `has_tissue_classes`, the order is by intensity.
    """
    is_ascending, intensity_source = contrast in (None, 1), f"`type` {contrast or 1}"
    if not has_tissue_classes:
        return np.argsort(means[:, 0] if is_ascending else -means[:, 0]), intensity_source
    order, is_single_channel = _order_by_adjacency(means, neighbour_means), means.shape[1] == 1
    surface_counts, interior_counts = (
        neighbour_means[:, region].sum(axis=1) + 20 for region in (surface_mask, ~surface_mask)
    )
    surface_ratios, dark, bright = surface_counts / interior_counts, order[0], order[-1]
    ratio = (
        interior_counts[bright]
        / interior_counts[dark]
        * surface_ratios[dark]
        / surface_ratios[bright]
    )
    is_anatomy_decisive = surface_mask.any() and max(ratio, 1 / ratio) > _MIN_CSF_WHITE_RATIO
    if is_anatomy_decisive and is_ascending != (ratio > 1):
        if is_single_channel and contrast:
            raise InputError(
                f"`type` {contrast} states a {_CONTRASTS[contrast]} image, but the "
                f"{'brightest' if is_ascending else 'darkest'} class is located like CSF, so CSF "
                f"and white matter would be swapped: pass `type` {2 if is_ascending else 1}, or "
                "omit it"
            )
        is_ascending = not is_ascending
        if is_single_channel:
            log.warning("the brightest class is located like CSF, so `type` 2 is assumed")
        elif contrast:
            log.info(
                "`type` %d does not describe the first channel: anatomy sets the order", contrast
            )
    order = order if is_ascending else order[::-1]
    if (
        is_anatomy_decisive
        and surface_counts[order[2]] > _MIN_CORTEX_SURFACE_FRACTION * surface_counts.sum()
        and surface_ratios[order[2]] > _MIN_GREY_WHITE_RATIO * surface_ratios[order[1]]
    ):
        log.warning(
            "white matter lies between CSF and grey matter in intensity, as in FLAIR or an infant, "
            "so their partial volumes may be misclassified as white matter"
        )
        order = order[[0, 2, 1]]
    return order, "anatomical location" if is_anatomy_decisive else intensity_source
