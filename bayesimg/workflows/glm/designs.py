"""Read each run's design, and the contrasts."""

from collections.abc import Sequence

import numpy as np

from bayesimg.analyses.glm.contrasts import (
    build_default_contrasts,
    check_contrasts,
    find_estimable_contrasts,
)
from bayesimg.analyses.glm.design import (
    Design,
    build_joint_design,
    event_designs,
    warn_about_filtered_effects,
)
from bayesimg.arrays import Floats
from bayesimg.errors import InputError
from bayesimg.io.confounds import read_confounds
from bayesimg.io.designs import read_contrasts
from bayesimg.io.events import read_events
from bayesimg.io.images import Image
from bayesimg.io.tables import read_table_or_matrix
from bayesimg.io.timing import RunTiming, read_timing, resolve_high_pass
from bayesimg.logs import get_logger
from bayesimg.models.drift import build_cosine_drift
from bayesimg.models.hrf_basis import HRF_DURATION, HrfBasis, build_named_basis
from bayesimg.models.hrf_priors import learn_constrained_basis
from bayesimg.stats.design import Contrasts, parse_contrasts
from bayesimg.workflows.context import RunContext
from bayesimg.workflows.glm.arguments import GlmArguments

log = get_logger(__name__)


def _read_timings(
    arguments: GlmArguments, run: RunContext, images: Sequence[Image]
) -> list[RunTiming]:
    # Drift does not depend on the time within a volume.
    fraction = arguments.slice_time_ref if arguments.events else 0
    timings = [read_timing(image, arguments.tr, fraction, allow_irregular=True) for image in images]
    for number, timing in enumerate(timings, 1):
        suffix = f"_run{number}" * (len(timings) > 1)
        run.record_constant(f"tr{suffix}", timing.tr, timing.tr_source)
        if arguments.events:
            run.record_constant(f"first_volume_time{suffix}", timing.times[0], timing.start_source)
    return timings


def _read_nuisances(
    arguments: GlmArguments, run: RunContext, images: Sequence[Image], timings: Sequence[RunTiming]
) -> list[Floats]:
    nuisances: list[list[Floats]] = [[np.empty((image.volume_count, 0))] for image in images]
    if timings:
        period = run.record_constant("high_pass", *resolve_high_pass(arguments.high_pass))
        for blocks, timing in zip(nuisances, timings, strict=True):
            blocks.append(build_cosine_drift(timing.volume_count, timing.tr, period, timing.onsets))
    for blocks, path, image in zip(nuisances, arguments.confounds, images, strict=False):
        blocks.append(
            read_confounds(path, "`confounds`", image.volume_count, arguments.confound_columns)[1]
        )
    return [np.hstack(blocks) for blocks in nuisances]


def _read_design_matrix(
    arguments: GlmArguments, path: str, image: Image, nuisance: Floats
) -> Design:
    table = read_table_or_matrix(path, "`design`")
    if len(table) != image.volume_count:
        raise InputError(
            f"{table.label} has {len(table)} rows, but {image.label} has {image.volume_count} "
            "volumes"
        )
    effects = np.column_stack([table.get_numbers(name) for name in table.column_names])
    if len(arguments.data) == 1:
        return Design.from_matrices(
            effects, table.column_names, nuisance, constant=not arguments.stack
        )
    # Runs share their effects, but never a baseline.
    with_constant = np.column_stack([np.ones(len(effects)), nuisance])
    return Design.from_matrices(effects, table.column_names, with_constant, constant=False)


def _build_basis(arguments: GlmArguments, tr: float) -> HrfBasis:
    if arguments.constrained_order:
        return learn_constrained_basis(arguments.constrained_order).basis
    window = arguments.basis_window or HRF_DURATION
    return build_named_basis(arguments.basis or "canonical", tr, arguments.basis_order, window)


def read_designs(
    arguments: GlmArguments, run: RunContext, images: Sequence[Image]
) -> tuple[list[Design], int]:
    """Return each run's design, and the number of basis functions per condition."""
    needs_timing = arguments.events or arguments.high_pass
    timings = _read_timings(arguments, run, images) if needs_timing else []
    nuisances, basis_size = _read_nuisances(arguments, run, images, timings), 1
    if arguments.events:
        basis = _build_basis(arguments, max(timing.tr for timing in timings))
        conditions = [
            read_events(
                path,
                "`events`",
                timing.duration,
                arguments.modulator,
                tr=timing.tr,
                condition_column=arguments.condition_column,
            )
            for path, timing in zip(arguments.events, timings, strict=True)
        ]
        designs = event_designs(conditions, [timing.times for timing in timings], nuisances, basis)
        basis_size = len(basis.names)
    elif arguments.design:
        inputs = zip(arguments.design, images, nuisances, strict=True)
        designs = [_read_design_matrix(arguments, *run_inputs) for run_inputs in inputs]
    else:
        ones = np.ones(images[0].volume_count)
        designs = [Design.from_matrices(ones, ["mean"], nuisances[0], constant=False)]
    warn_about_filtered_effects(designs)
    log.info("regressors: %s", ", ".join(designs[0].names))
    return designs, basis_size


def resolve_contrasts(
    arguments: GlmArguments, designs: Sequence[Design], basis_size: int
) -> Contrasts:
    """Return the requested contrasts, or the default ones."""
    names = designs[0].names
    if arguments.con:
        contrasts = read_contrasts(arguments.con, "`con`", arguments.fcon, "`fcon`")
        label = f"`con` ({arguments.con})"
    elif arguments.contrast or arguments.f_contrast:
        label = "`contrast`"
        contrasts = parse_contrasts(arguments.contrast, arguments.f_contrast, names, label)
    else:
        contrasts, label = build_default_contrasts(names, basis_size), "the default contrasts"
        if arguments.design and not find_estimable_contrasts(
            contrasts, build_joint_design(designs)
        ):
            # An overparameterised matrix still has a posterior, for later contrasts.
            contrasts = Contrasts.from_weights(contrasts.weights[:0])
    return check_contrasts(contrasts, designs, basis_size, label)
