"""Keeping the garbage collector, the allocator and needless imports from slowing or swelling a lowering."""

import ctypes
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def without_bookkeeping() -> Iterator[None]:
    """Tracing makes millions of objects. Scanning them for garbage, and noting where each came from, is slow."""
    collecting, before = gc.isenabled(), torch.fx.config.do_not_emit_stack_traces
    gc.disable()
    torch.fx.config.do_not_emit_stack_traces = True
    try:
        yield
    finally:
        torch.fx.config.do_not_emit_stack_traces = before
        gc.unfreeze()
        if collecting:
            gc.enable()


def release_memory() -> None:
    """glibc keeps what was freed for later, which is of no use to the one huge block that a piece is packed into."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


@contextmanager
def as_if_missing(*packages: str) -> Iterator[None]:
    """coremltools imports every framework that it could convert from, which takes seconds."""
    hidden = [name for name in packages if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]
