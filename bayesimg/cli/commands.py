"""Look up an analysis's click command and its simulated example by name."""

import importlib
from types import ModuleType

from bayesimg import PIPELINE_NAMES
from bayesimg.cli.base import Command


def get_command(name: str) -> Command:
    """Return an analysis's command."""
    return getattr(importlib.import_module(f"bayesimg.cli.{name}"), name)


def import_example(name: str) -> ModuleType:
    """Return the module with an analysis's `add_example` and `warm_up`."""
    if name in PIPELINE_NAMES:
        return importlib.import_module("bayesimg.pipelines.example")
    return importlib.import_module(f"bayesimg.workflows.{name}.example")
