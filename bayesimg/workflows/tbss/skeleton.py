"""`run_tbss_skeleton`: the skeleton of a mean FA image, and projection onto it."""

from collections.abc import Iterator

import numpy as np

from bayesimg.analyses.tbss.skeleton import Projector, Ridges, compute_distance_map, find_ridges
from bayesimg.arrays import Floats
from bayesimg.errors import InputError
from bayesimg.io.images import Image, find_images, open_image, strip_image_extension
from bayesimg.io.output_directory import OutputLayout
from bayesimg.logs import get_logger
from bayesimg.report.contents import ReportContents, SummaryRow
from bayesimg.report.slices import SlicePanel
from bayesimg.workflows.arguments import ImageSource
from bayesimg.workflows.context import RunContext
from bayesimg.workflows.definition import define_workflow
from bayesimg.workflows.result import WorkflowResult
from bayesimg.workflows.tbss.arguments import TbssSkeletonArguments

log = get_logger(__name__)


def _build_output_layout(arguments: TbssSkeletonArguments) -> OutputLayout:
    destinations = {"projected": arguments.projected, "skeleton": arguments.out}
    return OutputLayout("tbss", log_name="", destinations=destinations)


def _read_finite_volume(image: Image) -> Floats:
    return np.nan_to_num(image.read_volume(), posinf=0, neginf=0)


def _is_missing_cingulum_mask(source: ImageSource | None) -> bool:
    """Return whether `source` is the mask that nipype names by default, where FSL is absent."""
    return (
        isinstance(source, str)
        and strip_image_extension(source).endswith("data/standard/LowerCingulum_1mm")
        and not find_images(source)
    )


def _build_projector(
    arguments: TbssSkeletonArguments, image: Image, mean: Floats, ridges: Ridges
) -> Projector:
    def read_optional(source: ImageSource | None, label: str) -> Floats | None:
        return None if source is None else _read_finite_volume(open_image(source, label, image))

    values = read_optional(arguments.alt_skeleton, "`alt_skeleton`")
    values = ridges.values if values is None else values
    if not (skeleton := (values >= arguments.threshold) & (values > 0)).any():
        raise InputError(
            f"`threshold`: expected less than the skeleton's highest value, {values.max():.3g}; "
            f"found {arguments.threshold:g}"
        )
    if (distances := read_optional(arguments.distance_map, "`distance_map`")) is None:
        distances = compute_distance_map(skeleton, mean > 0, image.grid)
    search_mask = arguments.search_mask
    if _is_missing_cingulum_mask(search_mask):
        log.warning(
            "`search_mask`: %s is FSL's data and was not found, so the lower cingulum is searched "
            "along its normal like any other tract",
            search_mask,
        )
        search_mask = None
    tubular = read_optional(search_mask, "`search_mask`")
    tubular_mask = None if tubular is None else tubular > 0
    return Projector(skeleton, ridges.normals, distances, image.grid, tubular_mask)


def _add_projection(projector: Projector, fa: Image, measure: Image, run: RunContext) -> None:
    if measure.volume_count != fa.volume_count:
        raise InputError(
            f"{measure.label}: expected the {fa.volume_count} volumes of {fa.label}, found "
            f"{measure.volume_count}"
        )

    def project_volumes() -> Iterator[Floats]:
        for volume, values in zip(fa.iterate_volumes(), measure.iterate_volumes(), strict=True):
            sources = projector.find_sources(np.nan_to_num(volume, posinf=0))
            projected = np.zeros(fa.grid.size, np.float32)
            projected[projector.voxels] = values.ravel(order="F")[sources]
            yield projected.reshape(fa.grid.shape, order="F")

    run.outputs.add_volumes("projected", project_volumes, fa.volume_count, fa.grid)


@define_workflow(TbssSkeletonArguments, _build_output_layout)
def run_tbss_skeleton(arguments: TbssSkeletonArguments, run: RunContext) -> WorkflowResult:
    """Find the skeleton of a mean FA image, and project registered maps onto it.

    Returns
    -------
    WorkflowResult
        The map "skeleton", and with `data` the map "projected".
    """
    run.outputs.check_names(["skeleton", "projected"])
    image = open_image(arguments.in_, "`in_`")
    if not (mean := _read_finite_volume(image)).max() > 0:
        raise InputError(f"{image.label}: expected a mean FA image, found no positive value")
    ridges = find_ridges(mean, image.grid)
    run.outputs.add_image("skeleton", ridges.values, image.grid)
    if arguments.data is not None:
        fa = measure = open_image(arguments.data, "`data`", image)
        if arguments.alt_data is not None:
            measure = open_image(arguments.alt_data, "`alt_data`", image)
        _add_projection(_build_projector(arguments, image, mean, ridges), fa, measure, run)
    skeleton = ridges.values >= arguments.threshold
    findings = [SummaryRow(f"Skeleton voxels from {arguments.threshold:g}", str(skeleton.sum()))]
    run.add_summary(findings)
    panel = SlicePanel.from_volumes("The skeleton", mean, image.grid, outline=skeleton)
    return run.finish(ReportContents("Tract skeleton", findings=findings, slices=[panel]))
