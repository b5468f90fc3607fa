"""Small ASL inputs with a uniform perfusion of 60 ml/100g/min. Times are in seconds."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import compute_buxton_signal, load_image, save_image

SHAPE = (7, 7, 3)
BLOOD_M0 = 1200.0
SERIES = "sub-1/perf/sub-1_asl"
BIDS_COMMAND = f"bayesimg-asl -i {SERIES} -m mask -o out"
COMMAND = "bayesimg-asl -i asl -m mask -o out"
SINGLE_DELAY = f"{COMMAND} --casl --bolus=1.5 --plds=2"
SIDECAR = {
    "ArterialSpinLabelingType": "PCASL",
    "MagneticFieldStrength": 3,
    "MRAcquisitionType": "3D",
    "LabelingDuration": 1.5,
    "PostLabelingDelay": 2,
    "BackgroundSuppression": False,
    "RepetitionTimePreparation": 4,
    "M0Type": "Separate",
}


def compute_difference(time=3.5, arrival=1.3, bolus=1.5, efficiency=0.85, **kinetics):
    return (
        efficiency * BLOOD_M0 * 60 / 6000 * compute_buxton_signal(time, arrival, bolus, **kinetics)
    )


def compute_m0(repetition_time=4.0, t1=1.3, partition=0.9):
    return partition * BLOOD_M0 * (1 - np.exp(-repetition_time / t1))


def write_volumes(name, values, noise_sd=0.01):
    """Write `values`, which broadcast to [x, y, z, volume], with noise; also write `mask`."""
    shape = (*SHAPE, np.atleast_1d(values).shape[-1])
    save_image(name, np.random.default_rng(3).normal(values, noise_sd, shape))
    save_image("mask", np.ones(SHAPE))


def write_sidecar(name, fields):
    """Write `<name>.json` without the fields that are None."""
    content = {key: value for key, value in fields.items() if value is not None}
    Path(f"{name}.json").write_text(json.dumps(content))


def write_bids_series(difference=None, extra_volumes=(), **fields):
    """Write (type, value) `extra_volumes`, then four pairs. `fields` override `SIDECAR`."""
    difference = compute_difference() if difference is None else difference
    pair = [("label", compute_m0() - difference), ("control", compute_m0())]
    volume_types, values = zip(*extra_volumes, *pair * 4, strict=True)
    write_volumes(SERIES, values)
    write_sidecar(SERIES, SIDECAR | fields)
    Path(f"{SERIES}context.tsv").write_text("\n".join(["volume_type", *volume_types]))


def write_m0scan(name="sub-1/perf/sub-1_m0scan", scale=1.0, **fields):
    write_volumes(name, np.multiply(scale, compute_m0()))
    write_sidecar(name, {"RepetitionTimePreparation": 4, "MRAcquisitionType": "2D"} | fields)


def assert_perfusion_recovered(tolerance=0.005):
    assert load_image("out/native_space/perfusion_calib") == pytest.approx(60, rel=tolerance)
