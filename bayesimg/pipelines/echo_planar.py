"""What BOLD and diffusion series share: their registration to the T1, and motion measures."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bayesimg.arrays import Floats
from bayesimg.errors import InputError
from bayesimg.io.transforms import format_flirt_matrix, read_flirt_matrix
from bayesimg.pipelines.context import StepContext, read_volume
from bayesimg.workflows.result import WorkflowResult

# Larger voxels do not resolve the cortex, and bright CSF can bias boundary-based registration.
_MAX_CORTEX_THICKNESS_MM = 3.5


def add_motion_measures(context: StepContext, confounds: Mapping[str, Floats]) -> None:
    """Record the framewise displacement of `run_realign`."""
    displacements = np.asarray(confounds["framewise_displacement"], float)
    context.add_measure("Mean framewise displacement (mm)", np.nanmean(displacements))
    context.add_measure("Maximum framewise displacement (mm)", np.nanmax(displacements))


def resample_from_t1(
    context: StepContext, image: Any, reference: Path, to_t1: Path, **options: Any
) -> Any:
    """Return the values of an `image` on the T1's grid, resampled to `reference`."""
    inverse = np.linalg.inv(read_flirt_matrix(str(to_t1), "the registration"))
    premat = context.save_text("from_t1.mat", format_flirt_matrix(inverse))
    result = context.run_workflow("resample", image, ref=reference, premat=premat, **options)
    return read_volume(result.maps["resampled"])[0]


def _register_by_intensity(
    context: StepContext, epi: Path, boundary: WorkflowResult, brain: Path
) -> WorkflowResult:
    """Register the undistorted image by the intensity model, starting from the `boundary` fit."""
    image: Any = epi
    if (name := "registered_fieldmaprads2epi") in boundary.maps:
        options = {"fieldmap": boundary.maps[name], "interp": "spline"}
        image = context.run_workflow("resample", epi, ref=epi, **options).maps["resampled"]
    initial = context.save_text("boundary.mat", boundary.texts["registered.mat"])
    return context.run_workflow("register", image, ref=brain, dof=6, init=initial, nosearch=True)


def register_to_t1(
    context: StepContext, image: Path, readout: Mapping[str, Any], inputs: Mapping[str, Path]
) -> None:
    """Write the matrix from the undistorted `image` to the T1, and any field on its grid."""
    volume, grid = read_volume(image)
    epi = context.save_array("epi.nii.gz", volume, grid)
    context.save_text("epi.json", readout)
    result = boundary = context.run_workflow("register_epi", epi, **inputs)
    if np.cbrt(grid.voxel_volume) > _MAX_CORTEX_THICKNESS_MM:
        with contextlib.suppress(InputError):  # the boundary fit then stands
            candidates = boundary, _register_by_intensity(context, epi, boundary, inputs["t1brain"])
            result = min(candidates, key=lambda each: each.values["expected_error"])
    matrix = context.save_text("to_t1.mat", format_flirt_matrix(result.values["matrix"]))
    if "fmap" in inputs:
        field = boundary.maps["registered_fieldmaprads2str"]
        context.save_array("field.nii.gz", resample_from_t1(context, field, epi, matrix), grid)
    context.add_note(f"Cost: {'white-matter boundary' if result is boundary else 'intensity'}")
    context.copy_panels(result)
    context.add_measure("Registration error (mm)", result.values["expected_error"])
