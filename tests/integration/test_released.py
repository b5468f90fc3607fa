"""Files that version 0.1.0 stored still open, and its Python names keep their parameters.

Everything in `stored/format1` was written by that version from simulated data. Never regenerate it.
"""

import functools
import importlib
import inspect
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, load_image

from bayesimg.io.posterior import read_posterior

STORED = ROOT / "tests/stored"
# Each line is module:name, then its parameters. Keyword-only ones end in "=".
SIGNATURES = (STORED / "released_signatures.txt").read_text().splitlines()


@pytest.fixture
def stored_files(shell):
    shutil.copytree(STORED / "format1", ".", dirs_exist_ok=True)


@pytest.mark.parametrize(
    ("command", "image"),
    [
        ("fit", "mean_c1"),
        ("group", "zstat1"),
        ("fibres", "mean_f1samples"),
        ("track", "fdt_paths"),
        ("prf", "mean_x"),
    ],
)
def test_shards_merge_to_their_original_result(shell, stored_files, command, image):
    shell.assert_succeeds(f"bayesimg merge {command}")
    expected = load_image(f"expected/{command}_{image}")
    assert expected.any()
    np.testing.assert_allclose(load_image(f"{command}/{image}"), expected, rtol=1e-5)


def test_glm_posterior_gives_its_original_contrast(shell, stored_files):
    posterior = read_posterior("glm")
    assert posterior is not None
    shell.assert_succeeds("bayesimg-ppm --in=glm --contrast=task --effect=1% --stated-null -o out")
    for name in ("effect", "ppm"):
        np.testing.assert_allclose(
            load_image(f"out/{name}"), load_image(f"expected/ppm_{name}"), atol=1e-4
        )


def test_provenance_file_gives_a_report_and_lists_stale_outputs(shell, stored_files):
    shell.assert_succeeds("bayesimg report glm")
    assert "data:image/png" in Path("glm/bayesimg-glm.html").read_text()
    shell.assert_succeeds("bayesimg-glm --in=bold --events=events.tsv --rn=glm --noest --overwrite")
    assert not Path("glm/bayesimg-glm.html").exists()


def test_shape_model_gives_its_original_segmentation(shell, stored_files):
    shell.assert_succeeds("bayesimg-shape fit shape_model.npz structure -o out")
    expected = load_image("expected/shape_probability")
    assert np.abs(load_image("out/probability") - expected).sum() < 0.02 * expected.sum()


@pytest.mark.parametrize("line", SIGNATURES, ids=lambda line: line.split()[0])
def test_released_function_keeps_its_parameters(line):
    target, *expected = line.split()
    module_name, name = target.split(":")
    module = importlib.import_module(f"bayesimg.{module_name}")
    parameters = inspect.signature(functools.reduce(getattr, name.split("."), module)).parameters
    positional = [name for name in expected if not name.endswith("=")]
    assert list(parameters)[: len(positional)] == positional
    assert {name.rstrip("=") for name in expected} <= parameters.keys()
