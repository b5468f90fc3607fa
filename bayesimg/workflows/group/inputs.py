"""A group study's opened inputs, and flameo's form of them: images and design files."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from bayesimg.analyses.group.study import Study
from bayesimg.arrays import Floats, Integers
from bayesimg.errors import InputError
from bayesimg.geometry.domain import Domain
from bayesimg.io.designs import read_contrasts, read_design, read_groups
from bayesimg.io.images import Image, open_image
from bayesimg.io.subjects import check_single_volumes, count_volumes, read_subject_rows
from bayesimg.io.tables import split_comma_list
from bayesimg.parallel.runner import Runner
from bayesimg.stats.design import Contrasts
from bayesimg.workflows.arguments import ImageSource
from bayesimg.workflows.group.arguments import GroupArguments


@dataclass(frozen=True, eq=False)
class GroupInputs:
    """A study whose images have been opened, but not yet read.

    Each list of images is empty, or has one image per subject, or one with a volume per subject.
    """

    copes: list[Image]
    variances: list[Image]
    dofs: list[Image] | Floats
    design: Floats
    groups: Integers
    contrasts: Contrasts
    subjects: Sequence[str]
    labels: tuple[str, str]  # of the design and the contrasts, for messages
    regressors: Sequence[str] = ()
    voxelwise: dict[int, Image] = field(default_factory=dict)
    blocks: Integers | None = None
    first_level_contrast: str | None = None

    def read_study(self, voxels: Domain, runner: Runner, *, uses_dofs: bool) -> Study:
        """Read the images at `voxels`."""

        def read_rows(images: list[Image] | Floats) -> Floats | None:
            if not isinstance(images, list):
                return images
            return read_subject_rows(images, voxels) if images else None

        sources = [self.copes, self.variances, self.dofs if uses_dofs else []]
        copes, variances, dofs = runner.map(read_rows, sources)
        return Study.of(
            np.asarray(copes),
            variances,
            self.design,
            groups=self.groups,
            dofs=dofs,
            voxelwise={k: image.read_series(voxels) for k, image in self.voxelwise.items()},
            zero_is_missing=True,
        )


def _open_subject_images(
    sources: Sequence[ImageSource], label: str, copes: Sequence[Image] = ()
) -> list[Image]:
    """Open an image per subject, or one of all subjects. Grids and counts must match `copes`."""
    images: list[Image] = []
    for number, source in enumerate(sources, 1):
        item_label = f"{label} item {number}" if len(sources) > 1 else label
        images.append(open_image(source, item_label, next(iter(copes or images), None)))
    if len(images) > 1:
        check_single_volumes(images)
    if images and copes and count_volumes(images) != count_volumes(copes):
        raise InputError(
            f"{images[0].label if len(images) == 1 else label} has {count_volumes(images)} "
            f"volumes, but `cope` has {count_volumes(copes)}"
        )
    return images


def _open_voxelwise_regressors(arguments: GroupArguments, copes: list[Image]) -> dict[int, Image]:
    numbers = split_comma_list(arguments.voxelwise_ev_numbers)
    sources: list[ImageSource] = []
    for source in arguments.voxelwise_ev_filenames:
        sources += split_comma_list(source) if isinstance(source, str) else [source]
    if not len(numbers) == len({int(n) for n in numbers if n.isdecimal()}) == len(sources):
        raise InputError(
            "`voxelwise_ev_numbers`: expected a distinct regressor number for each of the "
            f"{len(sources)} `voxelwise_ev_filenames`, found {', '.join(numbers) or 'none'}"
        )
    return {
        int(number) - 1: _open_subject_images([source], "`voxelwise_ev_filenames`", copes)[0]
        for number, source in zip(numbers, sources, strict=True)
    }


def open_flameo_inputs(arguments: GroupArguments) -> GroupInputs:
    """Open the images and read the design files. The default design is the one-sample mean."""
    copes = _open_subject_images(arguments.cope, "`cope`")
    subject_count = count_volumes(copes)
    cope_label = copes[0].label if len(copes) == 1 else "`cope`"
    variances = _open_subject_images(arguments.varcope, "`varcope`", copes)
    dofs = _open_subject_images(arguments.dofvarcope, "`dofvarcope`", copes)
    design: Floats = np.ones((subject_count, 1))
    groups: Integers = np.ones(subject_count, int)
    contrasts = Contrasts.from_weights([[1.0]], ["mean"])
    if arguments.designfile:
        design = read_design(arguments.designfile, "`designfile`", subject_count, cope_label)
    if arguments.covsplitfile:
        groups = read_groups(arguments.covsplitfile, "`covsplitfile`", subject_count, cope_label)
    if path := arguments.tcontrastsfile:
        f_path = arguments.fcontrastsfile
        contrasts = read_contrasts(path, "`tcontrastsfile`", f_path, "`fcontrastsfile`")
    blocks = None
    if arguments.blocks:
        blocks = read_groups(arguments.blocks, "`blocks`", subject_count, cope_label)
    design_label = f"`designfile` ({arguments.designfile or 'by default the mean'})"
    return GroupInputs(
        copes,
        variances,
        dofs,
        design,
        groups,
        contrasts,
        [str(k + 1) for k in range(subject_count)],
        (design_label, f"`tcontrastsfile` ({path})"),
        voxelwise=_open_voxelwise_regressors(arguments, copes),
        blocks=blocks,
    )
