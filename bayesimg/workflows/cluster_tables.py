"""Tables of a map's clusters and of their peaks, with atlas labels."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bayesimg.arrays import Floats, Integers
from bayesimg.geometry.grid import Grid
from bayesimg.io.atlas import Atlas, read_atlas
from bayesimg.io.images import Image
from bayesimg.io.output_collection import OutputCollection
from bayesimg.io.tables import format_table
from bayesimg.report.contents import ReportTable
from bayesimg.stats.clusters import (
    Clusters,
    Columns,
    compute_world_positions,
    describe_grayordinates,
)
from bayesimg.workflows.cluster_table_arguments import ClusterTableArguments

_MAX_PEAK_COUNT, _MAX_REGION_COUNT, _MAX_REPORT_ROWS = 4, 3, 10
# In mm. Smoothing and misregistration put many peaks just outside the labelled grey matter.
_MAX_REGION_DISTANCE = 8.0


class ClusterTables(NamedTuple):
    """The columns of a table with a row for each cluster, and of one with a row for each peak."""

    clusters: Columns
    peaks: Columns

    @staticmethod
    def list_file_names(suffix: str = "", prefix: str = "") -> list[str]:
        """Return the names of the files."""
        return [f"{prefix}{name}{suffix}.tsv" for name in ClusterTables._fields]

    def add_outputs(self, outputs: OutputCollection, suffix: str = "") -> None:
        """Add the files."""
        for name, columns in zip(self.list_file_names(suffix, outputs.prefix), self, strict=True):
            outputs.add_text(name, format_table(columns))

    def build_report_tables(
        self, title: str, max_rows: int = _MAX_REPORT_ROWS
    ) -> list[ReportTable]:
        """Return the largest clusters for the report, if there are any."""
        columns = {name: values for name, values in self.clusters.items() if "centre" not in name}
        row_count = min(len(columns["cluster"]), max_rows, _MAX_REPORT_ROWS)
        return [ReportTable.from_columns(title, columns, row_count)] if row_count else []


def _describe_regions(labels: Integers, atlas: Atlas) -> str:
    """Return the largest regions among a cluster's `labels`, with their percentages."""
    regions, counts = np.unique(labels[labels != 0], return_counts=True)
    largest = np.argsort(-counts, kind="stable")[:_MAX_REGION_COUNT]
    largest = largest[counts[largest] > 0.005 * len(labels)]  # the others would print as 0%
    texts = (f"{atlas.get_region_name(regions[k])} {counts[k] / len(labels):.0%}" for k in largest)
    return "; ".join(texts) or "n/a"


def _describe_peak_regions(labels: Integers, positions: Floats, atlas: Atlas) -> Columns:
    """Name the peaks' `labels`. In a volume, unlabelled `positions`, [3, peak], get the nearest."""
    distance_columns: Columns = {}
    if not atlas.grid.brain_models:
        nearest = [atlas.find_nearest_label(point, _MAX_REGION_DISTANCE) for point in positions.T]
        labels = np.array([label for label, _ in nearest], int)
        distance_columns["region_distance_mm"] = np.array([distance for _, distance in nearest])
    return {"region": np.array([*map(atlas.get_region_name, labels)], str), **distance_columns}


@dataclass(frozen=True, eq=False)
class ClusterTabulator:
    """Builds the tables of maps on `grid`."""

    grid: Grid
    arguments: ClusterTableArguments
    atlas: Atlas | None

    @classmethod
    def from_arguments(cls, arguments: ClusterTableArguments, image: Image) -> ClusterTabulator:
        """Read any atlas onto the grid of `image`."""
        if not arguments.atlas:
            return cls(image.grid, arguments, None)
        atlas = read_atlas(
            arguments.atlas, "`atlas`", image, arguments.atlas_volume, usesqform=arguments.usesqform
        )
        return cls(image.grid, arguments, atlas)

    def build_tables(
        self, clusters: Clusters, values: Floats, sign: int | Floats, **extra_columns: Floats
    ) -> ClusterTables:
        """List `clusters`, with `extra_columns` [cluster]. Where `sign` is -1, peaks are minima."""
        domain, heights = clusters.voxels, sign * values
        count = int(np.sum(clusters.sizes >= self.arguments.min_extent))
        columns = clusters.build_table(values, self.grid.affine, sign) | extra_columns
        columns = {name: column[:count] for name, column in columns.items()}
        positions = compute_world_positions(domain, self.grid.affine)
        peaks = clusters.find_separated_peaks(
            heights, positions, self.arguments.peak_distance, _MAX_PEAK_COUNT
        )
        peaks = peaks[clusters.labels[peaks] <= count]
        peak_columns: Columns = {
            "cluster": clusters.labels[peaks],
            "value": values[peaks],
            **dict(zip("xyz", positions[:, peaks], strict=True)),
            **describe_grayordinates(domain, peaks),
        }
        if atlas := self.atlas:
            labels = domain.gather(atlas.labels)
            regions = _describe_peak_regions(labels[peaks], positions[:, peaks], atlas)
            peak_columns |= regions
            highest = np.unique(clusters.labels[peaks], return_index=True)[1]
            columns |= {f"peak_{name}": column[highest] for name, column in regions.items()}
            members = clusters.list_members()[:count]
            columns["regions"] = np.array(
                [_describe_regions(labels[m], atlas) for m in members], str
            )
        return ClusterTables(columns, peak_columns)
