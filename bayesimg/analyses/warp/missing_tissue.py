"""Keep missing or excluded tissue, such as zero padding or a lesion, out of the fit."""

from dataclasses import replace

import numpy as np
import scipy

from bayesimg.analyses.registration.images import FOREGROUND_LEVEL, WeightedImage
from bayesimg.arrays import Floats
from bayesimg.geometry.pyramid import downsample_image
from bayesimg.geometry.resampling import resample_image
from bayesimg.geometry.transforms import AffineTransform
from bayesimg.logs import get_logger

log = get_logger(__name__)

# As fractions of the foreground's width. The depth is about 12 mm in a brain, which is more than
# the outlines of two brains differ after an affine.
_MIN_DEPTH, _CELL_SIZE = 0.11, 0.03
_MIN_ZERO_FRACTION = 0.95
# Padding at one face of the grid includes this many corners, and a background more.
_FACE_CORNER_COUNT = 4


def exclude_missing_tissue(
    image: WeightedImage, other: WeightedImage, to_image: Floats
) -> WeightedImage:
    """Give no weight to the regions of zeros in `image` that lie deep in the tissue of `other`.

    `to_image`, [4, 4], maps the world coordinates of `other` to those of `image`. The zeros along
    the outline keep their weight, since they locate it.
    """
    is_zero = image.values == 0
    if image.weights is not None:
        is_zero &= image.weights > 0
    if not is_zero.any():
        return image
    width = np.cbrt(other.foreground_mm3)
    values, grid = downsample_image(other.values, other.grid, _CELL_SIZE * width)
    is_tissue = values > other.low + FOREGROUND_LEVEL * (other.high - other.low)
    depths = scipy.ndimage.distance_transform_edt(np.pad(is_tissue, 1), grid.spacing)
    transform = AffineTransform(to_image)
    cell_mm = _CELL_SIZE * width * np.cbrt(np.linalg.det(to_image))
    fractions = resample_image(
        *downsample_image(is_zero, image.grid, cell_mm), grid, transform, jobs=1
    )
    is_missing = (depths[1:-1, 1:-1, 1:-1] > _MIN_DEPTH * width) & (fractions > _MIN_ZERO_FRACTION)
    if other.weights is not None:
        is_missing &= downsample_image(other.weights, other.grid, _CELL_SIZE * width)[0] > 0.5
    if not is_missing.any():
        return image
    # Extend the region beyond the outline, where tissue is missing too.
    distances = scipy.ndimage.distance_transform_edt(~is_missing, grid.spacing).astype(np.float32)
    distances = resample_image(
        distances, grid, image.grid, transform.invert(), fill_value=None, jobs=1
    )
    is_included = ~(is_zero & (distances < 2 * _MIN_DEPTH * width))
    log.info(
        "%s is 0 in a region deep within the tissue of %s, which is excluded as missing data",
        *(image.label, other.label),
    )
    weights = is_included * (np.float32(1) if image.weights is None else image.weights)
    return replace(image, weights=weights)


def fill_excluded_regions(image: WeightedImage) -> WeightedImage:
    """Give each voxel without weight the value of the nearest one with weight.

    Smoothing and interpolation would otherwise spread a lesion's contrast beyond its mask. A region
    that surrounds the mask is the background, and keeps its values, which locate the outline.
    """
    if image.weights is None:
        return image
    labels, _ = scipy.ndimage.label(is_excluded := image.weights == 0)
    corner_counts = np.bincount(labels[np.ix_(*[(0, -1)] * 3)].ravel())
    is_filled = is_excluded
    if corner_counts.max() > _FACE_CORNER_COUNT:
        is_filled = is_excluded & (labels != corner_counts.argmax())
    if not is_filled.any():
        return image
    (bounds,) = scipy.ndimage.find_objects(is_filled.astype(np.uint8))
    box = tuple(slice(max(each.start - 1, 0), each.stop + 1) for each in bounds)
    nearest = scipy.ndimage.distance_transform_edt(
        is_excluded[box], image.grid.spacing, return_distances=False, return_indices=True
    )
    values = image.values.copy(order="F")
    np.copyto(values[box], image.values[box][*nearest], where=is_filled[box])
    return replace(image, values=values)
