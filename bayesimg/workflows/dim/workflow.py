"""`run_dim`: estimate a run's model order."""

import numpy as np

from bayesimg.analyses.ica.reduction import check_volume_count, prepare_run
from bayesimg.analyses.missing_volumes import screen_run
from bayesimg.engine.posterior import Status
from bayesimg.io.images import open_image
from bayesimg.io.output_directory import OutputLayout
from bayesimg.workflows.context import RunContext
from bayesimg.workflows.definition import define_workflow
from bayesimg.workflows.dim.arguments import DimArguments
from bayesimg.workflows.fit_summary import count_voxels_by_status
from bayesimg.workflows.ica.order import ORDER_TABLE_NAMES, add_order_tables, build_order_report
from bayesimg.workflows.result import WorkflowResult


@define_workflow(DimArguments, OutputLayout("dim"))
def run_dim(arguments: DimArguments, run: RunContext) -> WorkflowResult:
    """Estimate the number of components that exceed spatially smooth, autocorrelated noise.

    Returns
    -------
    WorkflowResult
        No maps. Its `values` are "component_count", the "posterior" of each order from 0, the
        "log_evidence" of each order by criterion, and the "eigenvalues".
    """
    image = open_image(arguments.data, "`data`")
    check_volume_count(image.volume_count, 0, image.label)
    mask = np.ones(image.grid.shape, bool)
    if arguments.mask is not None:
        mask = open_image(arguments.mask, "`mask`", image).read_mask()
    voxels = image.grid.create_domain(mask)
    voxels.require_neighbours("the estimate of the model order")
    run.outputs.check_names(files=ORDER_TABLE_NAMES)

    series = image.read_series(voxels)
    screen_run(series, image.label)
    prepared = prepare_run(series, voxels, run.runner, refine_order=True)

    order, codes = prepared.noise.order, np.full(len(prepared.voxels), Status.FITTED)
    voxel_counts = count_voxels_by_status(voxels, codes, has_mask=False)
    count = order.best(arguments.dimest)
    run.record_constant("components", count, f"`dimest={arguments.dimest}`")
    run.add_summary([str(count)])
    add_order_tables(run.outputs, order)
    values = {
        "component_count": count,
        "posterior": order.posterior,
        "log_evidence": order.log_evidence,
        "eigenvalues": order.eigenvalues,
    }
    report = build_order_report(order, prepared.noise.correlations, count)
    return run.finish(report, values=values, voxels=voxel_counts)
