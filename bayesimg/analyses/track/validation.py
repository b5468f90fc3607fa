"""Check that the masks and transforms of a tracking job agree with the brain mask."""

import itertools
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from nibabel.affines import apply_affine

from bayesimg.analyses.track.masks import MaskSource, get_mask_name
from bayesimg.arrays import Floats, Mask
from bayesimg.errors import InputError
from bayesimg.logs import get_logger

if TYPE_CHECKING:
    from bayesimg.analyses.track.job import Masks, TrackingJob

log = get_logger(__name__)

# A matrix is misread if under the first fraction of seeds is in the brain, and another
# interpretation puts over the second there.
_MIN_INSIDE_FRACTION, _ALTERNATIVE_INSIDE_FRACTION = 0.5, 0.9
_MAX_TESTED_VOXELS = 4096
_RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])


def _is_in_brain(job: TrackingJob, points: Floats) -> Mask:
    return job.field.lookup_rows(job.to_diffusion.map_points(points)) > 0


def _diagnose_matrix(job: TrackingJob, points: Floats) -> str | None:
    """Return the likely mistake, if another interpretation of `xfm` puts `points` in the brain."""
    seed_space, diffusion_space = job.space, job.field.space
    seed_scaling, diffusion_scaling = seed_space.fsl_scaling, diffusion_space.fsl_scaling
    matrix = diffusion_scaling @ job.to_diffusion.affine_part @ np.linalg.inv(seed_scaling)
    inverse = np.linalg.inv(matrix)
    inverse_cause = "it probably maps diffusion to seed space; invert it (convert_xfm -inverse)"
    world_cause = "it is probably in world coordinates, as from NiftyReg or ITK; expected FLIRT's"
    candidates = [(inverse_cause, np.linalg.solve(diffusion_scaling, inverse @ seed_scaling))]
    for world_matrix, frame in itertools.product((matrix, inverse), (np.eye(4), _RAS_TO_LPS)):
        to_world = frame @ world_matrix @ frame @ seed_space.radiological_affine
        candidates.append(
            (world_cause, np.linalg.solve(diffusion_space.radiological_affine, to_world))
        )
    for cause, voxel_matrix in candidates:
        inside = job.field.lookup_rows(apply_affine(voxel_matrix, points)) > 0
        if inside.mean() > _ALTERNATIVE_INSIDE_FRACTION:
            return cause
    return None


def validate_seeds(job: TrackingJob, *, has_transform: bool) -> None:
    """Check that seeds map into the brain, and that `invxfm` maps them back."""
    points = job.seed_points
    inside = _is_in_brain(job, points)
    outside_count = int(np.sum(~inside))
    is_matrix = has_transform and job.warp_table is None
    is_suspect = is_matrix and inside.mean() < _MIN_INSIDE_FRACTION
    if is_suspect and (cause := _diagnose_matrix(job, points)):
        subject = f"only {inside.sum()} of {len(inside)} seed voxels lie"
        subject = subject if inside.any() else "no seed voxel lies"
        raise InputError(f"`xfm`: {subject} in the brain mask: {cause}")
    if not inside.any():
        raise InputError("no seed voxel lies in the brain mask: check the seeds and any `xfm`")

    points, tolerance = points[inside], max(*job.space.fsl_spacing, *job.field.space.fsl_spacing)

    def measure_distance(moved_points: Floats) -> float:
        offsets = (moved_points - points) * job.space.fsl_spacing
        return float(np.median(np.linalg.norm(offsets, axis=1)))

    mapped_points = job.to_diffusion.map_points(points)
    if (error := measure_distance(job.to_seeds.map_points(mapped_points))) > tolerance:
        raise InputError(
            f"`invxfm` does not invert `xfm`: the seeds' round-trip error is {error:.1f} mm"
        )
    if (
        job.space.matches(job.field.space)
        and (shift := measure_distance(mapped_points)) > tolerance
    ):
        log.warning(
            "the seeds are on the samples' grid, but `xfm` moves them by %.1f mm: omit `xfm` if "
            "they are already in diffusion space",
            shift,
        )
    if outside_count:
        log.log(
            logging.WARNING if outside_count > len(inside) / 10 else logging.INFO,
            "%d of %d seed voxels lie outside the brain mask, and start no streamline",
            outside_count,
            len(inside),
        )
    if np.mean(job.zones[job.seeds] < 0) > 0.5 and not job.settings.forcefirststep:
        log.warning(
            "over half of the seeds lie in `stop` or `avoid`, where streamlines terminate "
            "immediately"
        )


def _find_masks_outside_brain(
    job: TrackingJob, kind: str, masks: Sequence[MaskSource]
) -> list[str]:
    names = []
    for index, voxels in enumerate(job.voxel_sets[kind]):
        # A subsample nearly always decides it, which saves warping every voxel of a large mask.
        subsets = voxels[:: len(voxels) // _MAX_TESTED_VOXELS + 1], voxels
        points = (job.space.unravel_indices(subset).astype(float) for subset in subsets)
        if len(voxels) and not any(_is_in_brain(job, subset).any() for subset in points):
            names.append(get_mask_name(masks[index], kind, index))
    return names


def validate_masks(job: TrackingJob, seeds: Sequence[MaskSource], masks: Masks) -> None:
    """Report each mask that streamlines must reach but that lies outside the brain."""
    problem = "lies entirely outside the brain mask, so no streamline can enter it"
    kinds = "waypoints", "targets", "target3", "lrtarget3"
    masks_by_kind = {kind: getattr(masks, kind) for kind in kinds}
    if job.settings.network or job.voxel_sets["targets"]:  # each seed mask then has its own result
        masks_by_kind["seed"] = seeds
    for kind, kind_masks in masks_by_kind.items():
        names = _find_masks_outside_brain(job, kind, kind_masks)
        needs_all = kind == "waypoints" and job.settings.waycond == "AND"
        if names and (needs_all or len(names) == len(kind_masks)):
            raise InputError(f"{names[0]} {problem}: check its space and any `xfm`")
        for name in names:
            log.warning("%s %s", name, problem)


def validate_target2(job: TrackingJob) -> None:
    """Check the placement of `target2`, whose grid is related to seed space by the headers."""
    if not job.voxel_sets["target2"]:
        return
    points = job.space2.unravel_indices(job.voxel_sets["target2"][0]).astype(float)
    seed_points = apply_affine(
        np.linalg.solve(job.space.radiological_affine, job.space2.radiological_affine), points
    )
    if not _is_in_brain(job, seed_points).any():
        raise InputError(
            "`target2` lies entirely outside the brain mask: expected its affine to be in the "
            "world coordinates of the seeds"
        )
    offsets = seed_points * job.space.fsl_spacing - points * job.space2.fsl_spacing
    if (offset := np.linalg.norm(offsets, axis=1).max()) > np.linalg.norm(job.space2.fsl_spacing):
        log.warning(
            "`target2` is positioned by its affine, up to %.1f mm from where probtrackx2 "
            "positions it by aligning the grid corners: check its header",
            offset,
        )
