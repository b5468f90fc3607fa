"""`run_segment` names its maps with or without a prefix."""

import nibabel as nib
import numpy as np
import pytest

import bayesimg
from bayesimg.errors import InputError
from bayesimg.simulation.structural import simulate_structural_scan


@pytest.mark.filterwarnings("ignore::bayesimg.errors.AnalysisWarning")
def test_prefix_changes_only_the_map_names(rng):
    scan = simulate_structural_scan(rng, 6.0, 40.0)
    image = nib.Nifti1Image(scan.images["T1"], np.diag([6.0, 6, 6, 1]))
    result, prefixed = bayesimg.run_segment(image), bayesimg.run_segment([image], prefix="T1")
    assert {"pve_0", "seg"} <= set(result.maps)
    assert list(prefixed.maps) == [f"T1_{name}" for name in result.maps]
    np.testing.assert_array_equal(prefixed.maps["T1_seg"].dataobj, result.maps["seg"].dataobj)
    assert result.values["volumes"]["class"] == ["CSF", "GM", "WM"]
    with pytest.raises(InputError, match="`prefix`"):
        bayesimg.run_segment(image, prefix="out/T1")


@pytest.mark.filterwarnings("ignore::bayesimg.errors.AnalysisWarning")
def test_volume_ranges_hold_the_truth(rng):
    scan = simulate_structural_scan(rng, 3.0, 40.0)
    image = nib.Nifti1Image(scan.images["T1"], np.diag([3.0, 3, 3, 1]))
    volumes = bayesimg.run_segment(image).values["volumes"]
    truth = np.sum(scan.fractions, axis=(1, 2, 3)) * 3**3 / 1000
    assert np.all((volumes["lower_ml"] < truth) & (truth < volumes["upper_ml"]))
    assert np.all(np.subtract(volumes["upper_ml"], volumes["lower_ml"]) < 0.2 * truth.sum())
