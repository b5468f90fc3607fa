"""The output files and report panels of `run_bms`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bayesimg.analyses.bms import ModelComparison
from bayesimg.arrays import Integers
from bayesimg.geometry.grid import Grid
from bayesimg.geometry.voxels import Voxels
from bayesimg.io.output_collection import OutputCollection
from bayesimg.report.contents import MapPanel, ReportTable

TableColumns = dict[str, Sequence[Any]]

_MODEL_FIELDS = (
    "alpha",
    "expected_probability",
    "exceedance",
    "protected_exceedance",
    "fixed_probability",
    "log_bayes_factor",
)
_RESULT_FIELDS = (*_MODEL_FIELDS, "bayes_omnibus_risk")
MAP_NAMES = (*_RESULT_FIELDS, "winner")
_MAX_PANEL_COUNT = 12


def build_json_summary(
    result: ModelComparison, names: Sequence[str], threshold: float
) -> dict[str, Any]:
    """Return one comparison for bms.json."""
    return {
        "models": names,
        **{name: getattr(result, name).tolist() for name in (*_RESULT_FIELDS, "attributions")},
        "winner": [None, *names][result.select_winner(threshold)],
    }


def build_model_columns(result: ModelComparison, names: Sequence[str], kind: str) -> TableColumns:
    """Return a row for each model of one comparison."""
    return {kind: names, **{name: getattr(result, name).tolist() for name in _MODEL_FIELDS}}


def build_region_columns(
    result: ModelComparison,
    regions: Integers,
    voxel_counts: Integers,
    names: Sequence[str],
    kind: str,
) -> TableColumns:
    """Return a row for each model in each region."""

    def broadcast_to_rows(array: Any) -> list[Any]:
        return np.broadcast_to(array, result.alpha.shape).T.ravel().tolist()

    return {
        "region": broadcast_to_rows(regions),
        "voxels": broadcast_to_rows(voxel_counts),
        "subjects": broadcast_to_rows(result.subjects.astype(int)),
        kind: [*names] * len(regions),
        **{name: broadcast_to_rows(getattr(result, name)) for name in _RESULT_FIELDS},
    }


def build_winner_columns(winner: Integers, names: Sequence[str], kind: str) -> TableColumns:
    """Return each model's number in the winner map, and its voxel count."""
    return {
        "number": range(1, len(names) + 1),
        kind: names,
        "voxels_won": np.bincount(winner, minlength=len(names) + 1)[1:].tolist(),
    }


def format_aligned_table(table: ReportTable) -> str:
    """Return a table as lines of text."""
    cells = [table.headings, *([str(cell) for cell in row] for row in table.rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in cells)


def add_maps(
    outputs: OutputCollection,
    prefix: str,
    result: ModelComparison,
    winner: Integers,
    voxels: Voxels,
    grid: Grid,
) -> None:
    """Add a comparison's images, with a volume per model."""
    for name in _RESULT_FIELDS:
        outputs.add_rows(prefix + name, np.atleast_2d(getattr(result, name)), voxels, grid)
    outputs.add_image(f"{prefix}winner", voxels.scatter(winner.astype(np.int32)), grid)


def build_map_panels(
    prefix: str, names: Sequence[str], winner: Integers, criterion: str
) -> list[MapPanel]:
    """Return the report panels of the models that win the most voxels."""
    win_counts = np.bincount(winner, minlength=len(names) + 1)[1:]
    return [
        MapPanel(
            prefix + criterion,
            f"{criterion.replace('_', ' ').capitalize()} of {names[model]}",
            "probability",
            top=1.0,
            volume=model,
        )
        for model in sorted(np.argsort(-win_counts, kind="stable")[:_MAX_PANEL_COUNT].tolist())
    ]
