"""Read how echo-planar scans were encoded, and read and write topup's motion parameters."""

import re
from dataclasses import replace

import numpy as np

from bayesimg.analyses.distortion.encoding import (
    PhaseEncoding,
    Readout,
    validate_echo_spacing,
    validate_readout_time,
)
from bayesimg.analyses.distortion.phase_units import validate_echo_time
from bayesimg.arrays import Floats
from bayesimg.errors import InputError
from bayesimg.geometry.fsl_rigid import build_rigid_matrix, decompose_rigid_matrices
from bayesimg.geometry.grid import Grid
from bayesimg.geometry.transforms import AffineTransform
from bayesimg.io.bids import Sidecar
from bayesimg.io.images import Image
from bayesimg.io.output_collection import OutputCollection
from bayesimg.io.text import read_matrix
from bayesimg.logs import get_logger

log = get_logger(__name__)

_DIRECTION_KEY = "PhaseEncodingDirection"
_SPACING_KEY, _READOUT_KEY = "EffectiveEchoSpacing", "TotalReadoutTime"
# To rad/s. The last is the gyromagnetic ratio of the proton.
_FIELD_SCALES = {"rad/s": 1.0, "Hz": 2 * np.pi, "T": 2.6752218708e8}
_TOPUP_FIELD_INTENT, _HZ_PREFIX = 2018, "field in Hz, peak "
_MAX_ROTATION_RADIANS = np.pi / 2


def read_encoding(image: Image, argument: str) -> PhaseEncoding:
    """Return the direction in the sidecar of `image`. `argument` is the other way to give it."""
    sidecar = Sidecar.from_image_path(image.path)
    if _DIRECTION_KEY not in sidecar:
        actual = "only PhaseEncodingAxis" if "PhaseEncodingAxis" in sidecar else "none"
        raise InputError(
            f"the phase-encoding polarity of {image.label} is unknown, and a wrong one doubles the "
            f"distortion: expected {argument} or a sidecar with {_DIRECTION_KEY}, found {actual}"
        )
    direction = sidecar.get_choice(_DIRECTION_KEY, ("i", "j", "k", "i-", "j-", "k-"))
    return PhaseEncoding("ijk".index(direction[0]), -1 if "-" in direction else 1)


def compare_with_sidecar(encoding: PhaseEncoding, image: Image, argument: str) -> None:
    """Warn if the sidecar of `image` contradicts the `encoding` that `argument` gave."""
    sidecar = Sidecar.from_image_path(image.path)
    if _DIRECTION_KEY in sidecar and (expected := read_encoding(image, argument)) != encoding:
        log.warning(
            "%s gives the direction %s, which is used, but %s means %s",
            argument,
            encoding.format_fsl(image.grid),
            sidecar.describe_source(_DIRECTION_KEY),
            expected.format_fsl(image.grid),
        )


def _read_timing(image: Image, axis: int, keys: tuple[str, str], argument: str) -> float:
    """Return the echo spacing from the first of `keys` that the sidecar has."""
    sidecar = Sidecar.from_image_path(image.path)
    if (key := next((key for key in keys if key in sidecar), None)) is None:
        raise InputError(
            f"the readout timing of {image.label} is unknown: expected {argument}, or a sidecar "
            f"with {' or '.join(keys)}"
        )
    value, is_spacing = sidecar.get_number(key), key == _SPACING_KEY
    validate = validate_echo_spacing if is_spacing else validate_readout_time
    validate(value, sidecar.describe_source(key))
    return value if is_spacing else value / max(image.grid.shape[axis] - 1, 1)


def read_echo_spacing(image: Image, axis: int, argument: str) -> float:
    """Return the effective echo spacing, in seconds, from the sidecar of `image`."""
    return _read_timing(image, axis, (_SPACING_KEY, _READOUT_KEY), argument)


def read_readout(image: Image, argument: str) -> Readout:
    """Return the direction and the total readout time from the sidecar of `image`."""
    encoding = read_encoding(image, argument)
    spacing = _read_timing(image, encoding.axis, (_READOUT_KEY, _SPACING_KEY), argument)
    return Readout(encoding, round(spacing * (image.grid.shape[encoding.axis] - 1), 12))


def read_echo_time(image: Image, key: str = "EchoTime") -> float | None:
    """Return an echo time, in seconds, if the sidecar of `image` has it."""
    if key not in (sidecar := Sidecar.from_image_path(image.path)):
        return None
    validate_echo_time(
        seconds := sidecar.get_number(key), sidecar.describe_source(key), in_ms=False
    )
    return seconds


def add_field_in_hz(outputs: OutputCollection, name: str, field: Floats, grid: Grid) -> None:
    """Add a field with its unit and peak in the header, since a rescaled copy may keep both."""
    description = f"{_HZ_PREFIX}{np.abs(field).max():.6g}"
    outputs.add_image(name, field, replace(grid, description=description), _TOPUP_FIELD_INTENT)


def read_field_scale(image: Image) -> float:
    """Return the factor from a field map's unit to rad/s, which is the default unit."""
    if "Units" in (sidecar := Sidecar.from_image_path(image.path)):
        units = sidecar.get_choice("Units", tuple(_FIELD_SCALES))
        log.info("%s is in %s (%s)", image.label, units, sidecar.describe_source("Units"))
        return _FIELD_SCALES[units]
    if match := re.fullmatch(rf"{_HZ_PREFIX}(\d+(\.\d+)?)", image.description):
        peak = np.abs(image.read_first_volume()).max()
        for units in ("Hz", "rad/s"):
            if np.isclose(peak * _FIELD_SCALES[units], 2 * np.pi * float(match[1]), rtol=1e-3):
                log.info("%s is in %s (the header's description)", image.label, units)
                return _FIELD_SCALES[units]
    if match or image.grid.header["intent_code"] == _TOPUP_FIELD_INTENT:
        log.warning(
            "%s is read in rad/s, but its header is that of a field in Hz. Unless it has been "
            'multiplied by 2 pi, give it a sidecar with "Units": "Hz"',
            image.label,
        )
    return 1.0


def read_acquisition_table(path: str, label: str, grid: Grid) -> list[Readout]:
    """Read topup's rows of a direction, x y z, and a total readout time in seconds."""
    rows = read_matrix(path, label)
    if rows.shape[1] != 4:
        raise InputError(
            f"{label}: {path}: expected 4 columns (x y z, readout time), found {rows.shape[1]}"
        )
    readouts = []
    for number, row in enumerate(rows, 1):
        source, axis = f"{label}: {path}, row {number}", int(np.abs(row[:3]).argmax())
        if sorted(np.abs(row[:3])) != [0, 0, 1]:
            raise InputError(
                f"{source}: expected a direction along one axis, such as 0 -1 0, found "
                f"{' '.join(f'{value:g}' for value in row[:3])}"
            )
        validate_readout_time(row[3], source)
        readouts.append(
            Readout(PhaseEncoding.from_fsl_axis(axis, int(row[axis]), grid), float(row[3]))
        )
    return readouts


def _get_rotation_centre(grid: Grid) -> Floats:
    return grid.pixdim * (np.array(grid.shape) - 1) / 2


def format_motion_parameters(motions: Floats, grid: Grid) -> str:
    """Return topup's movpar file, from maps of the first scan's world points to each scan's."""
    matrices = np.array([AffineTransform(motion).to_fsl(grid, grid) for motion in motions])
    rows = np.roll(decompose_rigid_matrices(matrices, _get_rotation_centre(grid)), 3, axis=1)
    return "".join("  ".join(f"{value + 0:.8g}" for value in row) + "\n" for row in rows.round(9))


def read_motion_parameters(path: str, label: str, grid: Grid) -> list[Floats | None]:
    """Read topup's movpar file: the inverse of `format_motion_parameters`. Zeros give None."""
    rows = read_matrix(path, label)
    if rows.shape[1] != 6 or not np.abs(rows[:, 3:]).max() < _MAX_ROTATION_RADIANS:
        raise InputError(
            f"{label}: {path}: expected rows of three translations and three rotations in radians, "
            f"found {rows.shape[1]} columns with values up to {np.abs(rows).max():g}"
        )
    matrices = (build_rigid_matrix(np.roll(row, 3), _get_rotation_centre(grid)) for row in rows)
    return [
        AffineTransform.from_fsl(matrix, grid, grid).matrix if row.any() else None
        for matrix, row in zip(matrices, rows, strict=True)
    ]
