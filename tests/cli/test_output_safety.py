"""Concurrent runs, existing files, changing inputs and unusable streams lose nothing."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import nibabel as nib
import numpy as np
import pytest
from helpers import load_image, load_provenance, save_image
from hypothesis import example, given
from hypothesis import strategies as st

from bayesimg.errors import InputError
from bayesimg.io import checkpoints, output_directory, sources, staging
from bayesimg.io.images import open_image
from bayesimg.io.text import read_matrix, read_text

FIT = "bayesimg-fit --data=data --model=poly --degree=1 --jobs=1"
MODEL = """
from pathlib import Path
from bayesimg.models import amplitude
Path("executed").touch()
PARAMETERS = [amplitude("level")]
def signal(level):
    return level
"""


@pytest.fixture
def data(shell, rng):
    save_image("data", rng.normal(5, 1, (6, 6, 6, 12)))


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def assert_complete(directory, command, prefix=""):
    names = load_provenance(directory, command, prefix)["outputs"]
    assert names and all(Path(directory, name).exists() for name in names)


@pytest.mark.parametrize("step", ["publish_files", "_move_files"])
def test_second_process_leaves_live_run_alone(shell, data, step):
    module = output_directory if step == "publish_files" else staging
    original, errors = getattr(module, step), []

    def run_others_first(*arguments):
        before = read_files("out")
        for line in ("bayesimg report out", f"{FIT} --output=out --overwrite"):
            errors.append(shell.run_process(line).stderr)
        assert read_files("out") == before
        original(*arguments)

    shell.assert_succeeds(f"{FIT} --output=out")
    with mock.patch.object(module, step, run_others_first):
        shell.assert_succeeds(f"{FIT} --output=out --overwrite")
    assert len(errors) == 2 and all("out is locked" in error for error in errors)
    assert_complete("out", "fit")
    assert not list(Path("out").glob(".*"))


def test_segment_replaces_only_fsl_names_unasked(shell):
    shell.assert_succeeds("bayesimg simulate segment -o . --voxel-size=8")
    Path("T1_volumes.tsv").write_text("user data")
    shell.assert_fails("bayesimg-segment T1", "T1_volumes.tsv exists")
    Path("T1_volumes.tsv").unlink()
    Path("T1_pve_0.nii.gz").write_text("from FAST")
    Path("T1_seg.nii").write_text("user data")
    for _ in range(2):
        assert "T1_seg.nii is not an output" in shell.assert_succeeds("bayesimg-segment T1")
    assert Path("T1_seg.nii").read_text() == "user data"
    assert load_image("T1_pve_0").max() > 0.9


def test_modified_output_is_not_removed(shell):
    shell.assert_succeeds("bayesimg simulate segment -o . --voxel-size=8")
    shell.assert_succeeds("bayesimg-segment -b -B T1")
    Path("T1_restore.nii.gz").write_text("edited")
    assert "T1_restore.nii.gz is not an output" in shell.assert_succeeds("bayesimg-segment T1")
    assert Path("T1_restore.nii.gz").read_text() == "edited"
    assert not Path("T1_bias.nii.gz").exists()


def test_recovery_does_not_replace_a_newer_file(shell, data):
    with mock.patch.object(staging, "_move_files", side_effect=OSError("killed")):
        shell.run(f"{FIT} --output=out")
    Path("out/paramnames.txt").write_text("user data")
    os.utime("out/bayesimg-fit.pending/.plan.json", (0, 0))
    shell.assert_fails("bayesimg report out", "newer out/paramnames.txt")
    Path("out/paramnames.txt").unlink()
    shell.assert_succeeds("bayesimg report out")
    assert_complete("out", "fit")


def test_subdirectory_on_another_file_system_is_rejected(shell):
    Path("out").mkdir()
    with tempfile.TemporaryDirectory(dir="/dev/shm") as target:
        if Path(target).stat().st_dev == Path().stat().st_dev:
            pytest.skip("needs a second file system")
        Path("out/truth").symlink_to(target)
        shell.assert_fails(
            "bayesimg simulate mixture -o out --voxel-size=15", "another file system"
        )


def test_broken_provenance_link_is_rejected(shell, data):
    shell.assert_succeeds(f"{FIT} --output=out")
    Path("out/bayesimg-fit.json").unlink()
    Path("out/bayesimg-fit.json").symlink_to("absent")
    shell.assert_fails(f"{FIT} --output=out --overwrite", "datalad get")


def test_rerun_in_another_format_removes_only_listed_images(shell, data, monkeypatch):
    shell.assert_succeeds(f"{FIT} --output=out")
    Path("out/mean_c0.hdr").write_text("user data")
    monkeypatch.setenv("FSLOUTPUTTYPE", "NIFTI")
    shell.assert_succeeds(f"{FIT} --output=out --overwrite")
    assert not list(Path("out").glob("*.gz"))
    assert Path("out/mean_c0.hdr").read_text() == "user data"
    shell.assert_succeeds("bayesimg report out")


def test_replaced_files_leave_the_other_provenance_file(shell, data):
    shell.assert_succeeds(f"{FIT} --output=out")
    Path("design.mat").write_text("1\n" * 12)
    Path("design.con").write_text("1\n")
    group = "bayesimg-group --cope=data --dm=design.mat --tc=design.con --ld=out"
    shell.assert_fails(group, "exists")
    shell.assert_succeeds(f"{group} --overwrite")
    fit_outputs, group_outputs = (
        set(load_provenance("out", name)["outputs"]) for name in ("fit", "group")
    )
    assert "status.nii.gz" in group_outputs and "mean_c0.nii.gz" in fit_outputs
    assert not fit_outputs & group_outputs
    assert load_provenance("out", "fit")["report"] is None
    assert_complete("out", "fit")


def test_other_commands_output_is_not_replaced_unasked(shell):
    shell.assert_succeeds("bayesimg simulate segment -o . --voxel-size=8")
    Path("T1_seg.nii.gz").touch()
    Path("bayesimg-shape.json").write_text(json.dumps({"outputs": ["T1_seg.nii.gz"]}))
    shell.assert_fails("bayesimg-segment T1", "T1_seg.nii.gz", "bayesimg-shape.json")


def test_checkpoint_has_checksums_of_the_bytes_that_were_read(shell, rng):
    save_image("data", rng.normal(5, 1, (20, 20, 10, 4)))
    Path("design.txt").write_text("1\n1\n1\n1\n")
    line = "bayesimg-fit --data=data --model=linear --basis=design.txt --jobs=1 --output=out"
    write_archive = checkpoints.write_archive

    def write_archive_and_fail(*arguments):
        write_archive(*arguments)
        raise InputError("killed")

    def correct_input(
        self, count, compute, replay=checkpoints.DirectoryCheckpointStore.load_or_compute_blocks
    ):
        Path("design.txt").write_text("2\n2\n2\n2\n")
        return replay(self, count, compute)

    with (
        mock.patch.multiple(
            checkpoints, _MIN_INTERVAL_SECONDS=0, write_archive=write_archive_and_fail
        ),
        mock.patch.object(
            checkpoints.DirectoryCheckpointStore, "load_or_compute_blocks", correct_input
        ),
    ):
        assert "killed" in shell.run(line).stderr
    shell.assert_fails(f"{line} --resume", "design.txt was different")
    shell.assert_succeeds(line)
    assert load_image("out/mean_Parameter_1").mean() == pytest.approx(2.5, rel=0.01)


def test_image_that_changes_between_passes_is_rejected(data):
    image = open_image("data", "--in")
    image.read_mean()
    status = Path("data.nii.gz").stat()
    save_image("data", np.ones((6, 6, 6, 12)))
    os.utime("data.nii.gz", ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(InputError, match="changed while"):
        image.read_array()


def test_pipe_is_read_once():
    read_end, write_end = os.pipe()
    os.write(write_end, b"1 2\n")
    os.close(write_end)
    with sources.track_inputs():
        matrices = [read_matrix(f"/dev/fd/{read_end}", "--pd").tolist() for _ in range(2)]
    os.close(read_end)
    assert matrices == [[[1, 2]]] * 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_encodings_give_the_same_text(encoding, tmp_path):
    (path := tmp_path / "events.tsv").write_text("1\tgrün\n", encoding, newline="\r\n")
    assert read_text(path, "--events") == "1\tgrün\n"


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")))
@example(
    "subject\tgroup\tage\tscore\nsub-01\tNA\t31\t1.5\nsub-02\tDA\t45\t2.25\nsub-03\tNA\t28\t−0.5\nsub-04\tDA\t52\t3.75\n"
)
def test_valid_utf8_is_never_read_as_another_encoding(tmp_path_factory, text):
    (path := tmp_path_factory.getbasetemp() / "table.tsv").write_text(text, "utf-8")
    assert read_text(path, "--table") == text


@pytest.mark.parametrize("changed", ["model.py", "data.nii.gz", "options.txt"])
def test_merge_verifies_inputs_before_executing_model(shell, data, changed):
    Path("model.py").write_text(MODEL)
    Path("options.txt").write_text("--loadmodels=model.py\n--noise=white\n")
    shell.assert_succeeds("bayesimg-fit --data=data -@ options.txt --output=out --shard=1/1")
    Path("executed").unlink()
    with Path(changed).open("ab") as file:
        file.write(b"\n")
    shell.assert_fails("bayesimg merge out", f"{changed} has changed")


def run_in_bash(line):
    search_path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    return subprocess.run(
        ["bash", "-c", line], env=os.environ | {"PATH": search_path}, capture_output=True, text=True
    )


@pytest.mark.parametrize("redirection", [">&- 2>&-", ">/dev/full", "> >(:)"])
def test_unusable_stdout_discards_no_result(data, redirection):
    series = load_image("data")
    series[0] = np.nan  # so that a warning is printed before the outputs are written
    save_image("data", series)
    save_image("mask", np.ones((6, 6, 6)))
    process = run_in_bash(f"{FIT} --mask=mask --output=out {redirection}")
    assert (process.returncode, process.stderr) == (0, "")
    assert load_provenance("out", "fit")["warnings"]
    assert_complete("out", "fit")


def test_answer_that_cannot_be_printed_is_an_error(shell):
    Path("a").write_text("1\n2\n3\n5\n")
    process = run_in_bash("bayesimg-ppm -a a -b a >/dev/full")
    assert process.stderr == "Error: standard output: No space left on device\n"


def test_broken_links_are_named(shell, data):
    Path("annexed.nii.gz").symlink_to(".git/annex/objects/absent")
    Path("annexed.txt").symlink_to(".git/annex/objects/absent")
    shell.assert_fails(f"{FIT} --output=out --mask=annexed", "annexed.nii.gz", "datalad get")
    shell.assert_fails(f"{FIT} --output=out -@ annexed.txt", "annexed.txt", "datalad get")


def test_output_link_is_replaced_without_writing_its_target(shell, data):
    Path("out").mkdir()
    Path("annexed").write_text("stored content")
    Path("out/mean_c0.nii.gz").symlink_to("../annexed")
    shell.assert_succeeds(f"{FIT} --output=out --overwrite")
    assert Path("annexed").read_text() == "stored content"
    assert nib.load("out/mean_c0.nii.gz").shape == (6, 6, 6)


def test_repeated_input_flag_is_rejected(shell, data):
    shell.assert_fails(f"{FIT} --output=out --data=data", "--data is given 2 times")
