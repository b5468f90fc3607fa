"""`bayesimg-shape`: shape and appearance models, trained on the user's own labels."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from bayesimg import __version__
from bayesimg.cli.base import Command, CommandGroup
from bayesimg.cli.invocation import invoke_workflow
from bayesimg.cli.options import add_options
from bayesimg.errors import InputError
from bayesimg.workflows.shape.arguments import (
    ShapeFitArguments,
    ShapeGroupArguments,
    ShapeTrainArguments,
)


class _TrainCommand(Command):
    def format_argv(self, values: Mapping[str, Any]) -> list[str]:
        """Join the output directory and the model's name into the value of --output."""
        remaining = dict(values)
        path = Path(remaining.pop("output_directory"), remaining.pop("model_name", "model"))
        return [*super().format_argv(remaining), "-o", f"{path}.npz"]


@click.command(cls=_TrainCommand, no_args_is_help=True)
@click.option("--images", required=True, metavar="DIRECTORY", help="An image for each subject.")
@click.option("--labels", required=True, metavar="DIRECTORY", help="Labels, with the same names.")
@click.option("-o", "--output", "--out", required=True, metavar="MODEL.npz", help="The model file.")
@add_options(ShapeTrainArguments, images=None, labels=None, model_name=None, output_directory=None)
def train(output: str, **options: Any) -> None:
    """Train a model of a structure on labelled images. MODEL_mean is the mean training image.

    \b
    Example:
      bayesimg-shape train --images=images --labels=labels --label=17 -o model.npz
    """
    if not (path := Path(output)).name.endswith(".npz"):
        raise InputError(f"--output: expected a file name that ends in .npz, found {output}")
    options |= {"output_directory": path.parent, "model_name": path.name.removesuffix(".npz")}
    invoke_workflow("run_shape_train", options)


@click.command(cls=Command, no_args_is_help=True)
@click.argument("model")
@click.argument("image")
@add_options(ShapeFitArguments, model=None, image=None)
def fit(**options: Any) -> None:
    """Segment the structure in IMAGE.

    \b
    Example:
      bayesimg-shape fit model.npz t1.nii.gz -o out --report
    """
    invoke_workflow("run_shape_fit", options)


@click.command(cls=Command, no_args_is_help=True)
@click.option("--fits", metavar="DIRECTORY", help="Holds each subject's output directory of fit.")
@click.option("--labels", metavar="DIRECTORY", help="Or holds each subject's label image.")
@add_options(ShapeGroupArguments, fits=None, labels=None)
def group(**options: Any) -> None:
    """Regress shapes on covariates, vertex by vertex.

    \b
    Example:
      bayesimg-shape group --fits=fits --table=subjects.tsv --contrast='patient - control' \\
        --at age=70 -o out
    """
    invoke_workflow("run_shape_group", options)


@click.command(cls=CommandGroup, commands=[train, fit, group])
@click.version_option(__version__, message="bayesimg %(version)s")
def shape() -> None:
    """Segment a structure by a model of its shape and appearance, and compare shapes.

    \b
    Example:
      bayesimg-shape train --images=images --labels=labels -o model.npz
      bayesimg-shape fit model.npz t1.nii.gz -o out --report
    """
