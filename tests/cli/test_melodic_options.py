"""Each option of melodic 6.0.0 works, is accepted and logged, or is rejected by name."""

from pathlib import Path

import numpy as np
import pytest
from helpers import load_image, load_provenance, save_image

SHAPE = (10, 10, 6)
COMMAND = "bayesimg-ica -i bold -o out"
QUICK = f"{COMMAND} --nomask -d 2 --no_mm"
IMPLEMENTED = """
    -o=out --outdir=out -i=bold --in=bold -m=mask --mask=mask --nomask --nobet --bgthreshold=0.1
    -d=2 --dim=-2 --dimest=lap --dimest=bic --dimest=mdl --dimest=aic --dimest=mean --dimest=median
    --disableMigp --migpN=20 -a=concat --approach=symm --nl=pow3 --nl=pow4 --nl=tanh --nl=gauss
    --vn --varnorm --eps=1e-4 --maxit=500 --mmthresh=0.9 --no_mm --ICs=bold --mix=mix --report
    --tr=2 --Oall --Ounmix --Ostats --Opca --Owhite --Oorig --init_ica=mix --dummy=2 --seed=3 --dr
    --remEndslices
""".split()  # noqa: SIM905
IGNORED = """
    --update_mask --sep_whiten --sep_vn --mod_pca --migp_shuffle --migp_factor=2 --vn_level=2 --vn2
    --pbsc --epsS=0.1 --maxrestart=2 --rank1interval=5 --guireport=page --bgimage=mask --sigchng
    --allPPCA --varplots --varvals --Omean --verbose --debug --report_maps=-s --repeats=2
    --retryfactor=0.9 --econ=100 --bgthreshold=10 --CIFTI
""".split()  # noqa: SIM905
REJECTED = """
    -O --out --dr_out -n --numICs --defl --pspec --covarweight --spca --smode -f --filter
    --logPower --Tdes --Tcon --Tconf --Sdes --Scon --Sconf --init_pca --nl1 --nlconst1
    --nl2 --nlconst2 --smooth_pm --insta_fn --keep_meanvol --remove_meantc --rescale_nht
    --remove_deriv --temporal
""".split()  # noqa: SIM905


@pytest.fixture
def series(shell, rng):
    maps = 4.0 * (rng.random((*SHAPE, 2)) < 0.1)
    series = 1000 + maps @ rng.normal(size=(2, 40)) + rng.normal(size=(*SHAPE, 40))
    save_image("bold", series)
    save_image("mask", np.ones(SHAPE))
    return series


def test_implemented_options_are_parsed(shell):
    for option in IMPLEMENTED:
        arguments = option if option.startswith("--") else option.replace("=", " ")
        # The absent input is the first error, so every option before it has been parsed.
        process = shell.run(f"bayesimg-ica -i absent {arguments}")
        assert "not found" in process.stderr or "requires the spatial maps" in process.stderr, (
            option
        )
    for flag in ("-V", "--version", "--copyright", "-h", "--help"):
        assert "bayesimg" in shell.assert_succeeds(f"bayesimg-ica {flag}")


def test_ignored_options_are_logged(shell, series):
    shell.assert_succeeds(f"{QUICK} -v {' '.join(IGNORED)}")
    log_text = Path("out/log.txt").read_text()
    assert [flag for flag in IGNORED if f"{flag.split('=')[0]} has no effect" not in log_text] == []


def test_unsupported_options_and_values_are_rejected_by_name(shell):
    for flag in REJECTED:
        shell.assert_fails(f"{QUICK} {flag}", f"{flag} is not supported")
    for option in ("--approach=tica", "--approach=defl", "--dimest=aut", "--mmthresh=0.05n"):
        shell.assert_fails(f"{QUICK} {option}", *option.split("="))
    shell.assert_fails(f"{QUICK} --pbsc --vn", "--pbsc")


@pytest.mark.parametrize(
    ("threshold", "first_row"), [("0.25", 3), ("25", 3), ("0.5", 5), ("1", 1), ("0", 0)]
)
def test_bgthreshold_is_fraction_below_one_and_percentage_from_one(
    shell, series, threshold, first_row
):
    save_image("bold", series + 50 * np.arange(10)[:, None, None, None])
    shell.assert_succeeds(f"{COMMAND} -d 2 --no_mm --nobet --bgthreshold={threshold}")
    mask = load_image("out/mask")
    assert mask[first_row:].all() and not mask[:first_row].any()


def test_dummy_and_end_slices_equal_cropped_input(shell, series):
    save_image("cropped", series[:, :, 1:-1, 5:])
    shell.assert_succeeds(f"{QUICK} --dummy=5 --remEndslices")
    shell.assert_succeeds("bayesimg-ica -i cropped -o expected --nomask -d 2 --no_mm")
    maps = load_image("out/melodic_IC")
    np.testing.assert_allclose(maps[:, :, 1:-1], load_image("expected/melodic_IC"), atol=1e-3)
    assert not maps[:, :, [0, -1]].any()
    shell.assert_fails(f"{QUICK} --dummy=38", "--dummy=38", "found 2")


def test_mmthresh_list_gives_volume_per_threshold_and_opca_writes_whitening(shell, series):
    shell.assert_succeeds(f"{COMMAND} --nomask -d 2 --Ostats --Opca --mmthresh=0.1,0.99")
    is_active = load_image("out/stats/probmap_1")[..., None] >= [0.1, 0.99]
    np.testing.assert_array_equal(load_image("out/stats/thresh_zstat1") != 0, is_active)
    assert np.loadtxt("out/melodic_white").shape == (2, 40)


def test_init_ica_starts_from_mixing_matrix(shell, series):
    shell.assert_succeeds(f"{QUICK} --eps=1e-7")
    assert shell.run(f"{QUICK} -o random --maxit=1 --seed=1").returncode == 3
    shell.assert_succeeds(f"{QUICK} -o again --maxit=1 --seed=1 --init_ica=out/melodic_mix")
    np.testing.assert_allclose(
        load_image("again/melodic_IC"), load_image("out/melodic_IC"), atol=0.1
    )
    shell.assert_fails(f"{QUICK} -o short --dummy=1 --init_ica=out/melodic_mix", "40 rows", "39")


def test_repeated_input_adds_run(shell, series):
    save_image("second", series[..., :30])
    shell.assert_succeeds(f"{QUICK} --in=second")
    assert (
        len(np.loadtxt("out/melodic_mix")) == 70 and len(load_provenance("out", "ica")["runs"]) == 2
    )
    assert "2 times" in shell.assert_succeeds(f"{QUICK} --in=bold")


def test_only_melodic_names_are_replaced_without_overwrite(shell, series):
    save_image("out/mean", np.ones(SHAPE))
    Path("out/components.tsv").write_text("user data")
    shell.assert_fails(QUICK, "components.tsv", "--overwrite")
    Path("out/components.tsv").unlink()
    shell.assert_succeeds(QUICK)
    assert load_image("out/mean").mean() == pytest.approx(1000, abs=1)
