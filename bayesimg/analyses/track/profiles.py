"""Average images over a tract, and at nodes along its centre line.

Each point of a streamline belongs to the nearest node (Chandio et al. 2020), so streamlines of
unequal extent do not blur the profile as they would if matched by their fraction of length.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bayesimg.arrays import Floats, Integers

NODE_COUNT = 50
_MAX_CENTRE_STREAMLINES, _ORIENTATION_PASSES = 1000, 3
_POINTS_PER_CHUNK = 2**14


def _resample_line(points: Floats) -> Floats:
    """Return NODE_COUNT points at equal distances along [point, xyz]."""
    distances = np.r_[0, np.linalg.norm(np.diff(points, axis=0), axis=1).cumsum()]
    positions = np.linspace(0, distances[-1], NODE_COUNT)
    return np.column_stack([np.interp(positions, distances, column) for column in points.T])


def find_centre_line(streamlines: Sequence[Floats]) -> Floats:
    """Return the median streamline, [node, xyz], ascending along the axis that its ends span."""
    sample = sorted(streamlines[:: len(streamlines) // _MAX_CENTRE_STREAMLINES + 1], key=len)
    lines = np.array([_resample_line(line) for line in sample])
    centre = lines[len(lines) // 2]
    for _ in range(_ORIENTATION_PASSES):
        forward, backward = (
            np.linalg.norm(lines - each, axis=2).sum(axis=1) for each in (centre, centre[::-1])
        )
        lines = np.where((backward < forward)[:, None, None], lines[:, ::-1], lines)
        centre = np.median(lines, axis=0)
    span = centre[-1] - centre[0]
    return _resample_line(centre if span[np.abs(span).argmax()] > 0 else centre[::-1])


def _assign_nodes(points: Floats, centre: Floats) -> Integers:
    """Return each point's nearest node, or NODE_COUNT if it lies beyond an end."""
    nodes = np.vstack([centre, 2 * centre[0] - centre[1], 2 * centre[-1] - centre[-2]])
    offsets = np.sum(nodes**2, axis=1) / 2
    chunks = np.array_split(points, len(points) // _POINTS_PER_CHUNK + 1)
    nearest = np.concatenate([np.argmax(chunk @ nodes.T - offsets, axis=1) for chunk in chunks])
    return np.minimum(nearest, NODE_COUNT)


@dataclass(frozen=True, eq=False)
class TractAverage:
    """The mean and SD of an image over points, and the mean's Monte Carlo standard error."""

    mean: Floats
    sd: Floats
    se: Floats

    @classmethod
    def from_sums(cls, counts: Floats, sums: Floats, squares: Floats) -> TractAverage:
        """Reduce the moments [streamline, ...] of each streamline's points."""
        total = np.where(counts.any(axis=0), counts.sum(axis=0), np.nan)
        mean = sums.sum(axis=0) / total
        variance = np.maximum(squares.sum(axis=0) / total - mean**2, 0)
        # Streamlines are independent, but their points are not (Cochran 1977, section 6.4).
        line_count = np.count_nonzero(counts, axis=0)
        correction = line_count / np.where(line_count > 1, line_count - 1, np.nan)
        residual_squares = np.sum((sums - mean * counts) ** 2, axis=0)
        return cls(mean, np.sqrt(variance), np.sqrt(correction * residual_squares) / total)


@dataclass(frozen=True, eq=False)
class TractPoints:
    """The points of a sample of streamlines, with the centre line of their tract.

    Attributes
    ----------
    points, centre : ndarray
        World coordinates, [point, xyz] and [node, xyz].
    bins : ndarray
        Each point's flat index in [streamline, node], where a last node is beyond the ends.
    """

    points: Floats
    centre: Floats
    bins: Integers
    streamline_count: int

    @classmethod
    def from_streamlines(cls, streamlines: Sequence[Floats]) -> TractPoints:
        """Assign the points of `streamlines`, each [point, xyz], to nodes."""
        if not streamlines:
            return cls(np.zeros((0, 3)), np.full((NODE_COUNT, 3), np.nan), np.zeros(0, int), 0)
        points, centre = np.vstack(streamlines), find_centre_line(streamlines)
        lines = np.repeat(np.arange(len(streamlines)), [len(line) for line in streamlines])
        bins = lines * (NODE_COUNT + 1) + _assign_nodes(points, centre)
        return cls(points, centre, bins, len(streamlines))

    def _sum_by_node(self, values: Floats | None) -> Floats:
        sums = np.bincount(self.bins, values, self.streamline_count * (NODE_COUNT + 1))
        return sums.reshape(-1, NODE_COUNT + 1).astype(float)

    def compute_distances(self) -> Floats:
        """Return each node's distance along the centre line, in mm."""
        return np.r_[0, np.linalg.norm(np.diff(self.centre, axis=0), axis=1).cumsum()]

    def count_streamlines(self) -> Integers:
        """Return the number of streamlines that have a point at each node."""
        return np.count_nonzero(self._sum_by_node(None)[:, :-1], axis=0)

    def average_values(self, values: Floats) -> tuple[TractAverage, TractAverage]:
        """Average the finite `values` [point] over the whole tract, and at each node."""
        is_finite = np.isfinite(values)
        values = np.where(is_finite, values, 0).astype(float)
        moments = [self._sum_by_node(each) for each in (is_finite.astype(float), values, values**2)]
        return (
            TractAverage.from_sums(*(each.sum(axis=1) for each in moments)),
            TractAverage.from_sums(*(each[:, :-1] for each in moments)),
        )
