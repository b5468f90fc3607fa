"""What every command promises."""

import contextlib
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from helpers import load_image, load_provenance, save_image

from bayesimg.cli.main import main

POLY = "bayesimg-fit --data=data --model=poly --degree=1 --output=out"


@pytest.fixture
def data(shell, rng):
    series = rng.normal(5, 1, (6, 6, 6, 12))
    save_image("data", series)
    return series


@pytest.mark.parametrize("command", main.list_commands(None))
def test_help_has_an_example_and_loads_nothing_heavy(shell, command):
    process = shell.run(f"bayesimg {command} --help", PYTHONPROFILEIMPORTTIME="1")
    assert process.returncode == 0 and "Example" in process.stdout
    assert not re.search(r"\b(numpy|numba|scipy)\b", process.stderr)


def test_existing_files_need_overwrite_and_other_files_stay(shell, data):
    Path("out").mkdir()
    Path("out/notes.txt").write_text("mine")
    shell.assert_succeeds(f"{POLY} --degree=2 --report")
    shell.assert_fails(POLY, "exists", "--overwrite")
    shell.assert_succeeds(f"{POLY} --overwrite", FSLOUTPUTTYPE="NIFTI")
    assert not [*Path("out").glob("*.gz"), *Path("out").glob("*c2*"), *Path("out").glob("*.html")]
    assert nib.load("out/mean_c0.nii").shape == (6, 6, 6) and Path("out/notes.txt").exists()
    shell.assert_fails(f"{POLY} --overwrite", "FSLOUTPUTTYPE", "ANALYZE", FSLOUTPUTTYPE="ANALYZE")


def test_warnings_reach_stdout_and_the_record_and_strict_makes_them_fatal(shell, data):
    data[1, 1, 1, 0] = np.nan
    save_image("data", data)
    save_image("mask", np.ones((6, 6, 6)))
    shell.assert_fails(f"{POLY} --mask=mask --strict", "excluded", "--strict")
    printed = shell.assert_succeeds(f"{POLY} --mask=mask")
    stored = load_provenance("out", "fit")
    assert f"WARNING: {stored['warnings'][0]}" in printed
    assert stored["voxels"]["left_out"] == 1 and load_image("out/status")[1, 1, 1] == 4


def test_a_report_is_self_contained_and_keeps_text_as_text(shell, data):
    save_image("<script>x", data)
    shell.assert_succeeds(POLY.replace("--data=data", "'--data=<script>x'"))
    shell.assert_succeeds("bayesimg report out")
    page = Path("out/bayesimg-fit.html").read_text()
    assert "<script>" not in page and "&lt;script&gt;x" in page
    sources = re.findall(r'(?:src|href)="(.{5})', page)
    assert len(sources) > 5 and set(sources) == {"data:"}
    shell.assert_fails("bayesimg report .", "no finished analysis")


@pytest.mark.parametrize(
    ("command", "found", "truth"),
    [("asl", "native_space/perfusion_calib", "perfusion"), ("fit", "mean_ftiss", "ftiss")],
)
def test_simulated_data_are_analysed_by_the_printed_command(shell, command, found, truth):
    line = shell.assert_succeeds(f"bayesimg simulate {command} -o sim --voxel-size 6").partition(
        "with: "
    )[2]
    shell.assert_succeeds(f"{line} --jobs=1")
    first, expected = load_image(f"out/{found}"), load_image(f"sim/truth/{truth}")
    assert first[expected > 0].mean() == pytest.approx(expected[expected > 0].mean(), rel=0.04)
    shell.assert_succeeds(f"{line} --jobs=3 --overwrite")
    np.testing.assert_array_equal(load_image(f"out/{found}"), first)


def test_after_warmup_nothing_compiles(shell):
    script = Path(__file__).parents[1] / "after_warmup.py"
    process = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert (process.returncode, process.stdout) == (0, ""), process.stderr


def test_a_terminal_shows_compilation(shell):
    shell.assert_succeeds("bayesimg simulate segment -o . --voxel-size 6")
    controller, terminal = pty.openpty()
    line = [Path(sys.executable).with_name("bayesimg-segment"), "T1"]
    with subprocess.Popen(
        line, stderr=terminal, env=os.environ | {"BAYESIMG_CACHE_DIR": "cache"}
    ) as run:
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError):
            while chunk := os.read(controller, 4096):
                shown += chunk
    os.close(controller)
    assert run.returncode == 0 and b"compiling" in shown


def test_it_runs_where_no_cache_can_be_written(shell, data):
    shell.assert_succeeds(POLY, BAYESIMG_CACHE_DIR="data.nii.gz/cache")
    assert load_image("out/mean_c0").mean() == pytest.approx(5, abs=0.2)
