"""Progress of long steps. The library is silent until the command line installs a display."""

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")
Display = Callable[[Iterable[Any], str, int], Iterable[Any]]

display: ContextVar[Display | None] = ContextVar("display", default=None)


def track(items: Iterable[T], label: str, total: int) -> Iterable[T]:
    show = display.get()
    return items if show is None else show(items, label, total)
