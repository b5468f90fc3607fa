"""Estimate the rigid motion of every volume of a series, with its covariance.

The volumes are grouped by contrast. Each is registered to the mean of its group, and each mean to
the reference.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from nibabel.affines import apply_affine

from bayesimg.analyses.realign.target import PARAMETER_COUNT, RegistrationTarget, VolumeFit
from bayesimg.analyses.realign.template import build_template
from bayesimg.arrays import Floats, Integers, Mask
from bayesimg.errors import InputError
from bayesimg.geometry import affine_parameters
from bayesimg.geometry.grid import Grid
from bayesimg.geometry.pyramid import downsample_image
from bayesimg.geometry.resampling import resample_image
from bayesimg.geometry.transforms import AffineTransform
from bayesimg.logs import get_logger
from bayesimg.parallel.runner import Jobs, Runner

if TYPE_CHECKING:
    from bayesimg.analyses.registration.model import Registration

log = get_logger(__name__)

MIN_AXIS_SIZE = 5
# Two volumes share a contrast if they correlate this well at the coarse resolution. The directions
# of one diffusion shell correlate less, but have the same mean intensity.
_SAME_CONTRAST_CORRELATION = 0.96
_SAME_SHELL_CORRELATION, _SAME_SHELL_INTENSITY_RATIO = 0.7, 1.25
_STABLE_CORRELATION, _GRADIENT_SMOOTHING_SD_VOXELS = 0.98, 1.0
_MAX_GROUP_COUNT = 12
_COARSE_VOXEL_COUNT = 25_000
_COARSE_POINT_COUNT = 2000
_MIN_POINT_COUNT = 16_000
_POINT_FRACTION = 0.06
_TEMPLATE_VOLUME_COUNT = 10
_GOLDEN_RATIO = (1 + 5**0.5) / 2


@dataclass(frozen=True, eq=False)
class MotionEstimate:
    """The position of the head in each volume.

    Attributes
    ----------
    matrices : ndarray
        The reference's world coordinates to each volume's, [volume, 4, 4].
    covariances : ndarray
        Of the parameters of a further transform that precedes each matrix, [volume, 6, 6].
    generators : ndarray
        The derivatives of that transform by its parameters, [6, 4, 4].
    expected_errors : ndarray
        The expected RMS error of each matrix over the head in mm, [volume].
    groups : ndarray
        The index of each volume's contrast, [volume].
    has_failed : ndarray
        Marks the volumes that could not be registered, [volume]. Each has the matrix of its
        nearest neighbour in time, an infinite error and a covariance of NaN.
    """

    matrices: Floats
    covariances: Floats
    generators: Floats
    expected_errors: Floats
    groups: Integers
    has_failed: Mask


@dataclass(frozen=True, eq=False)
class _Group:
    """Volumes of one contrast, with their fits to the `template`."""

    template: Floats
    coarse_target: RegistrationTarget
    target: RegistrationTarget
    fits: dict[int, VolumeFit]


def _select_template_volumes(indices: list[int]) -> list[int]:
    """Select a low-discrepancy subset, which cannot be in phase with a periodic design."""
    if len(indices) <= _TEMPLATE_VOLUME_COUNT:
        return indices
    fractions = np.arange(_TEMPLATE_VOLUME_COUNT) * _GOLDEN_RATIO % 1
    return [indices[k] for k in np.unique((fractions * len(indices)).astype(int))]


class _SeriesAligner:
    """Registers the volumes of `series` within groups of one contrast."""

    def __init__(self, series: Floats, grid: Grid, runner: Runner) -> None:
        self._series, self._grid, self._runner = series, grid, runner
        self.generators = affine_parameters.build_generators(PARAMETER_COUNT, grid.centre)
        self._coarse_spacing = np.minimum(
            np.cbrt(grid.size * grid.voxel_volume / _COARSE_VOXEL_COUNT),
            np.multiply(grid.shape, grid.spacing) / (2 * MIN_AXIS_SIZE),
        )
        self._coarse_volumes = runner.map(
            lambda index: self._downsample_volume(series[..., index], grid), range(series.shape[3])
        )
        self.usable_indices = [k for k in range(series.shape[3]) if np.ptp(series[..., k]) > 0]

    def _downsample_volume(self, volume: Floats, grid: Grid) -> tuple[Floats, Grid]:
        blur_sd_mm = np.maximum(self._coarse_spacing, self._grid.spacing) / 2
        return downsample_image(volume, grid, self._coarse_spacing, blur_sd_mm)

    def _create_target(
        self, template: Floats, smoothing_sd: float, weights: Floats | None = None
    ) -> RegistrationTarget:
        point_count = max(_MIN_POINT_COUNT, int(_POINT_FRACTION * self._grid.size))
        return RegistrationTarget(
            template, self._grid, self.generators, point_count, "cubic", smoothing_sd, weights
        )

    def _fit_volumes(
        self, target: RegistrationTarget, initial_fits: dict[int, VolumeFit], label: str = ""
    ) -> dict[int, VolumeFit]:
        def fit_volume(index: int) -> VolumeFit | None:
            return target.fit_volume(
                self._series[..., index], self._grid, initial_fits[index].matrix
            )

        fits = zip(initial_fits, self._runner.map(fit_volume, [*initial_fits], label), strict=True)
        return {index: fit for index, fit in fits if fit and fit.converged}

    def _normalise_volume(self, index: int, fit: VolumeFit) -> Floats:
        transform, grid = AffineTransform(fit.matrix), self._grid
        volume = resample_image(
            self._series[..., index],
            grid,
            grid,
            transform,
            method="cubic",
            fill_value=np.nan,
            jobs=1,
        )
        return (volume - np.float32(fit.offset)) / np.float32(fit.gain)

    def _align_group(self, leader: int, candidates: list[int]) -> _Group | None:
        """Align those of `candidates` that have the contrast of the volume `leader`, if any do."""
        coarse_target = RegistrationTarget(
            *self._coarse_volumes[leader], self.generators, _COARSE_POINT_COUNT, "linear"
        )
        results = self._runner.map(
            lambda index: coarse_target.fit_volume(*self._coarse_volumes[index], np.eye(4)),
            candidates,
        )
        fits = {
            index: fit
            for index, fit in zip(candidates, results, strict=True)
            if fit and _has_same_contrast(fit)
        }
        if len(fits) < 2:
            return None
        # Aliasing is the larger error, unless the contrast itself varies, as with diffusion.
        is_stable = np.median([fit.correlation for fit in fits.values()]) >= _STABLE_CORRELATION
        smoothing_sd = _GRADIENT_SMOOTHING_SD_VOXELS * float(is_stable)
        selected = {leader, *_select_template_volumes([*fits])}
        template_fits = self._fit_volumes(
            self._create_target(self._series[..., leader], smoothing_sd),
            {index: fit for index, fit in fits.items() if index in selected},
        )
        if len(template_fits) < 2:
            return None
        volumes = self._runner.map(
            lambda item: self._normalise_volume(*item), [*template_fits.items()]
        )
        template, weights = build_template(volumes, self._grid)
        target = self._create_target(template, smoothing_sd, weights)
        fits = self._fit_volumes(target, fits | template_fits, "Registering")
        return _Group(template, coarse_target, target, fits) if leader in fits else None

    def generate_groups(self, first_leader: int) -> Iterator[tuple[int, _Group | None]]:
        """Yield a volume of each contrast, and its group unless it is the only such volume."""
        pending, attempt_count = self.usable_indices, 0
        while pending:
            leader = first_leader if first_leader in pending else pending[len(pending) // 2]
            group, attempt_count = None, attempt_count + 1
            # A template without structure along some axis has singular normal equations.
            with contextlib.suppress(np.linalg.LinAlgError):
                if len(pending) > 1 and attempt_count <= _MAX_GROUP_COUNT:
                    group = self._align_group(leader, pending)
            yield leader, group
            members = group.fits if group else {leader}
            pending = [index for index in pending if index not in members]

    def fit_reference(self, group: _Group, reference: Floats, grid: Grid) -> VolumeFit | None:
        """Register a separate reference as one more volume, if it is of the same kind."""
        if not np.allclose(sorted(grid.spacing), sorted(self._grid.spacing), rtol=0.25):
            return None
        fit = group.coarse_target.fit_volume(*self._downsample_volume(reference, grid), np.eye(4))
        if not (fit and _has_same_contrast(fit)):
            return None
        fit = group.target.fit_volume(reference, grid, fit.matrix)
        return fit if fit and fit.converged else None


def _has_same_contrast(fit: VolumeFit) -> bool:
    is_equally_bright = 1 / _SAME_SHELL_INTENSITY_RATIO < fit.ratio < _SAME_SHELL_INTENSITY_RATIO
    threshold = _SAME_SHELL_CORRELATION if is_equally_bright else _SAME_CONTRAST_CORRELATION
    return fit.converged and fit.correlation >= threshold


def compute_head_moments(volume: Floats, grid: Grid) -> Floats:
    """Return the moments of the world points above the mean intensity, [4, 4]."""
    indices = np.argwhere(volume >= volume.mean(dtype=float))
    return affine_parameters.compute_point_moments(apply_affine(grid.affine, indices))


def _convert_covariances(covariances: Floats, derivatives: Floats, generators: Floats) -> Floats:
    """Convert from parameters with these `derivatives` to those of `generators`."""
    new, old = (array.reshape(PARAMETER_COUNT, -1).T for array in (generators, derivatives))
    conversion = np.linalg.lstsq(new, old)[0]
    return conversion @ covariances @ conversion.T


def _register_across_contrasts(
    template: Floats, grid: Grid, reference: Floats, reference_grid: Grid, searches: list[bool]
) -> Registration | None:
    """Return the first registration that succeeds, with or without a global search."""
    from bayesimg.analyses.registration.linear import RegistrationError, register_images

    for search in searches:
        try:
            return register_images(
                template, grid, reference, reference_grid, dof=6, search=search, sample_count=60_000
            )
        except RegistrationError as error:
            log.info("a registration across contrasts failed: %s", error)
    return None


def _check_inputs(grid: Grid, image: Floats, image_grid: Grid, labels: tuple[str, str]) -> None:
    for label, shape in zip(labels, (grid.shape, image_grid.shape), strict=True):
        if min(shape) < MIN_AXIS_SIZE:
            raise InputError(
                f"{label}: expected at least {MIN_AXIS_SIZE} voxels along each axis for a 3D "
                f"registration, found {'x'.join(map(str, shape))}"
            )
    if not np.ptp(image) > 0:
        raise InputError(
            f"{labels[1]}: expected an image, found the constant value {image.flat[0]:g}"
        )


def _replace_failed_matrices(matrices: Floats, has_failed: Mask) -> None:
    failed, registered = np.flatnonzero(has_failed), np.flatnonzero(~has_failed)
    for index in failed:
        matrices[index] = matrices[registered[np.abs(registered - index).argmin()]]
    if len(failed):
        log.warning(
            "volume(s) %s (counting from 0) could not be registered: each has the matrix of its "
            "nearest neighbour in time and an infinite expected error",
            ", ".join(map(str, failed)),
        )


def estimate_motion(
    series: Floats,
    grid: Grid,
    reference: int | tuple[Floats, Grid] | None = None,
    *,
    labels: tuple[str, str] = ("`series`", "`reference`"),
    jobs: Jobs = None,
) -> MotionEstimate:
    """Register every volume of a series rigidly to a reference.

    Parameters
    ----------
    series : ndarray
        Finite values, [x, y, z, volume]. The contrast may change between volumes.
    grid : Grid
        The grid of `series`.
    reference : int or tuple of ndarray and Grid, optional
        The index of a volume, by default the middle one, or a separate image of any contrast.
    labels : tuple of str
        The names of the series and the reference in messages.
    jobs : int, optional
        The thread count, which does not affect the result.
    """
    volume_count = series.shape[3]
    if isinstance(reference, tuple):
        (image, image_grid), reference_index, searches = reference, -1, [True]
    else:
        reference_index = volume_count // 2 if reference is None else reference
        image, image_grid, searches = series[..., reference_index], grid, [False, True]
    _check_inputs(grid, image, image_grid, labels)
    moments = compute_head_moments(image, image_grid)
    generators = affine_parameters.build_generators(PARAMETER_COUNT, moments[3, :3])
    aligner = _SeriesAligner(series, grid, Runner.from_jobs(jobs))
    matrices = np.tile(np.eye(4), (volume_count, 1, 1))
    covariances = np.full((volume_count, PARAMETER_COUNT, PARAMETER_COUNT), np.nan)
    groups = np.full(volume_count, -1)
    to_image: Floats = np.eye(4)
    failure_count = volume_count - len(aligner.usable_indices)
    for group_index, (leader, group) in enumerate(aligner.generate_groups(reference_index)):
        members = [*group.fits] if group else [leader]
        groups[members] = group_index
        link_covariance: Floats = np.zeros(covariances.shape[1:])
        link: Floats
        reference_fit = None
        if group and reference_index < 0:
            reference_fit = aligner.fit_reference(group, image, image_grid)
        elif group:
            reference_fit = group.fits.get(reference_index)
        if reference_fit or leader == reference_index:
            link = np.linalg.inv(reference_fit.matrix) if reference_fit else np.eye(4)
            if group and leader == reference_index:
                # The other contrasts are registered to this mean, which has less noise.
                image, to_image = group.template, link
        else:
            template = group.template if group else series[..., leader]
            if not (fit := _register_across_contrasts(template, grid, image, image_grid, searches)):
                if 2 * (failure_count := failure_count + len(members)) >= volume_count:
                    break
                continue
            link = fit.transform.matrix @ to_image
            derivatives = np.linalg.solve(to_image, fit.derivatives @ link)
            link_covariance = _convert_covariances(fit.covariance, derivatives, generators)
        matrices[members], covariances[members] = link, link_covariance
        if group:
            matrices[members] = np.array([each.matrix for each in group.fits.values()]) @ link
            # The template's own errors cancel in the difference from the reference.
            scores = np.array([each.scores for each in group.fits.values()])
            scores -= reference_fit.scores if reference_fit else 0
            covariances[members] += _convert_covariances(
                group.target.compute_covariance(scores),
                np.linalg.solve(link, aligner.generators @ link),
                generators,
            )
    if 2 * failure_count >= volume_count:
        raise InputError(
            f"{labels[0]}: expected volumes that show the head in {labels[1]}, found at least "
            f"{failure_count} of {volume_count} that are constant or cannot be registered to it"
        )
    errors = affine_parameters.compute_expected_error(covariances, generators, moments)
    has_failed = np.isnan(errors)
    _replace_failed_matrices(matrices, has_failed)
    errors[has_failed] = np.inf
    return MotionEstimate(matrices, covariances, generators, errors, groups, has_failed)
