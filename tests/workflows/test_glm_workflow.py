"""`run_glm` on nibabel images that have no file."""

import nibabel as nib
import numpy as np
import pytest
from fmri_inputs import ONSETS, simulate_run, write_events

import bayesimg
from bayesimg.errors import InputError


def create_run(seed):
    return nib.Nifti1Image(simulate_run(seed).astype(np.float32), np.eye(4))


@pytest.fixture(autouse=True)
def write_default_events(shell):
    write_events(task=ONSETS)


def test_runs_in_memory_are_fitted_and_not_modified():
    runs = [create_run(0), create_run(1)]
    result = bayesimg.run_glm(runs, events=["events.tsv"] * 2, tr=2)
    assert result.maps["cope1"].get_fdata().mean() == pytest.approx(2, rel=0.01)
    assert result.values["posterior"].contrast([1])[0].mean() == pytest.approx(2, rel=0.01)
    np.testing.assert_array_equal(runs[0].dataobj, create_run(0).dataobj)


def test_duplicate_run_in_memory_is_rejected():
    with pytest.raises(InputError, match=r"run 2.* same data as .*run 1"):
        bayesimg.run_glm([create_run(0), create_run(0)], events=["events.tsv"] * 2, tr=2)


def test_missing_tr_is_reported_by_argument_name():
    with pytest.raises(InputError, match="give `tr`"):
        bayesimg.run_glm(create_run(0), events="events.tsv")
