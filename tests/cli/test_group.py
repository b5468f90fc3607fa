import json
import shlex
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from helpers import load_image

from bayesimg.io.designs import format_vest

FLAMEO = (
    "bayesimg-group --cope=s/cope --vc=s/varcope --mask=s/mask --dm=s/design.mat --tc=s/design.con"
)
TABLE = "bayesimg-group --table=s/subjects.tsv --mask=s/mask"


@pytest.fixture(autouse=True)
def study(shell):
    shell.assert_succeeds("bayesimg simulate group -o s --voxel-size=14")


def drop_overridden_flags(line):
    return shlex.join({word.partition("=")[0]: word for word in shlex.split(line)}.values())


def save_on_study_grid(name, array):
    nib.save(nib.Nifti1Image(np.float32(array), nib.load("s/mask.nii.gz").affine), f"{name}.nii.gz")


@pytest.mark.parametrize("mode", ["fe", "ols", "flame1", "flame12"])
def test_nipype_command_writes_the_expected_files(shell, mode):
    Path("fts").write_text(format_vest([1, 1], "NumContrasts"))
    output = shell.assert_succeeds(
        "bayesimg-group --copefile=s/cope.nii.gz --varcopefile=s/varcope.nii.gz --ld=out "
        "--maskfile=s/mask.nii.gz --designfile=s/design.mat --tcontrastsfile=s/design.con "
        f"--fcontrastsfile=fts --covsplitfile=s/design.grp --runmode={mode} --nj=10 --fm --outputdof"
    )
    assert "lack some subjects" in output
    counts = {"pe": 3, "fstat": 1, "zfstat": 1, "weights": 1, "mean_random_effects_var": 1}
    for kind, count in (
        counts | dict.fromkeys(["cope", "varcope", "tstat", "zstat", "tdof_t"], 2)
    ).items():
        assert len(list(Path("out").glob(f"{kind}[0-9]*.*"))) == count
    mask, is_observed = load_image("s/mask") > 0, load_image("s/varcope") > 0
    assert np.corrcoef(load_image("out/cope2")[mask], load_image("s/truth/cope2")[mask])[0, 1] > 0.4
    assert np.array_equal(load_image("out/nsubjects"), is_observed.sum(axis=-1))
    assert np.array_equal(load_image("out/weights1") > 0, is_observed)
    bound = load_image("out/zflame1lowerfstat1")
    assert np.array_equal(bound, load_image("out/zfstat1")) == (mode == "flame1")
    assert (load_image("out/zflame1upperfstat1")[bound > 1] > bound[bound > 1]).all()
    effects = np.stack([load_image(f"out/pe{k}") for k in (1, 2, 3)], axis=-1)
    fitted = effects @ np.loadtxt("s/design.mat", comments="/").T
    assert np.allclose(
        load_image("out/res4d"), (load_image("s/cope") - fitted) * is_observed, atol=1e-3
    )


def test_table_input_matches_flameo_input(shell):
    rows = Path("s/subjects.tsv").read_text().replace("\t", ";").replace("patients", "Patients", 1)
    Path("s/subjects.tsv").write_text("My study\n" + rows, "utf-8-sig", newline="\r\n")
    shell.assert_succeeds(f"{FLAMEO} --ld=a --io")
    output = shell.assert_succeeds(
        f"{TABLE} --ld=b --contrast='patients - controls' --io --permutations=200 --report"
    )
    assert "Regressors: controls, Patients, age" in output
    assert np.allclose(load_image("a/zstat1"), load_image("b/zstat1"), atol=1e-4)
    is_significant, truth = load_image("b/vox_corrp_tstat1") >= 0.95, load_image("s/truth/cope1")
    assert is_significant.any() and (truth[is_significant] > 10).all()
    assert "corrected_p" in Path("b/clusters_tstat1.tsv").read_text()
    assert np.allclose(
        load_image("b/noutliers"), load_image("b/prob_outlier1").sum(axis=-1), atol=1e-5
    )
    provenance = json.loads(Path("b/bayesimg-group.json").read_text())
    assert provenance["report"]["tables"][0]["rows"][0][1] == "sub-03"
    assert "Between-subject SD" in Path("b/bayesimg-group.html").read_text("utf-8")


def test_singleton_level_gives_a_warning(shell):
    table = Path("s/subjects.tsv").read_text().replace("patients", "patient", 1)
    Path("s/subjects.tsv").write_text(table)
    output = shell.assert_succeeds(f"{TABLE} --runmode=ols")
    assert "only one subject has the group patient," in output


def test_outputs_are_valid_third_level_inputs(shell):
    shell.assert_succeeds(
        f"{TABLE} --ld=a --contrast=controls --contrast=patients --variance-groups=group"
    )
    assert np.array_equal(load_image("a/weights2") > 0, load_image("s/varcope")[..., 1::2] > 0)
    rows = [f"a/cope{k}\ta/varcope{k}\ta/tdof_t{k}" for k in (1, 2)]
    Path("third.tsv").write_text("\n".join(["cope\tvarcope\tdof", *rows]))
    shell.assert_succeeds("bayesimg-group --table=third.tsv --ld=b --runmode=fe --npo")
    mask = load_image("s/mask") > 0
    precision = 1 / load_image("a/varcope1")[mask] + 1 / load_image("a/varcope2")[mask]
    assert load_image("b/varcope1")[mask] == pytest.approx(1 / precision, rel=1e-5)
    assert np.array_equal(load_image("b/mask"), mask) and not Path("b/pe1.nii.gz").exists()


def test_voxelwise_regressor_replaces_its_column(shell):
    age = np.loadtxt("s/design.mat", comments="/")[:, 2]
    save_on_study_grid("twice", np.broadcast_to(2 * age, load_image("s/cope").shape))
    shell.assert_succeeds(f"{FLAMEO} --ld=a")
    shell.assert_succeeds(
        f"{FLAMEO} --ld=b --voxelwise_ev_numbers=3 --voxelwise_ev_filenames=twice"
    )
    assert np.allclose(load_image("a/pe3"), 2 * load_image("b/pe3"), atol=1e-4)


def test_invalid_input_is_rejected_without_output(shell):
    design, table = np.loadtxt("s/design.mat", comments="/"), Path("s/subjects.tsv").read_text()
    Path("short").write_text(format_vest(design[1:]))
    Path("tied").write_text(format_vest(np.c_[design[:, :2], np.ones(20)]))
    Path("grp").write_text(format_vest(1 + design[:, 1:2]))
    Path("con").write_text("1 0")
    Path("s/lost.tsv").write_text(table.replace("sub-04/cope", "sub-99/cope"))
    Path("s/renamed.tsv").write_text(table.replace("varcope", "var_cope", 1))
    save_on_study_grid("zeros", 0 * load_image("s/cope"))
    for line, *phrases in [
        (f"{FLAMEO} --dm=short", "19 rows", "20 volumes"),
        (f"{FLAMEO} --dm=tied --strict", "3 is a combination", "contrast 2 (controls) is not est"),
        (f"{FLAMEO} --cs=grp", "regressor 3 is shared by variance groups 1 and 2"),
        (f"{FLAMEO} --tc=con", "expected 3 weight"),
        (f"{FLAMEO} --cope=s/varcope --vc=s/cope", "swapped"),
        (f"{FLAMEO} --vc=zeros", "no voxel can be fitted"),
        (f"{FLAMEO} --vc=s/mask", "has 1 volumes"),
        (f"{FLAMEO} --runmode=fe --io --strict", "--io has no effect"),
        (f"{FLAMEO} --ven=4 --vef=zeros", "voxelwise regressor 4"),
        (f"{FLAMEO} --contrast=mean", "--table"),
        (f"{TABLE} --contrast='patient - controls'", "'patient' is not one", "patients"),
        (f"{TABLE} --covariates=height", "column headed height"),
        (f"{TABLE} --table=s/renamed.tsv", "column var_cope names images"),
        (f"{TABLE} --table=s/lost.tsv", "line 5", "not found"),
    ]:
        shell.assert_fails(drop_overridden_flags(line), *phrases)


def test_overwrite_preserves_an_earlier_output_that_is_an_input(shell):
    shell.assert_succeeds(f"{TABLE} --ld=out --runmode=ols")
    design = Path("out/design.mat").read_text()
    shell.assert_succeeds(
        drop_overridden_flags(f"{FLAMEO} --dm=out/design.mat --runmode=ols --ld=out --overwrite")
    )
    assert Path("out/design.mat").read_text() == design and not Path("out/design.con").exists()
    Path("s/subjects.tsv").rename("s/dof")
    shell.assert_fails("bayesimg-group --table=s/dof --ld=s --overwrite", "is an input")
