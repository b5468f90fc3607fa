"""flameo's options, FEAT's slices, and missing, duplicate or contradictory group inputs."""

from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from helpers import AFFINE, load_image, load_provenance, save_image
from scipy import stats

from bayesimg.analyses.group import Study, correct, fit_group
from bayesimg.geometry.voxels import Voxels

SHAPE = (6, 6, 4)
SUBJECT_COUNT = 12
GROUPS = np.repeat(np.eye(2), SUBJECT_COUNT // 2, axis=0)
OLS = "bayesimg-group --cope=cope --dm=design --tc=contrasts --ld=out"
FLAME = f"{OLS} --vc=varcope --runmode=flame1"
TABLE = "bayesimg-group --table=table.tsv --ld=out --overwrite"


@pytest.fixture
def copes(shell, rng):
    values = rng.normal(2, 1, (*SHAPE, SUBJECT_COUNT))
    save_image("cope", values)
    save_image("varcope", np.full(values.shape, 0.5))
    np.savetxt("design", GROUPS)
    np.savetxt("contrasts", [[1, -1]])
    return values


def write_table(copes, **columns):
    for k in range(SUBJECT_COUNT):
        save_image(f"c{k}", copes[..., k])
    columns = {"cope": [f"c{k}" for k in range(SUBJECT_COUNT)]} | columns
    rows = [columns, *zip(*columns.values(), strict=True)]
    Path("table.tsv").write_text("".join("\t".join(map(str, row)) + "\n" for row in rows))


def mark_units(name, units):
    image = nib.Nifti1Image(np.float32(load_image(name)), AFFINE)
    image.header["descrip"] = f"units={units}"
    nib.save(image, f"{name}.nii.gz")


def compute_two_sample_t(copes):
    return stats.ttest_ind(copes[..., :6], copes[..., 6:], axis=-1).statistic


FLAMEO_WORKING_OPTIONS = {
    "--cope --copefile": "=cope",
    "--vc --vcope --varcope --varcopefile": "=varcope",
    "--dvc --dvcope --dofvarcope --dofvarcopefile": "=dofs",
    "--mask --maskfile": "=mask",
    "--dm --designfile": "=design",
    "--cs --csf --covsplitfile": "=groups",
    "--tc --tcf --tcontrastsfile": "=contrasts",
    "--fc --fcf --fcontrastsfile": "=ftests",
    "--ld --logdir": "=out",
    "--io --inferoutliers": "",
    "--npo --nopeoutput": "",
    "--runmode": "=flame12",
    "--seed": "=10",
    "--ven --voxelwise_ev_numbers": "=3",
    "--vef --voxelwise_ev_filenames": "=regressor",
}
FLAMEO_LOGGED_OPTIONS = {
    "-v -V --verbose": "",
    "--debug --debuglevel": "=1",
    "--to --timingon": "",
    "--nj --njumps": "=10000",
    "--bi --burnin": "=500",
    "--se --sampleevery": "=1",
    "--zlt": "=2.25",
    "--zut": "=2.65",
    "--fm --fixmean": "",
    "--sdof --sigma_dofs": "=-1",
    "--so": "=-1",
    "--ioni": "=12",
    "--outputdof": "",
}


def test_every_flameo_option_works_or_is_logged_or_rejected(shell, copes, rng):
    save_image("dofs", np.full(copes.shape, 20))
    save_image("regressor", rng.normal(size=copes.shape))
    save_image("mask", np.broadcast_to(np.arange(4) == 1, SHAPE))
    np.savetxt("design", np.c_[GROUPS, np.ones(SUBJECT_COUNT)])
    np.savetxt("contrasts", [[1, -1, 0]])
    np.savetxt("groups", np.ones(SUBJECT_COUNT))
    np.savetxt("ftests", [1])
    z_maps = []
    for index in range(4):
        options = FLAMEO_WORKING_OPTIONS | FLAMEO_LOGGED_OPTIONS
        flags = [(4 * names.split())[index] + value for names, value in options.items()]
        shell.assert_succeeds(f"bayesimg-group {' '.join(flags)} --overwrite")
        assert Path("out/logfile").read_text().count("has no effect") == len(FLAMEO_LOGGED_OPTIONS)
        z_maps.append(load_image("out/zfstat1"))
    assert np.count_nonzero(z_maps[0]) == 36 and not np.ptp(z_maps, axis=0).any()


@pytest.mark.parametrize(
    "mode", ["fe", "ols --permutations=20", "ols --io", "flame1 --io --report", "flame12"]
)
def test_empty_slices_write_the_same_files_as_full_slices(shell, copes, rng, mode):
    values = copes[:, :, :1]
    np.savetxt("design", np.c_[GROUPS, np.ones(SUBJECT_COUNT)])
    np.savetxt("contrasts", [[1, -1, 0], [0, 0, 1]])
    np.savetxt("ftests", [[1, 1]])
    corner = np.arange(36).reshape(6, 6, 1) == 0
    shapes = []
    for mask, has_data in ((corner | True, 1), (corner & False, 0), (corner, 0), (corner, 1)):
        save_image("mask", mask)
        save_image("cope", has_data * values)
        save_image("varcope", np.full(values.shape, has_data * 0.5))
        save_image("dofs", np.full(values.shape, has_data * 50))
        save_image("regressor", has_data * rng.normal(size=values.shape))
        shell.assert_succeeds(
            f"{OLS} --vc=varcope --dvc=dofs --mask=mask --fc=ftests --ven=3 --vef=regressor "
            f"--runmode={mode} --overwrite"
        )
        maps = {path.name: nib.load(path).get_fdata() for path in Path("out").glob("*.nii.gz")}
        shapes.append({name: array.shape for name, array in maps.items()})
        assert np.array_equal(maps["zstat1.nii.gz"] != 0, mask * has_data)
        del maps["status.nii.gz"]
        assert has_data or not any(array.any() for array in maps.values())
    assert shapes == shapes[:1] * 4 and shapes[0]["res4d.nii.gz"] == values.shape


def test_empty_mask_of_a_volume_is_an_error(shell, copes):
    save_image("mask", np.zeros(SHAPE))
    shell.assert_fails(f"{OLS} --mask=mask", "is empty")


def test_ols_with_outlier_inference_downweights_an_outlier(shell, copes):
    copes[..., 0] += 50
    save_image("cope", copes)
    shell.assert_succeeds(f"{OLS} --runmode=ols --io")
    expected = copes[..., 1:6].mean(axis=-1) - copes[..., 6:].mean(axis=-1)
    assert np.median(np.abs(load_image("out/cope1") - expected)) < 0.02
    assert load_image("out/prob_outlier1")[..., 0].min() > 0.9


@pytest.mark.parametrize("fill", [0, np.nan])
def test_filled_subjects_are_missing_in_ols(shell, copes, fill):
    filled = copes.copy()
    filled[:3, ..., 9:] = fill
    save_image("cope", filled)
    shell.assert_succeeds(OLS)
    expected = np.concatenate([compute_two_sample_t(c) for c in (copes[:3, ..., :9], copes[3:])])
    np.testing.assert_allclose(load_image("out/tstat1"), expected, atol=1e-4)
    assert (load_image("out/tdof_t1")[:3] == 7).all()


def test_zero_filled_subjects_are_missing_in_permutations(rng):
    values = rng.normal(5, 1, (SUBJECT_COUNT, 60))
    values[9:] = 0
    fit = fit_group(Study.of(values, design=GROUPS), [1, -1], jobs=1)
    (result,) = correct(fit, Voxels(np.ones(60, bool)), 200, jobs=1)
    expected = stats.ttest_ind(values[:6], values[6:9]).statistic
    np.testing.assert_allclose(result.z, stats.norm.ppf(stats.t.cdf(expected, 7)), atol=0.05)


def test_zero_fill_in_a_voxelwise_regressor_is_missing_unless_it_is_binary(rng):
    values, continuous = rng.normal(size=(SUBJECT_COUNT, 4)), rng.normal(50, 5, (SUBJECT_COUNT, 4))
    continuous[:2, 0] = 0
    binary = rng.permuted(np.tile(GROUPS[:, :1], 4), axis=0)
    for regressor, first in ((continuous, 2), (binary, 0)):
        study = Study.of(values, design=np.ones((SUBJECT_COUNT, 2)), voxelwise={1: regressor})
        expected = stats.linregress(regressor[first:, 0], values[first:, 0]).slope
        assert fit_group(study, [0, 1], jobs=1).cope[0, 0] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("flags", ["--permutations=20", "--vc=varcope"])
def test_inestimable_contrasts_do_not_discard_the_others(shell, copes, flags):
    np.savetxt("design", np.c_[GROUPS, np.ones(SUBJECT_COUNT), np.zeros(SUBJECT_COUNT)])
    np.savetxt("contrasts", [[1, -1, 0, 0], [1, 0, 0, 0], [0, 0, 0, 1], [0, 0, 0, 0]])
    assert "contrast 2 (C2) is not estimable" in shell.assert_succeeds(f"{OLS} {flags}")
    expected = copes[..., :6].mean(axis=-1) - copes[..., 6:].mean(axis=-1)
    np.testing.assert_allclose(load_image("out/cope1"), expected, atol=1e-4)
    assert not any(
        load_image(f"out/{name}").any() for name in ("zstat2", "zstat3", "zstat4", "pe1")
    )
    assert Path("out/dof").read_text() == "10\n"


def test_nearly_collinear_covariates_are_an_error_if_tested(shell, copes, rng):
    age = rng.uniform(20, 60, SUBJECT_COUNT)
    write_table(copes, age=age, age_months=np.round(12 * age))
    shell.assert_fails(f"{TABLE} --contrast=age", "age, age_months are nearly collinear")
    assert "nearly collinear" in shell.assert_succeeds(TABLE)
    np.savetxt("design", np.c_[GROUPS, GROUPS * (2000 - age[:, None])])
    np.savetxt("contrasts", [[0, 0, 1, -1]])
    shell.assert_succeeds(f"{OLS} --strict --overwrite")


def test_identifiers_are_not_covariates(shell, copes, rng):
    numbers = 100 + rng.permutation(900)[:SUBJECT_COUNT]
    write_table(copes, scan_id=numbers, age=20 + np.arange(SUBJECT_COUNT))
    assert "Regressors: mean, age\n" in shell.assert_succeeds(TABLE)
    for column in ({"visit": numbers}, {"site": [1, 2, 3] * 4}, {"site_id": [1, 2] * 6}):
        write_table(copes, **column)
        shell.assert_fails(TABLE, f"the column {min(column)}", "--covariates")
    assert "Regressors: mean, site_id\n" in shell.assert_succeeds(f"{TABLE} --covariates=site_id")


def test_na_is_a_level_and_incomplete_rows_are_excluded(shell, copes):
    files = ["NA", *(f"c{k}" for k in range(1, SUBJECT_COUNT))]
    write_table(copes, cope=files, drug=["NA"] * 6 + ["DA"] * 5 + ["n/a"])
    output = shell.assert_succeeds(f"{TABLE} --contrast='NA - DA'")
    assert "cope has no value: line 2" in output and "drug has no value: line 13" in output
    expected = stats.ttest_ind(copes[..., 1:6], copes[..., 6:11], axis=-1).statistic
    np.testing.assert_allclose(load_image("out/tstat1"), expected, atol=1e-4)
    ages = np.linspace(20, 60, SUBJECT_COUNT)
    write_table(copes, age=["NA", *ages[1:]])
    shell.assert_succeeds(f"{TABLE} --contrast=age")
    slope = stats.linregress(ages[1:], copes[0, 0, 0, 1:]).slope
    assert load_image("out/cope1")[0, 0, 0] == pytest.approx(slope, rel=1e-4)
    write_table(copes, age=[-999, *ages[1:]])
    shell.assert_fails(TABLE, "line 2, column age", "missing value")


def test_duplicates_are_not_independent_subjects(shell, copes):
    files = [f"c{k}" for k in range(1, SUBJECT_COUNT)]
    write_table(copes, subject=["sub-01", *range(1, SUBJECT_COUNT)])
    shell.assert_fails(TABLE, "'1' twice, on lines 2 and 3")
    write_table(copes, patient=[*"abc"] * 4)
    shell.assert_fails(TABLE, "the column patient", "--covariates")
    write_table(copes, cope=[f"sub-{k // 2}/run-{k % 2}/cope1" for k in range(SUBJECT_COUNT)])
    shell.assert_fails(TABLE, "'sub-0' twice")
    Path("link.nii.gz").symlink_to("c1.nii.gz")
    for spelling in ("./c1.nii.gz", Path("c1").absolute(), "link"):
        write_table(copes, cope=[spelling, *files])
        shell.assert_fails(TABLE, "is the same file as")
    save_image("cope", copes[..., [1, *range(1, SUBJECT_COUNT)]])
    shell.assert_fails(OLS, "subjects 1 and 2 have identical maps")


def test_subject_factor_gives_the_paired_t_test(shell, copes):
    write_table(copes, subject=[*range(6)] * 2, visit=["before"] * 6 + ["after"] * 6)
    paired = f"{TABLE} --covariates=subject,visit"
    shell.assert_succeeds(f"{paired} --contrast='before - after'")
    expected = stats.ttest_rel(copes[..., :6], copes[..., 6:], axis=-1).statistic
    np.testing.assert_allclose(load_image("out/tstat1"), expected, atol=1e-3)
    shell.assert_fails(paired, "expected within-subject contrasts")


def test_mixed_units_are_an_error_and_common_units_are_propagated(shell, copes):
    write_table(copes)
    for k in range(1, SUBJECT_COUNT):
        mark_units(f"c{k}", "percent")
    shell.assert_fails(TABLE, "mixed units", "c0.nii.gz) states no units")
    mark_units("c0", "data")
    shell.assert_fails(TABLE, "mixed units", "c0.nii.gz) is in the data's units")
    mark_units("c0", "percent")
    shell.assert_succeeds(TABLE)
    descriptions = [nib.load(f"out/{n}1.nii.gz").header["descrip"] for n in ("varcope", "zstat")]
    assert descriptions == [b"units=percent", b""]
    assert load_provenance("out", "group")["effect_units"] == "percent"
    shell.assert_succeeds("bayesimg-ppm --in=out --effect=1.5% -o ppm")
    expected = stats.ttest_1samp(copes, 1.5, axis=-1, alternative="less").pvalue
    np.testing.assert_allclose(load_image("ppm/ppm"), expected, atol=1e-5)


def test_variances_must_match_the_scale_of_their_effects(shell, copes):
    scales = np.geomspace(0.03, 30, SUBJECT_COUNT)
    save_image("cope", copes * scales)
    save_image("varcope", np.broadcast_to(scales**2, copes.shape))
    shell.assert_succeeds(f"{FLAME} --strict")
    for factor in (0.01, 100):
        save_image("cope", copes * scales * np.r_[factor, np.ones(SUBJECT_COUNT - 1)])
        shell.assert_fails(f"{FLAME} --overwrite", "subject 1 are on different scales")
    save_image("cope", 0.07 * (copes - 2))
    save_image("varcope", np.full(copes.shape, 0.07))
    shell.assert_fails(f"{FLAME} --overwrite", "standard errors given as variances")
    save_image("cope", 30 * copes)
    save_image("varcope", np.full(copes.shape, 30))
    shell.assert_fails(f"{OLS} --vc=varcope --runmode=fe --strict --overwrite", "z is inflated")


def test_run_numbers_are_not_a_covariate(shell, copes):
    for k, variance in enumerate((1, 3)):
        save_image(f"c{k}", copes[..., k])
        save_image(f"v{k}", np.full(SHAPE, variance))
    Path("table.tsv").write_text("cope\tvarcope\trun\nc0\tv0\t1\nc1\tv1\t2\n")
    shell.assert_succeeds(f"{TABLE} --runmode=fe")
    expected = 0.75 * copes[..., 0] + 0.25 * copes[..., 1]
    np.testing.assert_allclose(load_image("out/cope1"), expected, atol=1e-5)


def test_repeated_study_column_is_a_factor(shell, copes):
    write_table(copes, study=["a"] * 6 + ["b"] * 6)
    shell.assert_succeeds(f"{TABLE} --contrast=a-b")
    np.testing.assert_allclose(load_image("out/tstat1"), compute_two_sample_t(copes), atol=1e-4)


@pytest.mark.parametrize("column", ["PTID", "src_subject_id", "subjectkey", "participant_label"])
def test_duplicates_are_detected_under_other_subject_column_names(shell, copes, column):
    write_table(copes, **{column: [f"p{k % (SUBJECT_COUNT - 1)}" for k in range(SUBJECT_COUNT)]})
    shell.assert_fails(f"{TABLE} --covariates=none", "'p0' twice")


def test_period_is_a_missing_label(shell, copes):
    write_table(copes, sex=[".", "."] + ["M", "F"] * 5)
    shell.assert_succeeds(TABLE)
    np.testing.assert_allclose(load_image("out/cope1"), copes[..., 2:].mean(axis=-1), atol=1e-5)


def test_unused_dof_column_excludes_no_subject(shell, copes):
    write_table(copes, dof=["n/a"] + [100] * (SUBJECT_COUNT - 1))
    shell.assert_succeeds(TABLE)
    np.testing.assert_allclose(load_image("out/cope1"), copes.mean(axis=-1), atol=1e-5)


def test_misnamed_variance_column_is_detected_despite_a_missing_cell(shell, copes):
    for k in range(1, SUBJECT_COUNT):
        save_image(f"v{k}", np.ones(SHAPE))
    write_table(copes, var=["n/a", *(f"v{k}" for k in range(1, SUBJECT_COUNT))])
    shell.assert_fails(TABLE, "the column var names images")


def test_fractional_index_is_not_dropped_as_an_identifier(shell, copes):
    write_table(copes, index=np.linspace(-0.9, 0.8, SUBJECT_COUNT).round(3))
    shell.assert_fails(TABLE, "the column index", "--covariates")
