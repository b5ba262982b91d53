"""What each backend can run. Its lowering is imported only when needed, as that takes seconds."""

from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING

from ane_llama.config import MAX_AXIS, Splitting
from ane_llama.pte.limits import SEQ_LENGTH

if TYPE_CHECKING:
    from ane_llama.exporting.delegates import Lowering


@dataclass(frozen=True)
class Backend:
    name: str  # also of its module here
    title: str
    dtypes: tuple[str, ...]  # the default first
    default_units: str | None = None  # None where it has no choice of compute units
    has_tables: bool = False
    has_zero_points: bool = False
    groups_c4w: bool = False  # whether c4w may have a `group_size`
    group_multiple: int = 1
    max_axis: int | None = None
    max_splits: int = Splitting.max_splits  # by default
    prefill_length: int = 0  # by default
    fixed_rows: int = SEQ_LENGTH  # the default `seq_length`, where a step cannot take fewer
    # Where a piece can take any shape: a row's time, as a share of a one-row call's.
    row_cost: float = 0.0

    def lowering(self) -> "type[Lowering]":
        return import_module(f"ane_llama.exporting.{self.name}").LOWERING


CORE_ML = Backend(
    "coreml",
    "Core ML",
    ("fp16", "fp32"),
    default_units="cpu_and_ne",
    has_tables=True,
    has_zero_points=True,
    max_axis=MAX_AXIS,
)
XNNPACK = Backend(
    "xnnpack",
    "XNNPACK",
    ("fp32",),
    groups_c4w=True,
    group_multiple=32,
    max_splits=1,
    prefill_length=128,
    fixed_rows=4,
    row_cost=0.2,
)
BACKENDS = {backend.name: backend for backend in (CORE_ML, XNNPACK)}
