"""Runs command lines for tests."""

import contextlib
import io
import logging
import os
import shlex
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest

from bayesimg.cli.commands import get_command
from bayesimg.cli.main import main


class Shell:
    """Runs commands in one directory: in this process, or in their own if given an environment."""

    def __init__(self, directory):
        self.directory = directory

    def run(self, line, **environment):
        if environment:
            return self.run_process(line, **environment)
        program, *argv = shlex.split(line)
        name = program.partition("-")[2]
        out, err, root = io.StringIO(), io.StringIO(), logging.getLogger()
        with (
            mock.patch.object(sys, "argv", [program, *argv]),
            mock.patch.object(root, "handlers", []),
            mock.patch("signal.signal"),
            mock.patch("gc.freeze"),
            warnings.catch_warnings(),
            contextlib.redirect_stdout(out),
            contextlib.redirect_stderr(err),
            pytest.raises(SystemExit) as exit_info,
        ):
            try:
                (get_command(name) if name else main).main(argv, program)
            finally:
                logging.captureWarnings(False)
        return subprocess.CompletedProcess(
            line, exit_info.value.code, out.getvalue(), err.getvalue()
        )

    def run_process(self, line, **environment):
        program, *argv = shlex.split(line)
        return subprocess.run(
            [Path(sys.executable).with_name(program), *argv],
            cwd=self.directory,
            env=os.environ | environment,
            capture_output=True,
            text=True,
        )

    def assert_succeeds(self, line, **environment):
        process = self.run(line, **environment)
        assert (process.returncode, process.stderr) == (0, "")
        return process.stdout

    def assert_fails(self, line, *phrases, **environment):
        before = sorted(self.directory.rglob("*"))
        process = self.run(line, **environment)
        assert process.returncode != 0
        assert process.stderr.startswith("Error: ") and process.stderr.count("\n") == 1, (
            process.stderr
        )
        assert all(phrase in process.stderr for phrase in phrases), process.stderr
        assert sorted(self.directory.rglob("*")) == before
