"""Read tissue priors, and resample them onto the images' grid."""

from collections.abc import Sequence

import numpy as np

from bayesimg.arrays import Floats, Mask
from bayesimg.errors import InputError
from bayesimg.geometry.grid import Grid
from bayesimg.geometry.resampling import resample_image
from bayesimg.geometry.transforms import AffineTransform
from bayesimg.io.images import Image, open_image
from bayesimg.io.template import open_template
from bayesimg.io.transforms import read_flirt_matrix
from bayesimg.logs import get_logger
from bayesimg.workflows.segment.arguments import SegmentArguments

log = get_logger(__name__)

# The geometry of FSL's MNI152 images, to which the matrices of fast's users refer.
_MNI152_GRID = Grid(
    (91, 109, 91), np.array([[-2.0, 0, 0, 90], [0, 2, 0, -126], [0, 0, 2, -72], [0, 0, 0, 1]])
)
_MIN_DICE = 0.75


def _compute_dice(
    maps: Sequence[Floats], source: Grid, brain: Mask, grid: Grid, transform: AffineTransform
) -> float:
    """Return the overlap of `brain` with the support of the maps, within the field of view."""
    total = np.sum(maps, axis=0)
    support = resample_image(
        total > 0.3 * np.nanmax(total), source, grid, transform, method="nearest", jobs=1
    )
    return float(2 * np.sum(support & brain) / (support.sum() + brain.sum()))


def _select_transform(
    path: str,
    maps: Sequence[Floats],
    source: Grid,
    matrix_grids: Sequence[Grid],
    brain: Mask,
    grid: Grid,
) -> AffineTransform:
    """Interpret the matrix at `path` as from the one of `matrix_grids` that overlaps best."""
    matrix = read_flirt_matrix(path, "`prior_matrix`")
    transforms = [AffineTransform.from_fsl(matrix, each, grid) for each in matrix_grids]
    overlaps = [_compute_dice(maps, source, brain, grid, each) for each in transforms]
    if (overlap := max(overlaps)) < _MIN_DICE:
        raise InputError(
            f"`prior_matrix` ({path}) does not map the priors onto the brain: expected a Dice "
            f"overlap of at least {_MIN_DICE}, found {overlap:.2f}; it must be the matrix from the "
            "priors to the image, not its inverse"
        )
    if matrix_grids[best := overlaps.index(overlap)] is _MNI152_GRID:
        log.info("`prior_matrix` is read as a matrix from FSL's MNI152 grid")
    return transforms[best]


def read_priors(arguments: SegmentArguments, image: Image, brain: Floats) -> list[Floats]:
    """Return a prior map for each class on the grid of `image`, or none.

    `brain` is its volume, which is 0 outside the voxels to segment.
    """
    if arguments.has_template_priors:
        priors = [open_template(f"{tissue}_2mm") for tissue in ("csf", "gm", "wm")]
    elif arguments.prior_matrix is None:
        return [
            open_image(each, "`prior_maps`", image).read_volume() for each in arguments.prior_maps
        ]
    else:
        first = open_image(arguments.prior_maps[0], "`prior_maps`")
        priors = [open_image(each, "`prior_maps`", first) for each in arguments.prior_maps]
    maps, source = [prior.read_volume() for prior in priors], priors[0].grid
    if arguments.prior_matrix is None:
        from bayesimg.analyses.brainmask import extract_brain
        from bayesimg.workflows.brainmask.template import read_brain_template

        extraction = extract_brain(brain, image.grid, read_brain_template(), label=image.label)
        transform = extraction.transform.invert()
    else:
        matrix_grids = [source, *[_MNI152_GRID] * arguments.has_template_priors]
        transform = _select_transform(
            arguments.prior_matrix, maps, source, matrix_grids, brain > 0, image.grid
        )
    maps = [resample_image(each, source, image.grid, transform, antialias=True) for each in maps]
    if arguments.has_template_priors:
        # A brain mask holds more CSF than the template's, which is tight.
        maps[0] = np.maximum(1 - maps[1] - maps[2], 0)
    return maps
