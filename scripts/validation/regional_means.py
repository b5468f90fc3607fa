"""Rows for the SDs of regional means."""

import tempfile
from collections.abc import Iterator

import nibabel as nib
import numpy as np
from numpy.random import Generator

import bayesimg
from validation.scores import Row

_REGION_COUNT, _REGION_SIZE = 400, 27


def _build_image(values: np.ndarray) -> nib.Nifti1Image:
    """Return [region, voxel, ...] as an image in which each region is a cube."""
    return nib.Nifti1Image(values.reshape(-1, 3, 3, *values.shape[2:]).astype("f4"), np.eye(4))


def _draw_noise(rng: Generator, count: int, autocorrelation: float) -> np.ndarray:
    """Return white noise plus AR(1) noise that a region shares, [region, voxel, observation]."""
    shared = rng.normal(size=(_REGION_COUNT, 1, count))
    for index in range(1, count):
        shared[..., index] *= np.sqrt(1 - autocorrelation**2)
        shared[..., index] += autocorrelation * shared[..., index - 1]
    return rng.normal(size=(_REGION_COUNT, _REGION_SIZE, count)) + 0.5 * shared


def _compute_coverage(result: object, name: str, truth: float) -> float:
    atlas = _build_image(np.indices((_REGION_COUNT, _REGION_SIZE))[0] + 1)
    table = bayesimg.run_regions(result, atlas=atlas, map=name).values["table"]
    return np.mean(np.less(table["lower_95"], truth) & np.greater(table["upper_95"], truth))


def validate_regions(rng: Generator) -> Iterator[Row]:
    """Score regions of 27 voxels, a fifth of whose noise variance is shared."""
    times = np.arange(200)
    with tempfile.TemporaryDirectory() as scratch:
        for name, regressor in (("blocks", times // 10 % 2), ("events", rng.random(200) < 0.2)):
            np.savetxt(design := f"{scratch}/design.txt", regressor - regressor.mean())
            series = _build_image(100 + regressor + _draw_noise(rng, 200, 0.7))
            result = bayesimg.run_glm(series, design=design)
            yield Row("`glm`", f"{name}, slow shared noise", _compute_coverage(result, "cope1", 1))
        for count in (8, 40):
            series = _build_image(1 + _draw_noise(rng, count, 0))
            result = bayesimg.run_fit(
                series, model="poly", model_options={"degree": 0}, error_components=True
            )
            yield Row("`fit`", f"{count} volumes", _compute_coverage(result, "mean_c0", 1))
            result = bayesimg.run_group(series, error_components=True)
            yield Row("`group`", f"{count} subjects", _compute_coverage(result, "cope1", 1))
