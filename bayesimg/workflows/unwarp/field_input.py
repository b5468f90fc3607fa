"""Read the field, shifts or phase that `run_unwarp` is given, and filter and extend it."""

import contextlib

import numpy as np

from bayesimg.analyses.distortion.encoding import validate_echo_spacing
from bayesimg.analyses.distortion.extension import extend_field
from bayesimg.analyses.distortion.filters import despike_field, smooth_field
from bayesimg.analyses.distortion.phase_units import validate_echo_time
from bayesimg.analyses.distortion.unwrapping import find_discontinuities
from bayesimg.arrays import Floats, Mask
from bayesimg.errors import InputError
from bayesimg.geometry.grid import Grid
from bayesimg.geometry.resampling import resample_image
from bayesimg.io.images import Image, open_image
from bayesimg.io.readouts import read_field_scale
from bayesimg.workflows.scan_inputs import replace_non_finite
from bayesimg.workflows.unwarp.arguments import UnwarpArguments

_MAX_DISCONTINUOUS_FRACTION = 0.02


def open_field_image(arguments: UnwarpArguments, like: Image | None) -> Image:
    """Open whichever of `loadfmap`, `loadshift` and `phasemap` is given."""
    name = next(
        n for n in ("loadfmap", "loadshift", "phasemap") if getattr(arguments, n) is not None
    )
    image = open_image(getattr(arguments, name), f"`{name}`")
    if like and not (arguments.usesqform or like.grid.matches(image.grid)):
        raise InputError(
            f"{image.label} is on another grid than {like.label}: expected {like.grid}, found "
            f"{image.grid}. If the head did not move between them, pass `usesqform`"
        )
    return image


def resample_field(field: Floats, mask: Mask, image: Image, grid: Grid) -> tuple[Floats, Mask]:
    """Return the extended `field` of `image` and its `mask` on `grid`, aligned by the headers."""
    if grid.matches(image.grid):
        return field, mask
    mask = resample_image(mask.astype(np.float32), image.grid, grid, jobs=1) > 0.5
    if not mask.any():
        raise InputError(f"{image.label}: expected its mask to overlap `in_`, by their headers")
    return resample_image(field, image.grid, grid, method="cubic", fill_value=None, jobs=1), mask


def resolve_times(arguments: UnwarpArguments) -> tuple[float | None, float | None]:
    """Return the echo spacing and the time between the phase volumes, in seconds, if given."""
    dwell, asym, ratio = arguments.dwell, arguments.asym, arguments.dwelltoasym
    if ratio is not None:
        if (dwell is None) == (asym is None):
            raise InputError("`dwelltoasym` needs exactly one of `dwell` and `asym`")
        dwell, asym = dwell or (asym or 0) * ratio, asym or (dwell or 0) / ratio
    if dwell is not None:
        validate_echo_spacing(dwell, "`dwell`")
    if asym is not None:
        validate_echo_time(abs(asym), "`asym`", in_ms=False)
    return dwell, asym


def _read_single_volume(image: Image) -> Floats:
    """Read one volume. nipype appends a volume of zeros to a field map."""
    with contextlib.closing(image.iterate_volumes()) as volumes:
        first = next(volumes).astype(np.float32)
        if any(volume.any() for volume in volumes):
            raise InputError(f"{image.label}: expected one volume, found {image.volume_count}")
    return first


def _read_phase_difference(image: Image) -> Floats:
    if image.volume_count != 2:
        raise InputError(f"{image.label}: expected 2 volumes, found {image.volume_count}")
    phases = image.read_array()
    return phases[..., 1] - phases[..., 0]


def read_field(arguments: UnwarpArguments, image: Image, asym: float | None) -> tuple[Floats, Mask]:
    """Return the filtered and extended map, in rad/s or for `loadshift` in voxels, and its mask."""
    is_phase = arguments.phasemap is not None
    values = _read_phase_difference(image) if is_phase else _read_single_volume(image)
    mask = np.isfinite(values)
    if arguments.mask is None:
        mask &= values != 0
    else:
        mask &= open_image(arguments.mask, "`mask`", image).read_mask()
    if not mask.any():
        raise InputError(f"{image.label} is empty: every voxel in the mask is 0 or not finite")
    values = replace_non_finite(values)
    if is_phase:
        if asym is None:
            raise InputError("`phasemap` needs `asym`")
        fraction = find_discontinuities(values, mask)[mask].mean()
        if fraction > _MAX_DISCONTINUOUS_FRACTION:
            raise InputError(
                f"{image.label}: expected unwrapped phase in radians, found jumps of over pi at "
                f"{fraction:.0%} of the mask; unwrap it with bayesimg-phase, in a brain mask"
            )
        values = values / asym
    elif arguments.loadfmap is not None:
        values = values * read_field_scale(image)
    if arguments.despike:
        values = despike_field(values, mask, arguments.despikethreshold)
    if arguments.median:
        values = despike_field(values, mask, 0)
    if arguments.smooth2 or arguments.smooth3:
        sds = np.hypot([arguments.smooth2, arguments.smooth2, 0], arguments.smooth3)
        values = smooth_field(values, mask, image.grid, sds)
    return extend_field(values, mask, image.grid.spacing), mask
