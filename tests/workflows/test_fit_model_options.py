"""`run_fit` and `run_fibres` take in-memory images, and `model_options` takes Python values."""

from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from helpers import ROOT, compute_buxton_signal, load_image, save_image

import bayesimg
from bayesimg.errors import InputError
from bayesimg.simulation.dualecho import EXPERIMENT, simulate_dual_echo

SHAPE = (4, 3, 2)
T1_MODEL = ROOT / "share/models/t1_recovery.py"


def create_image(array):
    return nib.Nifti1Image(np.asarray(array, np.float32), np.eye(4))


def test_python_values_give_the_result_of_the_flags(shell, rng):
    signal = 60 * compute_buxton_signal(np.repeat([1.8, 2.4, 3.0], 4), 1.3, 1.4)
    data, arrival = rng.normal(signal, 0.5, (*SHAPE, 12)), rng.uniform(1.2, 1.4, SHAPE)
    save_image("data", data)
    save_image("arrival", arrival)
    shell.assert_succeeds(
        "bayesimg-fit --data=data -o out --model=aslrest --casl --tau=1.4 --pld1=0.4 --pld2=1 "
        "--pld3=1.6 --repeats=4 --inctiss --infertiss --incbat --PSP_byname1=delttiss "
        "--PSP_byname1_image=arrival"
    )
    options = dict.fromkeys(("casl", "inctiss", "infertiss", "incbat"), True)
    options |= {"tau": 1.4, "pld": np.array([0.4, 1, 1.6]), "repeats": 4, "inferart": False}
    options |= {"bat": None, "PSP_byname1": "delttiss", "PSP_byname1_image": create_image(arrival)}
    result = bayesimg.run_fit(create_image(data), model="aslrest", model_options=options)
    assert result.values["parameter_names"] == ["ftiss", "delttiss"]
    np.testing.assert_array_equal(result.maps["mean_ftiss"].dataobj, load_image("out/mean_ftiss"))


def test_custom_model_takes_list_and_image_inputs_and_continues_from_a_result(rng):
    times = [0.1, 0.3, 0.5, 0.8, 1.2, 2, 3, 5]
    data = create_image(rng.normal(900 * (1 - 1.8 * np.exp(-np.array(times))), 1, (*SHAPE, 8)))
    options = {"ti": times, "efficiency": create_image(np.full(SHAPE, 0.9))}
    first = bayesimg.run_fit(data, loadmodels=T1_MODEL, model_options=options)
    second = bayesimg.run_fit(
        data, loadmodels=T1_MODEL, model_options=options, continue_from_mvn=first.maps["finalMVN"]
    )
    for result in (first, second):
        np.testing.assert_allclose(result.maps["mean_t1"].dataobj, 1, rtol=0.01)


def test_list_input_does_not_set_an_input_with_a_numbered_name(tmp_path, rng):
    (path := tmp_path / "scaled.py").write_text(
        "from bayesimg.models import amplitude\n"
        "PARAMETERS = [amplitude('m0')]\n"
        "def signal(m0, b, b1=1.0):\n"
        "    return m0 * b * b1\n"
    )
    b_values = np.arange(2.0, 10.0)
    data = create_image(rng.normal(50 * b_values, 0.1, (*SHAPE, 8)))
    result = bayesimg.run_fit(data, loadmodels=path, model_options={"b": b_values})
    np.testing.assert_allclose(result.maps["mean_m0"].dataobj, 50, rtol=0.01)


def test_dualecho_takes_in_memory_echoes_and_rejects_a_duplicate(tmp_path, rng):
    echoes, truth = simulate_dual_echo(rng, np.ones(24), 0.5)
    first, second = (create_image(echo.T.reshape(*SHAPE, -1)) for echo in echoes)
    np.savetxt(tmp_path / "task", EXPERIMENT.task)
    options = {"data2": second, "te": [9, 30], "basis": tmp_path / "task"}
    result = bayesimg.run_fit(first, model="dualecho", model_options=options)
    np.testing.assert_allclose(
        np.ravel(result.maps["mean_r2star"].dataobj), truth["r2star"], rtol=0.02
    )
    with pytest.raises(InputError, match="the same series"):
        bayesimg.run_fit(second, model="dualecho", model_options=options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs `dt`"),
        ({"dt": True}, "`dt` needs a value"),
        ({"dt": float("nan")}, "`dt`: expected a number"),
        ({"dt": []}, "`dt`: expected .* found list"),
        ({"dt": create_image(np.ones(SHAPE))}, "`dt`: expected .* found an image"),
        ({"dt": 1, "num_exps": 1, "num-exps": 2}, "`num-exps` twice"),
        ({"dt": 1, "degree": 2}, "not supported with the model exp: `degree`"),
        (["--dt=1"], "`model_options`: expected a mapping"),
    ],
)
def test_invalid_model_options_are_rejected_by_name(rng, options, message):
    with pytest.raises(InputError, match=message):
        bayesimg.run_fit(create_image(rng.random((*SHAPE, 8))), model="exp", model_options=options)


@pytest.mark.filterwarnings("ignore::bayesimg.errors.AnalysisWarning")
def test_first_argument_of_run_fibres_selects_the_output_layout(shell):
    shell.assert_succeeds("bayesimg simulate fibres -o subject --voxel-size=15")
    subject, schedule = Path("subject"), {"burnin": 10, "njumps": 25}
    assert "merged_f3samples" in bayesimg.run_fibres(subject, **schedule).maps
    data = nib.load("subject/data.nii.gz")
    with pytest.raises(InputError, match="`mask`, `bvals`, `bvecs`"):
        bayesimg.run_fibres(data)
    inputs = {name: subject / name for name in ("bvals", "bvecs")}
    maps = bayesimg.run_fibres(data, mask=subject / "nodif_brain_mask", **inputs, **schedule).maps
    assert maps["f1samples"].shape[3] == 25 and "dyads2" not in maps
