"""What each option's value may be. Commands and the Python interface check it alike."""

import math
import os
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from ane_llama.errors import AneLlamaError

CHOICES = {
    "coreml_quantize": ("c4w", "lut4", "lut3", "b4w", "c8w"),
    "dtype": ("fp16", "fp32"),
    "backend": ("coreml", "xnnpack"),
    "compute_units": ("cpu_and_ne", "cpu_only", "cpu_and_gpu", "all"),
    "rounding": ("calibrated", "nearest"),
    "device": ("auto", "cpu", "cuda", "mps"),
    "eviction": ("sinks", "keydiff"),
    "engine": ("executorch", "emulator"),
}
_MOST_TOKENS = 2**24
MOST_LOGPROBS = 20


@dataclass(frozen=True)
class Rule:
    need: str  # completes "must be ..."
    accepts: Callable[[Any], bool]
    plain: Callable[[Any], Any]

    def check(self, name: str, given: Any) -> Any:
        """The value as a plain Python one, or an error that says what it must be."""
        is_array_scalar = hasattr(given, "item") and getattr(given, "shape", None) == ()
        value = given.item() if is_array_scalar else given
        if not self.accepts(value):
            raise AneLlamaError(f"`{name}` must be {self.need}, not {reprlib.repr(given)}.")
        return self.plain(value)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def whole(low: float = -math.inf, high: float = math.inf) -> Rule:
    need = "a whole number"
    if high < math.inf:
        need += f" from {low} to {high}"
    elif low > -math.inf:
        need += f", {low} or more"
    return Rule(need, lambda x: _is_number(x) and low <= x <= high and x % 1 == 0, int)


def real(need: str, within: Callable[[float], bool]) -> Rule:
    return Rule(need, lambda x: _is_number(x) and within(x), float)


def one_of(choices: tuple[str, ...]) -> Rule:
    return Rule(f"one of {', '.join(choices)}", lambda x: isinstance(x, str) and x in choices, str)


def _is_path(value: Any) -> bool:
    if not isinstance(value, str | os.PathLike):
        return False
    text = os.fsdecode(value)
    return text != "" and "\0" not in text


def _listed(texts: Any) -> Any:
    return [texts] if isinstance(texts, str) else texts


def _are_texts(value: Any) -> bool:
    texts = _listed(value)
    return isinstance(texts, list | tuple) and all(isinstance(x, str) and x for x in texts)


def _is_bias(token: Any, bias: Any) -> bool:
    is_id = isinstance(token, int | str) and str(token).isascii() and str(token).isdigit()
    return is_id and len(str(token)) < 10 and _is_number(bias) and -100 <= bias <= 100


COUNT = whole(1)
PENALTY = real("from -2 to 2, where 0 is none", lambda x: -2 <= x <= 2)
BIASES = Rule(
    "a dict from token ids to numbers from -100 to 100",
    lambda x: isinstance(x, Mapping) and all(_is_bias(*pair) for pair in x.items()),
    lambda x: {int(token): float(bias) for token, bias in x.items()},
)
LOGPROBS = Rule(
    f"True, or the number of alternatives, from 0 to {MOST_LOGPROBS}",
    lambda x: isinstance(x, int) and 0 <= x <= MOST_LOGPROBS,
    lambda x: (0 if x else None) if isinstance(x, bool) else x,
)
PATH = Rule("a path", _is_path, lambda path: os.path.expanduser(os.fsdecode(path)))
SWITCH = Rule("True or False", lambda x: isinstance(x, int) and x in (0, 1), bool)
TEXT = Rule("a text", lambda x: isinstance(x, str), str)
TEXTS = Rule("a text that is not empty, or a list of such", _are_texts, lambda x: tuple(_listed(x)))

OPTIONS: dict[str, Rule] = {
    **{name: one_of(choices) for name, choices in CHOICES.items()},
    # Files
    "path": PATH,
    "checkpoint": PATH,
    "params": PATH,
    "tokenizer": PATH,
    "adapter": PATH,
    "draft_model": PATH,
    "output_name": PATH,
    "rope_scale_factor": real("greater than 1 and at most 1000000", lambda x: 1 < x <= 1e6),
    # Shapes
    "seq_length": whole(1, _MOST_TOKENS),
    "prefill_length": whole(1, _MOST_TOKENS),
    "cache_size": whole(1, _MOST_TOKENS),
    "max_seq_length": COUNT,
    "n_sinks": whole(0),
    "target_split_size": COUNT,
    "max_splits": COUNT,
    # Quantizing
    "embedding_quantize": TEXT,
    "group_size": COUNT,
    "zero_points": SWITCH,
    "calibration": PATH,
    "calibration_tokens": whole(256, 2**20),
    "max_size": real("over 0 and at most 1000000 MB", lambda x: 0 < x <= 1e6),
    "weights_dir": PATH,
    "no_cache": SWITCH,
    "force": SWITCH,
    # Generating
    "prompt": TEXT,
    "n_steps": COUNT,
    "temperature": real("0 (greedy) or more", lambda x: 0 <= x < 1e30),
    "top_p": real("over 0 and at most 1 (no limit)", lambda x: 0 < x <= 1),
    "top_k": whole(0),
    "min_p": real("from 0 (no limit) to 1", lambda x: 0 <= x <= 1),
    "repetition_penalty": real("from 0.001 to 1000, where 1 is none", lambda x: 1e-3 <= x <= 1e3),
    "presence_penalty": PENALTY,
    "frequency_penalty": PENALTY,
    "logit_bias": BIASES,
    "logprobs": LOGPROBS,
    "seed": whole(),
    "stop": TEXTS,
    "speculation": SWITCH,
    # Measuring
    "reference": PATH,
    "include_path": PATH,
    "windows": COUNT,
    "window_size": whole(4, _MOST_TOKENS),
    "tokens": whole(4, _MOST_TOKENS),
    "limit": COUNT,
    "tolerance": real("a percentage of 0 or more", lambda x: x >= 0),
}


def checked(name: str, value: Any) -> Any:
    return OPTIONS[name].check(name, value)


def optional(name: str, value: Any) -> Any:
    return None if value is None else checked(name, value)


def check_fields(options: Any) -> None:
    """Check a frozen record of options in place. None stands for a field's default."""
    for option in fields(options):
        given = getattr(options, option.name)
        value = option.default if given is None else checked(option.name, given)
        object.__setattr__(options, option.name, value)
