"""Keeping the collector, the allocator and needless imports from slowing or swelling a lowering.

What would affect the whole process is done only when a command owns it.
"""

import ctypes
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ane_llama.progress import owns_process

# coremltools imports every framework that it could convert from, which takes seconds.
_NEEDLESS = ("sklearn", "tensorflow", "transformers", "xgboost")


@contextmanager
def without_bookkeeping() -> Iterator[None]:
    """Tracing makes millions of objects. Scanning them, and noting their origins, is slow."""
    if not owns_process.get():
        yield
        return
    was_collecting, had_no_traces = gc.isenabled(), torch.fx.config.do_not_emit_stack_traces
    gc.disable()
    torch.fx.config.do_not_emit_stack_traces = True
    try:
        yield
    finally:
        torch.fx.config.do_not_emit_stack_traces = had_no_traces
        gc.unfreeze()
        if was_collecting:
            gc.enable()


@contextmanager
def import_quickly() -> Iterator[None]:
    if not owns_process.get():
        yield
        return
    hidden = [name for name in _NEEDLESS if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]
    gc.freeze()  # the modules just imported need no scanning


def release_memory() -> None:
    """glibc keeps what was freed, which is of no use to the one block that a piece is packed in."""
    gc.collect()
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if trim:
        trim(0)
