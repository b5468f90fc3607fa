"""Simulated first-level input."""

import json
from pathlib import Path

import nibabel as nib
import numpy as np
import scipy

from bayesimg.io.posterior import read_posterior

SHAPE = (5, 4, 3)
TIMES = 2.0 * np.arange(150)
ONSETS = np.array([8, 37, 55, 90, 118, 141, 177, 200, 236, 270.0])
DURATION = 5.0
EVENTS = "bayesimg-glm --in=bold --events=events.tsv"
MATRIX = "bayesimg-glm --in=bold --pd=design.txt"


def convolve_events(onsets=ONSETS, times=TIMES):
    lags = times[:, None] - onsets
    integrals = [
        1.2 * (scipy.stats.gamma.cdf(lag, 6) - scipy.stats.gamma.cdf(lag, 16) / 6)
        for lag in (lags, lags - DURATION)
    ]
    return np.sum(integrals[0] - integrals[1], axis=1)


def simulate_run(seed=0, times=TIMES):
    """Return a run with a mean of 500 and an effect of 10, which is 2%."""
    regressor = convolve_events(times=times)
    signal = 500 + 10 * (regressor - regressor.mean())
    return np.random.default_rng(seed).normal(signal, 0.5, (*SHAPE, len(times)))


def write_image(name, array, tr=2.0, description=""):
    image = nib.Nifti1Image(np.asarray(array, np.float32), np.eye(4))
    image.header.set_xyzt_units("mm", "sec")
    image.header["pixdim"][4], image.header["descrip"] = tr, description
    nib.save(image, f"{name}.nii.gz")


def write_events(**onsets_by_condition):
    rows = [
        f"{onset}\t{DURATION}\t{name}\n"
        for name, onsets in onsets_by_condition.items()
        for onset in onsets
    ]
    Path("events.tsv").write_text("".join(["onset\tduration\ttrial_type\n", *rows]))


def read_map(name):
    return nib.load(f"results/{name}.nii.gz").get_fdata()


def read_units():
    """Return the units of the effects, on which the images and the other files must agree."""
    units = json.loads(Path("results/bayesimg-glm.json").read_text())["effect_units"]
    for name in ("pe1", "cope1", "varcope1"):
        assert nib.load(f"results/{name}.nii.gz").header["descrip"] == f"units={units}".encode()
    assert read_posterior("results").units == units
    return units
