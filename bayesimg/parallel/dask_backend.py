"""Run blocks on the workers of a Dask scheduler."""

import collections
import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from bayesimg import __version__
from bayesimg.errors import InputError
from bayesimg.logs import get_logger
from bayesimg.parallel.runner import run_single_threaded

log = get_logger(__name__)

_CONNECT_TIMEOUT_SECONDS = 10
_POLL_INTERVAL_SECONDS = 3
_MIN_QUEUED_TASKS = 32


class _TaskPayload:
    """Hides a task's argument, which Dask would otherwise search for tasks and futures."""

    def __init__(self, content: Any) -> None:
        self.content = content

    def copy(self) -> _TaskPayload:
        return self


def _run_on_worker(version: str, function: _TaskPayload, item: _TaskPayload) -> Any:
    if version != __version__:
        raise InputError(f"a worker has bayesimg {__version__}, expected {version}")
    return run_single_threaded(function.content, item.content)


class DaskExecutor:
    """A connection to a scheduler. Workers need bayesimg installed, and no shared disk.

    `print_message` is called whenever the run starts to wait for a worker.
    """

    def __init__(self, address: str, print_message: Callable[[str], None]) -> None:
        if not address.startswith(("tcp://", "tls://")):
            raise InputError(f"`scheduler`: expected tcp://HOST:PORT, found {address}")
        try:
            import distributed
        except ImportError:
            raise InputError(
                "`scheduler` requires Dask, which is not installed: pip install 'bayesimg[cluster]'"
            ) from None
        # Dask's own handler would write to stderr.
        logging.getLogger("distributed").handlers.clear()
        logging.getLogger("distributed").propagate = True
        self._address, self._print_message = address, print_message
        try:
            self._client: Any = distributed.Client(  # type: ignore[no-untyped-call]
                address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False
            )
        except (OSError, ValueError, RuntimeError) as error:
            raise InputError(f"`scheduler`: cannot connect to {address}: {error}") from error

    def imap(self, function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        """Apply a picklable function to each item, in order. It is sent to each worker once."""
        with self._translate_errors():
            # Unlike scattered data, the result of a task is recomputed if its worker dies.
            shared = self._client.submit(_TaskPayload(function).copy, pure=False)
            self._wait_until_done(shared)
            log.info("running on %s", self._address)
            queue_length = max(3 * sum(self._client.nthreads().values()), _MIN_QUEUED_TASKS)
            futures: collections.deque[Any] = collections.deque()
            for item in map(_TaskPayload, items):
                futures.append(
                    self._client.submit(_run_on_worker, __version__, shared, item, pure=False)
                )
                if len(futures) == queue_length:
                    yield self._wait_until_done(futures.popleft()).result()
            while futures:
                yield self._wait_until_done(futures.popleft()).result()

    def _wait_until_done(self, future: Any) -> Any:
        """Return the finished `future`. There is no timeout, since workers may be in a queue."""
        had_workers = True
        while True:
            with contextlib.suppress(TimeoutError):
                future.exception(timeout=_POLL_INTERVAL_SECONDS)
                return future
            if not (has_workers := bool(self._client.nthreads())) and had_workers:
                self._print_message(f"Waiting for a worker: {self._address} has none")
            had_workers = has_workers

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError, MemoryError:
            raise
        except Exception as error:  # Dask has no one class for lost workers and connections
            cause = str(error).strip().partition("\n")[0]
            raise InputError(
                f"the cluster at {self._address} failed ({type(error).__name__}: {cause}); "
                "a rerun of the command continues from its checkpoints"
            ) from error

    def close(self) -> None:
        """Disconnect."""
        self._client.close()
