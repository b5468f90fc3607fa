"""Rows for tract-based spatial statistics."""

from collections.abc import Iterator

import nibabel as nib
import numpy as np
import scipy
from numpy.random import Generator

import bayesimg
from bayesimg.arrays import Floats
from bayesimg.geometry.grid import Grid
from bayesimg.simulation.fa_maps import simulate_fa_map
from bayesimg.simulation.head import create_head_grid
from bayesimg.workflows.tbss.example import render_standard_fa
from validation.scores import Row

GROUP_SIZE, FALL = 6, 0.1
CENTRE_MM, RADIUS_MM, MARGIN_MM = (-25, -15, 25), 25, 5


def sample_skeletons(rng: Generator, fa: Floats, grid: Grid) -> tuple[dict[str, Floats], Floats]:
    """Simulate two groups from `fa`, and sample them by each method.

    Returns the values, [voxel, subject], by method, and each voxel's distance from `CENTRE_MM`.
    """
    is_affected = np.linalg.norm(grid.get_voxel_centres() - CENTRE_MM, axis=-1) < RADIUS_MM
    scan = create_head_grid(2.5)
    images = [
        nib.Nifti1Image(simulate_fa_map(rng, truth, grid, scan, 0.04).astype("f4"), scan.affine)
        for truth in [fa] * GROUP_SIZE + [fa * (1 - FALL * is_affected)] * GROUP_SIZE
    ]
    maps = bayesimg.run_tbss(images, resolution=2, method="registration").maps
    mean, mask = maps["stats/mean_FA"], maps["stats/mean_FA_skeleton_mask"]
    projection = bayesimg.run_tbss_skeleton(mean, data=maps["stats/all_FA"])
    results = {
        "registration": maps["stats/all_FA_skeletonised"],
        "projection": projection.maps["projected"],
    }
    voxels = np.argwhere(mask.get_fdata())
    distances = np.linalg.norm(nib.affines.apply_affine(mask.affine, voxels) - CENTRE_MM, axis=1)
    return {name: np.asarray(each.dataobj)[*voxels.T] for name, each in results.items()}, distances


def validate_tbss(rng: Generator) -> Iterator[Row]:
    """Recover a fall in FA within a sphere, and count the false positives outside it."""
    values_by_method, distances = sample_skeletons(rng, *render_standard_fa())
    inside, outside = distances < RADIUS_MM - MARGIN_MM, distances > RADIUS_MM + MARGIN_MM
    for method, values in values_by_method.items():
        controls, patients = np.split(values, 2, axis=1)
        fall = 1 - patients[inside].mean() / controls[inside].mean()
        p_values = scipy.stats.ttest_ind(controls[outside], patients[outside], axis=1).pvalue
        false = np.mean(p_values < 0.01)
        yield Row("a 10% fall in FA", method, bias=fall / FALL - 1, false=false, claimed=0.01)
