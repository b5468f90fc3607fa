"""Generate source for the calls of a model's scalar functions, which the CPU makes by address."""

import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bayesimg.engine.forward_model.model import PerVolume, order_arguments
from bayesimg.engine.forward_model.problem import InferenceProblem
from bayesimg.engine.sampler.sweep_plan import build_sweep_layout
from bayesimg.numerics.compiler import subroutine
from bayesimg.numerics.lanes import lane_range
from bayesimg.numerics.scalar_functions import ScalarFunction, make_symbol_name, make_vectorisable

_SOURCE_TEMPLATE = """
def evaluate_formula(index, arguments):
    table, rows, out = arguments
    for lane in lane_range(len(out)):
{formulas}
        pass

def load_arguments(table, lane, inverse_scale):
    return ({arguments},)

def compute_residual(values, inputs, datum):
    return datum - {terms}
"""


@dataclass(frozen=True)
class SignalSource:
    """Source code, and the functions that it calls. Identical signals share a kernel."""

    source: str
    single_precision: bool
    functions: dict[str, tuple[ScalarFunction, bool]] = field(compare=False)

    @classmethod
    @functools.lru_cache(maxsize=4)
    def from_problem(cls, problem: InferenceProblem) -> tuple[SignalSource, list[int]]:
        """Return the source of a problem's signal, and the dispatch index of each formula."""
        model, plan = problem.model, build_sweep_layout(problem).plan
        functions: dict[str, tuple[ScalarFunction, bool]] = {}

        def register_function(function: ScalarFunction, single: bool) -> str:
            function = getattr(function, "py_func", function)
            functions[name := make_symbol_name(function) + "_single" * single] = function, single
            return name

        calls = []
        for formula in (*model.derived.values(), *model.log_priors):
            arguments = ", ".join(f"table[rows[{k}], lane]" for k in range(len(formula.arguments)))
            calls.append(f"{register_function(formula.function, False)}({arguments})")
        distinct = list(dict.fromkeys(calls))

        loads: dict[str, int] = {}

        def register_load(value: str) -> str:
            return f"values[{loads.setdefault(f'to_float({value})', len(loads))}]"

        terms, columns = [], model.get_arguments(PerVolume)
        for term, amplitude, rows in zip(
            model.terms, plan.terms[:, 1], plan.term_arguments, strict=True
        ):
            arguments = ", ".join(
                register_load(f"table[{row}, lane]")
                if row >= 0
                else f"inputs[{columns.index(value)}]"
                for value, row in zip(
                    order_arguments(term.function, term.arguments), rows, strict=False
                )
            )
            scale = register_load(f"inverse_scale * table[{amplitude}, lane]")
            name = register_function(term.function, model.single_precision)
            terms.append(f"{scale} * to_float({name}({arguments}))")
        source = _SOURCE_TEMPLATE.format(
            formulas="\n".join(
                f"        if index == {index}: out[lane] = {call}"
                for index, call in enumerate(distinct)
            ),
            arguments=", ".join(loads),
            terms=" - ".join(terms),
        )
        return cls(source, model.single_precision, functions), [*map(distinct.index, calls)]


def compile_signal_source(signal_source: SignalSource) -> dict[str, Any]:
    """Return the source's functions by name. It contains numbers and hashes, but no user text."""
    scope = {
        name: make_vectorisable(*function) for name, function in signal_source.functions.items()
    }
    scope |= {
        "lane_range": lane_range,
        "to_float": np.float32 if signal_source.single_precision else np.float64,
    }
    exec(signal_source.source, scope)
    names = ("evaluate_formula", "load_arguments", "compute_residual")
    return {name: subroutine(scope[name]) for name in names}
