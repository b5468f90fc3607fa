"""Scans at one resolution, realigned to the first and corrected by a field."""

from collections.abc import Sequence

import numpy as np

from bayesimg.analyses.distortion.correction import compute_realignment_indices, invert_shifts
from bayesimg.analyses.distortion.encoding import Readout
from bayesimg.analyses.distortion.pair_model import CorrectedScans, compute_cumulative_spline
from bayesimg.arrays import Floats
from bayesimg.geometry.affine_parameters import build_affine
from bayesimg.geometry.grid import Grid
from bayesimg.geometry.resampling import Interpolator

# In voxels beyond the outermost centres: moved data are extrapolated no further.
_COVERAGE_MARGIN = 0.3


class ScanSet:
    """The `volumes` on a `grid`, with `readouts` whose rates are in voxels of that grid.

    `generators` are those of rigid motion. `field`, in Hz, need only be approximate: it gives the
    small part of each shift that a rotation of the head turns off the encoding axis.

    Attributes
    ----------
    members : dict
        The indices of the scans along each phase-encoding axis.
    parameters : ndarray
        Each scan's rotations, translations and log gain, [scan, 7], as set by `move_scans`.
    """

    def __init__(
        self,
        volumes: Sequence[Floats],
        grid: Grid,
        readouts: Sequence[Readout],
        generators: Floats,
        field: Floats,
    ) -> None:
        self.grid, self.readouts, self.generators = grid, readouts, generators
        axes = [readout.axis for readout in readouts]
        self.members = {
            axis: [i for i, a in enumerate(axes) if a == axis] for axis in dict.fromkeys(axes)
        }
        self._interpolators = [Interpolator(volume, "cubic", None) for volume in volumes[1:]]
        self._inverse_shifts = {
            readout: invert_shifts(field * readout.rate, readout.axis)
            for readout in dict.fromkeys(readouts[1:])
        }
        self._splines = [compute_cumulative_spline(volumes[0], axes[0])] * len(volumes)

    def move_scans(self, parameters: Floats) -> None:
        """Resample the scans to the position and gain of the first."""
        self.parameters, self._is_covered = parameters, np.ones(self.grid.shape, bool, order="F")
        for index, interpolator in enumerate(self._interpolators, 1):
            readout = self.readouts[index]
            motion = build_affine(parameters[index, :6], self.generators)
            indices = compute_realignment_indices(
                self.grid, motion, readout.axis, self._inverse_shifts[readout]
            )
            for positions, size in zip(indices.T, self.grid.shape, strict=True):
                self._is_covered &= positions > -_COVERAGE_MARGIN
                self._is_covered &= positions < size - 1 + _COVERAGE_MARGIN
            volume = interpolator.sample_indices(indices).T * float(np.exp(parameters[index, 6]))
            self._splines[index] = compute_cumulative_spline(volume, readout.axis)

    def correct_scans(self, field: Floats) -> list[CorrectedScans]:
        """Return the scans of each phase-encoding axis, corrected by `field` in Hz."""
        groups = []
        for axis, members in self.members.items():
            splines = [self._splines[index] for index in members]
            rates = [self.readouts[index].rate for index in members]
            groups.append(group := CorrectedScans(splines, rates, axis, field))
            group.is_covered &= self._is_covered
        return groups
