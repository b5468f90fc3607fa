"""The anatomical steps: brain mask, tissue fractions, warp to the template and volumes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bayesimg.errors import InputError
from bayesimg.geometry.grid import Grid
from bayesimg.geometry.transforms import AffineTransform
from bayesimg.io.atlas import read_region_names
from bayesimg.io.images import create_grid, open_image
from bayesimg.io.tables import format_table, read_table
from bayesimg.io.template import get_template_path, open_template
from bayesimg.io.transforms import format_flirt_matrix
from bayesimg.pipelines.arguments import TEMPLATE_SPACE
from bayesimg.pipelines.context import StepContext, create_image, read_volume
from bayesimg.pipelines.dataset import Scan
from bayesimg.pipelines.graph import SourceFile, Step, StepFile
from bayesimg.pipelines.subject_plan import (
    GroupInput,
    SubjectPlan,
    format_prefix,
    format_step_name,
)

TISSUES = ("CSF", "GM", "WM")
SPACE = f"space-{TEMPLATE_SPACE}"
# A channel that covers less of the brain would remove the rest from the segmentation.
_MIN_CHANNEL_COVERAGE = 0.99


@dataclass(frozen=True)
class Anatomy:
    """The steps that the other modalities of a session build on."""

    head: SourceFile | StepFile
    mask: StepFile
    segmentation: Step
    volumes: Step
    standard: Step

    @property
    def registration_inputs(self) -> dict[str, SourceFile | StepFile]:
        """The arguments of `run_register_epi` that describe the T1."""
        return {
            "t1": self.head,
            "t1brain": self.segmentation / "brain.nii.gz",
            "wmseg": self.segmentation / "T1_pve_2.nii.gz",
        }


def average_heads(context: StepContext, images: Sequence[Path]) -> None:
    """Register repeated T1 images to the first, and average them at its intensity."""
    first, grid = read_volume(images[0])
    total, count = first.astype(np.float32), np.ones(grid.shape, np.float32)
    for path in images[1:]:
        result = context.run_workflow("register", path, ref=images[0], dof=6)
        context.copy_panels(result)
        volume = np.maximum(read_volume(result.maps["registered"])[0], 0)
        total += volume * (first[volume > 0].sum() / volume.sum())
        count += volume > 0
    context.save_array("head.nii.gz", total / count, grid)


def extract_brain(context: StepContext, head: Path) -> None:
    """Write the brain mask."""
    result = context.run_workflow("brainmask", head, nooutput=True)
    context.save_image("mask.nii.gz", result.maps["brain_mask"])
    context.copy_panels(result)
    context.add_measure("Brain mask (ml)", result.values["volume_ml"])


def register_channel(context: StepContext, image: Path, head: Path) -> None:
    """Write a T2 or FLAIR image on the T1's grid."""
    result = context.run_workflow("register", image, ref=head, dof=6, paddingsize=0.5)
    context.save_image("registered.nii.gz", result.maps["registered"])
    context.copy_panels(result)


def segment_tissues(context: StepContext, head: Path, mask: Path, channels: Sequence[Path]) -> None:
    """Write the tissue fractions, the bias field and the corrected brain."""
    volume, grid = read_volume(head)
    is_brain = read_volume(mask)[0] > 0
    volumes = [volume]
    for path in channels:
        channel = read_volume(path)[0]
        if (coverage := np.mean(channel[is_brain] > 0)) >= _MIN_CHANNEL_COVERAGE:
            volumes.append(channel)
        else:
            context.add_warning(
                f"the image of {path.parent.name} covers {coverage:.0%} of the brain, so the "
                "segmentation omits it"
            )
    images = [create_image(np.where(is_brain, each, 0), grid) for each in volumes]
    result = context.run_workflow(
        "segment",
        images,
        type=1,
        prefix="T1",
        bias=True,
        restore=True,
        output_directory=context.directory,
    )
    directory, suffix = context.directory, "_1" * (len(images) > 1)
    (directory / f"T1_restore{suffix}.nii.gz").rename(directory / "brain.nii.gz")
    (directory / f"T1_bias{suffix}.nii.gz").rename(directory / "bias.nii.gz")
    context.save_text("brain.json", {"SkullStripped": True})
    names = ["CSF", "Gray Matter", "White Matter"]
    context.save_text("dseg.tsv", format_table({"index": [1, 2, 3], "name": names}))
    brain, white = (read_volume(directory / each)[0] for each in ("brain", "T1_pve_2"))
    context.add_slices("The bias-corrected T1, with the white matter", brain, grid, outline=white)
    for tissue, volume_ml in zip(TISSUES, result.values["volumes"]["volume_ml"], strict=False):
        context.add_measure(f"{tissue} (ml)", volume_ml)


def warp_to_template(context: StepContext, brain: Path) -> None:
    """Write the fields to and from the template at 2 mm."""
    voxel_size = min(open_image(brain, "the T1").grid.spacing)
    result = context.run_workflow(
        "warp",
        brain,
        ref=get_template_path("T1_brain_2mm"),
        warpres=max(4.0, 2 * voxel_size),
        fout=context.directory / "field.nii.gz",
        invout=context.directory / "inverse.nii.gz",
    )
    context.copy_panels(result)
    context.add_measure("Local correlation² with the template", result.values["explained_variance"])


def create_standard_grid(resolution: float) -> Grid:
    """Return the template's field of view, with voxels of `resolution` mm."""
    template = open_template("T1_brain_2mm").grid
    scale = resolution / template.spacing[0]
    shape = tuple(int((size - 1) / scale) + 1 for size in template.shape)
    return create_grid(shape, template.affine @ np.diag([scale, scale, scale, 1]), "mni")


def resample_anatomy(
    context: StepContext, field: Path, images: dict[str, Path], resolution: float
) -> None:
    """Write the field onto the output grid, and the anatomical images through it."""
    grid, template = create_standard_grid(resolution), open_template("T1_brain_2mm")
    reference = create_image(np.zeros(grid.shape, np.uint8), grid)
    matrix = AffineTransform(np.eye(4)).to_fsl(template.grid, grid)
    postmat = context.save_text("template_to_grid.mat", format_flirt_matrix(matrix))
    composed = context.run_workflow(
        "transform_compose", reference, warp1=field, postmat=postmat, relout=True
    )
    warp = context.save_image("field.nii.gz", composed.maps["warp"])
    for name, path in images.items():
        result = context.run_workflow("resample", path, ref=reference, warp=warp, super=True)
        volume = read_volume(result.maps["resampled"])[0]
        context.save_array(f"{name}.nii.gz", volume >= 0.5 if name == "mask" else volume, grid)


def measure_volumes(context: StepContext, inverse: Path, grey: Path, totals: Path) -> None:
    """Write the atlas on the T1's grid, and the volumes of tissues and of regional grey matter."""
    atlas = get_template_path("cerebra_1mm")
    grids = (open_template(name).grid for name in ("cerebra_1mm", "T1_brain_2mm"))
    matrix = format_flirt_matrix(AffineTransform(np.eye(4)).to_fsl(*grids))
    premat = context.save_text("atlas_to_template.mat", matrix)
    result = context.run_workflow(
        "resample", atlas, ref=grey, premat=premat, warp=inverse, interp="nn"
    )
    labels = read_volume(context.save_image("atlas.nii.gz", result.maps["resampled"]))[0]
    fractions, grid = read_volume(grey)
    names = read_region_names(atlas.with_name("cerebra.tsv"), "the atlas")
    is_labelled = labels > 0
    sums = np.bincount(labels[is_labelled].astype(int), fractions[is_labelled], max(names) + 1)
    tissue_volumes = read_table(totals, "the volumes").get_numbers("volume_ml")[: len(TISSUES)]
    columns: dict[str, Any] = {
        "name": [*TISSUES, *names.values()],
        "volume_ml": [*tissue_volumes, *sums[[*names]] * grid.voxel_volume / 1000],
    }
    context.save_text("volumes.tsv", format_table(columns))
    context.save_text("atlas.tsv", format_table({"index": names, "name": names.values()}))


def _check_volumes(plan: SubjectPlan, scans: Sequence[Scan]) -> None:
    for scan in scans:
        with plan.collect_problems(scan):
            if scan.shape[3] != 1:
                raise InputError(f"expected one volume, found {scan.shape[3]}")
            if "echo" in scan.entities:
                raise InputError("separate echoes are not supported: combine them first")


def plan_anatomy(plan: SubjectPlan, heads: Sequence[Scan]) -> Anatomy:
    """Add the steps for the T1 images of one session."""
    graph, session = plan.graph, heads[0].session
    entities = {"sub": plan.label} | ({"ses": session} if session else {})
    prefix = format_prefix(entities, "anat")
    others = [each for each in plan.select_scans("anat", "T2w", "FLAIR") if each.session == session]
    _check_volumes(plan, [*heads, *others])

    def add_step(operation: str, function: Any, exports: dict[str, str], **arguments: Any) -> Step:
        paths = {name: f"{prefix}_{ending}" for name, ending in exports.items()}
        return graph.add_step(format_step_name(entities, operation), function, paths, **arguments)

    head: SourceFile | StepFile = SourceFile(heads[0].path)
    if len(heads) > 1:
        images = [SourceFile(scan.path) for scan in heads]
        head = add_step("T1w-average", average_heads, {}, images=images) / "head.nii.gz"
    exports = {"mask.nii.gz": "desc-brain_mask.nii.gz"}
    mask = add_step("T1w-brainmask", extract_brain, exports, head=head) / "mask.nii.gz"
    channels = {}
    for scan in others:
        if scan.suffix in channels:
            plan.warnings.append(f"{scan.name} is not used: only the first {scan.suffix} is")
            continue
        exports = {"registered.nii.gz": f"desc-preproc_{scan.suffix}.nii.gz"}
        inputs = {"image": SourceFile(scan.path), "head": head}
        step = add_step(f"{scan.suffix}-register", register_channel, exports, **inputs)
        channels[scan.suffix] = step / "registered.nii.gz"
    fraction_names = {tissue: f"T1_pve_{index}.nii.gz" for index, tissue in enumerate(TISSUES)}
    exports = {
        "brain.nii.gz": "desc-preproc_T1w.nii.gz",
        "brain.json": "desc-preproc_T1w.json",
        "bias.nii.gz": "desc-biasfield_T1w.nii.gz",
        "T1_pveseg.nii.gz": "dseg.nii.gz",
        "dseg.tsv": "dseg.tsv",
    } | {name: f"label-{tissue}_probseg.nii.gz" for tissue, name in fraction_names.items()}
    segmentation = add_step(
        "T1w-segment", segment_tissues, exports, head=head, mask=mask, channels=[*channels.values()]
    )
    exports = {
        "field.nii.gz": f"from-T1w_to-{TEMPLATE_SPACE}_mode-image_xfm.nii.gz",
        "inverse.nii.gz": f"from-{TEMPLATE_SPACE}_to-T1w_mode-image_xfm.nii.gz",
    }
    warp = add_step("T1w-warp", warp_to_template, exports, brain=segmentation / "brain.nii.gz")
    endings = {"brain": "desc-preproc_T1w", "mask": "desc-brain_mask"}
    endings |= {tissue: f"label-{tissue}_probseg" for tissue in TISSUES}
    standard = add_step(
        "T1w-standard",
        resample_anatomy,
        {f"{name}.nii.gz": f"{SPACE}_{ending}.nii.gz" for name, ending in endings.items()},
        field=warp / "field.nii.gz",
        images={"brain": segmentation / "brain.nii.gz", "mask": mask}
        | {tissue: segmentation / name for tissue, name in fraction_names.items()},
        resolution=plan.arguments.resolution,
    )
    volumes = add_step(
        "T1w-volumes",
        measure_volumes,
        {
            "atlas.nii.gz": "seg-CerebrA_dseg.nii.gz",
            "atlas.tsv": "seg-CerebrA_dseg.tsv",
            "volumes.tsv": "seg-CerebrA_volumes.tsv",
        },
        inverse=warp / "inverse.nii.gz",
        grey=segmentation / fraction_names["GM"],
        totals=segmentation / "T1_volumes.tsv",
    )
    plan.group_inputs.append(GroupInput("volumes", {}, session, {"table": volumes / "volumes.tsv"}))
    return Anatomy(head, mask, segmentation, volumes, standard)


class AnatomyPlanner:
    """Plans each session's anatomy once. A session without a T1 uses the subject's first."""

    def __init__(self, plan: SubjectPlan) -> None:
        self._plan = plan
        self._anatomies: dict[str | None, Anatomy] = {}
        self._heads: dict[str | None, list[Scan]] = {}
        for scan in plan.scans:
            is_magnitude = scan.entities.get("part", "mag") == "mag"
            if (scan.datatype, scan.suffix) == ("anat", "T1w") and is_magnitude:
                self._heads.setdefault(scan.session, []).append(scan)
        for heads in self._heads.values():
            unenhanced = [scan for scan in heads if "ce" not in scan.entities] or [*heads]
            plan.warnings += [
                f"{scan.name} is not used: its session has a T1w without a contrast agent"
                for scan in heads
                if scan not in unenhanced
            ]
            heads[:] = unenhanced

    def get_anatomy(self, session: str | None) -> Anatomy:
        """Return the anatomy of `session`, whose steps are added on first use."""
        if not self._heads:
            raise InputError("expected a T1w image in one of the subject's sessions, found none")
        session = session if session in self._heads else next(iter(self._heads))
        if session not in self._anatomies:
            self._anatomies[session] = plan_anatomy(self._plan, self._heads[session])
        return self._anatomies[session]

    def plan_selected_sessions(self) -> None:
        """Add the steps of every selected session that has a T1."""
        sessions = dict.fromkeys(scan.session for scan in self._plan.select_scans("anat", "T1w"))
        for session in sessions:
            self.get_anatomy(session)
        for scan in self._plan.select_scans("anat", "T2w", "FLAIR"):
            if scan.session not in sessions:
                self._plan.warnings.append(f"{scan.name} is not used: its session has no T1w")
