"""The step's sizes: their defaults, and the checks that refuse impossible ones before any weight is read."""

from ane_llama.config import MAX_AXIS, ModelConfig
from ane_llama.errors import AneLlamaError

# With 4-bit weights a call turns from memory-bound to compute-bound near here: see docs/benchmarks.md.
SEQ_LENGTH = 32
MAX_SEQ_LENGTH = 1024


def check_positive(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not 0 < value < float("inf"):
            raise AneLlamaError(f"`{name}` must be more than 0, not {value}.")


def settle_cache_size(seq_length: int, max_seq_length: int, cache_size: int | None) -> int:
    check_positive(seq_length=seq_length, max_seq_length=max_seq_length, cache_size=cache_size)
    if cache_size is None:
        cache_size = max_seq_length - seq_length
        if cache_size < 1:
            raise AneLlamaError(
                f"`max_seq_length` {max_seq_length} leaves no cache beside `seq_length` {seq_length}. "
                "Raise it, or set `cache_size`."
            )
    if cache_size + seq_length > MAX_AXIS:
        raise AneLlamaError(
            f"cache_size {cache_size} plus seq_length {seq_length} is over {MAX_AXIS}, the longest axis on "
            "the Neural Engine. Set a smaller `cache_size`: generation goes on past it."
        )
    return cache_size


def check_model_fits(config: ModelConfig, seq_length: int, cache_size: int) -> None:
    if config.sliding_window is not None and cache_size >= config.sliding_window:
        raise AneLlamaError(
            f"the model's sliding_window of {config.sliding_window} is shorter than a cache_size of "
            f"{cache_size} plus the current token. Use `cache_size` {config.sliding_window - 1} or less."
        )
    group = config.n_heads // config.n_kv_heads
    if group * seq_length > MAX_AXIS:
        raise AneLlamaError(
            f"`seq_length` {seq_length} with {group} query heads per KV head makes an axis over {MAX_AXIS}. "
            f"Use {MAX_AXIS // group} or less."
        )
    width = max(config.dim + 32, (config.n_heads + 2 * config.n_kv_heads) * config.head_dim)
    if width > MAX_AXIS:
        raise AneLlamaError(
            f"the model's layers are {width} wide, and the Neural Engine's limit is {MAX_AXIS}. Use a smaller model."
        )
