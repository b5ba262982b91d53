"""What a params.json or config.json states, before it meets the tensors."""

from dataclasses import dataclass

from ane_llama.checkpoints.rope import RopeRecipe


@dataclass(frozen=True)
class Settings:
    source: str
    sizes: dict[str, int]  # by ModelConfig field; always has n_heads, and the tensors supply the rest
    quotes: dict[str, str]  # the file's own words for each size
    norm_eps: float
    rope: RopeRecipe
    extras: dict[str, bool]  # whether layers have `q.bias`, `q_norm` and so on; the tensors decide the rest
    tied: bool | None
    half_split: bool | None  # "use_hf_rope"
    trained_length: int | None = None
    sliding_window: int | None = None
    bos_id: int | None = None
    stop_ids: tuple[int, ...] = ()
