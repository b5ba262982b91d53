"""The limits on every option and on a step's shapes, checked before any weight is read."""

import math
import os
import reprlib
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from ane_llama.config import MAX_AXIS, ModelConfig
from ane_llama.errors import AneLlamaError

# With 4-bit weights a call turns from memory-bound to compute-bound near here: see docs/benchmarks.md.
SEQ_LENGTH = 32
MAX_SEQ_LENGTH = 1024


CHOICES = {
    "coreml_quantize": ("c4w", "lut4", "b4w", "c8w"),
    "dtype": ("fp16", "fp32"),
    "backend": ("coreml", "xnnpack"),
    "compute_units": ("cpu_and_ne", "cpu_only", "cpu_and_gpu", "all"),
    "rounding": ("calibrated", "nearest"),
    "device": ("auto", "cpu", "cuda", "mps"),
    "eviction": ("sinks", "keydiff"),
    "engine": ("executorch", "emulator"),
}
# The least and the most.
_COUNTS = (
    "n_steps",
    "max_seq_length",
    "target_split_size",
    "max_splits",
    "group_size",
    "windows",
    "limit",
)
_WHOLE = dict.fromkeys(_COUNTS, (1, math.inf)) | {
    "seq_length": (1, 2**24),
    "cache_size": (1, 2**24),
    "n_sinks": (0, math.inf),
    "top_k": (0, math.inf),
    "seed": (-math.inf, math.inf),
    "calibration_tokens": (256, 2**20),
    "window_size": (4, 2**24),
    "tokens": (4, 2**24),
    "port": (0, 65535),
    "queue": (0, 1024),
}
_REAL: dict[str, tuple[Callable[[Any], bool], str]] = {
    "temperature": (lambda x: 0 <= x < 1e30, "0 (greedy) or more"),
    "top_p": (lambda x: 0 < x <= 1, "over 0 and at most 1 (no limit)"),
    "min_p": (lambda x: 0 <= x <= 1, "from 0 (no limit) to 1"),
    "repetition_penalty": (lambda x: 1e-3 <= x <= 1e3, "from 0.001 to 1000, where 1 is none"),
    "max_size": (lambda x: 0 < x <= 1e6, "over 0 and at most 1000000 MB"),
    "rope_scale_factor": (lambda x: 1 < x <= 1e6, "greater than 1 and at most 1000000"),
    "tolerance": (lambda x: 0 <= x <= math.inf, "a percentage of 0 or more"),
}
_PATHS = (
    "path",
    "checkpoint",
    "params",
    "tokenizer",
    "calibration",
    "output_name",
    "reference",
    "weights_dir",
    "adapter",
    "include_path",
)
_SWITCHES = ("speculation", "no_cache", "zero_points")
_TEXTS = ("prompt", "embedding_quantize")
OPTIONS = {*CHOICES, *_WHOLE, *_REAL, *_PATHS, *_SWITCHES, *_TEXTS, "stop"}


def checked(name: str, value: Any) -> Any:
    """An option's value as a plain Python one, or an error that says what it must be."""
    given = value
    if (
        hasattr(value, "item") and getattr(value, "shape", None) == ()
    ):  # NumPy's and torch's scalars
        value = value.item()
    number = type(value) is not bool and isinstance(value, int | float)
    if name in _WHOLE:
        low, high = _WHOLE[name]
        if number and low <= value <= high and value % 1 == 0:
            return int(value)
        need = "a whole number" + (
            f" from {low} to {high}" if high < math.inf else f", {low} or more" * (low >= 0)
        )
    elif name in _REAL:
        accepts, need = _REAL[name]
        if number and accepts(value):
            return float(value)
    elif name in _PATHS:
        if (
            isinstance(value, str | os.PathLike)
            and (text := os.fsdecode(value))
            and "\0" not in text
        ):
            return os.path.expanduser(text)
        need = "a path"
    elif name == "stop":
        texts = [value] if isinstance(value, str) else value
        if isinstance(texts, list | tuple) and all(
            isinstance(text, str) and text for text in texts
        ):
            return tuple(texts)
        need = "a text that is not empty, or a list of such"
    elif name in _SWITCHES:
        if isinstance(value, int) and value in (0, 1):
            return bool(value)
        need = "True or False"
    else:
        if isinstance(value, str) and (name in _TEXTS or value in CHOICES[name]):
            return str(value)
        need = "a text" if name in _TEXTS else f"one of {', '.join(CHOICES[name])}"
    raise AneLlamaError(f"`{name}` must be {need}, not {reprlib.repr(given)}.")


def optional(name: str, value: Any) -> Any:
    return None if value is None else checked(name, value)


def check_fields(options: Any) -> None:
    """Check a frozen record of options in place. None stands for a field's default."""
    for option in fields(options):
        value = getattr(options, option.name)
        object.__setattr__(
            options, option.name, option.default if value is None else checked(option.name, value)
        )


def settle_cache_size(seq_length: int, max_seq_length: int, cache_size: int | None) -> int:
    if cache_size is None and max_seq_length <= seq_length:
        raise AneLlamaError(
            f"`max_seq_length` {max_seq_length} leaves no cache beside `seq_length` {seq_length}. "
            "Raise it, or set `cache_size`."
        )
    return checked("cache_size", cache_size or max_seq_length - seq_length)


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


def check_window(config: ModelConfig, cache_size: int, max_seq_length: int = 0) -> None:
    if config.sliding_window is not None and cache_size >= config.sliding_window:
        raise AneLlamaError(
            f"the model's sliding_window of {config.sliding_window} is shorter than a cache_size of "
            f"{cache_size} plus the current token. Use `cache_size` {config.sliding_window - 1} or less."
        )
    if (limit := config.rope_limit) and (length := max(cache_size + 1, max_seq_length)) > limit:
        raise AneLlamaError(
            f"the model's longrope changes its factors after {limit} tokens, so {length} would need both sets, and a "
            f"static model has one. Use `max_seq_length` {limit} or less, and a `cache_size` below that."
        )
