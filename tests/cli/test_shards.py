"""Shards, checkpoints and Dask all give the image data of a local run."""

import itertools
import resource
import shutil
import socket
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import distributed
import numpy as np
import pytest
from helpers import ROOT, load_image, load_provenance, save_image

from bayesimg.io.staging import recover_pending_files
from bayesimg.parallel.dask_backend import DaskExecutor

BIN = Path(sys.executable).parent
POLY = "bayesimg-fit --data=data --model=poly --degree=1"
CUSTOM_MODEL = f"bayesimg-fit --data=data --loadmodels={ROOT}/share/models/t1_recovery.py"


@pytest.fixture
def data(shell, rng):
    save_image("data", rng.normal(5, 1, (30, 30, 30, 8)))
    shell.assert_succeeds(f"{POLY} --output=local")


def assert_same_images(directory, other="local"):
    names = sorted(path.name for path in Path(other).iterdir())
    assert sorted(path.name for path in Path(directory).iterdir()) == names
    for name in (name.removesuffix(".nii.gz") for name in names if name.endswith(".nii.gz")):
        np.testing.assert_array_equal(
            load_image(f"{directory}/{name}"), load_image(f"{other}/{name}"), name
        )


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def simulate_command_line(shell, command, size):
    stdout = shell.assert_succeeds(f"bayesimg simulate {command} -o sim --voxel-size={size}")
    return stdout.rpartition("with: ")[2].strip()


@pytest.mark.parametrize(
    ("command", "size", "flags"),
    [
        ("fibres", 14, "--nf=1 --model=1 -b 100 -j 50 -s 5 --ld="),
        ("group", 8, "--permutations=20 --ld="),
        ("track", 6, "-P 2000 --dir="),
    ],
)
def test_shards_merge_to_the_local_result(shell, command, size, flags):
    line = f"{simulate_command_line(shell, command, size)} {flags}"
    shell.assert_succeeds(f"{line}local")
    for k in (3, 1, 2):
        assert "Shard: " in shell.assert_succeeds(f"{line}out --shard={k}/3 --forcedir")
    shell.assert_succeeds("bayesimg merge out")
    assert_same_images("out")


def test_merge_names_invalid_shards(shell, data, monkeypatch):
    shard = f"{POLY} --output=out --shard="
    shell.assert_fails(f"{shard}0/3", "K from 1")
    shell.assert_fails(f"{shard}1/3 --method=spatialvb", "spatial")
    shell.assert_fails("bayesimg merge local", "no shards")
    shell.assert_succeeds(f"{shard}1/3"), shell.assert_succeeds(f"{shard}3/3")
    assert [path.name for path in Path("out").iterdir()] == ["bayesimg-parts"]
    shell.assert_fails("bayesimg merge out", "missing", "2/3")
    shell.assert_succeeds(f"{shard}2/3 --seed=1")
    shell.assert_fails("bayesimg merge out", "shard-2-of-3.zip does not belong", "--seed")
    shell.assert_fails(f"{shard}2/3", "--overwrite")
    shell.assert_succeeds(f"{shard}2/3 --overwrite --jobs=1")
    shard_path = Path("out/bayesimg-parts/shard-2-of-3.zip")
    original = shard_path.read_bytes()
    with zipfile.ZipFile(shard_path) as archive:
        assert all(name.endswith((".npy", ".json")) for name in archive.namelist())
    for broken in (original[:-100], original[:9000] + b"spoilt" + original[9006:]):
        shard_path.write_bytes(broken)
        shell.assert_fails("bayesimg merge out", "shard-2-of-3.zip is truncated or corrupt")
    shard_path.write_bytes(original)
    shutil.move("data.nii.gz", "kept"), save_image("data", np.arange(8) + np.ones((30, 30, 30, 1)))
    shell.assert_fails("bayesimg merge out", "input data.nii.gz has changed")
    shutil.move("kept", "data.nii.gz"), shutil.move("out", "moved")
    monkeypatch.chdir("local")
    shell.assert_succeeds("bayesimg merge ../moved")
    assert_same_images("../moved", ".")


def test_more_shards_than_blocks_can_run_at_once(shell, rng):
    save_image("data", rng.normal(5, 1, (4, 4, 4, 8)))
    shell.assert_succeeds(f"{POLY} --output=local")
    line = [BIN / "bayesimg-fit", *POLY.split()[1:], "--output=out", "--overwrite"]
    running = [subprocess.Popen([*line, f"--shard={k}/3"]) for k in (1, 2, 3)]
    assert [process.wait() for process in running] == [0] * 3
    shell.assert_succeeds("bayesimg merge out")
    assert_same_images("out")


# Runs into copies of `earlier`, each killed a few changes to the disk later, until one finishes.
KILL_SCRIPT = """
import itertools, multiprocessing, os, shutil, signal, sys
import bayesimg.workflows.fit.workflow
from bayesimg.cli.fit import fit
from bayesimg.io import checkpoints

def run(directory, changes):
    def watch(event, details):
        writing = event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)
        changing = writing or event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir")
        if changing and directory in str(details[0]) and next(changes, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)
    checkpoints._MIN_INTERVAL_SECONDS = 0
    sys.addaudithook(watch)
    fit([*sys.argv[1:], f"--output={directory}"])

for moment in itertools.count(0, 4):
    directory = shutil.copytree("earlier", f"killed{moment:03}")
    child = multiprocessing.get_context("fork").Process(target=run, args=(directory, iter(range(moment))))
    child.start(), child.join()
    if child.exitcode != -signal.SIGKILL:
        sys.exit(child.exitcode)
"""


def test_a_run_killed_at_any_moment_never_looks_complete_and_resumes(shell, rng):
    save_image("data", rng.normal(5, 1, (16, 16, 10, 8)))
    line = f"{POLY} --jobs=1 --overwrite"
    (
        shell.assert_succeeds(f"{line} --degree=0 --output=earlier"),
        shell.assert_succeeds(f"{line} --output=local"),
    )
    subprocess.run([sys.executable, "-c", KILL_SCRIPT, *line.split()[1:]], check=True)
    actual = []
    for directory in sorted(Path().glob("killed*")):
        for lock_file in directory.glob(".*.lock"):
            lock_file.unlink()  # the next run would remove it, even when it fails
        if (directory / "bayesimg-fit.pending").exists():
            actual.append("renaming")
            remaining = {image.name: image.read_bytes() for image in directory.glob("*.nii.gz")}
            assert any(
                all(
                    Path(run, name).exists() and Path(run, name).read_bytes() == remaining[name]
                    for name in remaining
                )
                for run in ("earlier", "local")
            )
            recover_pending_files(directory)
            shutil.rmtree(directory / "bayesimg-parts", ignore_errors=True)
            assert_same_images(directory)
        else:
            actual.append(
                "local" if "c1" in load_provenance(directory, "fit")["priors"] else "earlier"
            )
            for image in Path(actual[-1]).glob("*.nii.gz"):
                assert (directory / image.name).read_bytes() == image.read_bytes()
        if actual[-1] == "earlier" and list(directory.glob("bayesimg-parts/*/*.zip")):
            shell.assert_fails(f"{line} --output={directory} --resume --seed=1", "--seed is 0")
            shell.assert_succeeds(f"{line} --output={directory} --resume")
            assert "resuming" in (directory / "logfile").read_text() and not list(
                directory.glob(".*")
            )
            assert (
                load_image(f"{directory}/finalMVN").tobytes()
                == load_image("local/finalMVN").tobytes()
            )
    assert [state for state, _ in itertools.groupby(actual)] == ["earlier", "renaming", "local"]
    assert any("resuming" in log.read_text() for log in Path().glob("killed*/logfile"))


@pytest.mark.parametrize("flags", ["", "--shard=1/1"])
def test_a_full_disk_leaves_the_earlier_result(shell, data, flags):
    def small_files_only():
        resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))

    shutil.copytree("local", "out")
    argv = f"{POLY} --output=out --overwrite --degree=2 {flags}".split()[1:]
    process = subprocess.run(
        [BIN / "bayesimg-fit", *argv], preexec_fn=small_files_only, capture_output=True, text=True
    )
    assert process.returncode == 1 and process.stderr.count("\n") == 1, process.stderr
    assert not list(Path("out").glob("bayesimg-parts/*"))
    shutil.rmtree("out/bayesimg-parts", ignore_errors=True)
    assert_same_images("out")


@pytest.fixture
def cluster(tmp_path):
    """A scheduler and two worker processes on loopback, in a directory that holds no input."""
    (working_directory := tmp_path / "elsewhere").mkdir()
    with distributed.LocalCluster(
        n_workers=0, host="127.0.0.1", dashboard_address=None
    ) as scheduler:
        line = [BIN / "dask", "worker", scheduler.scheduler_address, "--host=127.0.0.1"]
        line += ["--nthreads=1", "--no-nanny", "--no-dashboard"]
        workers = [
            subprocess.Popen(
                [*line, f"--name={k}"], cwd=working_directory, stderr=subprocess.DEVNULL
            )
            for k in range(2)
        ]
        try:
            wait_until(lambda: len(scheduler.scheduler.workers) == 2)
            yield scheduler, workers
        finally:
            for worker in workers:
                worker.kill(), worker.wait()


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::DeprecationWarning", "ignore:Port")
def test_dask_survives_the_death_of_a_worker(shell, cluster, rng):
    scheduler, workers = cluster
    times = np.linspace(0.1, 4, 8)
    save_image("data", 100 * (1 - 2 * np.exp(-times / 1.2)) + rng.normal(0, 2, (20, 20, 16, 8)))
    line = f"{CUSTOM_MODEL} --ti={','.join(map(str, times))} --output="
    shell.assert_succeeds(f"{line}local")

    class Killer(distributed.SchedulerPlugin):
        """Kills the first worker to finish a block, before anyone has fetched the result."""

        def transition(self, key, start, finish, *_, worker=None, **__):
            if finish == "memory" and "on_worker" in key and all(w.poll() is None for w in workers):
                victim = workers[int(scheduler.scheduler.workers[worker].name)]
                victim.kill(), victim.wait()

    scheduler.scheduler.add_plugin(Killer())
    remote = f"--scheduler={scheduler.scheduler_address}"
    process = shell.run_process(f"{line}out {remote}")
    assert (process.returncode, process.stderr) == (0, "")
    assert sum(worker.poll() is None for worker in workers) == 1
    assert_same_images("out")

    # The one worker that is left still does all the work.
    line = f"{simulate_command_line(shell, 'track', 6)} -P 2000 --dir="
    shell.assert_succeeds(f"{line}here"), shell.assert_succeeds(f"{line}there {remote}")
    assert_same_images("there", "here")


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::DeprecationWarning", "ignore:Port")
def test_run_reports_waiting_for_a_worker(monkeypatch):
    monkeypatch.setattr("bayesimg.parallel.dask_backend._POLL_INTERVAL_SECONDS", 0.05)
    with distributed.LocalCluster(
        n_workers=0, processes=False, protocol="tcp://", host="127.0.0.1", dashboard_address=None
    ) as scheduler:
        stdout = []

        def start_one(line):
            stdout.append(line), scheduler.scale(1)

        connection = DaskExecutor(scheduler.scheduler_address, start_one)
        results = connection.imap(lambda k: {"twice": 2 * k}, range(2))
        assert list(results) == [{"twice": 0}, {"twice": 2}]
        connection.close()
    assert len(stdout) == 1 and "Waiting for a worker" in stdout[0]


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_unreachable_scheduler_is_an_error(shell, data, monkeypatch):
    shell.assert_fails(f"{POLY} --output=out --scheduler=nowhere", "tcp://HOST:PORT")
    monkeypatch.setattr("bayesimg.parallel.dask_backend._CONNECT_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
        shell.assert_fails(f"{POLY} --output=out --scheduler={address}", "cannot connect", address)
