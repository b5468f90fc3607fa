"""The page of each subject, of the group and of the study, from the steps' records."""

import base64
import functools
from collections import defaultdict
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

import bayesimg
from bayesimg.analyses.tissue_confounds import MAX_MODIFIED_Z, compute_modified_z
from bayesimg.io.tables import format_table
from bayesimg.pipelines.files import format_json, read_record, write_if_changed
from bayesimg.pipelines.graph import WORK_DIRECTORY, Graph

STUDY_PAGE_NAME, STATUS_NAME = "index.html", "status.json"
_MIN_OUTLIER_SAMPLE = 5


@functools.cache
def _load_template() -> Any:
    import jinja2

    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    return environment.from_string(
        resources.files(__package__).joinpath("page.html").read_text("utf-8")
    )


def _write_page(path: Path, **contents: Any) -> None:
    defaults: dict[str, Any] = {
        "errors": [],
        "warnings": [],
        "steps": [],
        "links": [],
        "tables": [],
    }
    page = _load_template().render(defaults | contents, version=bayesimg.__version__)
    write_if_changed(path, page)


def write_status(graph: Graph, status: Mapping[str, Any]) -> None:
    """Write the page of a subject or of the group, and the `status` that the study's page reads."""
    records, steps = graph.read_records(), []
    for name, record in records.items():
        figures = [
            (title, base64.b64encode(path.read_bytes()).decode())
            for file_name, title in record["figures"].items()
            if (path := graph.directory / name / file_name).is_file()
        ]
        links = [path for path in record["exports"] if path.endswith((".html", "clusters.tsv"))]
        if figures or record["warnings"] or record["notes"] or record["measures"] or links:
            steps.append({**record, "name": name, "figures": figures, "links": links})
    page = graph.output_directory / f"{graph.name}.html"
    _write_page(
        page, title=graph.name, steps=steps, errors=status["errors"], warnings=status["warnings"]
    )
    summary = {
        "measures": {name: record["measures"] for name, record in records.items()},
        "warning_count": len(status["warnings"])
        + sum(len(r["warnings"]) for r in records.values()),
    }
    write_if_changed(graph.directory / STATUS_NAME, format_json({**status, **summary}))


def _split_step_name(name: str) -> tuple[str, str]:
    """Return the entities of a step's scan, and its kind of image, such as bold."""
    entities, _, operation = name.rpartition("_")
    return entities, operation.partition("-")[0]


def build_quality_tables(statuses: Mapping[str, Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Return a table for each kind of image. A cell is a value and whether it is an outlier."""
    values: dict[str, dict[tuple[str, str], dict[str, float]]] = defaultdict(
        lambda: defaultdict(dict)
    )
    for subject, status in statuses.items():
        for name, measures in status["measures"].items():
            entities, kind = _split_step_name(name)
            if measures:
                values[kind][subject, entities] |= measures
    tables = []
    for kind, rows in values.items():
        headings = [*dict.fromkeys(name for row in rows.values() for name in row)]
        matrix = np.array([[row.get(name, np.nan) for name in headings] for row in rows.values()])
        is_outlier = np.zeros(matrix.shape, bool)
        for column, flags in zip(matrix.T, is_outlier.T, strict=True):
            if (is_known := np.isfinite(column)).sum() >= _MIN_OUTLIER_SAMPLE:
                flags[is_known] = np.abs(compute_modified_z(column[is_known])) > MAX_MODIFIED_Z
        cells = (
            [*zip(*pair, strict=True)]
            for pair in zip(matrix.tolist(), is_outlier.tolist(), strict=True)
        )
        tables.append(
            {"kind": kind, "headings": headings, "rows": [*zip(rows, cells, strict=True)]}
        )
    return tables


def write_study_page(output_directory: Path) -> Path:
    """Write the page and the quality table of every subject so far, and return the page's path."""
    paths = sorted((output_directory / WORK_DIRECTORY).glob(f"*/{STATUS_NAME}"))
    statuses = {path.parent.name: status for path in paths if (status := read_record(path))}
    tables = build_quality_tables(statuses)
    rows = [
        (subject, table["kind"], entities or "n/a", heading, value, str(is_outlier).lower())
        for table in tables
        for (subject, entities), cells in table["rows"]
        for heading, (value, is_outlier) in zip(table["headings"], cells, strict=True)
    ]
    names = ("participant_id", "image", "entities", "measure", "value", "is_outlier")
    columns = {name: [row[index] for row in rows] for index, name in enumerate(names)}
    write_if_changed(output_directory / "quality.tsv", format_table(columns))
    errors = [f"{name}: {error}" for name, each in statuses.items() for error in each["errors"]]
    links = [(name, bool(each["errors"]), each["warning_count"]) for name, each in statuses.items()]
    path = output_directory / STUDY_PAGE_NAME
    _write_page(path, title="The study", errors=errors, links=links, tables=tables)
    return path
