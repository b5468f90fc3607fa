"""Group-level workflows, called on images and results in memory."""

import nibabel as nib
import numpy as np
import pytest
from helpers import AFFINE
from scipy import stats

import bayesimg
from bayesimg.analyses.bms import bms
from bayesimg.errors import InputError

SHAPE = (6, 6, 4)


def create_images(arrays):
    return [nib.Nifti1Image(np.float32(array), AFFINE) for array in arrays]


def test_group_defaults_to_the_one_sample_mean(rng):
    copes = rng.normal(1, 1, (8, *SHAPE))
    result = bayesimg.run_group(create_images(copes))
    expected = stats.ttest_1samp(copes, 0).statistic
    np.testing.assert_allclose(result.maps["tstat1"].dataobj, expected, atol=1e-4)
    probability = bayesimg.run_ppm(result, effect=0.5).maps["ppm"].dataobj
    expected = stats.ttest_1samp(copes, 0.5, alternative="less").pvalue
    np.testing.assert_allclose(probability, expected, atol=1e-5)


def test_group_rejects_inconsistent_image_lists(rng):
    copes = create_images(rng.normal(1, 1, (4, *SHAPE)))
    with pytest.raises(InputError, match="`varcope` has 3 volumes, but `cope` has 4"):
        bayesimg.run_group(copes, varcope=create_images(np.ones((3, *SHAPE))))
    with pytest.raises(InputError, match="subjects 1 and 5 have identical maps"):
        bayesimg.run_group([*copes, copes[0]])
    with pytest.raises(InputError, match=r"item 5 .* expected one volume"):
        bayesimg.run_group([*copes, *create_images([np.ones((*SHAPE, 2))])])
    with pytest.raises(InputError, match="require `tcontrastsfile`"):
        bayesimg.run_group(copes, designfile="design.mat")


def test_ppm_compares_lists_of_numbers():
    a, b = [4.1, 5.2, 4.8, -4.4], np.array([6, 5.1, 6.6, 5.9])
    result = bayesimg.run_ppm(a=a, b=b, paired=True, interval=(-1, 1))
    expected = stats.ttest_rel(b, a, alternative="less").pvalue
    assert result.values["probability"] == pytest.approx(expected)
    assert 0 < result.values["prob_interval"] < 1


def test_bms_accepts_images_by_model_name(rng):
    values = rng.normal(-300, 15, (10, 1, *SHAPE)) + rng.normal(size=(10, 2, *SHAPE))
    evidence = {"short": create_images(values[:, 0]), "long": create_images(values[:, 1])}
    ones = create_images(np.ones((10, *SHAPE)))
    result = bayesimg.run_bms(evidence, parameter={"short": 0, "long": ones})
    expected = bms(values)
    assert result.values["models"] == ["short", "long"]
    for name, array in (("alpha", expected.alpha), ("average", expected.attributions[:, 1])):
        np.testing.assert_allclose(result.maps[name].dataobj, np.moveaxis(array, 0, -1), atol=1e-3)


@pytest.mark.parametrize("runmode", ["fe", "flame12"])
def test_glm_group_and_ppm_run_in_one_process(tmp_path, monkeypatch, rng, runmode):
    monkeypatch.chdir(tmp_path)
    events = tmp_path / "events.tsv"
    rows = [f"{onset}\t20\ttask\n" for onset in range(10, 160, 40)]
    events.write_text("onset\tduration\ttrial_type\n" + "".join(rows))
    is_active = np.indices(SHAPE)[0] < 2
    response = (2 * np.arange(80) - 15) % 40 < 20  # the blocks, delayed by 5 s
    series = 1000 + 30 * is_active[..., None] * response + rng.normal(0, 10, (2, *SHAPE, 80))
    (mask,) = create_images([np.ones(SHAPE)])

    first = [
        bayesimg.run_glm(image, events=events, mask=mask, tr=2) for image in create_images(series)
    ]
    copes, varcopes = ([result.maps[name] for result in first] for name in ("cope1", "varcope1"))
    second = bayesimg.run_group(copes, varcope=varcopes, runmode=runmode)
    group_ppm, subject_ppm = (bayesimg.run_ppm(result) for result in (second, first[0]))

    values, variances = (np.array([i.dataobj for i in images]) for images in (copes, varcopes))
    mean = second.maps["cope1"].get_fdata()
    assert (values.min(axis=0) - 1e-4 < mean).all() and (mean < values.max(axis=0) + 1e-4).all()
    if runmode == "fe":
        np.testing.assert_allclose(mean, np.average(values, 0, 1 / variances), atol=1e-5)
    assert second.provenance["effect_units"] == "percent"
    t, dof = (second.maps[name].get_fdata() for name in ("tstat1", "tdof_t1"))
    np.testing.assert_allclose(group_ppm.maps["ppm"].dataobj, stats.t.cdf(t, dof), atol=1e-5)
    expected = stats.norm.cdf(first[0].maps["zstat1"].dataobj)
    np.testing.assert_allclose(subject_ppm.maps["ppm"].dataobj, expected, atol=1e-4)
    assert subject_ppm.maps["thresh"].get_fdata()[is_active].all()
    assert list(tmp_path.iterdir()) == [events]
