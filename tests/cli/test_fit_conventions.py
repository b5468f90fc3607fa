"""fabber's conventions in bayesimg-fit: transforms, inclusion flags, timing and invalid input."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import compute_buxton_signal, load_image, load_provenance, save_image

from bayesimg.analyses.fit import Options, Status, fit
from bayesimg.geometry.voxels import Voxels
from bayesimg.io.images import open_image
from bayesimg.io.mvn import read_means, read_moments
from bayesimg.models import Model, Parameter, PerVolume, Term, amplitude
from bayesimg.models.exponentials import compute_decay_signal

SHAPE = (5, 4, 3)
POLY = "bayesimg-fit --data=data -o out --model=poly --noise=white"
ASLREST = "bayesimg-fit --data=data -o out --model=aslrest --noise=white --tau=1.4 --bat=1.3"
DELAYS = "--casl --pld1=0.4 --pld2=1.0 --pld3=1.6 --repeats=4"
TISSUE = "--inctiss --infertiss"
TIMES = np.repeat([1.8, 2.4, 3.0], 4)


def save_noisy_data(rng, signal, sd, name="data"):
    data = rng.normal(signal, sd, (*SHAPE, np.shape(signal)[-1]))
    save_image(name, data)
    return data


@pytest.fixture
def asl_data(shell, rng):
    return save_noisy_data(rng, 60 * compute_buxton_signal(TIMES, 1.3, 1.4), 0.5)


@pytest.mark.parametrize(
    ("letter", "precision", "stored_mean", "prior_sd"),
    [
        ("I", 4, 0.2, 0.5),
        ("F", 4, np.log(1 / 0.2 - 1), 0.5),
        ("S", 4, np.log(np.expm1(0.2)), np.log(2 * np.exp(0.5) - 1)),
        ("L", 0.01, np.log(0.2), np.sqrt(np.log(100))),
        # fabber's variance would be negative, so the slope at the mean of 0.5 converts the SD.
        ("L", 4, np.log(0.2), 1.0),
    ],
)
def test_transform_sets_prior_sd_and_stored_mean(
    shell, rng, letter, precision, stored_mean, prior_sd
):
    save_noisy_data(rng, np.full(20, 0.2), 0.01)
    shell.assert_succeeds(
        f"{POLY} --degree=0 --PSP_byname1=c0 --PSP_byname1_mean=0.5 "
        f"--PSP_byname1_transform={letter} --PSP_byname1_prec={precision}"
    )
    assert load_image("out/mean_c0").mean() == pytest.approx(0.2, rel=0.01)
    assert load_image("out/finalMVN")[..., 3].mean() == pytest.approx(stored_mean, rel=0.01)
    assert load_provenance("out", "fit")["priors"]["c0"]["sd"] == pytest.approx(prior_sd)


@pytest.mark.parametrize("letter", ["F", "L", "S"])
def test_grid_under_a_flat_transformed_prior_is_accurate_or_flagged(shell, rng, letter):
    data = save_noisy_data(rng, np.full(12, 0.2), 0.02)
    shell.assert_succeeds(
        f"{POLY} --degree=0 --method=grid --PSP_byname1=c0 --PSP_byname1_transform={letter} "
        "--PSP_byname1_prec=1e-12"
    )
    is_accurate = np.abs(load_image("out/mean_c0") - data.mean(axis=3)) < 0.01
    assert np.all(is_accurate | (load_image("out/status") == 2)) and (
        letter == "S" or is_accurate.all()
    )


def test_fraction_is_read_from_fabbers_and_earlier_mvn_files(shell, rng):
    save_noisy_data(rng, 0.2 + 0.01 * np.arange(1, 21), 0.01)
    shell.assert_succeeds(f"{POLY} --degree=1 --PSP_byname1=c0 --PSP_byname1_transform=F")
    mvn = load_image("out/finalMVN")
    # Intercept and slope are anticorrelated, and log(1/p - 1) falls with the intercept.
    assert np.all(mvn[..., 1] > 0)

    def read_fraction(transform):
        image = open_image("out/finalMVN", "--in")
        return read_means(image, {"c0": transform, "c1": "identity"})["c0"].mean()

    def read_logit():
        image = open_image("out/finalMVN", "--in")
        return read_moments(image, 0, Voxels(np.ones(SHAPE, bool)))[0].mean()

    expected = pytest.approx((0.2, np.log(0.2 / 0.8)), rel=0.02)
    assert (read_fraction("identity"), read_logit()) == expected

    provenance, path = load_provenance("out", "fit"), Path("out/bayesimg-fit.json")
    path.unlink()
    assert read_fraction("logit") == pytest.approx(0.2, rel=0.02)

    del provenance["mvn_convention"]
    path.write_text(json.dumps(provenance))
    mvn[..., [1, 6]] *= -1
    save_image("out/finalMVN", mvn)
    assert (read_fraction("logit"), read_logit()) == expected


@pytest.mark.parametrize(
    ("flags", "inferred_names", "fixed_names"),
    [
        (f"{TISSUE} --incbat", "ftiss", "delttiss"),
        (f"{TISSUE} --incwm --incbat --inferbat", "ftiss delttiss", "fwm deltwm"),
        (f"{TISSUE} --incpve", "ftiss", "fwm pvgm pvwm"),
        (f"{TISSUE} --pvcorr --pvgm=half --pvwm=half", "ftiss fwm", "pvgm pvwm"),
        (f"{TISSUE} --incart --incbat --inferbat", "ftiss delttiss", "fblood deltblood"),
        ("--inctiss --inferart --incbat --inferbat", "fblood deltblood", "ftiss delttiss"),
        (f"{TISSUE} --inctau --inct1", "ftiss", "tau T_1 T_1b"),
        (f"{TISSUE} --infertau --infert1", "ftiss tau T_1 T_1b", ""),
        (f"{TISSUE} --disp=gamma", "ftiss", "disp1 disp2"),
    ],
)
def test_included_parameters_are_fixed_unless_inferred(
    shell, asl_data, flags, inferred_names, fixed_names
):
    save_image("half", np.full(SHAPE, 0.5))
    shell.assert_succeeds(f"{ASLREST} {DELAYS} {flags}")
    names = Path("out/paramnames.txt").read_text().split()
    assert [name for name in names if load_image(f"out/std_{name}").any()] == inferred_names.split()
    assert [
        name for name in names if not load_image(f"out/std_{name}").any()
    ] == fixed_names.split()


@pytest.mark.parametrize("method", ["vb", "grid", "mcmc", "spatialvb"])
def test_incwm_attributes_all_flow_to_tissue(shell, asl_data, method):
    shell.assert_succeeds(f"{ASLREST} {DELAYS} {TISSUE} --incwm --incart --method={method}")
    assert load_image("out/mean_ftiss").mean() == pytest.approx(60, rel=0.005)
    assert not load_image("out/mean_fwm").any() and np.all(load_image("out/status") == 1)


def test_prior_type_n_turns_ard_off_and_a_dash_keeps_it(shell, asl_data):
    for pattern, expected in (("N+", "gaussian"), ("N-", "ard")):
        flags = f"--inferart --param-spatial-priors={pattern} --overwrite"
        shell.assert_succeeds(f"{ASLREST} {DELAYS} {TISSUE} {flags}")
        assert load_provenance("out", "fit")["priors"]["fblood"]["type"] == expected


def test_slice_times_come_from_a_ti_image_or_the_sidecar(shell, rng):
    offsets = np.array([0.0, 0.4, 0.2])
    times = TIMES + offsets[:, None]
    save_noisy_data(rng, 60 * compute_buxton_signal(times, 1.3, 1.4), 0.05)
    ti_image = np.broadcast_to(times[:, ::4], (*SHAPE, 3)).copy()
    ti_image[0] = 0
    save_image("ti", ti_image)
    command = f"{ASLREST} {TISSUE} --overwrite"
    shell.assert_succeeds(f"{command} --casl --tiimg=ti --repeats=4")
    np.testing.assert_allclose(load_image("out/mean_ftiss")[1:], 60, rtol=0.005)
    assert np.all(load_image("out/status")[0] == 4)

    Path("data.json").write_text(json.dumps({"SliceTiming": offsets.tolist()}))
    shell.assert_succeeds(f"{command} {DELAYS}")
    np.testing.assert_allclose(load_image("out/mean_ftiss"), 60, rtol=0.005)

    save_image("ti", ti_image * np.array([1, 1.1, 1.2])[:, None])
    shell.assert_fails(f"{command} --casl --tiimg=ti --repeats=4", "--tiimg", "not supported")
    save_image("ti", 1000 * ti_image)
    shell.assert_fails(f"{command} --casl --tiimg=ti --repeats=4", "--tiimg", "milliseconds")


@pytest.mark.parametrize(
    ("fields", "flags"),
    [
        ({"ArterialSpinLabelingType": "PCASL"}, DELAYS.replace("--casl", "")),
        ({"ArterialSpinLabelingType": "PASL"}, DELAYS),
        ({"LookLocker": True}, DELAYS),
    ],
)
def test_sidecar_that_contradicts_the_model_is_rejected(shell, asl_data, fields, flags):
    Path("data.json").write_text(json.dumps(fields))
    shell.assert_fails(f"{ASLREST} {TISSUE} {flags}", *fields, "data.json")


@pytest.mark.parametrize(
    ("flags", "phrases"),
    [
        ("--inctiss --incbat --inferbat", ["ftiss", "--infertiss"]),
        (f"{TISSUE} --tau=1400", ["--tau", "milliseconds"]),
        (f"{TISSUE} --pvcorr --pvgm=hundreds --pvwm=hundreds", ["pvgm", "percentages"]),
        (f"{TISSUE} --PSP_byname1=T_1 --PSP_byname1_image=hundreds", ["T_1", "milliseconds"]),
        (f"{TISSUE} --incpve --pvgm=hundreds --pvgm data", ["--pvgm is repeated"]),
    ],
)
def test_invalid_aslrest_input_is_rejected(shell, asl_data, flags, phrases):
    save_image("hundreds", np.full(SHAPE, 100))
    shell.assert_fails(f"{ASLREST} {DELAYS} {flags}", *phrases)


@pytest.mark.parametrize(
    ("delays", "times"), [(DELAYS, TIMES), ("--casl --pld=1.8 --repeats=12", np.full(12, 3.2))]
)
def test_pairs_without_iaf_are_rejected(shell, rng, delays, times):
    differences = 10 * compute_buxton_signal(times[::2], 1.3, 1.4)
    save_noisy_data(rng, np.column_stack([1000 - differences, np.full(6, 1000)]).ravel(), 1)
    shell.assert_fails(f"{ASLREST} {TISSUE} {delays}", "--iaf=tc")


def test_cycling_delays_need_ibf(shell, asl_data):
    save_image("data", asl_data.reshape(*SHAPE, 3, 4).swapaxes(3, 4).reshape(*SHAPE, 12))
    shell.assert_fails(f"{ASLREST} {TISSUE} {DELAYS}", "--ibf=rpt")
    shell.assert_succeeds(f"{ASLREST} {TISSUE} {DELAYS} --ibf=rpt")
    assert load_image("out/mean_ftiss").mean() == pytest.approx(60, rel=0.005)


def test_single_delay_before_arrival_is_reported(shell, rng):
    save_noisy_data(rng, np.full(12, 30), 1)
    command = f"{ASLREST} {TISSUE} --casl --pld=0.5 --repeats=12"
    shell.assert_fails(f"{command} --incbat --inferbat", "--bat", "0.5 s")
    assert "inflates ftiss" in shell.assert_succeeds(command)


def test_zeros_in_a_t1_image_exclude_their_voxels(shell, asl_data):
    t1_image = np.full(SHAPE, 1.3)
    t1_image[0] = 0
    save_image("t1", t1_image)
    shell.assert_succeeds(f"{ASLREST} {DELAYS} {TISSUE} --PSP_byname1=T_1 --PSP_byname1_image=t1")
    np.testing.assert_array_equal(load_image("out/status"), np.where(t1_image > 0, 1, 4))


def test_zero_filled_samples_are_excluded(shell, rng):
    data = save_noisy_data(rng, 1000 * np.exp(-0.15 * np.arange(10)), 5)
    data[0, 0, :, 3] = 0
    save_image("data", data)
    command = "bayesimg-fit --data=data --model=exp --dt=1"
    assert "3 voxel(s) are zero-filled in some volumes" in shell.assert_succeeds(
        f"{command} -o out"
    )
    np.testing.assert_array_equal(load_image("out/status") == 4, data[..., 3] == 0)
    data[..., 3] = 0
    save_image("data", data)
    shell.assert_fails(f"{command} -o other", "--data", "volume(s) 3")


def test_zeros_that_the_model_predicts_are_retained(shell, rng):
    design = np.arange(10) % 2
    np.savetxt("design", design)
    amplitudes = rng.uniform(50, 100, SHAPE)
    save_image("data", amplitudes[..., None] * design)
    shell.assert_succeeds("bayesimg-fit --data=data -o out --model=linear --basis=design")
    np.testing.assert_allclose(load_image("out/mean_Parameter_1"), amplitudes, rtol=1e-5)


@pytest.mark.parametrize("method", ["vb", "grid", "mcmc"])
@pytest.mark.parametrize(("time_scale", "is_flagged"), [(1, False), (1e-3, True), (1e4, True)])
def test_times_in_other_units_than_the_prior_are_flagged(rng, method, time_scale, is_flagged):
    times = np.arange(1, 9) / 100
    data = rng.normal(1000 * np.exp(-15 * times), 10, (40, 8))
    parameters = [amplitude("s0"), Parameter("rate", 12.0, 0.5, transform="log")]
    term = Term(compute_decay_signal, {"time": PerVolume(time_scale * times), "rate": "rate"}, "s0")
    status = fit(data, Model(parameters, [term]), Options(method)).get_status_map()
    assert np.all((status == Status.PRIOR_MISMATCH) == is_flagged)


def test_amplitude_prior_in_other_units_is_flagged_and_reported(shell, rng):
    save_noisy_data(rng, np.full(10, 1000), 10)
    flags = "--PSP_byname1=c0 --PSP_byname1_mean=1 --PSP_byname1_prec=4 --report"
    assert "the posterior of c0 is its prior" in shell.assert_succeeds(f"{POLY} --degree=0 {flags}")
    assert np.all(load_image("out/status") == 5)
    assert load_provenance("out", "fit")["voxels"]["prior_mismatch"] == np.prod(SHAPE)


@pytest.mark.parametrize(
    "flags",
    [
        "--inferart --ardoff --infert1 --infertau",
        "--inferart --bat=0.3",
        "--PSP_byname1=delttiss --PSP_byname1_mean=0.3 --PSP_byname1_prec=1e12",
    ],
)
@pytest.mark.parametrize("noise_sd", [0.5, 50])
@pytest.mark.parametrize("has_one_delay", [False, True])
def test_unidentified_parameters_of_ordinary_fits_are_not_flagged(
    shell, rng, flags, noise_sd, has_one_delay
):
    save_noisy_data(
        rng,
        60 * compute_buxton_signal(np.full(12, 3.2) if has_one_delay else TIMES, 1.3, 1.4),
        noise_sd,
    )
    delays = "--casl --pld=1.8 --repeats=12" if has_one_delay else DELAYS
    shell.assert_succeeds(f"{ASLREST} {delays} {TISSUE} --incbat --inferbat {flags}")
    assert set(np.unique(load_image("out/status"))) <= {1, 2}
