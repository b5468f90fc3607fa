"""Phase-encoding directions, and the displacements that an off-resonance field causes."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bayesimg.arrays import Floats
from bayesimg.errors import InputError
from bayesimg.geometry.grid import Grid
from bayesimg.geometry.transforms import DisplacementField

# In seconds. No echo-planar readout is outside these, and a value in ms is far above them.
MAX_ECHO_SPACING = 0.005
MIN_READOUT_TIME, MAX_READOUT_TIME = 0.002, 1.0


@dataclass(frozen=True)
class PhaseEncoding:
    """The array `axis`, and the `sign` of the index change that a positive field gives a signal."""

    axis: int
    sign: int

    @classmethod
    def from_fsl_axis(cls, axis: int, sign: int, grid: Grid) -> PhaseEncoding:
        """Convert from FSL's frame, whose x is reversed if the affine's determinant is positive."""
        return cls(axis, sign * int(grid.radiological_flip[axis, axis]))

    @classmethod
    def from_fsl(cls, direction: str, grid: Grid, label: str = "the direction") -> PhaseEncoding:
        """Parse fugue's and epi_reg's spelling, such as y, y- or -y."""
        for axis, letter in enumerate("xyz"):
            if direction in (letter, f"{letter}-", f"-{letter}"):
                return cls.from_fsl_axis(axis, -1 if "-" in direction else 1, grid)
        raise InputError(f"{label}: expected x, y, z, x-, y- or z-, found {direction!r}")

    def format_fsl(self, grid: Grid) -> str:
        """Return fugue's spelling: the inverse of `from_fsl`."""
        is_negative = self.sign * grid.radiological_flip[self.axis, self.axis] < 0
        return "xyz"[self.axis] + ("-" if is_negative else "")


def validate_echo_spacing(echo_spacing: float, label: str) -> None:
    """Raise `InputError` unless `echo_spacing` is a plausible number of seconds."""
    if not 0 < echo_spacing <= MAX_ECHO_SPACING:
        raise InputError(
            f"{label}: expected an effective echo spacing in seconds, above 0 and up to "
            f"{MAX_ECHO_SPACING}, found {echo_spacing:g}; it may be in ms, or the readout time"
        )


def compute_shift_map(field: Floats, echo_spacing: float, axis: int) -> Floats:
    """Convert a `field` in rad/s to shifts in voxels, without the sign of the direction.

    `echo_spacing` is the effective one, in seconds, and `field` is on the grid of the acquisition.
    """
    return field * np.float32(echo_spacing * field.shape[axis] / (2 * np.pi))


def build_shift_transform(shifts: Floats, encoding: PhaseEncoding, grid: Grid) -> DisplacementField:
    """Return the map from undistorted to distorted world points, which resamples an acquisition.

    `shifts` is in voxels, as from `compute_shift_map`, on `grid`.
    """
    step = (encoding.sign * grid.affine[:3, encoding.axis]).astype(np.float32)
    return DisplacementField(shifts[..., None] * step, grid)


@dataclass(frozen=True)
class Readout:
    """The `encoding` of an echo-planar scan, and its total readout `time` in seconds."""

    encoding: PhaseEncoding
    time: float

    @property
    def axis(self) -> int:
        """The phase-encoding axis."""
        return self.encoding.axis

    @property
    def rate(self) -> float:
        """The signed shift, in voxels per Hz."""
        return self.encoding.sign * self.time


def validate_readout_time(time: float, label: str) -> None:
    """Raise `InputError` unless `time` is a plausible total readout time in seconds."""
    if not MIN_READOUT_TIME <= time <= MAX_READOUT_TIME:
        raise InputError(
            f"{label}: expected a total readout time of {MIN_READOUT_TIME} to {MAX_READOUT_TIME} "
            f"seconds, found {time:g}; it may be in ms, or the echo spacing"
        )


def find_opposite_pair(readouts: Sequence[Readout]) -> tuple[int, int] | None:
    """Return the indices of the first two readouts with opposite directions, if there are any."""
    for (i, first), (j, second) in itertools.combinations(enumerate(readouts), 2):
        if first.axis == second.axis and first.rate * second.rate < 0:
            return i, j
    return None


def describe_directions(readouts: Sequence[Readout], grid: Grid) -> str:
    """Return the distinct directions in fugue's spelling, for messages."""
    return ", ".join(dict.fromkeys(readout.encoding.format_fsl(grid) for readout in readouts))
