"""Population receptive fields: a field's overlap with the stimulus, convolved with an HRF."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayesimg.arrays import Floats, Integers
from bayesimg.models.apertures import TAP_COUNT, GaussianPyramid, compute_cell_weights
from bayesimg.models.hrf_basis import HRF_DURATION
from bayesimg.models.hrf_shapes import PEAK_TIME_PRIOR, compute_double_gammas
from bayesimg.numerics.compiler import allocate_aligned, kernel
from bayesimg.numerics.weighted_sums import VECTOR_WIDTH, sum_weighted_slices

# The prior SD of position, relative to the aperture's extent. The other priors are log-normal, as
# (median, log SD). Size is a fraction of the aperture's width.
POSITION_SD = 0.33
SIZE_PRIOR = (1 / 14, 0.85)
SURROUND_EXCESS_PRIOR = (1.5, 0.45)  # surround size / centre size - 1
SURROUND_VOLUME_PRIOR = (0.7, 0.55)  # relative to the centre
_MIN_SIZE_PIXELS = 0.3
# HRFs are interpolated between these deviates of time to peak and width.
_HRF_KNOTS = np.linspace(-4, 4, 33)
_SUBSTEP_COUNT = 4


@kernel
def _predict_responses(
    pyramid: GaussianPyramid,
    fields: Floats,
    responses: Floats,
    corners: Integers,
    corner_weights: Floats,
    scratch: tuple[Floats, Floats, Floats, Floats, Floats, Floats],
    starts: Integers,
    delays: Integers,
    out: Floats,
) -> None:
    """Fill `out` [draw, volume], for `fields` [draw, Gaussian] of x, y, size and volume.

    A draw's HRF is the sum of rows `corners` of `responses` [knot, lag], weighted by
    `corner_weights`.
    """
    taps, weights, overlap, drive, response, signal = scratch
    lag_count = len(response)
    for n in range(len(out)):
        cell_count = 0
        for gaussian in range(fields.shape[1]):
            cell_count += compute_cell_weights(
                pyramid, fields[n, gaussian], taps, starts[cell_count:], weights[cell_count:]
            )
        sum_weighted_slices(pyramid.cells, starts[:cell_count], weights, overlap)
        stimulus = drive[lag_count:]
        for volume in range(len(pyramid.frame_indices)):
            stimulus[volume] = overlap[np.uint64(pyramid.frame_indices[volume])]
        for lag in range(lag_count):
            response[lag] = 0
        for corner in range(corners.shape[1]):
            knot_response, weight = responses[corners[n, corner]], corner_weights[n, corner]
            for lag in range(lag_count):
                response[lag] += weight * knot_response[lag]
        sum_weighted_slices(drive, delays, response, signal)
        for volume in range(out.shape[1]):
            out[n, volume] = signal[volume]


def _transform_to_log_normal(prior: tuple[float, float], deviates: Floats) -> Floats:
    return prior[0] * np.exp(prior[1] * deviates)


@dataclass(frozen=True, eq=False)
class ReceptiveFieldModel:
    """A pRF time series model. `extent` is the aperture's size along x, and along y if 2D.

    A frame lasts one `tr`, and its volume is acquired `offset` seconds into it. The parameters are
    position, size, the surround's size and volume, and the HRF's time to peak and width. Unless
    `has_free_hrf`, those two are fixed at `hrf_deviates`, in prior SDs from the canonical HRF.
    """

    pyramid: GaussianPyramid
    pixel_size: float
    extent: tuple[float, ...]
    tr: float
    offset: float
    has_surround: bool = False
    has_free_hrf: bool = False
    hrf_deviates: tuple[float, float] = (0.0, 0.0)
    has_free_amplitude = True

    @property
    def parameter_count(self) -> int:
        """The number of parameters, excluding the height."""
        return len(self.extent) + 1 + 2 * self.has_surround + 2 * self.has_free_hrf

    @cached_property
    def _knot_responses(self) -> Floats:
        """Each knot's response to one frame, as [knot, lag]."""
        lag_count = TAP_COUNT * math.ceil(0.95 * HRF_DURATION / self.tr / TAP_COUNT)
        frames = (np.arange(lag_count * _SUBSTEP_COUNT) + 0.5) / _SUBSTEP_COUNT - 1
        times = self.offset + self.tr * frames
        knots = (
            itertools.product(_HRF_KNOTS, _HRF_KNOTS) if self.has_free_hrf else [self.hrf_deviates]
        )
        curves = compute_double_gammas(np.array(list(knots)), times)
        responses = self.tr * curves.reshape(-1, lag_count, _SUBSTEP_COUNT).mean(axis=2)
        return np.where(np.abs(responses) > 1e-9, responses, 0).astype(np.float32)

    @property
    def fixed_time_to_peak(self) -> float:
        """The time to peak of the fixed HRF, in seconds."""
        return float(_transform_to_log_normal(PEAK_TIME_PRIOR, np.array(self.hrf_deviates[0])))

    def _compute_bilinear_weights(self, points: Floats) -> tuple[Integers, Floats]:
        if not self.has_free_hrf:
            return np.zeros((len(points), 1), np.int64), np.ones((len(points), 1), np.float32)
        position = np.clip(
            (points[:, -2:].T - _HRF_KNOTS[0]) / (_HRF_KNOTS[1] - _HRF_KNOTS[0]),
            0,
            len(_HRF_KNOTS) - 1.001,
        )
        (row, column), (u, v) = np.nan_to_num(position).astype(np.int64), position % 1
        knot_count = len(_HRF_KNOTS)
        corners = (row * knot_count + column)[:, None] + [0, 1, knot_count, knot_count + 1]
        corner_weights = [(1 - u) * (1 - v), (1 - u) * v, u * (1 - v), u * v]
        return corners, np.stack(corner_weights, axis=1, dtype=np.float32)

    def _to_constrained(self, points: Floats) -> dict[str, Floats]:
        deviates = iter(np.moveaxis(points, -1, 0))
        values = {
            axis: POSITION_SD * extent * next(deviates)
            for axis, extent in zip("xy", self.extent, strict=False)
        }
        size = self.extent[0] * _transform_to_log_normal(SIZE_PRIOR, next(deviates))
        values["size"] = np.clip(size, _MIN_SIZE_PIXELS * self.pixel_size, self.extent[0])
        if self.has_surround:
            ratio = 1 + _transform_to_log_normal(SURROUND_EXCESS_PRIOR, next(deviates))
            values["surround_size"] = np.minimum(values["size"] * ratio, self.extent[0])
            values["surround_volume"] = _transform_to_log_normal(
                SURROUND_VOLUME_PRIOR, next(deviates)
            )
        return values

    def toggle_surround(self, points: Floats) -> Floats:
        """Remove the surround from `points` if present, or else add one at its prior median."""
        surround_index = len(self.extent) + 1
        if self.has_surround:
            return np.delete(points, [surround_index, surround_index + 1], axis=1)
        return np.insert(points, [surround_index, surround_index], 0, axis=1)

    @property
    def priors(self) -> dict[str, tuple[float, float]]:
        """The prior mean and SD of each position, and the median and log SD of the rest."""
        priors = {x: (0.0, POSITION_SD * size) for x, size in zip("xy", self.extent, strict=False)}
        priors["size"] = (SIZE_PRIOR[0] * self.extent[0], SIZE_PRIOR[1])
        priors |= {
            "surround_excess": SURROUND_EXCESS_PRIOR,
            "surround_volume": SURROUND_VOLUME_PRIOR,
        }
        return priors | ({"time_to_peak": PEAK_TIME_PRIOR} if self.has_free_hrf else {})

    def predict_signal(self, points: Floats, inputs: Floats) -> Floats:
        """Return the predicted signal, whose plateau is 1 if the stimulus covers the centre."""
        flat = points.reshape(-1, points.shape[2])
        values = self._to_constrained(flat)
        fields = np.zeros((len(flat), 1 + self.has_surround, 4))
        for column, name in enumerate(("x", "y", "size")):
            fields[..., column] = np.reshape(values.get(name, 0.0), (-1, 1)) / self.pixel_size
        fields[:, 0, 3] = 1
        if self.has_surround:
            fields[:, 1, 2] = values["surround_size"] / self.pixel_size
            fields[:, 1, 3] = -values["surround_volume"]
        volume_count, lag_count = len(self.pyramid.frame_indices), self._knot_responses.shape[1]
        padded_count = volume_count + -volume_count % VECTOR_WIDTH
        max_cell_count = fields.shape[1] * TAP_COUNT**2
        frame_count = self.pyramid.padded_frame_count
        shapes = (
            (2 * TAP_COUNT,),
            (max_cell_count,),
            (frame_count,),
            (lag_count + padded_count,),
            (lag_count,),
            (padded_count,),
        )
        scratch = tuple(allocate_aligned(shape, np.float32) for shape in shapes)
        index_arrays = np.empty(max_cell_count, np.int64), lag_count - np.arange(lag_count)
        out = np.empty((len(flat), volume_count), np.float32)
        _predict_responses(
            self.pyramid,
            fields,
            self._knot_responses,
            *self._compute_bilinear_weights(flat),
            scratch,  # type: ignore[arg-type]
            *index_arrays,
            out,
        )
        return out.reshape(*points.shape[:2], volume_count)

    def compute_named_quantities(self, points: Floats, amplitudes: Floats) -> dict[str, Floats]:
        """Return the quantities by name. The polar angle is given by its cosine and sine."""
        values = self._to_constrained(points) | {"height": amplitudes}
        if "y" in values:
            radius = np.sqrt(values["x"] ** 2 + values["y"] ** 2) + 1e-30
            values |= {
                "eccentricity": radius,
                "cos": values["x"] / radius,
                "sin": values["y"] / radius,
            }
        if self.has_free_hrf:
            values["time_to_peak"] = _transform_to_log_normal(PEAK_TIME_PRIOR, points[..., -2])
        return values

    def compute_quantities(self, points: Floats, amplitudes: Floats, inputs: Floats) -> Floats:
        """Stack the values of `compute_named_quantities` along the last axis."""
        return np.stack(list(self.compute_named_quantities(points, amplitudes).values()), axis=-1)
