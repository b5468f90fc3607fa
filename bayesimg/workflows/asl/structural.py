"""The structural image of an ASL run. What the caller did not pass is estimated when needed."""

import functools
from dataclasses import replace
from pathlib import Path

import numpy as np

from bayesimg.arrays import Floats, Mask
from bayesimg.errors import InputError
from bayesimg.geometry.fsl_chain import FslTransform, build_chain, check_warp_grid
from bayesimg.geometry.grid import Grid
from bayesimg.geometry.transforms import Transform, Warp
from bayesimg.io.images import Image, create_grid, find_images, open_image
from bayesimg.io.template import open_template
from bayesimg.io.transforms import add_warp, read_flirt_matrix
from bayesimg.logs import get_logger
from bayesimg.workflows.asl.arguments import AslArguments
from bayesimg.workflows.context import RunContext
from bayesimg.workflows.transform_inputs import read_warp

log = get_logger(__name__)

STRUCT_SPACE, STD_SPACE = "struct_space/", "std_space/"
TISSUES = ("csf", "gm", "wm")
# For each argument, the images of an fsl_anat directory that can supply it, in order of preference.
_FSL_ANAT_NAMES = {
    "struct": ("T1_biascorr", "T1"),
    "sbrain": ("T1_biascorr_brain", "T1_brain"),
    "fastsrc": ("T1_fast_pve_0",),
    "warp": ("T1_to_MNI_nonlin_field", "T1_to_MNI_nonlin_coeff"),
}
_MNI152_SHAPE = 91, 109, 91
_MNI152_AFFINE = np.array([[-2.0, 0, 0, 90], [0, 2, 0, -126], [0, 0, 2, -72], [0, 0, 0, 1]])


def _apply_fsl_anat_defaults(arguments: AslArguments) -> AslArguments:
    """Return `arguments`, with the files of `fslanat` in place of those that were not passed."""
    if arguments.fslanat is None:
        return arguments
    paths = {}
    for argument, names in _FSL_ANAT_NAMES.items():
        candidates = (str(Path(arguments.fslanat, name)) for name in names)
        if getattr(arguments, argument) is None and (
            path := next(filter(find_images, candidates), None)
        ):
            paths[argument] = path.removesuffix("_pve_0")
    if arguments.struct is None and "struct" not in paths:
        raise InputError(
            f"`fslanat`: expected the image T1_biascorr or T1 in {arguments.fslanat}, found neither"
        )
    if arguments.struct2std is not None:
        paths.pop("warp", None)
    return replace(arguments, **paths)  # type: ignore[arg-type]


def _read_fractions(prefix: str, index: int, like: Image) -> Floats:
    image = open_image(f"{prefix}_pve_{index}", "`fastsrc`", like)
    fractions = np.nan_to_num(image.read_volume())
    if not (fractions.min() > -0.01 and 0.5 < fractions.max() < 1.01):
        raise InputError(
            f"{image.label}: expected tissue fractions from 0 to 1, found {fractions.min():.3g} "
            f"to {fractions.max():.3g}"
        )
    return np.clip(fractions, 0, 1)


class StructuralImage:
    """A T1-weighted image. Its files are opened, and so checked, before any work."""

    def __init__(self, arguments: AslArguments, run: RunContext) -> None:
        arguments = _apply_fsl_anat_defaults(arguments)
        self._seed, self._run = arguments.seed, run
        self._brain_image = None
        source = arguments.sbrain if arguments.struct is None else arguments.struct
        assert source is not None
        self.image = open_image(source, "`sbrain`" if arguments.struct is None else "`struct`")
        self.grid = self.image.grid
        if arguments.sbrain is not None:
            self._brain_image = open_image(arguments.sbrain, "`sbrain`", self.image)
        self._fractions = None
        if prefix := arguments.fastsrc:
            self._fractions = [_read_fractions(prefix, index, self.image) for index in range(3)]
        self._step: FslTransform | None = None
        if arguments.warp is not None:
            self._step = read_warp(arguments.warp, "`warp`")
        elif arguments.struct2std is not None:
            self._step = read_flirt_matrix(arguments.struct2std, "`struct2std`")
        self._standard = None
        if arguments.stdbrain is not None:
            self._standard = open_image(arguments.stdbrain, "`stdbrain`")
        self.standard_grid = self._resolve_standard_grid()

    def _resolve_standard_grid(self) -> Grid:
        grid = (self._standard or open_template("T1_brain_2mm")).grid
        if not isinstance(warp := self._step, Warp):
            return grid
        if self._standard:
            check_warp_grid(warp, grid, "`warp`")
            return grid
        if warp.grid.has_orientation:
            return create_grid(warp.grid.shape, warp.grid.affine, "mni")
        # A file of coefficients stores only the shape and voxel size of its reference.
        for each in (grid, create_grid(_MNI152_SHAPE, _MNI152_AFFINE, "mni")):
            if warp.grid.shape == each.shape and np.allclose(warp.grid.pixdim, each.pixdim):
                return each
        raise InputError(
            f"`warp`: expected a field with an sform, or one for a 2 mm template; found "
            f"{warp.grid}. Pass its reference image as `stdbrain`"
        )

    def read_standard_brain(self) -> Floats | None:
        """Return the image on `standard_grid`, unless only a warp to another template is known."""
        image = self._standard or open_template("T1_brain_2mm")
        return image.read_volume() if image.grid.matches(self.standard_grid) else None

    @functools.cached_property
    def brain(self) -> Floats:
        """The image, which is 0 outside the brain."""
        from bayesimg.analyses.segment.screening import detect_whole_head

        image = self._brain_image or self.image
        values = np.nan_to_num(image.read_volume(), posinf=0, neginf=0)
        if not (finding := detect_whole_head(values, values > 0, self.grid.spacing)):
            return values
        if self._brain_image:
            raise InputError(f"{image.label}: expected an extracted brain, found a head: {finding}")
        from bayesimg.analyses.brainmask import extract_brain
        from bayesimg.workflows.brainmask.template import read_brain_template

        log.info("%s is a whole head, so its brain is extracted", image.label)
        mask = extract_brain(values, self.grid, read_brain_template(), label=image.label).mask
        return np.where(mask, values, np.float32(0))

    @property
    def brain_mask(self) -> Mask:
        """The voxels of the brain."""
        return self.brain > 0

    @functools.cached_property
    def fractions(self) -> dict[str, Floats]:
        """The fraction of each of `TISSUES`, [x, y, z]."""
        if (fractions := self._fractions) is None:
            from bayesimg.analyses.segment import segment

            names, runner = [self.image.label], self._run.runner
            result = segment([self.brain], self.grid.affine, names=names, jobs=runner)
            fractions = [result.voxels.scatter(row) for row in result.fractions]
        return dict(zip(TISSUES, fractions, strict=True))

    @functools.cached_property
    def from_standard(self) -> Transform:
        """The map from standard world coordinates to those of the image."""
        if self._step is not None:
            return build_chain([self._step], self.grid, self.standard_grid)
        from bayesimg.analyses.warp.pipeline import register_nonlinear

        standard = self._standard or open_template("T1_brain_2mm")
        if not self._standard:
            log.info("standard space is our ICBM152 2009 template, which is not FSL's MNI152")
        field = register_nonlinear(
            *(self.brain, self.grid, standard.read_volume(), standard.grid),
            labels=(self.image.label, standard.label),
            seed=self._seed,
            jobs=self._run.runner,
        ).field
        warp = field.to_fsl(self.grid, relative=True)
        add_warp(self._run.outputs, f"{STD_SPACE}struct2std_warp", warp)
        return field
