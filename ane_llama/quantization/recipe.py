"""All that decides the exported weights, beside the checkpoint. Nothing here is about shapes."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ane_llama.quantization.scheme import Scheme
from ane_llama.records import record

# Of the stored keys whose option has another name.
OPTION_NAMES = {"linears": "coreml_quantize", "embedding": "embedding_quantize"}
_NO_OPTION = {
    "graph_bytes": "shapes that leave another share of `max_size` to the weights",
    "trades_embedding": "another way of choosing `embedding_quantize`",
}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    dtype: str = "fp16"
    linears: Scheme | None = None
    embedding: Scheme | None = None
    rounding: str | None = None
    calibration: Path | None = None
    calibration_tokens: int = 0
    max_size: float | None = None  # MB
    graph_bytes: int = 0  # the share of `max_size` that is not for weights
    seed: int = 0
    # The embedding may have fewer bits than 8, and leave those bytes to the linears.
    trades_embedding: bool = False

    @property
    def mixes_bits(self) -> bool:
        """Whether some matrices may have other bits than `linears` names."""
        return self.linears is not None and self.linears.bits < 8

    @property
    def zero_points(self) -> bool:
        return any(scheme.zero_points for scheme in (self.linears, self.embedding) if scheme)

    def to_json(self) -> dict[str, Any]:
        """Without `calibration`: its content counts, and not its path."""
        return {
            "dtype": self.dtype,
            "linears": self.linears and self.linears.name,
            "group_size": self.linears and self.linears.group_size,
            "embedding": self.embedding and self.embedding.name,
            "rounding": self.rounding,
            "calibration_tokens": self.calibration_tokens,
            "max_size": self.max_size,
            "graph_bytes": self.graph_bytes,
            "seed": self.seed,
            "zero_points": self.zero_points,
            "trades_embedding": self.trades_embedding,
        }

    @staticmethod
    def from_json(stored: Mapping[str, Any]) -> "Recipe":
        linears, embedding = stored["linears"], stored["embedding"]
        zero_points = stored.get("zero_points", False)
        return record(
            Recipe,
            stored,
            linears=linears and Scheme.of_linears(linears, stored["group_size"], zero_points),
            embedding=embedding and Scheme.of_embedding(embedding, zero_points),
        )


def difference(option: str, made: object, wanted: object) -> str:
    made, wanted = ("unset" if value is None else value for value in (made, wanted))
    return f"`{option}` {made}, not {wanted}"


def recipe_differences(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> list[str]:
    made = Recipe.from_json(theirs).to_json()
    return [
        _NO_OPTION.get(key) or difference(OPTION_NAMES.get(key, key), made[key], value)
        for key, value in ours.items()
        if made[key] != value
    ]
