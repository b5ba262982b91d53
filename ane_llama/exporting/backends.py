"""What each backend can run. Its lowering is imported only when needed, as that takes seconds."""

from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING

from ane_llama.config import MAX_AXIS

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
XNNPACK = Backend("xnnpack", "XNNPACK", ("fp32",), groups_c4w=True, group_multiple=32)
BACKENDS = {backend.name: backend for backend in (CORE_ML, XNNPACK)}
