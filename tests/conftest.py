import os

import hypothesis
import numpy as np
import pytest
from shell_runner import Shell

os.environ["NIPYPE_NO_ET"] = "1"  # or it asks the internet for its latest version
hypothesis.settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=40, database=None
)
hypothesis.settings.register_profile("long", deadline=None, max_examples=3000, derandomize=False)
hypothesis.settings.load_profile("quick")


@pytest.fixture
def rng():
    return np.random.default_rng(7)


@pytest.fixture
def shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FSLOUTPUTTYPE", raising=False)
    return Shell(tmp_path)


@pytest.fixture
def simulate_input(shell, monkeypatch, tmp_path):
    """Put FSL's names on PATH, and return a function that simulates a command's input."""
    shell.assert_succeeds("bayesimg fsl-links 'swap in'")
    monkeypatch.setenv("PATH", f"{tmp_path}/swap in/bin:{os.environ['PATH']}")
    monkeypatch.setenv("FSLOUTPUTTYPE", "NIFTI_GZ")
    monkeypatch.setenv("FSLDIR", f"{tmp_path}/swap in")

    def simulate(command, size):
        shell.assert_succeeds(f"bayesimg simulate {command} -o sim --voxel-size={size}")
        return lambda name: str(
            tmp_path / "sim" / (name if "." in name or "bv" in name else f"{name}.nii.gz")
        )

    return simulate
