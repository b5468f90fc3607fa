"""Run long, independent tasks in worker processes, so that a crash loses only one task."""

import os
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

_POLL_INTERVAL_SECONDS = 0.2


def _exit_with_parent(parent_id: int) -> None:
    """End this worker if its parent is killed, so that it holds no lock against a rerun."""

    def poll_parent() -> None:
        while os.getppid() == parent_id:
            time.sleep(_POLL_INTERVAL_SECONDS)
        os._exit(1)

    threading.Thread(target=poll_parent, daemon=True).start()


def _create_pool() -> Any:
    from joblib.externals.loky import ProcessPoolExecutor

    return ProcessPoolExecutor(1, initializer=_exit_with_parent, initargs=(os.getpid(),))


def map_in_processes[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], process_count: int
) -> Iterator[tuple[Item, Result | BaseException]]:
    """Yield each item with its result or exception, in the order in which they finish."""
    # A pool fails all its tasks if one worker dies, so each worker has a pool to itself.
    pools = [_create_pool() for _ in range(min(process_count, len(items)))]
    finished: queue.SimpleQueue[tuple[int, Item, Future[Any]]] = queue.SimpleQueue()
    pending = list(reversed(items))

    def submit_next(index: int) -> None:
        item = pending.pop()
        future = pools[index].submit(function, item)
        future.add_done_callback(lambda done: finished.put((index, item, done)))

    try:
        for index in range(len(pools)):
            submit_next(index)
        for _ in items:
            index, item, future = finished.get()
            if error := future.exception():
                pools[index].shutdown(kill_workers=True)
                pools[index] = _create_pool()
            if pending:
                submit_next(index)
            yield item, error or future.result()
    finally:
        for pool in pools:
            pool.shutdown(kill_workers=True)
