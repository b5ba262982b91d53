"""Progress of long steps. The library is silent until the command line installs a display."""

import io
import logging
import re
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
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
    """Only their own loggers and warnings, so that the host's other threads notice nothing."""
    from unittest.mock import patch

    thread, basic_config = threading.get_ident(), logging.basicConfig

    def from_another_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    def config_by_another_thread(**options: Any) -> None:
        """ExecuTorch configures the root logger when it is imported, which is the host's to do."""
        if threading.get_ident() != thread:
            basic_config(**options)

    names = {*_LOGGING_ON_IMPORT, *logging.root.manager.loggerDict}
    with ExitStack() as undo:
        for name in filter(re.compile(_LIBRARIES).match, names):
            logging.getLogger(name).addFilter(from_another_thread)
            undo.callback(logging.getLogger(name).removeFilter, from_another_thread)
        undo.enter_context(patch.object(logging, "basicConfig", config_by_another_thread))
        undo.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module=_LIBRARIES)
        warnings.filterwarnings("ignore", message=".*LeafSpec")  # torch's, blamed on copyreg
        yield
