"""Turn a function of arguments and a `RunContext` into a public `run_NAME` function."""

import contextlib
import inspect
import re
from collections.abc import Callable
from dataclasses import MISSING
from typing import Any

from bayesimg.io.output_directory import OutputLayout
from bayesimg.workflows.arguments import CommonArguments, create_arguments, list_arguments
from bayesimg.workflows.blas_threads import limit_blas_threads
from bayesimg.workflows.context import Frontend, RunContext, open_run
from bayesimg.workflows.result import WorkflowResult

type WorkflowFunction = Callable[..., WorkflowResult]


def _build_signature(
    arguments_class: type[CommonArguments], positional_count: int
) -> inspect.Signature:
    parameter = inspect.Parameter
    parameters = [
        parameter(
            argument.name,
            parameter.POSITIONAL_OR_KEYWORD if index < positional_count else parameter.KEYWORD_ONLY,
            default=parameter.empty if argument.default is MISSING else argument.default,
        )
        for index, argument in enumerate(list_arguments(arguments_class))
    ]
    return inspect.Signature(parameters, return_annotation=WorkflowResult)


def _build_docstring(function: Callable[..., Any], arguments_class: type[CommonArguments]) -> str:
    """Insert a Parameters section before the first section of the function's docstring."""
    entries = [
        f"{argument.name} : {argument.type_name}{', or a list of them' * argument.is_sequence}\n"
        f"    {argument.description}"
        for argument in list_arguments(arguments_class)
    ]
    summary, *sections = re.split(r"\n\n(?=\w.*\n-{3,}\n)", inspect.getdoc(function) or "")
    return "\n\n".join([summary, "\n".join(["Parameters", "-" * 10, *entries]), *sections])


def define_workflow[Arguments: CommonArguments](
    arguments_class: type[Arguments],
    layout: OutputLayout | Callable[[Arguments], OutputLayout],
    *,
    positional_count: int = 1,
) -> Callable[[Callable[[Arguments, RunContext], WorkflowResult]], WorkflowFunction]:
    """Return a decorator that gives a workflow the fields of `arguments_class` as its parameters.

    Parameters
    ----------
    arguments_class
        The declared arguments. The first `positional_count` may be passed by position.
    layout
        The names of the run's own files, or a function that derives them from the arguments.
    """
    signature = _build_signature(arguments_class, positional_count)

    def decorate(function: Callable[[Arguments, RunContext], WorkflowResult]) -> WorkflowFunction:
        def run_workflow(
            *args: Any, frontend: Frontend | None = None, **kwargs: Any
        ) -> WorkflowResult:
            values = signature.bind(*args, **kwargs).arguments
            arguments = create_arguments(arguments_class, values)
            thread_limit = contextlib.nullcontext() if frontend else limit_blas_threads()
            frontend = frontend or Frontend.from_call(function.__name__, values)
            run_layout = layout(arguments) if callable(layout) else layout
            with thread_limit, open_run(run_layout, arguments, frontend) as run:
                return function(arguments, run)

        for attribute in ("__module__", "__name__", "__qualname__"):
            setattr(run_workflow, attribute, getattr(function, attribute))
        run_workflow.__doc__ = _build_docstring(function, arguments_class)
        run_workflow.__signature__ = signature  # type: ignore[attr-defined]
        return run_workflow

    return decorate
