"""All that decides the exported weights, beside the checkpoint. Nothing here depends on a step's shapes."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ane_llama.config import ModelConfig
from ane_llama.errors import AneLlamaError

OPTION_NAMES = {
    "linears": "coreml_quantize",
    "embedding": "embedding_quantize",
}  # the other fields have theirs
_NO_OPTION = {
    "graph_bytes": "shapes that leave another share of `max_size` to the weights",
    "trades_embedding": "another way of choosing `embedding_quantize`",
}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    dtype: str = "fp16"
    linears: str | None = None  # c4w, lut4, b4w or c8w
    group_size: int | None = None
    embedding: str | None = None  # BITS,GROUP
    rounding: str | None = None
    calibration: Path | None = None
    calibration_tokens: int = 0
    max_size: float | None = None  # MB
    graph_bytes: int = 0  # the share of `max_size` that is not for weights
    seed: int = 0
    zero_points: bool = False
    trades_embedding: bool = (
        False  # it may have 4 bits in place of 8, and leave those bytes to the linears
    )

    @property
    def is_four_bit(self) -> bool:
        return self.linears not in (None, "c8w")

    @property
    def embedding_format(self) -> tuple[int, int | None]:
        bits, _, group = (part.strip() for part in str(self.embedding).partition(","))
        if bits not in ("4", "8") or not group.isdecimal():
            raise AneLlamaError(
                f"`embedding_quantize` takes BITS,GROUP with 4 or 8 bits, such as 8,0 (a scale per row) or 4,32; "
                f"not {self.embedding!r}."
            )
        return int(bits), int(group) or None

    def check_groups(self, config: ModelConfig) -> None:
        widths = {config.dim, config.hidden_dim, config.n_heads * config.head_dim}
        if self.group_size and any(width % self.group_size for width in widths):
            raise AneLlamaError(
                f"groups of {self.group_size} do not divide the model's widths {sorted(widths)}. "
                "Choose a `group_size` that does, or per-channel c4w."
            )
        if self.embedding and config.dim % (self.embedding_format[1] or config.dim):
            raise AneLlamaError(
                f"the group in `embedding_quantize` {self.embedding} does not divide the model's width {config.dim}. "
                "Choose one that does, or 0 for a scale per row."
            )


def difference(option: str, made: object, wanted: object) -> str:
    return f"`{option}` {'unset' if made is None else made}, not {'unset' if wanted is None else wanted}"


def recipe_differences(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> list[str]:
    return [
        _NO_OPTION.get(key) or difference(OPTION_NAMES.get(key, key), theirs.get(key), value)
        for key, value in ours.items()
        if theirs.get(key, getattr(Recipe, key, None)) != value
    ]
