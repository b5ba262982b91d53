"""Progress of long steps. The library is silent until the command line installs a display."""

import io
import logging
import re
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")
Display = Callable[[Iterable[Any], str, int], Iterable[Any]]

_LIBRARIES = r"(coremltools|executorch|peft|torch|torchao|transformers)\b"
_LOGGING_ON_IMPORT = ("coremltools", "torchao")

display: ContextVar[Display | None] = ContextVar("display", default=None)
# True while a command runs. As a library we must leave the process's streams and settings alone.
owns_process: ContextVar[bool] = ContextVar("owns_process", default=False)


def track(items: Iterable[T], label: str, total: int) -> Iterable[T]:
    show = display.get()
    return items if show is None else show(items, label, total)


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Drop the converters' warnings, bars and graph dumps, unless our logger is at DEBUG."""
    if logging.getLogger("ane_llama").isEnabledFor(logging.DEBUG):
        yield
        return
    with _silent_process() if owns_process.get() else _silent_libraries():
        yield


@contextmanager
def _silent_process() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
        ):
            yield
    finally:
        logging.disable(before)


@contextmanager
def _silent_libraries() -> Iterator[None]:
    """Only their own loggers and warnings."""
    thread, root = threading.get_ident(), logging.root

    def from_another_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    names = {*_LOGGING_ON_IMPORT, *root.manager.loggerDict}
    loggers = [logging.getLogger(name) for name in names if re.match(_LIBRARIES, name)]
    for logger in loggers:
        logger.addFilter(from_another_thread)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=_LIBRARIES)
            yield
    finally:
        for logger in loggers:
            logger.removeFilter(from_another_thread)
