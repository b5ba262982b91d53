"""The steps and the model of a tokenizer.json."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from ane_llama.tokenizers.digest import characters
from ane_llama.tokenizers.digest.patterns import add_class, add_literal, add_pattern
from ane_llama.tokenizers.digest.record import (
    ID_BITS,
    NO_ID,
    RANK_BITS,
    Digest,
    Step,
    Undigestible,
)
from ane_llama.tokenizers.formats import TO_LATIN_1, JsonVocabulary, steps_of

_GPT2_SPLIT = r"'(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def add_json_rules(digest: Digest, vocabulary: JsonVocabulary) -> None:
    spec = json.loads(vocabulary.model.to_str())
    steps: list[Step] = []
    if vocabulary.keeps_space:
        steps.append({"step": "prepend", "text": " ", "before": " ", "first_only": True})
    for stage in steps_of(spec["normalizer"]):
        steps.append(_normalizer(digest, stage))
    steps.append({"step": "find_added"})
    for stage in steps_of(spec["pre_tokenizer"]):
        steps += _pre_tokenizer(digest, stage)
    digest.fields["steps"] = steps
    _add_model(digest, spec["model"])


def _pattern(digest: Digest, stage: dict[str, Any]) -> int:
    if "String" in stage["pattern"]:
        return add_literal(digest, stage["pattern"]["String"])
    return add_pattern(digest, stage["pattern"]["Regex"], characters.class_in_tokenizers)


def _normalizer(digest: Digest, stage: dict[str, Any]) -> Step:
    kind = stage["type"]
    if kind == "Prepend":
        return {"step": "prepend", "text": stage["prepend"]}
    if kind == "Replace":
        return {"step": "replace", "pattern": _pattern(digest, stage), "text": stage["content"]}
    if kind not in ("NFC", "NFD", "NFKC", "NFKD"):
        raise Undigestible(f"the normalizer {kind}")
    digest.arrays["combining_classes"] = characters.combining_classes()
    digest.arrays["compositions"] = characters.compositions()
    table = digest.add("decompositions", characters.decompositions("K" in kind))
    return {"step": "normalize", "decompositions": table, "composes": kind.endswith("C")}


def split(pattern: int, behavior: str = "Isolated", invert: bool = False) -> Step:
    return {"step": "split", "pattern": pattern, "behavior": behavior, "invert": invert}


def _pre_tokenizer(digest: Digest, stage: dict[str, Any]) -> Iterator[Step]:
    kind = stage["type"]
    if kind == "Split":
        yield split(_pattern(digest, stage), stage["behavior"], stage["invert"])
    elif kind in ("Digits", "Punctuation"):
        behavior = "Isolated" if stage.get("individual_digits") else "Contiguous"
        pattern = add_class(digest, characters.class_of_step(kind))
        yield split(pattern, stage.get("behavior", behavior))
    elif kind == "ByteLevel":
        yield from _byte_level(digest, stage)
    elif kind == "Metaspace":
        yield from _metaspace(digest, stage)
    else:
        raise Undigestible(f"the pre-tokenizer {kind}")


def _byte_level(digest: Digest, stage: dict[str, Any]) -> Iterator[Step]:
    if stage["add_prefix_space"]:
        yield {"step": "prepend", "text": " ", "unless": [" "]}
    if stage["use_regex"]:
        yield split(add_pattern(digest, _GPT2_SPLIT, characters.class_in_tokenizers))
    codes = {byte: code for code, byte in TO_LATIN_1.items()}
    digest.arrays["byte_codes"] = np.array([codes.get(byte, byte) for byte in range(256)], np.int32)
    yield {"step": "spell_bytes"}


def _metaspace(digest: Digest, stage: dict[str, Any]) -> Iterator[Step]:
    mark, scheme = stage["replacement"], stage["prepend_scheme"]
    yield {"step": "replace", "pattern": add_literal(digest, " "), "text": mark}
    if scheme != "never":
        yield {"step": "prepend", "text": mark, "unless": [mark], "first_only": scheme == "first"}
    if stage["split"]:
        yield split(add_literal(digest, mark), "MergedWithNext")


def _add_model(digest: Digest, model: dict[str, Any]) -> None:
    if model["type"] != "BPE":
        raise Undigestible(f"the model {model['type']}")
    for key in ("continuing_subword_prefix", "end_of_word_suffix"):
        if model[key]:
            raise Undigestible(key)
    ids, merges = model["vocab"], model["merges"]
    if max(ids.values()) >> ID_BITS or len(merges) >> RANK_BITS:
        raise Undigestible("too many tokens or merges")

    alphabet = sorted((ord(token), id_) for token, id_ in ids.items() if len(token) == 1)
    pairs = np.array([ids[left] << ID_BITS | ids[right] for left, right in merges], np.int64)
    digest.arrays["alphabet"] = np.array(alphabet, np.int32).reshape(-1, 2)
    digest.arrays["merges"] = np.sort(
        pairs.astype(np.uint64) << np.uint64(RANK_BITS) | np.arange(len(pairs), dtype=np.uint64)
    )
    digest.arrays["merged"] = np.array([ids[left + right] for left, right in merges], np.int32)
    byte_ids = [ids.get(f"<0x{byte:02X}>", NO_ID) for byte in range(256)]
    if model["byte_fallback"]:
        digest.arrays["byte_ids"] = np.array(byte_ids, np.int32)
    if model["ignore_merges"]:
        ranks = np.full(max(ids.values()) + 1, NO_ID, np.int32)
        ranks[list(set(ids.values()) - set(byte_ids))] = 0
        digest.arrays["ranks"] = ranks
    digest.fields["model"] = {
        "kind": "merges",
        "whole_words": model["ignore_merges"],
        "unknown_id": ids.get(model["unk_token"], NO_ID),
        "fuses_unknown": model["fuse_unk"],
    }
