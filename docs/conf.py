"""Sphinx configuration. It also generates the option and API references from the code."""

import inspect
import re
from pathlib import Path
from typing import Any

import click

import bayesimg
from bayesimg.cli.main import main

project, release = "bayesimg", bayesimg.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
myst_heading_anchors = 3
default_role = "literal"
autodoc_typehints = "none"
napoleon_use_ivar = True
# Several analyses have a class named Settings.
suppress_warnings = ["ref.python"]

REFERENCE_DIRECTORY = Path(__file__).with_name("reference")
# The array functions beneath the workflows.
ARRAY_FUNCTIONS = {
    "asl": "perfusion Acquisition Calibration",
    "bms": "bms",
    "connect": "connect",
    "dcm": "fit_dcm fit_study",
    "decode": "decode Experiment",
    "dualecho": "fit_echoes Experiment",
    "fibres": "fibres Gradients Settings",
    "fit": "fit Options",
    "glm": "glm event_designs fit_runs",
    "group": "fit_group Study correct",
    "hrf": "hrf Settings",
    "ica": "decompose threshold_maps fit_joint estimate_order",
    "mixture": "fit_mixture",
    "ppm": "ppm Effect",
    "prf": "prf Settings",
    "segment": "segment",
    "shape": "train_shape fit_shape",
    "track": "track FibreField Settings Masks",
}


def format_command_help(command: click.Command, name: str) -> str:
    """Return a section with the help of `command`, and one for each of its subcommands."""
    subcommands = getattr(command, "commands", {}).items()
    sections = "".join(format_command_help(each, f"{name} {key}") for key, each in subcommands)
    if isinstance(command, click.Group):
        return sections
    context = click.Context(command, info_name=name, terminal_width=100)
    return f"## {name}\n\n```text\n{command.get_help(context)}\n```\n\n{sections}"


def format_api_section(title: str, paths: list[str]) -> str:
    """Return a section with an autodoc directive for each dotted path."""
    directives = []
    for path in paths:
        module, _, name = path.rpartition(".")
        is_class = inspect.isclass(getattr(__import__(module, fromlist=[name]), name))
        directives.append(f".. auto{'class' if is_class else 'function'}:: {path}\n")
        directives[-1] += "   :members:\n" * (name == "WorkflowResult")
    return f"{title}\n{'-' * len(title)}\n\n" + "\n".join(directives) + "\n"


def write_references() -> None:
    """Write the generated pages."""
    REFERENCE_DIRECTORY.mkdir(exist_ok=True)
    sections = [
        format_command_help(
            main.get_command(None, name), "bayesimg" + " -"[name not in main.commands] + name
        )
        for name in main.list_commands(None)
    ]
    (REFERENCE_DIRECTORY / "options.md").write_text("# Options\n\n" + "".join(sections), "utf-8")
    workflows = [f"bayesimg.{name}" for name in sorted(bayesimg.WORKFLOW_NAMES)]
    workflows += ["bayesimg.run_bids", "bayesimg.pipelines.study.StudyResult"]
    sections = [
        format_api_section("Workflows", [*workflows, "bayesimg.workflows.result.WorkflowResult"]),
        *(
            format_api_section(
                f"analyses.{module}", [f"bayesimg.analyses.{module}.{n}" for n in names.split()]
            )
            for module, names in ARRAY_FUNCTIONS.items()
        ),
    ]
    (REFERENCE_DIRECTORY / "api.rst").write_text("API\n===\n\n" + "".join(sections), "utf-8")


def escape_docstring(*event: Any) -> None:
    """Escape the underscore in a glob such as trans_?, which would mark a hyperlink."""
    lines = event[-1]
    lines[:] = [re.sub(r'(?<=\w)_(?=[?*{<"])', r"\\_", line) for line in lines]


def setup(app: Any) -> None:
    """Generate the references, and register `escape_docstring`."""
    write_references()
    app.connect("autodoc-process-docstring", escape_docstring)
