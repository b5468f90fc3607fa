"""A custom model: a Python file with a table `PARAMETERS` and a function `signal`."""

import inspect
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bayesimg.arrays import Floats
from bayesimg.engine.forward_model.model import Argument, Model, Parameter, Term
from bayesimg.errors import InputError


@dataclass(frozen=True, eq=False)
class DerivedQuantity:
    """A function of parameters, which takes them by name as NumPy arrays."""

    label: str
    function: Callable[..., Floats]

    @np.errstate(all="ignore")
    def evaluate(self, values: Mapping[str, Floats]) -> Floats:
        """Apply it to `values`, by parameter name."""
        try:
            arguments = {name: values[name] for name in inspect.signature(self.function).parameters}
            return np.asarray(self.function(**arguments), float)
        except Exception as error:
            raise InputError(
                f"{self.label}: expected a function of arrays that are named in PARAMETERS, with "
                f"NumPy's functions and no branches; found {type(error).__name__}: {error}"
            ) from error


@dataclass(frozen=True, eq=False)
class ModelDefinition:
    """The declarations of a model file. Non-parameter arguments of `signal` are inputs."""

    signal: Callable[..., float]
    parameters: Sequence[Parameter]
    derivatives: Mapping[str, Callable[..., float]]
    derived: Mapping[str, DerivedQuantity] = field(default_factory=dict)

    @property
    def inputs(self) -> dict[str, float | None]:
        """Each input's default, or None if it is required."""
        names = [parameter.name for parameter in self.parameters]
        return {
            name: None if argument.default is argument.empty else float(argument.default)
            for name, argument in inspect.signature(self.signal).parameters.items()
            if name not in names
        }

    def build_model(self, **inputs: Argument) -> Model:
        """Build the model, given a number, `PerVolume` or `PerVoxel` for each input."""
        arguments: dict[str, Argument] = {p.name: p.name for p in self.parameters}
        arguments |= {name: value for name, value in self.inputs.items() if value is not None}
        return Model(
            self.parameters, [Term(self.signal, arguments | inputs, None, self.derivatives)]
        )


def _parse_derived(
    functions: Any, parameters: Sequence[Parameter], filename: str
) -> dict[str, DerivedQuantity]:
    """Check `DERIVED` at the prior means, so that a mistake is found before the fit."""
    if not isinstance(functions, dict):
        raise InputError(f"{filename}: DERIVED must map names to functions")
    used_names = {"noise_ar1", *(parameter.name.lower() for parameter in parameters)}
    values = {p.name: np.full((2, 3), np.mean(np.asarray(p.mean))) for p in parameters}
    derived = {}
    for name, function in functions.items():
        label = f"{filename}, DERIVED[{name!r}]"
        if not (isinstance(name, str) and name.isidentifier()) or name.lower() in used_names:
            raise InputError(f"{label}: expected an identifier that no other map has as its name")
        used_names.add(name.lower())
        derived[name] = DerivedQuantity(label, function)
        if (shape := derived[name].evaluate(values).shape) != (2, 3):
            raise InputError(f"{label}: expected its arguments' shape, (2, 3), found {shape}")
    return derived


def load_definition(source: str, filename: str) -> ModelDefinition:
    """Execute the `source` of a model file, which is trusted code and is not sandboxed."""
    scope: dict[str, Any] = {"__name__": "__bayesimg_model__", "__file__": filename}
    try:
        exec(compile(source, filename, "exec"), scope)
    except Exception as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == filename]
        line = frames[-1].lineno if frames else getattr(error, "lineno", "?")
        raise InputError(f"{filename}, line {line}: {type(error).__name__}: {error}") from error
    signal, parameters = scope.get("signal"), scope.get("PARAMETERS")
    derivatives = scope.get("DERIVATIVES", {})
    if not inspect.isfunction(getattr(signal, "py_func", signal)) or signal is None:
        raise InputError(f"{filename} must define a function signal()")
    if not (
        isinstance(parameters, list | tuple) and all(isinstance(p, Parameter) for p in parameters)
    ):
        raise InputError(f"{filename} must define PARAMETERS, a list of Parameter(...) entries")
    names = [parameter.name for parameter in parameters]
    if not isinstance(derivatives, dict) or not all(
        name in names and callable(function) for name, function in derivatives.items()
    ):
        raise InputError(f"{filename}: DERIVATIVES must map names from PARAMETERS to functions")
    for name, argument in inspect.signature(signal).parameters.items():
        is_positional = argument.kind in (argument.POSITIONAL_ONLY, argument.POSITIONAL_OR_KEYWORD)
        if not (
            is_positional
            and (argument.default is argument.empty or isinstance(argument.default, int | float))
        ):
            raise InputError(
                f"{filename}: signal()'s argument {name} must be positional, with a numeric "
                "default or none"
            )
    derived = _parse_derived(scope.get("DERIVED", {}), parameters, filename)
    return ModelDefinition(signal, parameters, derivatives, derived)
