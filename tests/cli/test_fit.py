import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from helpers import (
    ROOT,
    compute_buxton_signal,
    compute_coverage,
    load_image,
    load_provenance,
    save_image,
)

SHAPE = (8, 7, 6)
DELAYS = " ".join(f"--pld{n}={n / 4}" for n in range(1, 7))
ASL = f"bayesimg-fit --data=asl --mask=mask --model=aslrest --casl --tau=1.4 {DELAYS} --repeats=4 --slicedt=0.04 --bat=1.3 --inctiss --infertiss --incbat --inferbat"


@pytest.fixture
def asl_data(shell, rng):
    times = np.repeat(np.arange(1, 7) / 4 + 1.4, 4) + 0.04 * np.arange(6)[:, None]
    data = rng.normal(60 * compute_buxton_signal(times, 1.1, 1.4), 2, (*SHAPE, 24))
    mask = np.ones(SHAPE)
    mask[0] = 0
    save_image("asl", data)
    save_image("mask", 0.5 * mask)
    return data


@pytest.mark.parametrize(
    ("noise_model", "flag"), [("white", None), ("ar1", "--noise=ar"), ("rician", "--noise=rician")]
)
def test_noise_model_is_selected_from_residuals_unless_specified(shell, rng, noise_model, flag):
    rate = rng.uniform(0.7, 1.4, (20, 16, 5))
    real, imaginary = rng.standard_normal((2, *rate.shape, 30))
    for t in range(1, 30 * (noise_model == "ar1")):
        real[..., t] = 0.5 * real[..., t - 1] + 0.75**0.5 * real[..., t]
    data = 20 * np.exp(-rate[..., None] * np.arange(30) / 10) + real
    save_image("decay", np.hypot(data, imaginary) if noise_model == "rician" else data)
    command = "bayesimg-fit --data=decay --model=exp --dt=0.1"
    assert ("WARNING" in shell.assert_succeeds(f"{command} --output=selected")) == bool(flag)
    assert load_provenance("selected", "fit")["noise"]["model"] == noise_model
    assert (
        compute_coverage(load_image("selected/mean_r1"), load_image("selected/std_r1"), rate) > 0.91
    )
    stdout = shell.assert_succeeds(f"{command} --output=white --noise=white")
    assert load_provenance("white", "fit")["noise"]["model"] == "white"
    assert flag in stdout if flag else "WARNING" not in stdout


@pytest.mark.parametrize("extra", ["offset", "slow decay"])
def test_model_misfit_does_not_change_noise_model(shell, rng, extra):
    decay = np.exp(-rng.uniform(0.7, 1.4, (20, 10, 5, 1)) * np.arange(30) / 10)
    signal = 300 * decay**3 + (15 if extra == "offset" else 100 * decay**0.7)
    save_image("decay", np.hypot(rng.normal(signal), rng.normal(0 * signal)))
    shell.assert_succeeds("bayesimg-fit --data=decay --model=exp --dt=0.1 --output=out")
    assert load_provenance("out", "fit")["noise"]["model"] == "white"


def test_requested_free_energy_prevents_switch_to_mcmc(shell, rng):
    signal = np.tile(20 * np.exp(-np.arange(30) / 10), (20, 10, 5, 1))
    save_image("decay", np.hypot(rng.normal(signal), rng.normal(0 * signal)))
    command = "bayesimg-fit --data=decay --model=exp --dt=0.1 --output=out --save-free-energy"
    assert "--noise=rician" in shell.assert_succeeds(command)
    assert np.isfinite(load_image("out/freeEnergy")).all()


def test_model_file_with_built_in_model_is_rejected(shell, asl_data):
    shell.assert_fails(f"{ASL} --output=out --loadmodels=libfabber_models_asl.so", "--loadmodels")


def test_fabber_outputs_are_written_and_consistent(shell, asl_data):
    shell.assert_succeeds(
        f"{ASL} --output=out --method=vb --noise=white --save-mean --convergence=trialmode "
        "--save-model-fit --save-residuals --save-var --inct1"
    )
    flow, sd, mvn = (
        load_image("out/mean_ftiss"),
        load_image("out/std_ftiss"),
        load_image("out/finalMVN"),
    )
    assert flow[1:].mean() == pytest.approx(60, rel=0.01) and not flow[0].any()
    assert compute_coverage(flow[1:], sd[1:], 60) > 0.9
    assert Path("out/paramnames.txt").read_text().split() == ["ftiss", "delttiss", "T_1", "T_1b"]
    assert mvn.shape[3] == 21 and nib.load("out/finalMVN.nii.gz").header["intent_code"] == 1005
    np.testing.assert_allclose(mvn[..., 0], load_image("out/var_ftiss"), rtol=1e-5)
    np.testing.assert_allclose(mvn[..., 2], load_image("out/std_delttiss") ** 2, rtol=1e-5)
    np.testing.assert_allclose(
        mvn[1, 1, 1, 15:],
        [
            flow[1, 1, 1],
            load_image("out/mean_delttiss")[1, 1, 1],
            1.3,
            1.65,
            load_image("out/noise_means")[1, 1, 1],
            1,
        ],
        rtol=1e-6,
    )
    np.testing.assert_allclose(
        (load_image("out/modelfit") + load_image("out/residuals"))[1:], asl_data[1:], atol=1e-4
    )
    assert "--convergence has no effect" in Path("out/logfile").read_text()
    provenance = load_provenance("out", "fit")
    assert (
        provenance["priors"]["delttiss"] | {"source": "--bat", "mean": 1.3}
        == provenance["priors"]["delttiss"]
    )
    assert sorted([*provenance["outputs"], "bayesimg-fit.json"]) == sorted(
        p.name for p in Path("out").iterdir()
    )


def test_nested_option_files_are_overridden_by_later_flags(shell, asl_data):
    Path("inner").write_text("method = laplace\r\nbat=0.5\r\n")
    Path("outer").write_text("--method=grid -f inner\n--batsd=0.2 # narrow\n")
    shell.assert_succeeds(f"{ASL} --output=out -@ outer --bat 0.9")
    provenance = load_provenance("out", "fit")
    assert (
        provenance["method"],
        provenance["priors"]["delttiss"]["mean"],
        provenance["priors"]["delttiss"]["sd"],
    ) == ("laplace", 0.9, 0.2)


def test_fit_initialises_from_mvn_with_fewer_parameters(shell, asl_data):
    shell.assert_succeeds(f"{ASL} --output=first")
    shell.assert_succeeds(f"{ASL} --output=second --infert1 --continue-from-mvn=first/finalMVN")
    shell.assert_succeeds(f"{ASL} --output=uninitialised --infert1")
    assert load_image("second/iterations").mean() < load_image("uninitialised/iterations").mean()
    assert (
        np.mean(
            np.abs(load_image("second/mean_ftiss") - load_image("uninitialised/mean_ftiss")) < 0.1
        )
        > 0.97
    )


def test_prior_flags_set_type_mean_and_transform(shell, asl_data):
    save_image("arrival", np.full(SHAPE, 0.8))
    priors = "--PSP_byname1=delttiss --PSP_byname1_type=I --PSP_byname1_image=arrival --PSP_byname1_prec=1e8"
    shell.assert_succeeds(
        f"{ASL} --output=out --inferart --param-spatial-priors=M-N+ --noise=ar {priors} "
        "--PSP_byname2=deltblood --PSP_byname2_transform=L"
    )
    np.testing.assert_allclose(load_image("out/mean_delttiss")[1:], 0.8, atol=1e-3)
    provenance = load_provenance("out", "fit")
    assert [prior["type"] for prior in provenance["priors"].values()][:2] == ["spatial", "ard"]
    assert (
        provenance["priors"]["deltblood"]["transform"] == "log"
        and provenance["method"] == "spatialvb"
    )
    assert Path("out/mean_noise_ar1.nii.gz").exists()


def test_partial_volume_correction_recovers_flows_from_pairs(shell, rng):
    grey = rng.uniform(size=SHAPE)
    times = np.repeat(np.arange(1, 7) / 4 + 1.4, 4) + 0.04 * np.arange(6)[:, None]
    white_curve = compute_buxton_signal(times, 1.6, 1.4, t1=1.1, outflow=0.003 / 0.82)
    signal = (
        60 * grey[..., None] * compute_buxton_signal(times, 1.3, 1.4, outflow=0.01 / 0.98)
        + 20 * (1 - grey[..., None]) * white_curve
    )
    save_image(
        "asl",
        rng.normal(np.stack([500 - signal, 500 + 0 * signal], axis=-1).reshape(*SHAPE, 48), 1),
    )
    for name, image in (("mask", grey), ("grey", grey), ("white", 1 - grey)):
        save_image(name, image)
    maps = "--PSP_byname1=pvgm --PSP_byname1_type=I --PSP_byname1_image=grey --pvwm=white"
    shell.assert_succeeds(f"{ASL} --output=out --iaf=tc --pvcorr --method=spatialvb {maps}")
    assert (
        load_image("out/mean_ftiss").mean(),
        load_image("out/mean_fwm").mean(),
    ) == pytest.approx((60, 20), rel=0.03)


@pytest.mark.parametrize("method", ["vb", "spatialvb", "laplace", "grid", "importance", "mcmc"])
def test_custom_model_runs_under_every_method(shell, method, rng):
    times, t1 = (
        np.array([0.1, 0.3, 0.5, 0.8, 1.2, 2, 3, 5]),
        np.linspace(0.8, 1.6, 8)[:, None, None, None],
    )
    save_image("ir", rng.normal(900 * (1 - 1.8 * np.exp(-times / t1)), 5, (*SHAPE, 8)))
    save_image("efficiency", np.full(SHAPE, 0.9))
    np.savetxt("ti.txt", times)
    shutil.copy(ROOT / "share/models/t1_recovery.py", ".")
    ti_value = "ti.txt" if method == "vb" else ",".join(map(str, times))
    shell.assert_succeeds(
        f"bayesimg-fit --data=ir --output=out --loadmodels=t1_recovery.py --ti={ti_value} "
        f"--efficiency=efficiency --method={method}"
    )
    assert np.abs(load_image("out/mean_t1") - t1[..., 0]).max() < 0.05
    assert compute_coverage(load_image("out/mean_t1"), load_image("out/std_t1"), t1[..., 0]) > 0.9


@pytest.mark.parametrize(
    ("flags", "name", "expected"),
    [
        ("--model=poly --degree=1", "c0", 3),
        ("--model=linear --basis=design", "Parameter_2", 2),
        ("--model=exp --dt=0.5", "r1", 0.4),
    ],
)
def test_generic_models_recover_their_parameters(shell, flags, name, expected, rng):
    x = np.arange(1.0, 21)
    np.savetxt("design", np.column_stack([x**0, x]))
    save_image(
        "data",
        rng.normal(9 * np.exp(-0.2 * (x - 1)) if name == "r1" else 3 + 2 * x, 0.05, (*SHAPE, 20)),
    )
    shell.assert_succeeds(f"bayesimg-fit --data=data --output=out {flags}")
    assert load_image(f"out/mean_{name}").mean() == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    ("flags", "phrases"),
    [
        ("--repeats=5", ["volume count", "24", "30"]),
        ("--pld6=1500", ["--pld", "milliseconds"]),
        ("--pld8=2", ["--pld7 is missing"]),
        ("--mask=small", ["--mask", "another grid", "8x7x6", "4x4x4"]),
        ("--data=negative", ["negative", "swapped"]),
        ("--data=nowhere", ["--data", "not found"]),
        ("--hadamard=8", ["not supported", "--hadamard"]),
        ("--disp=gauss", ["--disp=gauss", "gamma"]),
        ("--method=nlls", ["--method", "nlls"]),
        ("--PSP_byname1=flow", ["no parameter 'flow'"]),
        ("--param-spatial-priors=MMM", ["2 parameters"]),
        ("--pvcorr", ["image for pvgm", "pass --pvgm"]),
        ("--PSP_byname1=ftiss --psp_byname1_PREC=0", ["--psp_byname1_PREC: expected"]),
        ("--save_var", ["not supported", "--save_var"]),
        ("--continue-from-mvn=asl", ["not an MVN"]),
        ("--output=mask.nii.gz/out", ["not a writable directory"]),
    ],
)
def test_invalid_input_is_rejected_by_name(shell, asl_data, flags, phrases):
    save_image("small", np.ones((4, 4, 4)))
    save_image("negative", -asl_data)
    overridden = flags.partition("=")[0] + "="
    command = " ".join(argument for argument in ASL.split() if not argument.startswith(overridden))
    shell.assert_fails(f"{command} --output=out {flags}", *phrases)


def test_missing_input_of_custom_model_is_named_as_a_flag(shell, asl_data):
    shutil.copy(ROOT / "share/models/t1_recovery.py", ".")
    shell.assert_fails("bayesimg-fit --data=asl -o out --loadmodels=t1_recovery.py", "pass --ti,")
