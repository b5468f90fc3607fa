"""Rows for `bids`: simulated studies of moving, distorted subjects, with and without effects."""

import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import nibabel as nib
import numpy as np
from numpy.random import Generator

import bayesimg
from bayesimg.io.output_directory import OutputLayout
from bayesimg.pipelines.example import StudySettings, add_study
from bayesimg.simulation.study import EFFECT_CENTRES
from bayesimg.workflows.arguments import CommonArguments
from bayesimg.workflows.context import Frontend, open_run
from validation.scores import Row

_SETTINGS = StudySettings(
    subject_count=12, voxel_size=5, t1_voxel_size=3.5, volume_count=40, modalities=("bold", "asl")
)
_PATTERNS = {
    "face": "func/*contrast-face_desc-mean",
    "house": "func/*contrast-house_desc-mean",
    "perfusion": "perf/*desc-patientsMinusControls",
}
_MAX_POSITION_ERROR_MM = 2.0
# Beyond this distance an effect is under 0.1% of its peak, even after smoothing.
_EFFECT_RADIUS_MM = 30.0


def run_study(directory: Path, settings: StudySettings) -> None:
    """Simulate a study in `directory`, and analyse it. Steps with unchanged inputs are reused."""
    arguments = CommonArguments(output_directory=str(directory / "raw"), overwrite=True)
    with open_run(OutputLayout("simulate", log_name=""), arguments, Frontend([])) as run:
        add_study(run.outputs, settings)
        run.finish(None)
    result = bayesimg.run_bids(
        directory / "raw",
        directory / "derivatives",
        "group",
        resolution=settings.voxel_size - 1,
        covariates="group",
        group_contrast=["mean", "patients - controls"],
        permutations=1000,
    )
    if result.failures:
        raise RuntimeError(f"the study failed: {result.failures}")


def measure_effect(directory: Path, name: str) -> tuple[float, np.ndarray]:
    """Return the error of an effect's centroid, and each significant voxel's distance, in mm."""
    effect, thresholded = [
        nib.load(next(directory.glob(f"derivatives/group/{_PATTERNS[name]}_stat-{kind}_*")))
        for kind in ("effect", "zThresholded")
    ]
    is_significant = thresholded.get_fdata() != 0
    offsets = nib.affines.apply_affine(effect.affine, np.argwhere(is_significant))
    offsets -= EFFECT_CENTRES[name]
    if not len(values := effect.get_fdata()[is_significant]):
        return np.inf, np.empty(0)
    centroid = np.average(offsets, axis=0, weights=np.maximum(values - values.max() / 2, 1e-12))
    return float(np.linalg.norm(centroid)), np.linalg.norm(offsets, axis=1)


def validate_bids(rng: Generator) -> Iterator[Row]:
    """Score the position of each effect, and the clusters of a null study."""
    settings = replace(_SETTINGS, seed=int(rng.integers(2**32)))
    with tempfile.TemporaryDirectory() as name:
        run_study(directory := Path(name), settings)
        errors = []
        for effect in _PATTERNS:
            error, distances = measure_effect(directory, effect)
            errors.append(error)
            remote_count = np.sum(distances > _EFFECT_RADIUS_MM)
            print(f"{effect}: {error:.2f} mm; {remote_count} remote voxel(s)", file=sys.stderr)
        data = f"12 subjects; errors of {', '.join(f'{error:.1f}' for error in errors)} mm"
        yield Row("effects within 2 mm", data, np.mean(np.less(errors, _MAX_POSITION_ERROR_MM)))
        run_study(directory, replace(settings, has_effects=False))
        has_clusters = [len(measure_effect(directory, effect)[1]) > 0 for effect in _PATTERNS]
        yield Row("clusters", "3 maps of a null study", false=np.mean(has_clusters), claimed=0.05)
