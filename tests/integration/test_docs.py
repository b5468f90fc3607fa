"""The manual's `sh` and `python` blocks run as typed, in a directory for each page.

Blocks that need a cluster, an installation or the reader's own data are marked `text`.
"""

import contextlib
import io
import re
import runpy
import shlex
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from helpers import QUICK_FLAGS, ROOT, get_coarse_flag, use_few_subjects

from bayesimg import COMMAND_NAMES

BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SMALL_INPUT_FLAGS = {
    **{f"bayesimg simulate {name} ": get_coarse_flag(name) for name in COMMAND_NAMES},
    "scripts/simulate-study": "--voxel-size=25 --subjects=2",
    **{f"bayesimg-{name}": flags for name, flags in QUICK_FLAGS.items()},
}
SCRIPTS = [f"scripts/{path.name}" for path in ROOT.glob("scripts/*") if path.is_file()]
# Bash reads the block, but hands our programs to this process, which has them loaded already.
RELAY = """
set -e
relay() {{ printf '%s\\0' "$@" '' >&{0}; IFS= read -rd '' said <&{0}; printf %s "$said"; }}
for name in {1}; do eval "$name() {{ relay $name \\"\\$@\\"; }}"; done
"""


def run_program(shell, argv):
    line = shlex.join(argv)
    line += "".join(
        f" {flags}" for start, flags in SMALL_INPUT_FLAGS.items() if line.startswith(start)
    )
    if argv[0] not in SCRIPTS:
        with use_few_subjects():
            process = shell.run(line)
        assert process.returncode == 0, f"{line}\n{process.stderr}"
        return process.stdout
    with (
        mock.patch.object(sys, "argv", shlex.split(line)),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        runpy.run_path(str(ROOT / argv[0]), run_name="__main__")
    return printed.getvalue()


def run_in_bash(shell, block):
    parent_socket, child_socket = socket.socketpair()
    programs = " ".join(["bayesimg", *(f"bayesimg-{name}" for name in COMMAND_NAMES), *SCRIPTS])
    script = RELAY.format(child_socket.fileno(), programs) + block
    with (
        subprocess.Popen(["bash", "-c", script], pass_fds=[child_socket.fileno()]) as bash,
        parent_socket,
    ):
        child_socket.close()
        request = b""
        while received := parent_socket.recv(2**16):
            if (request := request + received).endswith(b"\0\0"):
                parent_socket.sendall(
                    run_program(shell, request[:-2].decode().split("\0")).encode() + b"\0"
                )
                request = b""
    assert bash.returncode == 0, block


@pytest.mark.filterwarnings("ignore::bayesimg.errors.AnalysisWarning")  # the inputs are coarse
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_examples_run(shell, page):
    names = {}
    for number, (language, block) in enumerate(BLOCK.findall(page.read_text("utf-8"))):
        assert language in ("sh", "python", "text", "toml", "json", "")
        if language == "sh":
            run_in_bash(shell, block)
        elif language == "python":
            Path(f"block{number}.py").write_text(block, "utf-8")
            names = runpy.run_path(f"block{number}.py", names)


@pytest.mark.parametrize("name", COMMAND_NAMES)
def test_each_command_has_a_page_with_an_example(name):
    blocks = BLOCK.findall((ROOT / "docs" / f"{name}.md").read_text("utf-8"))
    assert any(language == "sh" and f"bayesimg-{name} " in block for language, block in blocks)
