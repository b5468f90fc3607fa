"""Build the linear, polynomial, exponential and user-defined models from their options."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from bayesimg.arrays import Floats
from bayesimg.engine.forward_model.model import Argument, Model, PerVolume, PerVoxel
from bayesimg.errors import InputError
from bayesimg.io.designs import read_design
from bayesimg.io.images import Image, find_images, open_image
from bayesimg.io.text import read_matrix, read_text
from bayesimg.models.custom import DerivedQuantity, load_definition
from bayesimg.models.dualecho import EchoWhitening
from bayesimg.models.exponentials import build_exponential_model
from bayesimg.models.linear import build_linear_model, build_polynomial_model
from bayesimg.workflows.context import RunContext
from bayesimg.workflows.fit.model_options import ModelOptions, parse_number


@dataclass(frozen=True, eq=False)
class ConfiguredModel:
    """A model, with what `run_fit` needs to prepare its data and present its fit.

    Attributes
    ----------
    output_names
        The parameters that get maps, in fabber's order.
    plot_axis
        The label and values to plot the fit against, if not the volume index.
    preprocess_series
        Checks the stored series, and converts it to the signal that the model describes.
    prior_sources
        The model's options that set each parameter's prior.
    validate_priors
        Checks the model once the prior options have been applied, and returns the model to fit.
    default_noise
        The noise model, unless the caller names one.
    series, whitening
        The signal, if it is not read from `data` alone, and the transform applied to its echoes.
    derived
        Functions of the parameters that get maps too.
    """

    model: Model
    output_names: list[str]
    plot_axis: tuple[str, Floats] | None = None
    preprocess_series: Callable[[Floats], Floats] = lambda series: series
    prior_sources: dict[str, str] = field(default_factory=dict)
    validate_priors: Callable[[Model], Model] = lambda model: model
    default_noise: str = "white"
    series: Floats | None = None
    whitening: EchoWhitening | None = None
    derived: dict[str, DerivedQuantity] = field(default_factory=dict)


def configure_linear(options: ModelOptions, data: Image) -> ConfiguredModel:
    """Return the linear model whose design matrix is in the file `basis`."""
    options.require_option("basis", "linear")
    design = read_design(options.get_text("basis") or "", "`basis`", data.volume_count, data.label)
    if options.is_enabled("add_ones_regressor"):
        design = np.column_stack([design, np.ones(len(design))])
    model = build_linear_model(design)
    return ConfiguredModel(model, model.parameter_names)


def configure_polynomial(options: ModelOptions, data: Image) -> ConfiguredModel:
    """Return the polynomial of `degree` in the volume number."""
    options.require_option("degree", "poly")
    model = build_polynomial_model(data.volume_count, options.get_integer("degree", 0) or 0)
    return ConfiguredModel(model, model.parameter_names)


def configure_exponential(options: ModelOptions, data: Image) -> ConfiguredModel:
    """Return the sum of `num_exps` decays, sampled from time 0 at intervals of `dt`."""
    options.require_option("dt", "exp")
    if (interval := options.get_number("dt") or 0.0) <= 0:
        raise InputError(f"`dt`: expected an interval above 0, found {interval:g}")
    times = interval * np.arange(data.volume_count)
    model = build_exponential_model(times, options.get_integer("num_exps") or 1)
    return ConfiguredModel(model, model.parameter_names, ("time", times))


def _is_image_path(text: str) -> bool:
    paths = find_images(text)
    return bool(paths) and (Path(text) in paths or not Path(text).is_file())


def _read_input(name: str, options: ModelOptions, data: Image, run: RunContext) -> Argument | None:
    """Read one input of a user-defined model: a number, a value per volume, or an image."""
    label = f"`{name}`"
    if options.list_numbered_names(name):
        values = np.array(options.get_numbers(name))
    elif (source := options.get_value(name)) is None:
        return None
    elif isinstance(source, str) and re.fullmatch(r"[-+\d.,;\s]*\d[-+\d.,;\seE]*", source):
        values = np.array([parse_number(token, name) for token in re.findall(r"[^,;\s]+", source)])
    elif not isinstance(source, str) or _is_image_path(source):
        return PerVoxel(open_image(source, label, data).read_volume())
    else:
        table = read_matrix(source, label)
        if min(table.shape) > 1:
            raise InputError(
                f"{label}: expected one row or one column in {source}, found {table.shape[0]} by "
                f"{table.shape[1]}"
            )
        values = table.ravel()
    if len(values) not in (1, data.volume_count):
        raise InputError(
            f"{label} lists {len(values)} values, but {data.label} has {data.volume_count} volumes"
        )
    run.record_constant(name, values, label)
    return float(values[0]) if len(values) == 1 else PerVolume(values)


def _read_vector_inputs(
    names: list[str], options: ModelOptions, data: Image, run: RunContext
) -> dict[str, Argument]:
    """Read the inputs NAME_x, NAME_y and NAME_z from the table that the option NAME gives."""
    inputs: dict[str, Argument] = {}
    for stem in (name.removesuffix("_x") for name in names if name.endswith("_x")):
        components = [f"{stem}_{axis}" for axis in "xyz"]
        if stem in names or not set(components) <= set(names) or stem not in options:
            continue
        if repeated := [name for name in components if name in options]:
            raise InputError(f"expected either `{stem}` or `{repeated[0]}`, found both")
        table = read_matrix(path := options.get_text(stem) or "", f"`{stem}`")
        if (3, data.volume_count) not in (table.shape, table.T.shape):
            raise InputError(
                f"`{stem}`: expected 3 by {data.volume_count} values, or their transpose, for "
                f"{data.label}; found {table.shape[0]} by {table.shape[1]} in {path}"
            )
        rows = run.record_constant(stem, table if len(table) == 3 else table.T, f"`{stem}`")
        inputs |= dict(zip(components, map(PerVolume, rows), strict=True))
    return inputs


def configure_custom(
    path: str, options: ModelOptions, data: Image, run: RunContext
) -> ConfiguredModel:
    """Execute a model file, and bind each of its inputs to the option of that name."""
    if not path.lower().endswith(".py"):
        raise InputError(
            f"`loadmodels`: expected a Python file, found {path}; fabber's compiled libraries "
            "cannot be loaded"
        )
    definition = load_definition(read_text(path, "`loadmodels`"), path)
    inputs = _read_vector_inputs(list(definition.inputs), options, data, run)
    for name, default in definition.inputs.items():
        if name in inputs:
            continue
        if (value := _read_input(name, options, data, run)) is not None:
            inputs[name] = value
        elif default is None:
            hint = f" or the table `model_options[{name[:-2]}]`" * name.endswith("_x")
            raise InputError(
                f"signal() in {path} takes {name}: pass `model_options[{name}]`{hint}, or list "
                "it in PARAMETERS"
            )
    axes = [
        (name, np.asarray(value.values))
        for name, value in inputs.items()
        if isinstance(value, PerVolume)
    ]
    model = definition.build_model(**inputs)
    return ConfiguredModel(
        model,
        model.parameter_names,
        axes[0] if len(axes) == 1 else None,
        derived=dict(definition.derived),
    )
