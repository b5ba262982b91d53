"""The default shapes of a step, and the Neural Engine's limits on them."""

from ane_llama.config import MAX_AXIS, ModelConfig
from ane_llama.errors import AneLlamaError
from ane_llama.options import checked

# With 4-bit weights a call turns from memory-bound to compute-bound near here.
SEQ_LENGTH = 32
MAX_SEQ_LENGTH = 1024
# The sinks are rotated forward in strides, and need this much room within the model's reach.
_SINK_STRIDE = 32


def default_cache_size(reach: int | None, seq_length: int, max_seq_length: int) -> int:
    """Enough for `max_seq_length` tokens, unless the model was never trained to see that far."""
    if max_seq_length <= seq_length:
        raise AneLlamaError(
            f"`max_seq_length` {max_seq_length} leaves no cache beside `seq_length` {seq_length}. "
            "Raise it, or set `cache_size`."
        )
    cache_size = max_seq_length - seq_length
    if reach is not None:
        cache_size = min(cache_size, max(reach - _SINK_STRIDE, reach // 2, 1))
    return checked("cache_size", cache_size)


def settle_cache_size(seq_length: int, max_seq_length: int, cache_size: int | None) -> int:
    return cache_size or default_cache_size(None, seq_length, max_seq_length)


def check_axes(config: ModelConfig, seq_length: int, cache_size: int) -> None:
    """The Neural Engine's limit, which other engines do not have."""
    if cache_size + seq_length > MAX_AXIS:
        raise AneLlamaError(
            f"cache_size {cache_size} plus seq_length {seq_length} is over {MAX_AXIS}, the longest axis on "
            "the Neural Engine. Set a smaller `cache_size`: generation goes on past it."
        )
    group = config.n_heads // config.n_kv_heads
    if group * seq_length > MAX_AXIS:
        raise AneLlamaError(
            f"`seq_length` {seq_length} with {group} query heads per KV head makes an axis over {MAX_AXIS}. "
            f"Use {MAX_AXIS // group} or less."
        )
    width = max(2 * config.dim + 32, (config.n_heads + 2 * config.n_kv_heads) * config.head_dim)
    if width > MAX_AXIS:
        raise AneLlamaError(
            f"the model's layers are {width} wide, and the Neural Engine's limit is {MAX_AXIS}. Use a smaller model."
        )
