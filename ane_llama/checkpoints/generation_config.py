"""Read generation_config.json: how the model's makers want it sampled and stopped."""

import logging
import math
import re
from pathlib import Path
from typing import Any

from ane_llama.checkpoints.settings import Keys
from ane_llama.config import BANNED, GenerationDefaults, SequenceBias
from ane_llama.files import named, read_json

log = logging.getLogger(__name__)

# Ways of choosing among the likely tokens that our samplers lack, each with its value for "off".
_OTHER_SAMPLERS = {
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "min_new_tokens": 0,
}
_LARGEST_TOP_K = 2**31 - 1  # the C++ runner's is an int32
_TUPLE_OF_IDS = re.compile(r"\((\d+, ?)*\d+,?\)")


def find_generation_config(folder: Path) -> Keys:
    """Empty where the folder has none."""
    path = named(folder, "generation_config.json")
    return Keys(str(path), read_json(path) if path else {})


def read_generation_defaults(keys: Keys) -> GenerationDefaults:
    unused = [
        key for key, off in _OTHER_SAMPLERS.items() if keys.values.get(key) not in (None, off)
    ]
    if unused:
        log.info("%s: not used by our sampler: %s.", keys.source, ", ".join(unused))
    top_p = _number(keys, "top_p", high=1)
    # With a top_p of 0, transformers keeps only the likeliest token.
    greedy = keys.optional_flag("do_sample") is False or top_p == 0
    return GenerationDefaults(
        temperature=0.0 if greedy else _number(keys, "temperature", high=1e6),
        top_p=top_p or None,
        top_k=_top_k(keys),
        min_p=_number(keys, "min_p", high=1),
        repetition_penalty=_repetition_penalty(keys),
        stop_texts=_stop_texts(keys),
        suppress_ids=keys.ids("suppress_tokens"),
        begin_suppress_ids=keys.ids("begin_suppress_tokens"),
        sequence_biases=(*_sequence_biases(keys), *_bans(keys)),
    )


def _number(keys: Keys, key: str, high: float) -> float | None:
    if key not in keys:
        return None
    value = keys.values[key]
    if type(value) not in (int, float) or not 0 <= value <= high:
        raise keys.invalid(key, f"a number from 0 to {high:g}, without quotes")
    return float(value)


def _top_k(keys: Keys) -> int | None:
    """Files that were written for vLLM say -1 for no limit."""
    if keys.values.get("top_k") in (0, -1):
        return 0
    top_k = keys.optional_size("top_k")
    return top_k and min(top_k, _LARGEST_TOP_K)


def _repetition_penalty(keys: Keys) -> float | None:
    key = "repetition_penalty"
    return keys.number(key, low=1e-3, high=1e3) if key in keys else None


def _stop_texts(keys: Keys) -> tuple[str, ...]:
    stated = keys.values.get("stop_strings") or []
    texts = stated if isinstance(stated, list) else [stated]
    if not all(isinstance(text, str) and text and "\0" not in text for text in texts):
        raise keys.invalid("stop_strings", "a text that is not empty, or a list of such")
    return tuple(texts)


def _sequence_biases(keys: Keys) -> list[SequenceBias]:
    key = "sequence_bias"
    stated = keys.values.get(key)
    entries = _as_pairs(stated) if isinstance(stated, dict) else _entries(keys, key)
    biases = {}  # of two entries for one sequence, the later counts
    for entry in entries:
        is_pair = isinstance(entry, list) and len(entry) == 2
        if not is_pair or type(entry[1]) not in (int, float) or math.isnan(entry[1]):
            raise keys.invalid(key, "a list of pairs: token ids, and a number")
        sequence, bias = entry
        biases[_sequence(keys, key, sequence)] = float(min(max(BANNED, bias), -BANNED))
    return list(biases.items())


def _as_pairs(biases: dict[str, Any]) -> list[list[Any]]:
    """transformers saves a dict of biases with keys such as "(5, 6)"."""
    pairs = []
    for text, bias in biases.items():
        ids = re.findall(r"\d+", text) if _TUPLE_OF_IDS.fullmatch(text) else []
        pairs.append([list(map(int, ids)), bias])
    return pairs


def _bans(keys: Keys) -> list[SequenceBias]:
    key = "bad_words_ids"
    sequences = dict.fromkeys(_sequence(keys, key, entry) for entry in _entries(keys, key))
    ends = [(id_,) for id_ in keys.ids("eos_token_id")]  # transformers never bans these
    return [(ids, BANNED) for ids in sequences if ids not in ends]


def _sequence(keys: Keys, key: str, entry: Any) -> tuple[int, ...]:
    ids = Keys(keys.source, {key: entry}).ids(key)
    if not ids:
        raise keys.invalid(key, "a list of sequences of token ids, none of them empty")
    return ids


def _entries(keys: Keys, key: str) -> list[Any]:
    entries = keys.values.get(key) or []
    if not isinstance(entries, list):
        raise keys.invalid(key, "a list")
    return entries
