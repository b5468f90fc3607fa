"""`run_decode` with more than two classes."""

import json
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import balanced_accuracy_score, confusion_matrix
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict

import bayesimg
from bayesimg.io.tables import format_table, read_table

NAMES = ["cat", "face", "house"]


def simulate_classes(rng, amplitude):
    """Write the labels of four runs, and return the series, image, labels and runs."""
    codes, runs = np.concatenate([rng.permutation(60) % 4 for _ in range(4)]), np.arange(240) // 60
    labels = np.array([*NAMES, "rest"])[codes]
    Path("labels.tsv").write_text(format_table({"target": labels, "run": runs}))
    series = 100 + amplitude * (codes[:, None] == np.arange(18) // 2) + rng.normal(size=(240, 18))
    return series, nib.Nifti1Image(series.T.reshape(3, 3, 2, -1), np.eye(4)), labels, runs


def test_classes_are_decoded_as_well_as_by_linear_discriminants(shell, rng):
    series, image, labels, runs = simulate_classes(rng, 1.5)
    nib.save(image, "bold.nii")
    output = shell.assert_succeeds(
        "bayesimg-decode --in=bold.nii --target=labels.tsv --classes=cat,face,house --tr=2 "
        "--high-pass=0 -o out --report"
    )
    summary, selected = json.loads(Path("out/decode.json").read_text()), labels != "rest"
    true = labels[selected]
    expected = cross_val_predict(
        LinearDiscriminantAnalysis(),
        series[selected],
        true,
        groups=runs[selected],
        cv=LeaveOneGroupOut(),
    )
    predicted = np.array(read_table("out/predictions.tsv", "").get_strings("predicted"))[selected]
    assert summary["decodable"] and list(summary["classes"]) == NAMES and "chance 33%" in output
    assert summary["accuracy"] == pytest.approx(balanced_accuracy_score(true, predicted))
    assert summary["accuracy"] == pytest.approx(balanced_accuracy_score(true, expected), abs=0.06)
    confusion = read_table("out/confusion.tsv", "").get_numbers("predicted_face")
    np.testing.assert_array_equal(confusion, confusion_matrix(true, predicted)[:, 1])
    weights = nib.load("out/weights.nii.gz").get_fdata().reshape(18, 3)
    assert (weights.argmax(axis=0) // 2).tolist() == [0, 1, 2]


def test_classes_are_not_decodable_from_noise(shell, rng):
    _, image, *_ = simulate_classes(rng, 0)
    result = bayesimg.run_decode(image, target="labels.tsv", classes="cat,face,house", high_pass=0)
    assert not result.values["decodable"]
    assert result.values["accuracy"] == pytest.approx(1 / 3, abs=0.1)
