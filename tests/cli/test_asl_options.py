"""oxford_asl's options keep their meaning, are logged as having no effect, or are rejected."""

from pathlib import Path

import numpy as np
import pytest
from asl_inputs import (
    BLOOD_M0,
    COMMAND,
    SHAPE,
    SINGLE_DELAY,
    assert_perfusion_recovered,
    compute_difference,
    compute_m0,
    write_volumes,
)
from helpers import load_image, save_image

from bayesimg.cli.asl import asl

# The options of oxford_asl in FSL 6.0.0 and in its release of 2023.
IMPLEMENTED = """-i -o -m -c --iaf --ibf --rpts --wp --tis --plds --tiimg --bolus --bat --batsd
--slicedt --sliceband --t1 --t1b --t1im --batim --noisesd --cmethod --tissref --edgecorr --csf --M0
--t1t --tr --te --t2star --t1csf --t2csf --t2bl --cgain --alpha --spatial --infert1 --artoff
--artsupp --fixbat --fixbolus --casl --disp --exch --pvcorr --pvgm --pvwm --gm-thresh --wm-thresh
--report --mc -s -t -S --sbrain --strucbet --fslanat --fastsrc --warp --regfrom --asl2struc
--structout --fmap --fmapmag --fmapmagbrain --echospacing --pedir --nofmapreg --cblip
--region-analysis --region-analysis-atlas --region-analysis-atlas-labels"""
LOGGED = "--noiseprior --advout --fulldata --fast --qc-output --verbose --debug --devel --vars"
REJECTED = """-r --fa --cref --isen --senscorr --regfrom-method --reg-init-bbr --regfrom-bet-thresh
--finalreg --zblur --artonly --elen --eol --gdcwarp --model-options --region-analysis-save-rois
--region-analysis-psf --norm"""
TIS = 1.5 + np.array([0.3, 0.8, 1.3, 1.8])
MULTI_DELAY = f"{COMMAND} --casl --bolus=1.5 --M0={BLOOD_M0}"
TIS_FLAG = "--tis=" + ",".join(f"{time:g}" for time in TIS)
X, Y, Z = np.indices(SHAPE)


def write_differences(**kinetics):
    write_volumes("asl", np.full(4, compute_difference(**kinetics)))


def test_every_option_is_implemented_logged_or_rejected(shell):
    exposed = {flag for option in asl.params if option.expose_value for flag in option.opts}
    assert set(IMPLEMENTED.split()) <= exposed
    write_differences()
    for flag in REJECTED.split():
        shell.assert_fails(f"{SINGLE_DELAY} {flag}", f"{flag} is not supported")
    for flag in ("--cmethod=both", "--tissref=none", "--exch=2cpt", "--disp=gauss"):
        shell.assert_fails(f"{SINGLE_DELAY} {flag}", *flag.split("="))
    shell.assert_succeeds(f"{SINGLE_DELAY} {LOGGED.replace('--verbose', '--verbose 2')}")
    log = Path("out/logfile").read_text()
    assert [flag for flag in LOGGED.split() if f"{flag} has no effect" not in log] == []
    assert "--plds" in shell.assert_succeeds("bayesimg-asl --more")
    assert "bayesimg" in shell.assert_succeeds("bayesimg-asl --version")


@pytest.mark.parametrize(
    ("flags", "kinetics", "m0"),
    [
        ("--t1=1.6", {"t1": 1.6}, compute_m0(2.5)),
        ("--t1t=1.9", {}, compute_m0(2.5, t1=1.9)),
        ("--lambda=0.7", {"outflow": 0.01 / 0.7}, compute_m0(2.5, partition=0.7)),
        ("--exch=simple", {"t1": 1.65, "outflow": 0}, compute_m0(2.5)),
        ("--cgain=4", {}, compute_m0(2.5) / 4),
        ("", {}, [0.9 * BLOOD_M0, compute_m0(2.5)]),
    ],
)
def test_calibration_options_recover_perfusion(shell, flags, kinetics, m0):
    write_differences(**kinetics)
    write_volumes("m0", m0)
    assert "WARNING" not in shell.assert_succeeds(f"{SINGLE_DELAY} -c m0 --tr=2.5 {flags}")
    assert_perfusion_recovered()


def test_cgain_does_not_scale_a_scalar_m0(shell):
    write_differences()
    shell.assert_succeeds(f"{SINGLE_DELAY} --M0={BLOOD_M0} --cgain=3")
    assert_perfusion_recovered()
    assert "--cgain has no effect" in Path("out/logfile").read_text()


def test_edge_correction_can_be_disabled(shell):
    write_differences()
    write_volumes("m0", compute_m0() * np.where(X == 1, 0.5, 1)[..., None])
    save_image("mask", X > 0)
    for flag, expected in (("", 60), ("--edgecorr=off", 120)):
        shell.assert_succeeds(f"{SINGLE_DELAY} -c m0 --tr=4 --spatial=off {flag}")
        assert load_image("out/native_space/perfusion_calib")[1] == pytest.approx(
            expected, rel=0.005
        )


def test_plds_exclude_the_bolus_of_pulsed_labelling(shell):
    write_differences(time=1.9, arrival=0.7, bolus=0.7, efficiency=0.98, continuous=False)
    shell.assert_succeeds(f"{COMMAND} --plds=1.2 --bolus=0.7 --M0={BLOOD_M0}")
    assert_perfusion_recovered()


def test_tiimg_gives_each_voxel_its_inversion_times(shell):
    times = TIS + (0.1 * Z + 0.02 * X)[..., None]
    write_volumes("asl", np.tile(compute_difference(times), 3))
    save_image("tis", times)
    shell.assert_succeeds(f"{MULTI_DELAY} --tiimg=tis --artsupp --spatial=off")
    assert_perfusion_recovered(0.01)
    assert load_image("out/native_space/arrival") == pytest.approx(1.3, abs=0.02)
    assert not list(Path("out").rglob("aCBV*"))
    shell.assert_fails(f"{MULTI_DELAY} --tiimg=tis --slicedt=0.1", "--tiimg", "--slicedt")
    save_image("tis", TIS * (1 + 0.1 * Z[..., None]))
    shell.assert_fails(f"{MULTI_DELAY} --tiimg=tis", "--tiimg", "intervals")


def test_fixbat_fixes_the_arrival_time(shell):
    write_volumes("asl", np.tile(compute_difference(TIS, arrival=0.9), 3))
    shell.assert_succeeds(f"{MULTI_DELAY} {TIS_FLAG} --fixbat --bat=0.9")
    assert_perfusion_recovered()
    assert not list(Path("out").rglob("arrival*"))


@pytest.mark.parametrize("flag", ["--fixbat", ""])
def test_batim_gives_each_voxel_its_arrival_time(shell, flag):
    arrival = 0.6 + 0.15 * X
    write_volumes("asl", np.tile(compute_difference(TIS, arrival[..., None]), 3))
    save_image("arrival", arrival)
    shell.assert_succeeds(f"{MULTI_DELAY} {TIS_FLAG} --batim=arrival --artoff {flag}")
    assert_perfusion_recovered(0.01)


def test_white_matter_options_set_priors_and_thresholds(shell):
    grey = (X + Y) % 4 / 3
    grey_signal = compute_difference(outflow=0.01 / 0.98)
    white_signal = compute_difference(arrival=1.9, t1=0.8, outflow=0.003 / 0.82) / 3
    write_volumes("asl", np.multiply.outer(grey * grey_signal + (1 - grey) * white_signal, [1] * 4))
    save_image("gm", grey)
    save_image("wm", 1 - grey)
    shell.assert_succeeds(
        f"{SINGLE_DELAY} --M0={BLOOD_M0} --pvcorr --pvgm=gm --pvwm=wm --t1wm=0.8 --batwm=1.9 "
        "--gm-thresh=0.5 --wm-thresh=0.2"
    )
    assert load_image("out/native_space/pvcorr/perfusion_wm_calib") == pytest.approx(20, rel=0.01)
    assert np.array_equal(load_image("out/native_space/gm_mask"), grey > 0.5)
    assert np.array_equal(load_image("out/native_space/wm_mask"), 1 - grey > 0.2)
