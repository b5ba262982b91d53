"""Notes and progress bars on stderr, for as long as a command runs."""

import logging
import os
import sys
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn

from ane_llama import progress
from ane_llama.cli.parsing import with_flags
from ane_llama.cli.streams import printable


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Nobody reads the notes any more, which is no reason to end the work."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


class _Notes(logging.Handler):
    def __init__(self, console: Console):
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        self._console.out(printable(prefix + with_flags(record.getMessage())), highlight=False)


def _bar(console: Console, items: Iterable[Any], label: str, total: int) -> Iterator[Any]:
    columns = (*Progress.get_default_columns(), TimeElapsedColumn())
    with Progress(*columns, console=console, redirect_stdout=False, redirect_stderr=False) as bar:
        task = bar.add_task(f"{label:<12}", total=total if total > 1 else None)
        for item in items:
            yield item
            bar.advance(task)
        bar.update(task, total=total, completed=total)


def _lines(console: Console, items: Iterable[Any], label: str, total: int) -> Iterator[Any]:
    """For a log file: a line when a step begins, and an estimate twice a minute."""
    console.out(f"{label}...", highlight=False)
    start = shown = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        now = time.monotonic()
        if now - shown > 30 and done < total:
            shown, left = now, (now - start) * (total / done - 1)
            console.out(f"{label}: {done}/{total}, about {left:.0f} s left", highlight=False)


@contextmanager
def reporting(verbose: bool) -> Iterator[None]:
    console = _Console(file=sys.stderr)
    ours, notes = logging.getLogger("ane_llama"), _Notes(console)
    ours.setLevel(logging.DEBUG if verbose else logging.INFO)
    ours.propagate = False
    ours.addHandler(notes)
    # With no handler at all, logging would print the libraries' warnings itself.
    others = logging.StreamHandler() if verbose else logging.NullHandler()
    logging.root.addHandler(others)
    show = _bar if console.is_terminal else _lines
    token = progress.display.set(lambda *step: show(console, *step))
    ownership = progress.owns_process.set(True)
    try:
        with warnings.catch_warnings(action=None if verbose else "ignore"):
            yield
    finally:
        progress.owns_process.reset(ownership)
        progress.display.reset(token)
        logging.root.removeHandler(others)
        ours.removeHandler(notes)
        ours.setLevel(logging.NOTSET)
        ours.propagate = True
