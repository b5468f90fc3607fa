"""`run_ppm`: read a posterior, compute its probability maps, and threshold them."""

import numbers
from dataclasses import asdict
from typing import Any

import numpy as np

from bayesimg.analyses.ppm import ProbabilityMaps, ppm
from bayesimg.arrays import Floats
from bayesimg.engine.forward_model.transforms import to_constrained
from bayesimg.engine.posterior import Status, build_status_map
from bayesimg.errors import InputError
from bayesimg.io.effects import EffectSelector, StoredEffect, read_image_effect, read_run_effect
from bayesimg.io.images import Image, open_image
from bayesimg.io.output_directory import OutputLayout
from bayesimg.io.text import NUMBER_PATTERN
from bayesimg.logs import get_logger
from bayesimg.stats.clusters import Clusters
from bayesimg.stats.thresholds import BENJAMINI_HOCHBERG, FALSE_DISCOVERY_RATE, Threshold
from bayesimg.workflows.arguments import check_image_source
from bayesimg.workflows.cluster_tables import ClusterTabulator
from bayesimg.workflows.context import RunContext
from bayesimg.workflows.definition import define_workflow
from bayesimg.workflows.fit_summary import count_voxels_by_status
from bayesimg.workflows.ppm.arguments import PpmArguments
from bayesimg.workflows.ppm.report import build_report
from bayesimg.workflows.ppm.samples import run_sample_comparison
from bayesimg.workflows.result import WorkflowResult
from bayesimg.workflows.thresholded import (
    ThresholdedMap,
    describe_threshold,
    get_student_t_dof,
    resolve_threshold,
)

log = get_logger(__name__)

_MAP_NAMES = ("ppm", "log_odds", "prob_true", "effect", "prob_interval", "log_bf10", "log_bf01")


def _read_dof(dof: Any, mean: Image) -> Floats | float:
    if dof is None:
        return np.inf
    if isinstance(dof, numbers.Real) or (isinstance(dof, str) and NUMBER_PATTERN.fullmatch(dof)):
        return float(dof)
    check_image_source(dof, "`dof`")
    return open_image(dof, "`dof`", mean).read_volume()


def _read_effect(arguments: PpmArguments, run: RunContext) -> StoredEffect:
    if arguments.in_ is None:
        is_variance = arguments.sd is None
        name = "variance" if is_variance else "sd"
        assert arguments.mean is not None
        mean = open_image(arguments.mean, "`mean`")
        dispersion = open_image(getattr(arguments, name), f"`{name}`", mean)
        dof = _read_dof(arguments.dof, mean)
        return read_image_effect(mean, dispersion, dof, is_variance=is_variance)
    directory = run.resolve_directory(arguments.in_)
    if not directory.is_dir():
        raise InputError(f"`in_`: expected a directory, found none at {directory}")
    selector = EffectSelector(arguments.contrast, arguments.ftest, arguments.parameter)
    stored = read_run_effect(directory, selector, run.runner)
    if stored.weights is not None:
        run.record_constant("weights", stored.weights, "the contrast")
    if stored.is_uncalibrated and not arguments.effect.endswith("%"):
        name = stored.name
        log.warning("%s is in the scanner's units; %s_calib is the calibrated map", name, name)
    return stored


def _resolve_global_mean(arguments: PpmArguments, stored: StoredEffect) -> float | None:
    if stored.units != "percent":
        return stored.global_mean if arguments.global_mean is None else arguments.global_mean
    if arguments.global_mean not in (None, 100):
        log.warning("`global_mean` is not used: the effect is already in percent signal change")
    return 100.0


def _collect_maps(result: ProbabilityMaps) -> dict[str, Floats]:
    effect, log_factor = result.effect, result.log_bayes_factor
    arrays = (
        result.probability,
        result.log_odds,
        result.true_probability,
        to_constrained(effect.transform, effect.mean[0])[0] if len(effect.mean) == 1 else None,
        result.interval,
        *((None, None) if log_factor is None else (log_factor, -log_factor)),
    )
    pairs = zip(_MAP_NAMES, arrays, strict=True)
    return {name: values for name, values in pairs if values is not None}


@define_workflow(PpmArguments, OutputLayout("ppm"))
def run_ppm(arguments: PpmArguments, run: RunContext) -> WorkflowResult:
    """Map the probability that an effect exceeds a threshold, or compare two samples.

    Returns
    -------
    WorkflowResult
        The maps "ppm", "prob_true", "effect", "thresh", "cluster_index" and, under a proper prior,
        "log_bf10". Its `values` are the counts and expected error rates of the thresholded map.
        For two samples they are "difference", "interval_95" and "probability".
    """
    if arguments.a:
        return run_sample_comparison(arguments, run)
    requested = {
        "fdr": (FALSE_DISCOVERY_RATE, arguments.fdr),
        "bh": (BENJAMINI_HOCHBERG, arguments.bh),
        "probability": ("probability", arguments.probability),
    }
    threshold = resolve_threshold(Threshold(FALSE_DISCOVERY_RATE, 0.05), requested)
    stored = _read_effect(arguments, run)
    global_mean, grid = _resolve_global_mean(arguments, stored), stored.image.grid
    sizes = arguments.parse_sizes(global_mean)
    status_codes = np.ones(grid.shape, np.uint8) if stored.status is None else stored.status
    mask = np.isin(status_codes, (Status.FITTED, Status.UNCONVERGED))
    if arguments.mask is not None:
        mask &= open_image(arguments.mask, "`mask`", stored.image).read_mask()
    tabulator = ClusterTabulator.from_arguments(arguments, stored.image)
    run.outputs.check_names([*_MAP_NAMES, "status"])
    run.outputs.check_names(*ThresholdedMap.list_output_names())

    effect = stored.effect.select_voxels(stored.effect.voxels.gather(mask))
    stated_null, two_sided = arguments.stated_null, arguments.two_sided
    if stated_null is None:
        stated_null = effect.has_estimated_noise or threshold.kind == BENJAMINI_HOCHBERG
    result = ppm(
        effect,
        sizes.effect,
        below=arguments.below,
        interval=sizes.interval,
        prior_sd=sizes.prior_sd,
        fit_null=not stated_null,
        two_sided=two_sided,
    )

    maps, voxels, null = _collect_maps(result), result.effect.voxels, result.empirical_null
    for name, values in maps.items():
        run.outputs.add_rows(name, [values], voxels, grid)
    status_codes = voxels.gather(status_codes).astype(np.uint8)
    run.outputs.add_image("status", build_status_map(effect.voxels, voxels, status_codes), grid)
    discoveries = result.find_discoveries(threshold)
    thresholded = ThresholdedMap(
        f"At {describe_threshold(threshold, discoveries, two_sided=two_sided)}",
        Clusters.from_mask(voxels, discoveries.mask, result.direction),
        maps.get("effect", result.log_odds),
        discoveries.probabilities,
        tabulator,
        sign=result.direction,
    )
    error_rates = thresholded.add_outputs(run.outputs)
    has_mask = arguments.mask is not None or stored.status is not None
    counts = count_voxels_by_status(
        effect.voxels, status_codes, has_mask=has_mask, label="the input's fit"
    )
    report = build_report(
        stored.name,
        result,
        sizes,
        thresholded,
        below=arguments.below,
        two_sided=two_sided,
        fits_null=not stated_null,
        effect_units="%" if stored.units == "percent" else "data units",
    )
    run.add_summary(report.findings)
    return run.finish(
        report,
        values=error_rates,
        question={
            "of": stored.name,
            "below": arguments.below,
            "two_sided": two_sided,
            **asdict(sizes),
        },
        global_mean=global_mean,
        threshold=asdict(threshold),
        null=null and {"widening": null.sd, "dof": get_student_t_dof(null)},
        offset_sd=effect.offset_sd,
        passed=error_rates,
        voxels=counts,
    )
