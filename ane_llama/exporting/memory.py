"""Keeping the garbage collector and the allocator from slowing or swelling a lowering."""

import ctypes
import gc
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
