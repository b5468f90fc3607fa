"""Three orthogonal projections of a tract, for the reports of the tractography workflows."""

import numpy as np
from nibabel.affines import apply_affine

from bayesimg.arrays import Floats, Mask
from bayesimg.geometry.grid import Grid
from bayesimg.report.contents import Plot, PlotSeries

_AXIS_LABELS = "left to right, mm", "posterior to anterior, mm", "inferior to superior, mm"
_VIEWS = {"Axial": (0, 1), "Coronal": (0, 2), "Sagittal": (1, 2)}


def _sample_world_points(mask: Mask, space: Grid, max_count: int) -> Floats:
    indices = np.flatnonzero(mask.ravel(order="F"))
    indices = np.random.default_rng(0).choice(indices, min(max_count, len(indices)), replace=False)
    return apply_affine(space.affine, space.unravel_indices(indices).astype(float))


def plot_tract_projections(
    density: Floats, space: Grid, endpoint_mask: Floats | Mask, label: str
) -> list[Plot]:
    """Plot a sample of the voxels above 1% of the peak `density`, and of `endpoint_mask`."""
    groups = (
        (
            _sample_world_points(density > density.max() / 100, space, 1000),
            "over 1% of the peak",
            "points",
        ),
        (_sample_world_points(endpoint_mask > 0, space, 100), label, "crosses"),
    )
    return [
        Plot(
            title,
            _AXIS_LABELS[x_axis],
            _AXIS_LABELS[y_axis],
            [
                PlotSeries.from_arrays(points[:, x_axis], points[:, y_axis], *style)
                for points, *style in groups
            ],
        )
        for title, (x_axis, y_axis) in _VIEWS.items()
    ]
