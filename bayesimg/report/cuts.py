"""Choose and label the slices of a volume whose axes point right, anterior and superior."""

from collections.abc import Sequence

import numpy as np
from nibabel import orientations
from nibabel.affines import apply_affine

from bayesimg.arrays import Floats, Mask
from bayesimg.geometry.grid import Grid

type VoxelIndex = tuple[int, ...]

_SLICE_COUNT = 5  # along the main axis
_MIN_CLUSTER_FRACTION = 0.05  # of the largest cluster's size
_MIN_PEAK_GAP_FRACTION = 0.08  # of the mask's extent along the main axis


def compute_ras_affine(grid: Grid) -> Floats:
    """Return the affine of `grid` after its axes are permuted and flipped to the nearest RAS."""
    orientation = orientations.io_orientation(grid.affine)
    return grid.affine @ orientations.inv_ornt_aff(orientation, grid.shape)


def format_slice_label(affine: Floats, shape: Sequence[int], axis: int, index: int) -> str:
    """Return the world coordinate at the centre of a slice, with ≈ if the slice is oblique."""
    centre = (np.array(shape) - 1) / 2
    spread = np.delete(np.abs(affine[axis, :3]) * centre, axis).sum()
    centre[axis] = index
    coordinate = round(apply_affine(affine, centre)[axis], int(abs(affine[axis, axis]) < 0.9))
    return f"{'xyz'[axis]} {'=' if spread < 0.5 else '≈'} {coordinate + 0:g}"


def find_peaks(scores: Floats, threshold: float) -> list[VoxelIndex]:
    """Return the peak of each cluster above `threshold`, largest cluster first, then the subpeaks.

    The largest single value is often an artefact outside the brain.
    """
    from scipy import ndimage

    labels = ndimage.label(scores > threshold, np.ones((3, 3, 3)))[0]
    indices = np.nonzero((labels > 0) & (scores == ndimage.maximum_filter(scores, 3)))
    # Probabilities saturate at 1, so the local mean breaks ties.
    local_means = ndimage.uniform_filter(scores, 5, mode="constant")[indices]
    sizes = np.bincount(labels.ravel())[labels[indices]]
    order = np.lexsort((-local_means, -scores[indices], -sizes))
    is_subpeak = np.ones(len(order), bool)
    is_subpeak[np.unique(labels[indices][order], return_index=True)[1]] = False
    # A peak of a small cluster comes after the subpeaks of a far larger one.
    is_minor = sizes[order] < _MIN_CLUSTER_FRACTION * sizes.max(initial=0)
    order = order[np.lexsort((is_subpeak, is_minor))]
    return list(map(tuple, np.transpose(indices)[order].tolist()))


def select_cuts(mask: Mask, peaks: Sequence[VoxelIndex]) -> list[tuple[int, int]]:
    """Return the axis and index of two slices through the first peak, and a series through all.

    The series is axial unless the image is one slice thick, and is filled up to cover `mask`.
    """

    def find_quantile_indices(axis: int, fractions: Sequence[float] | Floats) -> list[int]:
        counts = np.cumsum(mask.sum(axis=tuple({0, 1, 2} - {axis})))
        return np.searchsorted(counts, np.multiply(fractions, counts[-1])).tolist()

    main_axis = max(range(3), key=lambda axis: (mask.shape[axis] == 1, axis))
    candidates = find_quantile_indices(main_axis, np.linspace(0.08, 0.94, _SLICE_COUNT))
    min_gap = max(_MIN_PEAK_GAP_FRACTION * (candidates[-1] - candidates[0]), 1)
    indices: list[int] = []
    for index in dict.fromkeys(peak[main_axis] for peak in peaks):
        if len(indices) < _SLICE_COUNT and all(abs(index - other) >= min_gap for other in indices):
            indices.append(index)
    for _ in range(_SLICE_COUNT - len(indices)):
        indices.append(max(candidates, key=lambda c: min((abs(c - i) for i in indices), default=0)))
    cuts = [(main_axis, index) for index in sorted(set(indices))]
    if min(mask.shape) == 1:
        return cuts
    # The midline shows little.
    centre = peaks[0] if peaks else [find_quantile_indices(axis, [0.42])[0] for axis in (0, 1)]
    return [(0, centre[0]), (1, centre[1]), *cuts]
