"""The lengths of a step, a cache and a text, and their defaults."""

from dataclasses import dataclass

from ane_llama.errors import AneLlamaError
from ane_llama.options import checked

# With 4-bit weights a call turns from memory-bound to compute-bound near here.
SEQ_LENGTH = 32
MAX_SEQ_LENGTH = 1024
# The sinks are rotated forward in strides, and need this much room within the model's reach.
_SINK_STRIDE = 32


@dataclass(frozen=True)
class Lengths:
    seq_length: int
    cache_size: int
    max_seq_length: int


def resolve_lengths(
    seq_length: int | None = None,
    cache_size: int | None = None,
    max_seq_length: int | None = None,
    reach: int | None = None,
    rope_limit: int | None = None,
) -> Lengths:
    """The default cache holds `max_seq_length` tokens, unless the model never saw that far."""
    seq_length = seq_length or SEQ_LENGTH
    max_seq_length = max_seq_length or min(MAX_SEQ_LENGTH, rope_limit or MAX_SEQ_LENGTH)
    if cache_size is None:
        if max_seq_length <= seq_length:
            raise AneLlamaError(
                f"`max_seq_length` {max_seq_length} leaves no cache beside `seq_length` "
                f"{seq_length}. Raise it, or set `cache_size`."
            )
        cache_size = max_seq_length - seq_length
        if reach is not None:
            cache_size = min(cache_size, max(reach - _SINK_STRIDE, reach // 2, 1))
    return Lengths(seq_length, checked("cache_size", cache_size), max_seq_length)
