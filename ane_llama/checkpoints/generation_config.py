"""Read generation_config.json: how the model's makers want it sampled and stopped."""

import logging
from pathlib import Path
from typing import Any

from ane_llama.checkpoints.settings import Keys
from ane_llama.config import BANNED, GenerationDefaults, SequenceBias
from ane_llama.files import named, read_json

log = logging.getLogger(__name__)

# Ways of choosing among the likely tokens that our samplers lack, each with the value that is "off".
_OTHER_SAMPLERS = {
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "min_new_tokens": 0,
}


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
    greedy = keys.optional_flag("do_sample") is False
    return GenerationDefaults(
        temperature=0.0 if greedy else _number(keys, "temperature", high=1e6),
        top_p=keys.number("top_p", high=1) if "top_p" in keys else None,
        top_k=_top_k(keys),
        min_p=_number(keys, "min_p", high=1),
        repetition_penalty=_repetition_penalty(keys),
        stop_texts=_stop_texts(keys),
        suppress_ids=keys.ids("suppress_tokens"),
        begin_suppress_ids=keys.ids("begin_suppress_tokens"),
        sequence_biases=_sequence_biases(keys),
    )


def _number(keys: Keys, key: str, high: float) -> float | None:
    if key not in keys:
        return None
    return 0.0 if keys.values[key] == 0 else keys.number(key, high=high)


def _top_k(keys: Keys) -> int | None:
    """Files that were written for vLLM say -1 for no limit."""
    return 0 if keys.values.get("top_k") in (0, -1) else keys.optional_size("top_k")


def _repetition_penalty(keys: Keys) -> float | None:
    key = "repetition_penalty"
    return keys.number(key, low=1e-3, high=1e3) if key in keys else None


def _stop_texts(keys: Keys) -> tuple[str, ...]:
    stated = keys.values.get("stop_strings") or []
    texts = stated if isinstance(stated, list) else [stated]
    if not all(isinstance(text, str) and text and "\0" not in text for text in texts):
        raise keys.invalid("stop_strings", "a text that is not empty, or a list of such")
    return tuple(texts)


def _sequence_biases(keys: Keys) -> tuple[SequenceBias, ...]:
    def ids_of(key: str, sequence: Any) -> tuple[int, ...]:
        ids = Keys(keys.source, {key: sequence}).ids(key)
        if not ids:
            raise keys.invalid(key, "a list with no empty sequence")
        return ids

    biases = []
    for entry in _entries(keys, "sequence_bias"):
        if not (isinstance(entry, list) and len(entry) == 2 and type(entry[1]) in (int, float)):
            raise keys.invalid("sequence_bias", "a list of pairs: token ids, and a number")
        bias = min(max(BANNED, float(entry[1])), -BANNED)
        biases.append((ids_of("sequence_bias", entry[0]), bias))
    ends = [(id_,) for id_ in keys.ids("eos_token_id")]  # transformers never bans these
    for sequence in _entries(keys, "bad_words_ids"):
        ids = ids_of("bad_words_ids", sequence)
        if ids not in ends:
            biases.append((ids, BANNED))
    return tuple(biases)


def _entries(keys: Keys, key: str) -> list[Any]:
    entries = keys.values.get(key) or []
    if not isinstance(entries, list):
        raise keys.invalid(key, "a list")
    return entries
