"""`run_track`: read the samples and masks, trace streamlines, and collect the outputs."""

import itertools
import shlex
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bayesimg.analyses.track.job import Masks, Settings, TrackingJob
from bayesimg.analyses.track.pipeline import track_all_seeds, track_each_seed
from bayesimg.analyses.track.spaces import Registration
from bayesimg.arrays import Floats, Integers
from bayesimg.errors import InputError
from bayesimg.io import tracts
from bayesimg.io.images import Image, open_image, strip_image_extension
from bayesimg.io.output_directory import OutputLayout
from bayesimg.io.surface_masks import SurfaceFile, read_surface_mask
from bayesimg.io.transforms import read_transform
from bayesimg.logs import get_logger
from bayesimg.workflows.context import RunContext
from bayesimg.workflows.definition import define_workflow
from bayesimg.workflows.result import WorkflowResult
from bayesimg.workflows.track.arguments import TrackArguments
from bayesimg.workflows.track.connectome import LabelImage, add_connectome, read_connectome_names
from bayesimg.workflows.track.outputs import TrackOutputs
from bayesimg.workflows.track.profiles import add_profiles, read_sampled_images
from bayesimg.workflows.track.report import build_report

log = get_logger(__name__)

_MASK_ARGUMENTS = "waypoints", "avoid", "stop", "wtstop", "targetmasks", "target3", "lrtarget3"
_SURFACE_ARGUMENTS = "seed_masks", "waypoints", "targetmasks"
_NO_EFFECT_WITHOUT = (
    ("wayorder", "waypoints"),
    ("onewaycondition", "waypoints"),
    ("distthresh1", "omatrix1"),
    ("distthresh3", "omatrix3"),
)


@dataclass(frozen=True, eq=False)
class _LazyMask:
    """A mask that is read on demand, since a list may hold hundreds."""

    image: Image

    @property
    def label(self) -> str:
        return self.image.label

    def __array__(self, *_: Any, **__: Any) -> NDArray[Any]:
        return self.image.read_exact_volume()


@dataclass(frozen=True, eq=False)
class _LazyVoxelMask:
    """A mask of one voxel, which is built on demand."""

    point: Integers
    reference: Image

    def __post_init__(self) -> None:
        if np.any(self.point < 0) or np.any(self.point >= self.reference.grid.shape):
            raise InputError(
                f"`seed_masks`: the voxel {self.point.tolist()} is outside {self.reference.label}, "
                f"whose shape is {self.reference.grid.shape}; expected voxel indices from 0 on the "
                "grid of `seedref`, not millimetres"
            )

    def __array__(self, *_: Any, **__: Any) -> Floats:
        mask = np.zeros(self.reference.grid.shape, np.float32)
        mask[tuple(self.point)] = 1
        return mask


def _check_output_names(arguments: TrackArguments) -> None:
    for label, names in (("`out`", [arguments.out]), ("`streamlines`", arguments.streamlines)):
        for name in names:
            if Path(name).name != name or not strip_image_extension(name).strip("."):
                raise InputError(f"{label}: expected a file name without a directory, found {name}")
    for name in arguments.streamlines:
        if Path(name).suffix.lower() not in tracts.STREAMLINE_FORMATS:
            raise InputError(f"`streamlines`: expected a name ending in .tck or .trk, found {name}")


def _read_seed_points(arguments: TrackArguments) -> Integers:
    if not arguments.simple:
        return np.zeros((0, 3), int)
    return tracts.read_voxel_indices(str(arguments.seed_masks[0]), "`seed_masks`")


def _list_density_names(arguments: TrackArguments, points: Integers) -> list[str]:
    stem = strip_image_extension(arguments.out)
    return [f"{stem}_{x}_{y}_{z}" for x, y, z in points] or [stem]


def _build_layout(arguments: TrackArguments) -> OutputLayout:
    """Prefix the provenance file by the map's name, so that runs can share a directory."""
    _check_output_names(arguments)
    names = _list_density_names(arguments, _read_seed_points(arguments))
    return OutputLayout("track", "" if names == ["fdt_paths"] else f"{names[0]}_")


def _build_settings(arguments: TrackArguments) -> Settings:
    names = (field.name for field in fields(Settings) if hasattr(arguments, field.name))
    values = {name: getattr(arguments, name) for name in names}
    values["max_streamlines"] *= bool(arguments.streamlines or arguments.sample)
    return Settings(**values, lengths=arguments.pd or arguments.ompl, rseed=arguments.seed)


def _open_masks(
    arguments: TrackArguments, name: str, reference: Image | None
) -> list[Image | SurfaceFile]:
    """Open the argument `name`. Volumes are on the grid of `reference`, or else of the first."""
    masks: list[Image | SurfaceFile] = []
    label, meshes = f"`{name}`", (arguments.surface_left, arguments.surface_right)
    for source in getattr(arguments, name):
        entries = [source]
        if isinstance(source, str):
            entries = tracts.resolve_mask_paths(
                source, label, allow_gifti=name in _SURFACE_ARGUMENTS
            )
        for entry in entries:
            if tracts.is_gifti_path(entry):
                if arguments.meshspace not in (None, "caret"):
                    raise InputError(
                        f"`meshspace`: expected caret (world mm), found {arguments.meshspace}"
                    )
                masks.append(read_surface_mask(Path(entry), label, *meshes))
            else:
                masks.append(image := open_image(entry, label, reference))
                reference = reference or image
    return masks


def _wrap_mask(source: Image | SurfaceFile) -> Any:
    return source.mask if isinstance(source, SurfaceFile) else _LazyMask(source)


def _open_seed_reference(
    arguments: TrackArguments, seeds: list[Image | SurfaceFile], brain_mask: Image
) -> Image:
    """Return an image on the grid of seed space."""
    if volumes := [seed for seed in seeds if isinstance(seed, Image)]:
        if arguments.seedref is not None:
            log.info("`seedref` has no effect with a seed mask that is a volume")
        return volumes[0]
    if arguments.seedref is not None:
        return open_image(arguments.seedref, "`seedref`")
    if arguments.xfm is not None:
        raise InputError("surface seeds with `xfm` need `seedref`, an image in their space")
    return brain_mask


def _read_registration(
    arguments: TrackArguments, reference: Image, brain_mask: Image
) -> Registration | None:
    if arguments.xfm is None:
        if not reference.grid.matches(brain_mask.grid):
            raise InputError(
                f"{reference.label} is on another grid than {brain_mask.label}, and there is no "
                f"`xfm`: expected {brain_mask.grid}, found {reference.grid}"
            )
        return None
    forward = read_transform(arguments.xfm, "`xfm`")
    inverse = None if arguments.invxfm is None else read_transform(arguments.invxfm, "`invxfm`")
    return Registration(reference.grid, forward, inverse)


def _log_unused_arguments(arguments: TrackArguments) -> None:
    for name, required_name in _NO_EFFECT_WITHOUT:
        if arguments.is_set(name) and not arguments.is_set(required_name):
            log.info("`%s` has no effect without `%s`", name, required_name)
    if arguments.waycond != "AND" and not arguments.waypoints:
        log.info("`waycond` has no effect without `waypoints`")
    if arguments.meshspace:
        log.info("`meshspace` has no effect: surfaces are in world coordinates")
    if arguments.fibst != 1 and arguments.randfib:
        log.info("`fibst` has no effect unless `randfib=0`")


@define_workflow(TrackArguments, _build_layout)
def run_track(arguments: TrackArguments, run: RunContext) -> WorkflowResult:
    """Trace streamlines through fibre samples, and count the voxels and regions they visit.

    Returns
    -------
    WorkflowResult
        The maps "fdt_paths" and "status"; with `targetmasks` also "biggest_target" and
        "seeds_to_NAME", where the Nth mask is named "targetN" if it has no file. Its `values` are
        "waytotal" and "matrices": SciPy sparse arrays of streamline counts, under whichever of
        "targets", "network", "matrix1", "matrix2" and "matrix3" were requested. With
        `parcellation`, "connectome" holds the regions' "labels" and "names", and the arrays
        "counts", "counts_se", "normalised" and "lengths". With `sample`, "tract_means" and
        "tract_profile" hold the columns of those tables.
    """
    settings, points = _build_settings(arguments), _read_seed_points(arguments)
    density_names = _list_density_names(arguments, points)
    brain_mask = open_image(arguments.mask, "`mask`")
    prefix = arguments.samples
    if not isinstance(prefix, str):
        prefix = str(run.resolve_directory(prefix))
    samples = tracts.open_fibre_samples(prefix, "`samples`", brain_mask)
    seeds = [] if arguments.simple else _open_masks(arguments, "seed_masks", None)
    reference = _open_seed_reference(arguments, seeds, brain_mask)
    _log_unused_arguments(arguments)
    registration = _read_registration(arguments, reference, brain_mask)
    images = {name: _open_masks(arguments, name, reference) for name in _MASK_ARGUMENTS}
    targets = images["targets"] = images.pop("targetmasks")
    lazy_masks: dict[str, Any] = {kind: [*map(_wrap_mask, images[kind])] for kind in images}
    masks, target2 = Masks(**lazy_masks), None
    if arguments.target2 is not None:
        tracts.reject_surface(arguments.target2, "`target2`")
        target2 = open_image(arguments.target2, "`target2`")
        masks = replace(masks, target2=_LazyMask(target2), space2=target2.grid)
    region_names = read_connectome_names(arguments.label_names) if arguments.label_names else None
    if arguments.parcellation is not None:
        parcellation = LabelImage(open_image(arguments.parcellation, "`parcellation`", reference))
        labels = None if region_names is None else list(region_names)
        masks = replace(masks, parcellation=parcellation, labels=labels)
    sampled_images = read_sampled_images(arguments.sample, reference, brain_mask)
    outputs = TrackOutputs(arguments, run.outputs, reference.grid, seeds, targets, target2)
    outputs.check_names(density_names)
    seed_masks: list[Any] = [*map(_wrap_mask, seeds)]
    seed_masks += [_LazyVoxelMask(point, reference) for point in points]
    field = tracts.read_fibre_field(samples, brain_mask, arguments.fibthresh)
    job = TrackingJob.from_masks(field, seed_masks, settings, masks, registration)

    results = (
        iter([track_all_seeds(job, run.runner)]) if seeds else track_each_seed(job, run.runner)
    )
    first_result, totals = next(results), list[int]()
    for name, result in zip(density_names, itertools.chain([first_result], results), strict=True):
        outputs.add_density_maps(name, result)
        if settings.network:
            totals += map(
                int, np.bincount(job.seed_mask_indices, result.kept, minlength=len(seeds))
            )
        else:
            totals.append(int(result.kept.sum()))

    if not sum(totals):
        log.warning("no streamline met the selection criteria (0 retained), so the maps are empty")
    outputs.add_connectivity(job, first_result)
    run.outputs.add_text("waytotal", "".join(f"{total}\n" for total in totals))
    run.outputs.add_text("probtrackx.log", shlex.join(run.command_line) + "\n")
    values: dict[str, Any] = {"waytotal": totals, "matrices": first_result.counts}
    if first_result.connectome:
        values["connectome"] = add_connectome(run.outputs, first_result.connectome, region_names)
    if sampled_images:
        values |= add_profiles(run.outputs, sampled_images, job, first_result.streamlines)
    return run.finish(
        build_report(outputs, density_names[0], first_result, values),
        values=values,
        settings=asdict(settings) | {"fibthresh": arguments.fibthresh},
        seed_masks=[image.path and str(image.path) for image in seeds],
        targets=[image.path and str(image.path) for image in targets],
        waytotal=totals,
    )
