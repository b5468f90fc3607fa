"""Convert masks to voxel indices, and detect images that are not binary masks."""

import logging
from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from bayesimg.analyses.track.surfaces import SurfaceMask
from bayesimg.arrays import Integers
from bayesimg.errors import InputError
from bayesimg.geometry.grid import Grid
from bayesimg.logs import get_logger

log = get_logger(__name__)

# The response to a label image: merging its labels is wrong, may be unintended, or is harmless.
LabelPolicy = Literal["error", "warn", "merge"]
type MaskSource = ArrayLike | SurfaceMask


def get_mask_name(mask: MaskSource, kind: str, index: int) -> str:
    """Return the name of a mask in messages: its `label` attribute, if it has one."""
    return getattr(mask, "label", f"{kind} mask {index + 1}")


def find_mask_voxels(mask: ArrayLike, space: Grid, name: str, policy: LabelPolicy) -> Integers:
    """Return the flat indices, in FSL's order, of the positive voxels of `mask`.

    An image whose positive values are several distinct integers is a label image.
    """
    values = np.asarray(mask)
    voxels = np.flatnonzero(space.flip_array(values, name).ravel(order="F") > 0)
    if negative_count := np.count_nonzero(values < 0):
        log.warning("%s: %d negative voxel(s) are outside the mask", name, negative_count)
    labels = np.unique(values.T[values.T > 0])  # NIfTI arrays are in Fortran order
    if len(labels) > 1 and np.all(labels == np.floor(labels)):
        description = (
            f"a label image with {len(labels)} values, {labels[0]:.0f} to {labels[-1]:.0f}"
        )
        if policy == "error":
            raise InputError(
                f"{name}: expected a binary mask, found {description}; write one mask per label, "
                "or binarise it (fslmaths -bin) if it is one region"
            )
        level = logging.WARNING if policy == "warn" else logging.INFO
        log.log(level, "%s is %s; all its labels are merged into one mask", name, description)
    return voxels


def _find_surface_voxels(mask: SurfaceMask, space: Grid, kind: str) -> Integers:
    """Return each seed vertex's voxel, or else the voxels that the surface intersects."""
    voxels = mask.locate_seeds(space)[1] if kind == "seed" else mask.find_voxels(space)
    if mask.is_selected.any() and not len(voxels):
        raise InputError(f"{mask.label} lies outside the grid of the seeds, {space}")
    return voxels


def find_voxel_sets(
    kind: str, masks: Sequence[MaskSource], space: Grid, policy: LabelPolicy
) -> list[Integers]:
    """Return the voxels of each mask. An empty mask is an error where no result is possible."""
    names = [get_mask_name(mask, kind, index) for index, mask in enumerate(masks)]
    voxel_sets = [
        _find_surface_voxels(mask, space, kind)
        if isinstance(mask, SurfaceMask)
        else find_mask_voxels(mask, space, name, policy)
        for mask, name in zip(masks, names, strict=True)
    ]
    empty_names = [name for name, voxels in zip(names, voxel_sets, strict=True) if not len(voxels)]
    is_optional = kind in ("avoid", "stop", "wtstop", "targets")
    if empty_names and not is_optional and (kind == "waypoints" or empty_names == names):
        raise InputError(f"{empty_names[0]} is empty: no voxel is above 0")
    for name in empty_names:
        log.warning("%s is empty, so no streamline can enter it", name)
    return voxel_sets
