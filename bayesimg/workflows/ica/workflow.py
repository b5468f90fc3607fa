"""`run_ica`: decompose runs or threshold existing maps, and collect melodic's outputs."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np

from bayesimg.analyses.ica.components import IndependentComponents, Settings
from bayesimg.analyses.ica.dual_regression import fit_dual_regression
from bayesimg.analyses.ica.joint import JointFit, fit_joint_series
from bayesimg.analyses.ica.pipeline import decompose_runs
from bayesimg.analyses.ica.screening import MIN_VOXELS
from bayesimg.analyses.ica.thresholding import threshold_maps
from bayesimg.arrays import Floats
from bayesimg.engine.posterior import Status, build_status_map
from bayesimg.errors import InputError
from bayesimg.geometry.domain import Domain
from bayesimg.geometry.voxels import find_valid_voxels
from bayesimg.io import sources
from bayesimg.io.images import Image, find_images, open_image
from bayesimg.io.output_directory import OutputLayout
from bayesimg.io.text import read_matrix
from bayesimg.logs import get_logger
from bayesimg.report.contents import ReportContents
from bayesimg.workflows.arguments import ImageSource
from bayesimg.workflows.context import RunContext
from bayesimg.workflows.definition import define_workflow
from bayesimg.workflows.fit_summary import count_voxels_by_status
from bayesimg.workflows.ica import inputs, report
from bayesimg.workflows.ica.arguments import IcaArguments
from bayesimg.workflows.ica.order import ORDER_TABLE_NAMES, add_order_tables, build_order_report
from bayesimg.workflows.ica.outputs import MelodicOutputs
from bayesimg.workflows.result import WorkflowResult

log = get_logger(__name__)

_MELODIC_NAMES = (
    r"mask|mean|log\.txt|eigenvalues_percent|Noise__inv|"
    r"melodic_(IC|oIC|mix|FTmix|Tmodes|ICstats|unmix|white|dewhite|pca)|"
    r"stats/(thresh_zstat|probmap_|MMstats_)\d+|dr/dr_stage(1_subject\d+\.txt|2_(subject|ic)\d+)"
)
# The settings whose keys in the provenance file differ from their field names.
_PROVENANCE_KEYS = {
    "max_iterations": "most_steps",
    "migp_size": "pooled",
    "initial_maps": "start",
    "initial_time_courses": "start_courses",
}
# A component's correlation with a design seldom exceeds this by chance.
_WARNING_CORRELATION = 0.4


def _get_layout(arguments: IcaArguments) -> OutputLayout:
    # Thresholded maps may be added to a decomposition's directory, whose own files must remain.
    prefix = "" if arguments.ics is None else "mixture_"
    return OutputLayout("ica", prefix, "log.txt", _MELODIC_NAMES)


def _describe_settings(settings: Settings, init_ica: ImageSource | None) -> dict[str, Any]:
    fields = asdict(replace(settings, initial_maps=None, initial_time_courses=None))
    fields["initial_maps"] = init_ica if isinstance(init_ica, str | None) else "<image>"
    return {_PROVENANCE_KEYS.get(name, name): value for name, value in fields.items()}


def _add_dual_regression(outputs: MelodicOutputs, maps: Floats, images: Sequence[Image]) -> None:
    """Regress each run on `maps`, [component, voxel]. A run that lacks most voxels gets zeros."""
    reader = inputs.RunReader(outputs.arguments, images, outputs.voxels)
    results: list[tuple[Floats, Floats]] = []
    if not np.isfinite(maps).all():
        raise InputError("`dr`: expected finite maps, found a map without a finite value")
    for index, image in enumerate(images):
        series = reader.read_series(index)
        if (fraction := find_valid_voxels(series).mean()) < 0.5:
            log.warning(
                "%s covers %.0f%% of the maps' voxels, so its dual regression is 0",
                image.label,
                100 * fraction,
            )
            results.append((np.zeros((len(series), len(maps))), np.zeros_like(maps)))
            continue
        try:
            results.append(fit_dual_regression(series, maps))
        except InputError as error:
            raise InputError(f"{image.label}: {error}") from error
    outputs.add_dual_regression(results)


def _add_components(
    outputs: MelodicOutputs,
    components: IndependentComponents,
    images: Sequence[Image],
    run: RunContext,
) -> dict[str, Any]:
    """Threshold the components, add their files, and return their table."""
    log.info("ICA %s", report.describe_convergence(components))
    z = components.z
    if not outputs.arguments.no_mm:
        thresholded = threshold_maps(z, outputs.voxels, run.runner)
        outputs.add_mixtures(thresholded)
        z = thresholded.z
    outputs.add_maps("melodic_IC", z)
    if outputs.arguments.dr:
        _add_dual_regression(outputs, z, images)
    outputs.add_time_courses(components.time_courses)
    return outputs.add_components(components)


def _warn_of_task_correlations(joint: JointFit) -> None:
    correlations = joint.design_correlations
    for index in np.flatnonzero(joint.is_response | (correlations > _WARNING_CORRELATION)):
        log.warning(
            "component %d correlates with the design (r = %.2f), and was %s; if its spatial map "
            "indicates a misclassification, set `task_correlation` %s that value",
            index + 1,
            correlations[index],
            "retained as a response" if joint.is_response[index] else "removed as an artefact",
            "above" if joint.is_response[index] else "below",
        )


def _finish_run(
    run: RunContext,
    outputs: MelodicOutputs,
    requested: Domain,
    contents: ReportContents,
    values: dict[str, Any],
    **details: Any,
) -> WorkflowResult:
    arguments = outputs.arguments
    status = Status.FITTED if values["converged"] else Status.UNCONVERGED
    codes = np.full(len(outputs.voxels), status, np.uint8)
    status_map = build_status_map(requested, outputs.voxels, codes)
    run.outputs.add_image(f"{run.outputs.prefix}status", status_map, outputs.grid)
    if arguments.report:
        outputs.add_report_redirect(_get_layout(arguments).report_name)
    counts = count_voxels_by_status(
        requested, codes, has_mask=arguments.mask is not None, max_unconverged_fraction=1
    )
    return run.finish(contents, values=values, voxels=counts, **details)


def _check_output_names(arguments: IcaArguments, run: RunContext) -> None:
    images = ["melodic_IC", "mean", "mask", "status"]
    images += ["thresholded_IC"] * (not arguments.no_mm) + ["glm/zstat1"] * bool(arguments.design)
    images += ["dr/dr_stage2_ic0000"] * arguments.dr
    files = ["melodic_mix", "components.tsv", *ORDER_TABLE_NAMES]
    files += ["stats/MMstats_1"] * ("stats" in arguments.output_groups)
    run.outputs.check_names(images, files)


def _run_decomposition(arguments: IcaArguments, run: RunContext) -> WorkflowResult:
    images = inputs.open_runs(arguments.data)
    settings, first = inputs.build_settings(arguments, images), images[0]
    model = inputs.read_task_model(arguments, images) if arguments.design else None
    tr = inputs.resolve_tr(arguments, run, first)
    requested = inputs.select_voxels(arguments, run, first)
    if model or arguments.dim <= 0:
        requested.require_neighbours("`design`" if model else "without `dim`, the model order")
    _check_output_names(arguments, run)
    reader = inputs.RunReader(arguments, images, requested)

    if model:
        design, weights, contrasts = model
        joint = fit_joint_series(
            reader.read_series(0, design), requested, design, weights, settings, run.runner
        )
        components, voxels, mean = joint.components, joint.voxels, joint.mean
        order, correlations = joint.noise.order, joint.noise.correlations
    else:
        loaders = [partial(reader.read_series, index) for index in range(len(images))]
        labels = [image.label for image in images]
        lengths = [image.volume_count - arguments.dummy for image in images]
        components = decompose_runs(loaders, labels, lengths, requested, settings, run.runner)
        subspace = components.subspace
        voxels, mean = subspace.voxels, subspace.mean
        order, correlations = subspace.order, subspace.correlations

    count = len(components.maps) if components else 0
    estimator = "ARD" if model else f"`dimest={arguments.dimest}`"
    run.record_constant("components", count, "`dim`" if settings.components > 0 else estimator)
    outputs = MelodicOutputs(run.outputs, first.grid, voxels, arguments)
    outputs.add_maps("mean", mean[None])
    run.outputs.add_image("mask", voxels.mask, first.grid)
    add_order_tables(run.outputs, order)
    contents = replace(
        build_order_report(order, correlations, count),
        title="Independent components",
        status="status",
    )
    converged = not components or bool(components.converged.all())
    values: dict[str, Any] = {"component_count": count, "converged": converged}
    if components:
        table = _add_components(outputs, components, images, run)
        values |= {"time_courses": components.time_courses, "components": table}
        contents = report.append_components(
            contents, components, table, tr, is_thresholded=not arguments.no_mm
        )
    if model:
        outputs.add_effects(joint, contrasts)
        contents = report.append_effects(contents, joint, contrasts)
        _warn_of_task_correlations(joint)
    return _finish_run(
        *(run, outputs, requested, contents, values),
        converged=converged,
        settings=_describe_settings(settings, arguments.init_ica),
        runs=[str(image.path or "<image>") for image in images],
    )


def _read_time_courses(path: str | None, maps: Image) -> Floats | None:
    # Scripts that only need thresholds pass a file with one number.
    if not path or (matrix := read_matrix(path, "`mix`")).size == 1:
        return None
    if not (matrix.shape[1] == maps.volume_count and np.isfinite(matrix).all()):
        raise InputError(
            f"`mix`: expected a column of finite numbers for each of the {maps.volume_count} maps "
            f"of {maps.label}; {path} has {matrix.shape[1]} columns"
        )
    return matrix


def _has_input_decomposition(run: RunContext, maps: Image) -> bool:
    """Return whether the output directory holds `maps`, or a melodic_IC that is an input."""
    if run.output_directory is None:
        return False
    directory, input_paths = run.output_directory.resolve(), sources.resolve_input_paths()
    if maps.path and maps.path.resolve().parent == directory:
        return True
    return any(path.resolve() in input_paths for path in find_images(directory / "melodic_IC"))


def _run_thresholding(
    arguments: IcaArguments, run: RunContext, source: ImageSource
) -> WorkflowResult:
    image = open_image(source, "`ics`")
    runs = inputs.open_runs(arguments.data) if arguments.data else []
    if arguments.dr:
        image = open_image(source, "`ics`", runs[0])
    time_courses, mask = _read_time_courses(arguments.mix, image), np.ones(image.grid.shape, bool)
    if arguments.mask is not None:
        mask = open_image(arguments.mask, "`mask`", image).read_mask()
    requested = image.grid.create_domain(mask)
    maps = image.read_series(requested)
    # A map without a finite value is reported separately, and excludes no voxel from the others.
    is_finite = np.isfinite(maps)
    is_valid = is_finite[is_finite.any(axis=1)].all(axis=0) & (is_finite & (maps != 0)).any(axis=0)
    if is_valid.sum() < MIN_VOXELS:
        raise InputError(
            f"{image.label}: expected at least {MIN_VOXELS} voxels that are finite and not 0, "
            f"found {is_valid.sum()}"
        )
    outputs = MelodicOutputs(run.outputs, image.grid, requested.select_subset(is_valid), arguments)
    thresholded = threshold_maps(maps[:, is_valid], outputs.voxels, run.runner)
    outputs.add_mixtures(thresholded)
    if arguments.dr:
        _add_dual_regression(outputs, maps[:, is_valid], runs)
    if not _has_input_decomposition(run, image):
        outputs.add_maps("melodic_IC", thresholded.z)
        if time_courses is not None:
            outputs.add_time_courses(time_courses)
    tr = inputs.resolve_tr(arguments, run, image) if arguments.tr else None
    contents = report.build_threshold_report(run.outputs.prefix, len(maps), time_courses, tr)
    values = {"component_count": len(maps), "converged": True}
    return _finish_run(run, outputs, requested, contents, values)


@define_workflow(IcaArguments, _get_layout)
def run_ica(arguments: IcaArguments, run: RunContext) -> WorkflowResult:
    """Decompose functional runs into spatially independent components, and threshold their maps.

    Returns
    -------
    WorkflowResult
        The maps "melodic_IC", "thresholded_IC", "mean", "mask" and "status", and with `design`
        "glm/zstat1" and so on, or with `dr` "dr/dr_stage2_ic0000" and so on.
        Its `values` are "component_count", "converged" and, if components
        were estimated, "time_courses" as [volume, component] and the table "components".
    """
    uses_threshold = arguments.nobet and arguments.mask is None and not arguments.nomask
    if arguments.bgthreshold is not None and not uses_threshold:
        log.info("`bgthreshold` has no effect: it needs `nobet`, without `mask` or `nomask`")
    if arguments.ics is not None:
        return _run_thresholding(arguments, run, arguments.ics)
    return _run_decomposition(arguments, run)
