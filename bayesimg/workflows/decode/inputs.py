"""Read the target variable, the runs' labels and their confounds."""

import itertools
from collections.abc import Sequence

import numpy as np

from bayesimg.analyses.decode import Experiment, build_class_experiments
from bayesimg.arrays import Floats, Integers
from bayesimg.errors import InputError
from bayesimg.io.confounds import read_confounds
from bayesimg.io.events import read_events
from bayesimg.io.images import Image
from bayesimg.io.tables import MISSING_LABELS, format_truncated_list
from bayesimg.io.targets import find_target_column, get_run_labels, read_target_table
from bayesimg.io.timing import RunTiming, read_timing, resolve_high_pass
from bayesimg.logs import get_logger
from bayesimg.models.drift import build_cosine_drift
from bayesimg.models.hrf_basis import build_canonical_basis
from bayesimg.models.stimulus import Condition
from bayesimg.workflows.context import RunContext
from bayesimg.workflows.decode.arguments import DecodeArguments

log = get_logger(__name__)


def _pair_with_row_counts(
    paths: Sequence[str], label: str, volume_counts: list[int]
) -> list[tuple[str, int]]:
    """Pair each file with the number of volumes that it must cover: one image's, or all."""
    if len(paths) not in (1, len(volume_counts)):
        raise InputError(
            f"{label}: expected one file, or one for each of the {len(volume_counts)} images; "
            f"found {len(paths)}"
        )
    row_counts = [sum(volume_counts)] if len(paths) == 1 else volume_counts
    return list(zip(paths, row_counts, strict=True))


def _parse_classes(classes: str, labels: Sequence[str], min_count: int) -> list[str]:
    """Return the classes' case-folded names."""
    names = [name.strip().casefold() for name in classes.split(",")]
    if not min_count <= len(set(names)) == len(names):
        raise InputError(
            f"`classes`: expected two or more different names, as A,B; found {classes}"
        )
    if missing := [name for name in names if name not in map(str.casefold, labels)]:
        raise InputError(
            f"`classes`: {missing[0]} is not among {format_truncated_list(sorted(set(labels)), 30)}"
        )
    return names


def _read_target(
    arguments: DecodeArguments, run: RunContext, volume_counts: list[int]
) -> tuple[dict[str, Floats], list[str]]:
    """Return the numeric target or each class's indicator, and each volume's run in its image."""
    columns, run_labels = [], []
    for path, row_count in _pair_with_row_counts(arguments.target, "`target`", volume_counts):
        table = read_target_table(path, "`target`", row_count)
        columns.append((table, arguments.target_column or find_target_column(table)))
        run_labels += get_run_labels(table)
    if not arguments.classes and all(table.is_numeric(column) for table, column in columns):
        values = [table.get_numbers(column, allow_missing=True) for table, column in columns]
        return {"target": np.concatenate(values)}, run_labels
    cells = [cell.casefold() for table, column in columns for cell in table.get_strings(column)]
    labels = sorted(set(cells) - MISSING_LABELS)
    if arguments.classes:
        names = _parse_classes(arguments.classes, labels, 2)
    elif len(labels) == 2:
        names = labels
    else:
        raise InputError(
            f"{table.label}: select two or more of its labels with `classes`; it has "
            f"{format_truncated_list(labels, 30)}"
        )
    counts = " and ".join(str(cells.count(name)) for name in names)
    coding = "coded 1 and -1, " * (len(names) == 2)
    run.record_constant("classes", names, f"{coding}in {counts} volumes")
    is_selected = np.isin(cells, names)
    return {
        name: np.where(is_selected, np.equal(cells, name), np.nan) for name in names
    }, run_labels


def _convolve_events(arguments: DecodeArguments, timings: Sequence[RunTiming]) -> dict[str, Floats]:
    """Return the canonical response to each class."""
    if len(arguments.events) != len(timings):
        raise InputError(
            f"`events`: expected a file for each of the {len(timings)} images, found "
            f"{len(arguments.events)}"
        )
    column = arguments.condition_column
    runs = [
        read_events(path, "`events`", timing.duration, tr=timing.tr, condition_column=column)
        for path, timing in zip(arguments.events, timings, strict=True)
    ]
    names = [condition.name for conditions in runs for condition in conditions]
    basis = build_canonical_basis()

    def convolve_class(name: str, conditions: Sequence[Condition], timing: RunTiming) -> Floats:
        matches = (each for each in conditions if each.name.casefold() == name)
        responses = (basis.build_regressors(each, timing.times)[:, 0] for each in matches)
        return sum(responses, np.zeros(timing.volume_count))

    return {
        name: np.concatenate(
            [convolve_class(name, *pair) for pair in zip(runs, timings, strict=True)]
        )
        for name in _parse_classes(str(arguments.classes), names, 1)
    }


def _concatenate_padded_matrices(blocks: Sequence[Floats]) -> Floats:
    """Concatenate runs' regressors. Coefficients are per run, so the columns need not match."""
    width = max(block.shape[1] for block in blocks)
    return np.concatenate([np.pad(each, [(0, 0), (0, width - each.shape[1])]) for each in blocks])


def _build_drift(run_indices: Integers, trs: Floats, high_pass: float) -> Floats:
    bounds = itertools.pairwise(np.flatnonzero(np.diff(run_indices, prepend=-1, append=-1)))
    return _concatenate_padded_matrices(
        [build_cosine_drift(int(end - start), trs[start], high_pass) for start, end in bounds]
    )


def read_experiments(
    arguments: DecodeArguments, run: RunContext, images: Sequence[Image]
) -> dict[str, Experiment]:
    """Read and check the tables. Return one experiment, or one for each of 3 or more classes."""
    high_pass, high_pass_source = resolve_high_pass(arguments.high_pass)
    volume_counts, timings = [image.volume_count for image in images], []
    try:
        if high_pass or arguments.events:
            # Drift does not depend on the time within a volume.
            fraction = arguments.slice_time_ref if arguments.events else 0
            timings = [read_timing(image, arguments.tr, fraction) for image in images]
            run.record_constant("tr", [timing.tr for timing in timings], timings[0].tr_source)
    except InputError as error:
        needs_tr = arguments.events or arguments.high_pass or arguments.tr is not None
        if needs_tr or not arguments.confounds:
            raise
        log.warning("%s; without it, only `confounds` can model drift", error)
        high_pass = 0.0
    run.record_constant("high_pass", high_pass, high_pass_source)
    if arguments.events:
        responses, run_labels = _convolve_events(arguments, timings), ["1"] * sum(volume_counts)
    else:
        responses, run_labels = _read_target(arguments, run, volume_counts)
    image_indices = np.repeat(np.arange(len(images)), volume_counts).tolist()
    keys = list(zip(image_indices, run_labels, strict=True))
    indices_by_key = {key: index for index, key in enumerate(dict.fromkeys(keys))}
    run_indices = np.array([indices_by_key[key] for key in keys])
    if np.count_nonzero(np.diff(run_indices)) >= len(indices_by_key):
        raise InputError(
            "`target`: expected consecutive volumes for each run, in acquisition order; found "
            "interleaved runs"
        )

    nuisance: list[Floats] = [np.empty((len(run_indices), 0))]
    if high_pass:
        trs = np.repeat([timing.tr for timing in timings], volume_counts)
        nuisance.append(_build_drift(run_indices, trs, high_pass))
    if arguments.confounds:
        files = _pair_with_row_counts(arguments.confounds, "`confounds`", volume_counts)
        blocks = [
            read_confounds(path, "`confounds`", row_count, arguments.confound_columns)[1]
            for path, row_count in files
        ]
        nuisance.append(_concatenate_padded_matrices(blocks))
    columns, confounds = np.column_stack(list(responses.values())), np.hstack(nuisance)
    if len(responses) > 2:
        experiments = build_class_experiments(columns, confounds, run_indices)
        return dict(zip(responses, experiments, strict=True))
    return {"target": Experiment.of(columns @ [1, -1][: len(responses)], confounds, run_indices)}
