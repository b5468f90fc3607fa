"""Keep BLAS single-threaded in calls from Python, as the environment does for a command.

With several threads, rounding depends on the core count, and small products are far slower.
"""

import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from threadpoolctl import threadpool_limits


@contextlib.contextmanager
def _limit_threads_via_owner_thread() -> Iterator[None]:
    """Set a limit that any thread can lift: threadpoolctl obeys only the thread that set it."""
    with ThreadPoolExecutor(1) as owner:
        limits = contextlib.ExitStack()
        try:
            owner.submit(lambda: limits.enter_context(threadpool_limits(1))).result()
            yield
        finally:
            owner.submit(limits.close).result()


class _SharedLimit:
    """The limit is process-wide, so the first of concurrent calls sets it and the last lifts it."""

    def __init__(self) -> None:
        self._lock, self._call_count = threading.Lock(), 0
        self._limits = contextlib.ExitStack()

    @contextlib.contextmanager
    def limit_threads(self) -> Iterator[None]:
        import scipy.linalg  # noqa: F401  # its own BLAS can be limited only once it is loaded

        with self._lock:
            if not self._call_count:
                self._limits.enter_context(_limit_threads_via_owner_thread())
            self._call_count += 1
        try:
            with threadpool_limits(1):  # for libraries whose limit is per thread
                yield
        finally:
            with self._lock:
                self._call_count -= 1
                if not self._call_count:
                    self._limits.close()


limit_blas_threads = _SharedLimit().limit_threads
