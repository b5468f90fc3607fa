"""`glm --fwhm` and the collinearity of a design, against nilearn and least squares."""

import nibabel as nib
import numpy as np
import pytest
from helpers import AFFINE
from meshes import compute_great_circle_distances, create_sphere
from nilearn.image import smooth_img

import bayesimg
from bayesimg.analyses.smoothing import smooth_series
from bayesimg.errors import AnalysisWarning
from bayesimg.parallel.runner import Runner
from bayesimg.stats.design import compute_collinearity


def test_smoothing_matches_nilearn_within_the_mask(shell, rng):
    regressor, mask = np.tile([1.0, -1], 20), rng.random((14, 12, 9)) < 0.8
    series = (
        100 + rng.normal(size=(*mask.shape, 40)) + rng.normal(size=(*mask.shape, 1)) * regressor
    )
    series[~mask], series[5, 5, 5], series[6, 6, 6, 3], mask[5:7, 5:7, 5:7] = 1e4, 0, np.nan, True
    np.savetxt("design.txt", regressor)
    images = [nib.Nifti1Image(array.astype("f4"), AFFINE) for array in (series, mask)]
    with pytest.warns(AnalysisWarning, match="constant or non-finite"):
        result = bayesimg.run_glm(
            images[0], design="design.txt", mask=images[1], fwhm=8, noest=True
        )
    is_valid = mask & (np.ptp(series, axis=3) > 0)
    total, weight = (
        smooth_img(nib.Nifti1Image(np.where(is_valid, array, 0.0), AFFINE), 8).get_fdata()
        for array in (series @ regressor / 40, 1)
    )
    # nilearn reflects the image at its faces.
    interior, cope = np.s_[4:-4, 4:-4, 2:-2], result.maps["cope1"].get_fdata()
    np.testing.assert_allclose(cope[interior], (total / weight * is_valid)[interior], atol=2e-3)


def test_mesh_kernel_has_the_stated_width():
    sphere = create_sphere(4, 0.1)
    impulse = np.eye(1, len(sphere), dtype=np.float32)
    smooth_series(impulse, sphere, 20.0, Runner(1))
    squared_distances = compute_great_circle_distances(sphere, 0) ** 2
    variance = np.average(squared_distances, weights=impulse[0] * sphere.vertex_areas) / 2
    assert np.sqrt(8 * np.log(2) * variance) == pytest.approx(20, rel=0.04)


def test_variance_inflation_is_that_of_a_regression_on_the_other_columns(rng):
    columns = rng.normal(size=(50, 5)) @ rng.normal(size=(5, 5))
    correlations, inflation = compute_collinearity(columns[:, :3], columns[:, 3:])
    np.testing.assert_allclose(correlations, np.corrcoef(columns[:, :3].T))
    np.testing.assert_allclose(inflation, np.linalg.inv(np.corrcoef(columns.T)).diagonal()[:3])
    design = np.column_stack([columns[:, [0, 0, 1]], np.ones(50)])
    inflation = compute_collinearity(design, np.empty((50, 0)))[1]
    assert np.isinf(inflation[:2]).all() and np.isfinite(inflation[2]) and np.isnan(inflation[3])
