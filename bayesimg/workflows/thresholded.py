"""A thresholded map: its images, cluster table and expected error rates."""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from bayesimg.arrays import Floats
from bayesimg.engine.mixtures.mixture import MixtureComponent, StudentTComponent
from bayesimg.errors import InputError
from bayesimg.io.output_collection import OutputCollection
from bayesimg.report.contents import ReportTable, SummaryRow
from bayesimg.stats.clusters import Clusters
from bayesimg.stats.thresholds import (
    FALSE_DISCOVERY_RATE,
    Discoveries,
    ExpectedErrorRates,
    Threshold,
)
from bayesimg.workflows.cluster_tables import ClusterTables, ClusterTabulator


def resolve_threshold(
    default: Threshold, requested: dict[str, tuple[str, float | None]]
) -> Threshold:
    """Return the one threshold that is set. `requested` maps argument names to kind and level."""
    selected = {
        f"`{name}`": (kind, level) for name, (kind, level) in requested.items() if level is not None
    }
    if len(selected) > 1:
        raise InputError(f"expected one threshold, found {' and '.join(selected)}")
    return Threshold(*selected.popitem()[1]) if selected else default


def describe_threshold(threshold: Threshold, discoveries: Discoveries, *, two_sided: bool) -> str:
    """Return the threshold, and the procedure if it is not evident from its kind."""
    is_step_up = threshold.kind == FALSE_DISCOVERY_RATE and discoveries.is_benjamini_hochberg
    return f"{threshold}{', two-sided' * two_sided}{' (by Benjamini-Hochberg)' * is_step_up}"


def get_student_t_dof(component: MixtureComponent) -> float | None:
    """Return a t's degrees of freedom, or None for any other density."""
    return component.dof if isinstance(component, StudentTComponent) else None


def describe_student_t_tails(component: MixtureComponent) -> str:
    """Return a clause on a t's tails, or nothing for any other density."""
    dof = get_student_t_dof(component)
    return f", with the tails of a t of {dof:.0f} degrees of freedom" if dof else ""


@dataclass(frozen=True, eq=False)
class ThresholdedMap:
    """Clusters of `values`, with each voxel's posterior probability. `sign` is -1 for troughs."""

    title: str
    clusters: Clusters
    values: Floats
    probabilities: Floats
    tabulator: ClusterTabulator
    suffix: str = ""
    sign: int | Floats = 1

    @staticmethod
    def list_output_names(suffix: str = "") -> tuple[list[str], list[str]]:
        """Return the images and the other files that `add_outputs` adds."""
        return [f"thresh{suffix}", f"cluster_index{suffix}"], ClusterTables.list_file_names(suffix)

    @property
    def error_rates(self) -> ExpectedErrorRates:
        """The expected error rates."""
        return ExpectedErrorRates.from_probabilities(self.probabilities, self.clusters.labels > 0)

    @cached_property
    def _tables(self) -> ClusterTables:
        means = self.clusters.compute_means(self.probabilities)
        return self.tabulator.build_tables(
            self.clusters,
            self.values,
            self.sign,
            mean_probability=means,
            false_voxels=(1 - means) * self.clusters.sizes,
        )

    def add_outputs(self, outputs: OutputCollection) -> dict[str, Any]:
        """Add the files, and return the entry for the provenance file."""
        (thresholded_name, index_name), _ = self.list_output_names(self.suffix)
        labels, voxels, grid = self.clusters.labels, self.clusters.voxels, self.tabulator.grid
        outputs.add_rows(thresholded_name, [np.where(labels > 0, self.values, 0)], voxels, grid)
        if not voxels.has_neighbours:
            return {"clusters": None, **asdict(self.error_rates)}
        outputs.add_image(index_name, voxels.scatter(labels.astype(np.int32)), grid)
        self._tables.add_outputs(outputs, self.suffix)
        return {"clusters": len(self.clusters), **asdict(self.error_rates)}

    def build_summary_row(self) -> SummaryRow:
        """Summarise the suprathreshold voxels and their expected error rates."""
        if not (rates := self.error_rates).voxels:
            return SummaryRow(self.title, "no suprathreshold voxels")
        extent = f"voxels in {len(self.clusters)} cluster(s)"
        if not self.clusters.voxels.has_neighbours:
            extent = "grayordinates (no clusters are listed without meshes)"
        return SummaryRow(
            self.title,
            f"{rates.voxels} {extent}, of which "
            f"{rates.false_voxels:.1f} are expected to be false: false discovery rate "
            f"{rates.false_discovery_rate:.3g}, false positive rate "
            f"{rates.false_positive_rate:.3g}, true positive rate {rates.true_positive_rate:.3g}. "
            f"The minimum probability is {rates.least_probability:.3g}",
        )

    def build_report_tables(self) -> list[ReportTable]:
        """Return the largest clusters for the report, if there are any."""
        if not self.clusters.voxels.has_neighbours:
            return []
        return self._tables.build_report_tables(f"{self.title}: largest clusters")
