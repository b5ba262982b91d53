"""Progress of long steps. The library is silent until the command line installs a display."""

import io
import logging
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")
Display = Callable[[Iterable[Any], str, int], Iterable[Any]]

display: ContextVar[Display | None] = ContextVar("display", default=None)
# True while a command runs. As a library we must leave the process's streams and settings alone.
owns_process: ContextVar[bool] = ContextVar("owns_process", default=False)


def track(items: Iterable[T], label: str, total: int) -> Iterable[T]:
    show = display.get()
    return items if show is None else show(items, label, total)


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Drop other libraries' warnings, bars and graph dumps, unless our logger is at DEBUG (--verbose)."""
    if logging.getLogger("ane_llama").isEnabledFor(logging.DEBUG):
        yield
        return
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
