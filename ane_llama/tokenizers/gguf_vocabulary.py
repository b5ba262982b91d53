"""The tokenizer in a GGUF's metadata, as the files that a Hugging Face folder would hold."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from sentencepiece import sentencepiece_model_pb2
from tokenizers import decoders, normalizers, pre_tokenizers

from ane_llama.errors import AneLlamaError
from ane_llama.tokenizers.formats import LLAMA3_SPLIT, QWEN_SPLIT
from ane_llama.tokenizers.loading import build_tokenizer
from ane_llama.tokenizers.settings import CONFIG
from ane_llama.tokenizers.tokenizer import Tokenizer

# GGUF numbers the kinds of token as SentencePiece does.
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)

_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_O200K_SPLIT = "|".join(
    (
        rf"[^\r\n\p{{L}}\p{{N}}]?(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)(?i:'(?:[stmd]|re|ve|ll))?",
        *(r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"),
    )
)
_LLAMA3 = ("llama-bpe", "llama3", "llama-v3")
_QWEN = ("qwen2", "deepseek-r1-qwen")
# A GGUF only names its rules for splitting text. None is GPT-2's, which transformers also applies to SmolLM2.
_SPLITS: dict[str, str | None] = {
    **dict.fromkeys((*_LLAMA3, "smaug-bpe", "dbrx"), LLAMA3_SPLIT),
    **dict.fromkeys(_QWEN, QWEN_SPLIT),
    **dict.fromkeys(("gpt-2", "smollm", "starcoder", "refact")),
    "gpt-4o": _O200K_SPLIT,
}


def gguf_tokenizer(values: Mapping[str, Any], path: Path) -> Tokenizer | None:
    own = {
        key.removeprefix("tokenizer.ggml."): x
        for key, x in values.items()
        if key.startswith("tokenizer.ggml.")
    }
    kind, rules = own.get("model", "none"), own.get("pre")
    if kind in ("none", "no_vocab"):
        return None
    if kind != "llama" and (kind != "gpt2" or not isinstance(rules, str) or rules not in _SPLITS):
        what = (
            f"the pre-tokenizer {rules or 'unnamed'}"
            if kind == "gpt2"
            else f"a tokenizer of kind {kind}"
        )
        raise AneLlamaError(
            f"{path} has {what}, which cannot be reproduced here. Name the model's own with `tokenizer`."
        )
    try:
        files = _files(own, values.get("tokenizer.chat_template"))
    except Exception as error:  # the tokenizers library raises the base class
        raise AneLlamaError(
            f"The tokenizer in {path} is damaged ({error}). Name the model's own with `tokenizer`."
        ) from error
    return build_tokenizer(files, path)


def _files(own: Mapping[str, Any], template: str | None) -> dict[str, bytes]:
    tokens = list(own["tokens"])
    kinds = list(own.get("token_type") or [_NORMAL] * len(tokens))
    while kinds[len(tokens) - 1] == _UNUSED:  # the converter's names for the head's spare rows
        tokens.pop()
    ids = {name: own.get(f"{name}_token_id") for name in ("bos", "eos")}
    config: dict[str, Any] = {
        f"{name}_token": tokens[id_] for name, id_ in ids.items() if id_ is not None
    }
    config["added_tokens_decoder"] = {
        id_: {"content": token, "special": kinds[id_] != _USER_DEFINED, "normalized": False}
        for id_, token in enumerate(tokens)
        if kinds[id_] in (_UNKNOWN, _CONTROL, _USER_DEFINED)
    }
    config["add_bos_token"] = own.get(
        "add_bos_token", own["model"] == "llama" or own["pre"] in _LLAMA3
    )
    data = (
        _sentencepiece(own, tokens, kinds) if own["model"] == "llama" else _byte_level(own, tokens)
    )
    return {"tokenizer": data, CONFIG: json.dumps(config | {"chat_template": template}).encode()}


def _byte_level(own: Mapping[str, Any], tokens: list[str]) -> bytes:
    rules, vocabulary = own["pre"], {token: id_ for id_, token in enumerate(tokens)}
    merges = [(left, right) for left, right in (merge.split(" ") for merge in own["merges"])]
    whole_words = rules in (*_LLAMA3, "smaug-bpe")
    model = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocabulary, merges, ignore_merges=whole_words)
    )
    steps: list[Any] = (
        [pre_tokenizers.Digits(individual_digits=True)] if rules in ("starcoder", "refact") else []
    )
    if split := _SPLITS[rules]:
        steps.append(pre_tokenizers.Split(tokenizers.Regex(split), "isolated"))
    model.pre_tokenizer = pre_tokenizers.Sequence(
        [*steps, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not split)]
    )
    model.decoder = decoders.ByteLevel()
    if rules in _QWEN:
        model.normalizer = normalizers.NFC()
    return model.to_str().encode()


def _sentencepiece(own: Mapping[str, Any], tokens: list[str], kinds: list[int]) -> bytes:
    model = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
    scores = own.get("scores") or [0] * len(tokens)
    if len({score for score, kind in zip(scores, kinds, strict=True) if kind == _NORMAL}) == 1:
        scores = range(
            0, -len(tokens), -1
        )  # made from a tokenizer.json, whose ids are in the order of its merges
    unknown = kinds.index(_UNKNOWN) if _UNKNOWN in kinds else own.get("unknown_token_id", 0)
    for id_, token in enumerate(tokens):
        # Added words are found before SentencePiece sees the text.
        kind = (
            _UNKNOWN
            if id_ == unknown
            else {_UNKNOWN: _CONTROL, _USER_DEFINED: _UNUSED}.get(kinds[id_], kinds[id_])
        )
        model.pieces.add(piece=token, score=scores[id_], type=kind)
    trainer, normalizer = model.trainer_spec, model.normalizer_spec
    trainer.model_type, trainer.byte_fallback = trainer.BPE, _BYTE in kinds
    trainer.bos_piece, trainer.eos_piece = (
        tokens[own.get(f"{name}_token_id", i)] for i, name in ((1, "bos"), (2, "eos"))
    )
    normalizer.name, normalizer.add_dummy_prefix = "identity", own.get("add_space_prefix", True)
    normalizer.remove_extra_whitespaces = own.get("remove_extra_whitespaces", False)
    return model.SerializeToString()
