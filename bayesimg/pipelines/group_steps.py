"""The group steps: tables, mixed effects with family-wise correction, and TBSS."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bayesimg.geometry.resampling import resample_image
from bayesimg.io.images import open_image
from bayesimg.io.surface_images import accept_surface_data
from bayesimg.io.tables import format_table, read_table
from bayesimg.io.template import open_template
from bayesimg.pipelines.context import StepContext, read_volume

ALPHA = 0.05
# A warning is issued if the common mask is a smaller fraction of the median subject's.
_MIN_COMMON_FRACTION = 0.8


def join_tables(context: StepContext, tables: Sequence[Path], subjects: Sequence[str]) -> None:
    """Write the subjects' tables as one, with the first column participant_id."""
    columns: dict[str, list[str]] = defaultdict(list)
    for subject, path in zip(subjects, tables, strict=True):
        table = read_table(path, "a subject's table")
        columns["participant_id"] += [subject] * len(table)
        for name in (each for each in table.column_names if each != "participant_id"):
            columns[name] += table.get_strings(name)
    context.save_text("table.tsv", format_table(columns))


def _save_common_mask(context: StepContext, masks: Sequence[Path], subjects: Sequence[str]) -> Path:
    first = open_image(masks[0], f"the mask of {subjects[0]}")
    common, sizes = np.ones(first.grid.shape, bool), []
    for subject, path in zip(subjects, masks, strict=True):
        mask = open_image(path, f"the mask of {subject}", first).read_volume() > 0.5
        common &= mask
        sizes.append(mask.sum())
    if common.sum() < _MIN_COMMON_FRACTION * np.median(sizes):
        context.add_warning(
            f"the subjects' masks share {common.sum()} voxels, where the median subject has "
            f"{np.median(sizes):.0f} and {subjects[int(np.argmin(sizes))]} has {min(sizes)}"
        )
    return context.save_array("common_mask.nii.gz", common, first.grid)


def _average_repeats(
    context: StepContext, images: Sequence[Path], subjects: Sequence[str]
) -> list[Path]:
    """Return one image for each subject, which is the mean of any repeated series."""
    paths_by_subject = defaultdict(list)
    for subject, path in zip(subjects, images, strict=True):
        paths_by_subject[subject].append(path)
    averages = []
    for subject, paths in paths_by_subject.items():
        if len(paths) > 1:
            volumes, grids = zip(*map(read_volume, paths), strict=True)
            paths = [context.save_array(f"{subject}.nii.gz", np.mean(volumes, axis=0), grids[0])]
        averages.append(paths[0])
    return averages


def _save_thresholded(
    context: StepContext, test: str, title: str, statistic: Any, confidence: Any, extension: str
) -> None:
    """Write the `statistic` where `confidence`, 1 - p after correction, is significant."""
    with accept_surface_data(None, None):
        z, grid = read_volume(statistic)
        thresholded = np.where(read_volume(confidence)[0] > 1 - ALPHA, z, 0).astype(np.float32)
    context.save_array(f"thresholded_{test}{extension}", thresholded, grid)
    count = np.count_nonzero(thresholded)
    context.add_note(f"{title}: {count} voxels or vertices at a family-wise p < {ALPHA}")
    if count and not grid.brain_models:
        template = open_template("wm_2mm")
        white = resample_image(template.read_volume(), template.grid, grid, jobs=context.jobs)
        context.add_slices(
            f"{title}, thresholded, with the template's white matter",
            thresholded,
            grid,
            edges=white,
            colours="RdBu_r",
            signed=True,
        )


def fit_group_model(
    context: StepContext,
    images: Mapping[str, Sequence[Path]],
    masks: Sequence[Path],
    subjects: Sequence[str],
    design: Mapping[str, str],
    tests: Mapping[str, str],
    extension: str,
    **options: Any,
) -> None:
    """Fit the group model within the subjects' common mask, and threshold its `tests`."""
    mask = _save_common_mask(context, masks, subjects) if masks else None
    if "varcope" not in images:
        images = {"cope": _average_repeats(context, images["cope"], subjects)}
    result = context.run_workflow(
        "group",
        **images,
        **{name: context.save_text(f"{name}.txt", text) for name, text in design.items()},
        mask=mask,
        two_sided=bool(tests),
        report=bool(tests),
        output_directory=context.directory,
        **options,
    )
    context.add_note(f"Subjects: {', '.join(dict.fromkeys(subjects))}")
    for test, title in tests.items():
        has_clusters = f"clustere_corrp_{test}" in result.maps
        confidence = result.maps[f"{'clustere' if has_clusters else 'vox'}_corrp_{test}"]
        statistic = result.maps[f"shuffled_z_{test}"]
        _save_thresholded(context, test, title, statistic, confidence, extension)
    if not tests:
        context.add_slices("The mean", *read_volume(result.maps["cope1"]), colours="viridis")


def build_skeleton(
    context: StepContext,
    maps: Mapping[str, Sequence[Path]],
    subjects: Sequence[str],
    resolution: float,
) -> None:
    """Write the subjects' native `maps` on the skeleton of their FA template."""
    measures = [name for name in maps if name != "FA"]
    result = context.run_workflow(
        "tbss",
        maps["FA"],
        measures=measures,
        resolution=resolution,
        output_directory=context.directory,
    )
    columns = {name: result.values[name] for name in ("correlation", "coverage", "outlier")}
    context.save_text("participants.tsv", format_table({"participant_id": subjects} | columns))
    context.add_note(f"Subjects: {', '.join(subjects)}")
    mean, grid = read_volume(result.maps["stats/mean_FA"])
    skeleton = read_volume(result.maps["stats/mean_FA_skeleton_mask"])[0]
    context.add_slices("The mean FA, with its skeleton", mean, grid, outline=skeleton)


def permute_skeleton(
    context: StepContext,
    data: Path,
    mask: Path,
    design: Mapping[str, str],
    tests: Mapping[str, str],
    permutations: int,
) -> None:
    """Test a measure on the skeleton by TFCE, and threshold it."""
    result = context.run_workflow(
        "permute",
        data,
        mask=mask,
        design=context.save_text("design.mat", design["designfile"]),
        t_contrasts=context.save_text("design.con", design["tcontrastsfile"]),
        tfce_2d=True,
        two_sided=True,
        permutations=permutations,
        atlas="cerebra",
        output_directory=context.directory,
    )
    for test, title in tests.items():
        statistic, confidence = result.maps[test], result.maps[f"tfce_corrp_{test}"]
        _save_thresholded(context, test, title, statistic, confidence, ".nii.gz")
