"""`run_prf`: read a run and its stimulus, fit receptive fields, and collect the outputs."""

from dataclasses import asdict
from pathlib import Path

import numpy as np

from bayesimg.analyses.prf import Settings, fit_fields, validate_apertures
from bayesimg.arrays import Floats
from bayesimg.errors import InputError
from bayesimg.geometry.voxels import Voxels
from bayesimg.io.images import open_image
from bayesimg.io.movies import has_table_suffix, read_movie, read_series_table
from bayesimg.io.output_directory import OutputLayout
from bayesimg.io.tables import format_table
from bayesimg.io.timing import RunTiming, read_sidecar_timing, read_timing
from bayesimg.workflows.context import RunContext
from bayesimg.workflows.definition import define_workflow
from bayesimg.workflows.functional_runs import SeriesReader, check_is_series, collect_maps
from bayesimg.workflows.prf.arguments import PrfArguments
from bayesimg.workflows.prf.report import build_report
from bayesimg.workflows.result import WorkflowResult

_TABLE_NAME = "fields.tsv"


def _read_apertures(arguments: PrfArguments, volume_count: int) -> Floats:
    source = arguments.apertures
    array = read_movie(source, "`apertures`")
    try:
        movie = validate_apertures(array, volume_count)
    except InputError as error:
        name = source if isinstance(source, str) else "in memory"
        raise InputError(f"`apertures` ({name}): {error}") from error
    return movie[:, :: -1 if arguments.flip_x else 1, :: -1 if arguments.flip_y else 1]


def _read_table(arguments: PrfArguments, path: str) -> tuple[Floats, RunTiming]:
    if arguments.mask is not None:
        raise InputError(f"`mask` needs an image, but `data` is the table {path}")
    series = read_series_table(path, "`data`")
    stem = Path(path.removesuffix(".gz")).with_suffix("")
    return series, read_sidecar_timing(
        stem, f"`data`: {path}", len(series), arguments.tr, arguments.slice_time_ref
    )


@define_workflow(PrfArguments, OutputLayout("prf"))
def run_prf(arguments: PrfArguments, run: RunContext) -> WorkflowResult:
    """Fit a receptive field in every voxel, with its uncertainty and its evidence.

    Returns
    -------
    WorkflowResult
        The maps "mean_NAME" and "std_NAME" for x, y, size, height, eccentricity and polar_angle,
        "variance_explained", "log_evidence" and "log_bayes_factor". If `data` is a table there are
        no maps, and `values` holds the columns of fields.tsv under the same names.
    """
    data, image = arguments.data, None
    if isinstance(data, str) and has_table_suffix(data):
        series, timing = _read_table(arguments, data)
    else:
        check_is_series(image := open_image(data, "`data`"))
        timing = read_timing(image, arguments.tr, arguments.slice_time_ref)
    tr = run.record_constant("tr", timing.tr, timing.tr_source)
    movie = _read_apertures(arguments, timing.volume_count)
    reader = SeriesReader.from_arguments(
        arguments, run, timing.volume_count, arguments.mask, arguments.scale
    )
    if image:
        voxels, series = reader.read_series(image)
    else:
        reader.preprocess_series(series, f"`data`: {data}")
        voxels = Voxels(np.ones(series.shape[1], bool))
    slice_time_ref = run.record_constant("slice_time_ref", timing.start / tr, timing.start_source)
    run.outputs.check_names(["status", "mean_x", "log_evidence"], [_TABLE_NAME])

    settings = Settings(
        tr,
        arguments.width,
        arguments.model,
        arguments.fit_hrf,
        slice_time_ref,
        reader.high_pass,
        arguments.seed,
    )
    fit = fit_fields(series, voxels, movie, settings, reader.confounds, run.runner)

    for name, prior in fit.model.priors.items():
        run.record_constant(f"prior_{name}", prior, "the model's centre and SD")
    if not arguments.fit_hrf:
        run.record_constant("time_to_peak", fit.model.fixed_time_to_peak, "the responsive voxels")
    maps, columns = collect_maps(fit), {}
    if image:
        for name, values in maps.items():
            grid = reader.add_units(image.grid) if name.endswith("_height") else image.grid
            run.outputs.add_rows(name, [values], fit.voxels, grid)
        run.outputs.add_image("status", fit.get_status_map(), image.grid)
    else:
        columns = {name: fit.voxels.scatter(values).tolist() for name, values in maps.items()}
        columns = {"series": range(len(voxels)), **columns, "status": fit.get_status_map()}
        run.outputs.add_text(_TABLE_NAME, format_table(columns))
    return run.finish(
        build_report(fit, series, movie, settings, has_maps=image is not None),
        values=columns,
        settings=asdict(settings),
        **reader.build_provenance(fit, series),
    )
