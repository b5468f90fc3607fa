"""The parcellation of `run_track`, and the files and report of its connectome."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bayesimg.analyses.track.connectome import Connectome
from bayesimg.arrays import Integers
from bayesimg.errors import InputError
from bayesimg.io.atlas import read_region_names
from bayesimg.io.images import Image
from bayesimg.io.output_collection import OutputCollection
from bayesimg.io.tables import format_table
from bayesimg.logs import get_logger
from bayesimg.report.contents import ReportTable, SummaryRow

log = get_logger(__name__)

_MATRIX_NAMES = ("counts", "counts_se", "normalised", "lengths")
_ROW_HEADING = "region"
_MAX_TABLE_ROWS = 20


@dataclass(frozen=True, eq=False)
class LabelImage:
    """An image of labels that has the name of its file in messages."""

    image: Image

    @property
    def label(self) -> str:
        """Its name in messages."""
        return self.image.label

    def __array__(self, *_: Any, **__: Any) -> Integers:
        return self.image.read_labels()


def read_connectome_names(path: str) -> dict[int, str]:
    """Read the regions' names, which head the matrices' columns."""
    names_by_label = read_region_names(path, "`label_names`")
    if _ROW_HEADING in names_by_label.values():
        raise InputError(f"`label_names`: {path}: the name {_ROW_HEADING} is reserved")
    return names_by_label


def list_connectome_files(prefix: str) -> list[str]:
    """Return the file of each matrix."""
    return [f"{prefix}connectome_{name}.tsv" for name in _MATRIX_NAMES]


def add_connectome(
    outputs: OutputCollection, connectome: Connectome, names_by_label: dict[int, str] | None
) -> dict[str, Any]:
    """Add the labelled matrices, and return them with the regions' "labels" and "names"."""
    labels = connectome.labels.tolist()
    names = [names_by_label[label] if names_by_label else str(label) for label in labels]
    for name, file_name in zip(_MATRIX_NAMES, list_connectome_files(outputs.prefix), strict=True):
        columns = dict(zip(names, getattr(connectome, name).tolist(), strict=True))
        outputs.add_text(file_name, format_table({_ROW_HEADING: names} | columns))
    if isolated := np.flatnonzero(~connectome.counts.any(axis=0)).tolist():
        log.warning(
            "%d of %d regions, such as %s, have no connection: check that the seeds and the brain "
            "mask reach them",
            *(len(isolated), len(names), names[isolated[0]]),
        )
    return vars(connectome) | {"names": names}


def summarise_connectome(
    connectome: Connectome, names: list[str], streamline_count: int
) -> tuple[list[SummaryRow], ReportTable]:
    """Return the report's summary rows, and its table of the strongest connections."""
    rows, columns = np.nonzero(np.triu(connectome.counts))
    counts, pair_count = connectome.counts[rows, columns], len(names) * (len(names) - 1) // 2
    connected_count = int(np.count_nonzero(connectome.counts.any(axis=0)))
    findings = [
        SummaryRow(
            "Streamlines that join two regions",
            f"{counts.sum():,} ({counts.sum() / streamline_count:.1%})",
        ),
        SummaryRow("Pairs of regions with a streamline", f"{len(counts):,} of {pair_count:,}"),
        SummaryRow(
            "Regions with a connection",
            f"{connected_count} of {len(names)}",
            "all",
            connected_count == len(names),
            "check the seeds, the brain mask and the alignment of the parcellation",
        ),
    ]
    strongest = np.argsort(-counts, kind="stable")[:_MAX_TABLE_ROWS]
    edges = rows[strongest], columns[strongest]
    table = {
        "Region": np.take(names, edges[0]),
        "Other region": np.take(names, edges[1]),
        "Streamlines": connectome.counts[edges],
        "Standard error": connectome.counts_se[edges],
        "Mean length, mm": connectome.lengths[edges],
    }
    return findings, ReportTable.from_columns("The strongest connections", table)
