"""Run subjects' graphs in this process, in local workers, or on a Dask cluster."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from bayesimg.errors import InputError
from bayesimg.io.locks import lock_run
from bayesimg.parallel.processes import map_in_processes
from bayesimg.pipelines.arguments import BidsArguments
from bayesimg.pipelines.graph import Graph, GraphResult, GraphRunner, describe_error
from bayesimg.pipelines.pages import write_status

_BYTES_PER_SUBJECT = 3 * 2**30


@dataclass(frozen=True)
class GraphTask:
    """A graph to run, with the `errors` and `warnings` that planning found."""

    graph: Graph
    arguments: BidsArguments
    errors: Sequence[str] = ()
    warnings: Sequence[str] = ()
    jobs: int = 1

    def build_status(self, errors: Sequence[str]) -> Mapping[str, Any]:
        """Return what is stored about a run that ended with `errors`."""
        options = self.arguments.preprocessing_options
        return {"errors": [*errors], "warnings": [*self.warnings], "options": options}


def run_task(task: GraphTask) -> GraphResult:
    """Run a graph, and write its status and its page. Failures are returned, not raised."""
    graph, arguments = task.graph, task.arguments
    try:
        with lock_run(graph.directory, graph.name):
            result = GraphResult(errors=[*task.errors])
            runner = GraphRunner(graph, arguments.seed)
            if not task.errors:
                result = runner.run(
                    task.jobs, strict=arguments.strict, overwrite=arguments.overwrite
                )
            result.warnings += runner.unpublish_outdated_steps()
            write_status(graph, task.build_status(result.errors))
    except (InputError, OSError) as error:
        return GraphResult(errors=[describe_error(error)])
    return result


def count_cores(arguments: BidsArguments) -> int:
    """Return `jobs`, or else the cores that the process may use."""
    return arguments.jobs or os.process_cpu_count() or 1


def _count_processes(arguments: BidsArguments, task_count: int) -> int:
    count = min(count_cores(arguments), task_count)
    if arguments.jobs is None:
        with contextlib.suppress(ValueError, AttributeError):
            memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
            count = min(count, memory // _BYTES_PER_SUBJECT)
    return max(count, 1)


def _needs_work(task: GraphTask) -> bool:
    if task.errors or task.arguments.overwrite:
        return not task.errors
    try:
        states = GraphRunner(task.graph, task.arguments.seed).iterate_states()
        return not all(is_cached for _, is_cached in states)
    except OSError:
        return True


def run_tasks(
    tasks: Sequence[GraphTask], arguments: BidsArguments, show_status: Callable[[str], None]
) -> Iterator[tuple[GraphTask, GraphResult]]:
    """Yield each task with its result, as it finishes."""
    if arguments.scheduler:
        from bayesimg.parallel.dask_backend import DaskExecutor

        with contextlib.closing(DaskExecutor(arguments.scheduler, show_status)) as cluster:
            yield from zip(tasks, cluster.imap(run_task, tasks), strict=True)
        return
    pending = []
    for task in tasks:
        if len(tasks) > 1 and count_cores(arguments) > 1 and not _needs_work(task):
            yield task, run_task(task)  # in less time than a worker takes to start
        else:
            pending.append(task)
    process_count = _count_processes(arguments, len(pending))
    pending = [replace(task, jobs=count_cores(arguments) // process_count) for task in pending]
    if process_count == 1:
        yield from ((task, run_task(task)) for task in pending)
        return
    for task, result in map_in_processes(run_task, pending, process_count):
        if isinstance(result, BaseException):
            errors = [f"its process ended, perhaps for lack of memory ({type(result).__name__})"]
            write_status(task.graph, task.build_status(errors))
            yield task, GraphResult(errors=errors)
        else:
            yield task, result
