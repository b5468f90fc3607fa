"""Loggers whose messages go to the workflow that is running, or else to the `logging` module."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

_handler: ContextVar[Callable[[int, str], None]] = ContextVar("log handler")


class _ContextLogger(logging.LoggerAdapter[logging.Logger]):
    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        if handle := _handler.get(None):
            handle(level, str(msg) % args if args else str(msg))
        else:
            super().log(level, msg, *args, **kwargs)


def get_logger(name: str) -> logging.LoggerAdapter[logging.Logger]:
    """Return the logger of the module `name`."""
    return _ContextLogger(logging.getLogger(name))


@contextlib.contextmanager
def redirect_logs(handler: Callable[[int, str], None]) -> Iterator[None]:
    """Pass the level and text of each message that is logged in this context to `handler`."""
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)
