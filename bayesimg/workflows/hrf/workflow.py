"""`run_hrf`: read the runs and their events, estimate the responses, and collect the outputs."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import asdict, replace

import numpy as np

from bayesimg.analyses.hrf import (
    CURVE_TIMES,
    HrfFit,
    Settings,
    check_conditions,
    estimate_responses,
)
from bayesimg.analyses.run_design import RunDesign, concatenate_designs, stack_diagonally
from bayesimg.analyses.scaling import equalise_run_gains
from bayesimg.analyses.time_series import STRONG_LOG_BAYES_FACTOR, build_nuisance_regressors
from bayesimg.arrays import Floats, Integers
from bayesimg.engine.timeseries.grouped_linear import CAUCHY_PRIOR_SCALE
from bayesimg.errors import InputError
from bayesimg.geometry.domain import Domain
from bayesimg.geometry.voxels import find_valid_voxels
from bayesimg.io.events import read_events
from bayesimg.io.images import Image, open_image
from bayesimg.io.output_directory import OutputLayout
from bayesimg.io.timing import RunTiming, read_timing
from bayesimg.logs import get_logger
from bayesimg.models.stimulus import Condition
from bayesimg.report.contents import (
    MapPanel,
    Plot,
    PlotSeries,
    ReportContents,
    ReportSection,
    SummaryRow,
)
from bayesimg.workflows.arguments import ImageSource
from bayesimg.workflows.context import RunContext
from bayesimg.workflows.definition import define_workflow
from bayesimg.workflows.fmri_arguments import SingleRunArguments
from bayesimg.workflows.functional_runs import (
    SeriesReader,
    check_is_series,
    collect_maps,
    open_runs,
)
from bayesimg.workflows.hrf.arguments import HrfArguments
from bayesimg.workflows.result import WorkflowResult

log = get_logger(__name__)

_MAX_NAME_BYTES = 100
_MAX_PLOTTED_CONDITIONS = 12


def _sanitise_names(conditions: Sequence[Condition]) -> list[Condition]:
    """Rename the conditions so that their names are valid in a file name on any file system."""
    renamed: dict[str, Condition] = {}
    for condition in conditions:
        encoded = re.sub(r"[^\w+-]", "_", condition.name).encode()
        name = encoded[:_MAX_NAME_BYTES].decode(errors="ignore")
        if name.lower() in renamed:
            raise InputError(
                f"`events`: the conditions {renamed[name.lower()].name} and {condition.name} would "
                "share their files' names: rename one"
            )
        if name != condition.name:
            log.info("the condition %s is named %s in the outputs", condition.name, name)
        renamed[name.lower()] = replace(condition, name=name)
    return list(renamed.values())


def _read_conditions(arguments: HrfArguments, path: str, timing: RunTiming) -> list[Condition]:
    conditions = read_events(
        path,
        "`events`",
        timing.duration,
        tr=timing.tr,
        condition_column=arguments.condition_column,
        merge=arguments.merge,
    )
    if not arguments.merge:
        return conditions
    columns = np.hstack([[each.onsets, each.durations, each.amplitudes] for each in conditions])
    return [Condition("all", *columns)]


def _read_timings(
    arguments: HrfArguments, run: RunContext, images: Sequence[Image]
) -> list[RunTiming]:
    timings = [read_timing(image, arguments.tr, arguments.slice_time_ref) for image in images]
    first = timings[0]
    for image, timing in zip(images, timings, strict=True):
        if not np.isclose(timing.tr, first.tr, rtol=1e-5):
            raise InputError(
                f"{image.label}: expected the first run's TR of {first.tr:g} s, found {timing.tr:g}"
            )
    starts = [timing.start for timing in timings]
    run.record_constant("tr", first.tr, first.tr_source)
    run.record_constant(
        "first_volume_time", starts if starts[1:] else first.start, first.start_source
    )
    return timings


def _read_series(
    readers: Sequence[SeriesReader], images: Sequence[Image], run_rows: Sequence[slice]
) -> tuple[Domain, Floats]:
    """Concatenate the runs at one gain. A voxel that is invalid in any run is set to 0."""
    voxels, first = readers[0].read_series(images[0])
    if len(images) == 1:
        return voxels, first
    series = np.empty((run_rows[-1].stop, len(voxels)), first.dtype)
    series[run_rows[0]] = first
    for reader, image, rows in zip(readers[1:], images[1:], run_rows[1:], strict=True):
        series[rows] = image.read_series(voxels)
        reader.preprocess_series(series[rows], image.label)
    is_valid = np.all([find_valid_voxels(series[rows]) for rows in run_rows], axis=0)
    series[:, ~is_valid] = 0
    if is_valid.any():
        digests = [hashlib.sha256(series[rows].data).digest() for rows in run_rows]
        for index, digest in enumerate(digests):
            if (first_index := digests.index(digest)) < index:
                raise InputError(
                    f"`data`: runs {first_index + 1} and {index + 1} have the same data"
                )
        equalise_run_gains(series, [np.arange(len(series))[rows] for rows in run_rows], is_valid)
    return voxels, series


def _read_parcels(source: ImageSource, reference_image: Image) -> Integers:
    image = open_image(source, "`parcels`", reference_image)
    if not ((labels := image.read_labels()) > 0).any():
        raise InputError(f"{image.label}: expected integer labels above 0, found none")
    return labels


def _plot_responses(fit: HrfFit, name: str) -> list[Plot]:
    """Plot the voxels at the 100th, 99th and 90th percentiles of the height's z."""
    height, (mean, sd) = fit.estimates[f"height_{name}"], fit.estimates[f"response_{name}"]
    order = np.argsort(-height.mean / height.sd)
    plots = []
    for rank in sorted({0, len(order) // 100, len(order) // 10}):
        curve, half_width = mean[:, order[rank]], 1.96 * sd[:, order[rank]]
        band = np.r_[curve + half_width, (curve - half_width)[::-1]]
        lines = [
            PlotSeries.from_arrays(CURVE_TIMES, curve, "mean"),
            PlotSeries.from_arrays(np.r_[CURVE_TIMES, CURVE_TIMES[::-1]], band, "95% band", "band"),
        ]
        position = fit.voxels.get_voxel_coordinates(order[rank])
        title = f"Voxel {position}, rank {rank + 1}, with its 95% band"
        plots.append(Plot(title, "seconds after an impulse", "signal", lines))
    return plots


def _build_report(fit: HrfFit, names: list[str], model: str) -> ReportContents:
    responsive_count = np.sum(fit.values["log_bayes_factor"] > STRONG_LOG_BAYES_FACTOR)
    summary = [SummaryRow("Responsive voxels (Bayes factor > 20)", f"{responsive_count:,}")]
    sections = []
    for name in names[:_MAX_PLOTTED_CONDITIONS]:
        height = fit.estimates[f"height_{name}"]
        if (is_active := height.mean > 4 * height.sd).any():
            time = np.median(fit.estimates[f"time_to_peak_{name}"].mean[is_active])
            summary.append(SummaryRow(f"{name}: median time to peak (z > 4)", f"{time:.1f} s"))
        maps = [
            MapPanel(f"mean_height_{name}", "Height", "signal", "RdBu_r", signed=True),
            MapPanel(f"mean_time_to_peak_{name}", "Time to peak", "s"),
            MapPanel(f"std_time_to_peak_{name}", "Time to peak: posterior SD", "s", "magma"),
        ]
        sections.append(ReportSection(name, maps, _plot_responses(fit, name)))
    evidence_title = "Log Bayes factor against no response"
    return ReportContents(
        f"Haemodynamic responses: {model}",
        "status",
        [MapPanel("log_bayes_factor", evidence_title, "nats", from_zero=True)],
        [],
        [MapPanel("noise_ar1", "AR(1) coefficient of the noise", "", "magma")],
        summary,
        sections=sections,
    )


@define_workflow(HrfArguments, OutputLayout("hrf"))
def run_hrf(arguments: HrfArguments, run: RunContext) -> WorkflowResult:
    """Estimate each voxel's response to each condition: its height, time to peak and curve.

    Returns
    -------
    WorkflowResult
        The maps "mean_height_NAME", "mean_time_to_peak_NAME" and "mean_response_NAME" for each
        condition, the same with "std_", "log_evidence" and "log_bayes_factor". Its `values` are
        the names of the "conditions", and the "response_times" of the curves in seconds.
    """
    images = open_runs(arguments.data)
    for image in images:
        check_is_series(image)
    timings, readers, designs = _read_timings(arguments, run, images), [], []
    run.record_constant("response_times", CURVE_TIMES, "seconds after an impulse")
    run.record_constant("prior_half_width", CAUCHY_PRIOR_SCALE, "the model, in noise SDs")
    for index, timing in enumerate(timings):
        conditions = _read_conditions(arguments, arguments.events[index], timing)
        run_arguments = SingleRunArguments(
            high_pass=arguments.high_pass,
            confound_columns=arguments.confound_columns,
            confounds=arguments.confounds[index] if arguments.confounds else None,
        )
        reader = SeriesReader.from_arguments(
            run_arguments, run, timing.volume_count, arguments.mask, arguments.scale
        )
        nuisance = build_nuisance_regressors(
            timing.volume_count, timing.tr, reader.high_pass, reader.confounds
        )
        readers.append(reader)
        designs.append(RunDesign(conditions, timing.times, [nuisance]))
    image, timing = images[0], timings[0]
    design = concatenate_designs(designs, timing.tr)
    design = replace(design, conditions=_sanitise_names(design.conditions))
    names = [condition.name for condition in design.conditions]
    check_conditions(design.conditions, design.times, design.nuisance)
    parcels = None if arguments.parcels is None else _read_parcels(arguments.parcels, image)
    voxels, series = _read_series(readers, images, design.run_rows)
    reader = replace(reader, confounds=stack_diagonally([each.confounds for each in readers]))
    run.outputs.check_names(["status", "log_evidence", *(f"mean_height_{name}" for name in names)])

    settings = Settings(timing.tr, arguments.model, timing.start, reader.high_pass, arguments.seed)
    labels = None if parcels is None else voxels.gather(parcels)
    fit = estimate_responses(series, voxels, design, settings, labels, run.runner)

    grid = replace(image.grid, header=image.grid.header.copy())
    grid.header["pixdim"][4] = CURVE_TIMES[1]
    grid.header["xyzt_units"] = grid.header["xyzt_units"] & 7 | 8  # time is in seconds
    for name, values in collect_maps(fit).items():
        has_units = name.partition("_")[2].startswith(("height_", "response_"))
        map_grid = reader.add_units(grid) if has_units else grid
        run.outputs.add_rows(name, np.atleast_2d(values), fit.voxels, map_grid)
    run.outputs.add_image("status", fit.get_status_map(), grid)
    return run.finish(
        _build_report(fit, names, arguments.model),
        values={"conditions": names, "response_times": CURVE_TIMES.copy()},
        settings=asdict(settings),
        conditions=names,
        **reader.build_provenance(fit, series),
    )
