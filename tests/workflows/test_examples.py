"""Every workflow, called from Python on its simulated example, agrees with its command."""

import shlex
import subprocess
import sys
import warnings
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import scipy.linalg  # noqa: F401  # its BLAS can be limited only once it is loaded
from helpers import QUICK_FLAGS, get_coarse_flag, use_few_subjects
from threadpoolctl import threadpool_limits

import bayesimg
from bayesimg.cli.commands import get_command, import_example
from bayesimg.errors import AnalysisWarning
from bayesimg.io.images import find_images
from bayesimg.io.output_collection import OutputCollection
from bayesimg.workflows.simulation_arguments import SimulationArguments


def copy_into_memory(value):
    if isinstance(value, list | tuple):
        return list(map(copy_into_memory, value))
    if not isinstance(value, Path) or not (paths := find_images(value)):
        return value
    image = nib.load(paths[0])
    if Path(str(paths[0]).removesuffix(".nii.gz") + ".json").exists():
        return image  # its file name locates the sidecar
    return nib.Nifti1Image(np.asarray(image.dataobj), image.affine, image.header)


def parse_quick_settings(name):
    pairs = (flag.removeprefix("--").split("=") for flag in QUICK_FLAGS.get(name, "").split())
    return {key: int(value) if value.isdigit() else value for key, value in pairs}


@pytest.mark.parametrize("name", bayesimg.COMMAND_NAMES)
def test_workflow_returns_and_writes_what_its_command_writes(shell, name):
    options = SimulationArguments(voxel_size=float(get_coarse_flag(name).partition("=")[2]))
    with use_few_subjects():
        shell.assert_succeeds(f"bayesimg simulate {name} -o sim {get_coarse_flag(name)}")
        values = import_example(name).add_example(OutputCollection(), options, Path("sim"))
    outputs = {option.name for option in get_command(name).params if option.metavar == "PATH"}
    values = {key: value for key, value in values.items() if key not in outputs}
    values |= parse_quick_settings(name) | {"output_directory": "command"}
    argv = [f"bayesimg-{name}", *get_command(name).format_argv(values)]
    with threadpool_limits(1):  # as the environment sets it in the command's own process
        shell.assert_succeeds(shlex.join(argv))

    workflow = getattr(
        bayesimg, "_".join(filter(None, ["run", name, values.pop("subcommand", "")]))
    )
    values = {key: copy_into_memory(value) for key, value in values.items()}
    with warnings.catch_warnings(action="ignore", category=AnalysisWarning):
        result = workflow(**values | {"output_directory": "python"})

    names = [sorted(p.relative_to(d) for p in Path(d).rglob("*")) for d in ("command", "python")]
    assert names[0] == names[1]
    assert result.maps or result.texts
    for map_name, image in result.maps.items():
        expected = nib.load(f"command/{map_name}.nii.gz")
        np.testing.assert_array_equal(image.dataobj, expected.dataobj, map_name)
        np.testing.assert_array_equal(image.affine, expected.affine)


def test_import_is_light_and_workflows_need_no_click():
    script = """
import sys, bayesimg
assert not {"numpy", "click"} & sys.modules.keys()
assert all(callable(getattr(bayesimg, name)) for name in bayesimg.WORKFLOW_NAMES)
assert "click" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
