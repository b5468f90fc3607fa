"""The outputs of an ASL fit in structural and standard space."""

import functools
import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bayesimg.analyses.asl.pipeline import Perfusion
from bayesimg.analyses.asl.plausibility import find_estimated_voxels
from bayesimg.analyses.asl.spaces import EstimateResampler
from bayesimg.arrays import Floats
from bayesimg.errors import InputError
from bayesimg.geometry.grid import Grid
from bayesimg.geometry.transforms import Transform, compose_transforms
from bayesimg.io.image_output import OutputImage
from bayesimg.io.images import Image
from bayesimg.io.output_collection import OutputCollection
from bayesimg.report.contents import ReportContents
from bayesimg.report.slices import SlicePanel
from bayesimg.workflows.asl.alignment import Alignment
from bayesimg.workflows.asl.arguments import AslArguments
from bayesimg.workflows.asl.outputs import NATIVE_SPACE
from bayesimg.workflows.asl.structural import STD_SPACE, STRUCT_SPACE, StructuralImage
from bayesimg.workflows.context import RunContext

_ESTIMATE_NAME = re.compile(
    NATIVE_SPACE + r"(?P<name>(pvcorr/)?(perfusion|arrival|aCBV|bolus_duration)"
    r"(_wm)?(?P<variance>_var)?(_calib)?)"
)


def _generate_resampled(
    image: OutputImage, resampler: EstimateResampler, *, is_variance: bool
) -> Iterator[Floats]:
    resample = resampler.resample_variance if is_variance else resampler.resample_mean
    return map(resample, image.generate_volumes())


def _add_resampled_estimates(
    outputs: OutputCollection,
    result: Perfusion,
    directory: str,
    grids: tuple[Grid, Grid],
    transform: Transform,
) -> EstimateResampler:
    """Add the estimates of native space to `directory`. Each is resampled only when needed.

    `transform` maps the world coordinates of the second of `grids` to those of the first.
    """
    mask = find_estimated_voxels(result.fit)
    if result.corrected:
        mask &= find_estimated_voxels(result.corrected)
    resampler = EstimateResampler(mask, *grids, transform)
    for name, image in list(outputs.images.items()):
        if match := _ESTIMATE_NAME.fullmatch(name):
            generate = functools.partial(
                _generate_resampled, image, resampler, is_variance=bool(match["variance"])
            )
            outputs.add_volumes(directory + match["name"], generate, 1, grids[1])
    outputs.add_volumes(f"{directory}mask", lambda: [resampler.mask], 1, grids[1])
    return resampler


class SpatialOutputs:
    """Checks the names and the atlas before any work, and adds the outputs after the fit."""

    def __init__(
        self,
        arguments: AslArguments,
        structural: StructuralImage | None,
        series: Image,
        run: RunContext,
    ) -> None:
        self._arguments, self._structural, self._grid = arguments, structural, series.grid
        self._outputs, self._regions = run.outputs, None
        if structural:
            run.outputs.check_names([f"{STRUCT_SPACE}perfusion", f"{STD_SPACE}perfusion"])
            if arguments.region_analysis:
                from bayesimg.workflows.asl.regions import RegionAnalysis

                self._regions = RegionAnalysis(arguments, structural, series)

    def add_outputs(
        self, result: Perfusion, alignment: Alignment, report: ReportContents
    ) -> ReportContents:
        """Add the maps and the regional table, and return `report` with the spatial steps."""
        arguments, structural, outputs = self._arguments, self._structural, self._outputs
        report = replace(
            report,
            findings=report.findings + alignment.findings,
            plots=report.plots + alignment.plots,
            slices=list(alignment.slices),
        )
        if not (structural and alignment.from_structural):
            return report
        if arguments.structout:
            grids = self._grid, structural.grid
            _add_resampled_estimates(
                outputs, result, STRUCT_SPACE, grids, alignment.from_structural
            )
        if not (arguments.stdspace or self._regions):
            return report
        transform = compose_transforms(structural.from_standard, alignment.from_structural)
        if arguments.stdspace:
            grid = structural.standard_grid
            resampler = _add_resampled_estimates(
                outputs, result, STD_SPACE, (self._grid, grid), transform
            )
            if not resampler.mask.any():
                raise InputError(
                    f"expected the series within the standard grid, {grid}; found no overlap: "
                    "check `warp` or `struct2std`"
                )
            flow = (
                result.calibrated()[0] if result.blood_m0 is not None else result.fit.mean("ftiss")
            )
            title = "Perfusion in standard space"
            volume = np.maximum(resampler.resample_mean(flow), 0)
            edges = structural.read_standard_brain()
            title += ", with the standard brain's edges" * (edges is not None)
            report.slices.append(SlicePanel.from_volumes(title, volume, grid, edges=edges))
        if self._regions:
            report.tables.append(self._regions.add_table(outputs, result, transform))
        return report
