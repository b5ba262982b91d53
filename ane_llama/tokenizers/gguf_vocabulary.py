"""The tokenizer in a GGUF's metadata, as the files that a Hugging Face folder would hold."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers
from sentencepiece import sentencepiece_model_pb2
from tokenizers import decoders, normalizers, pre_tokenizers

from ane_llama.errors import AneLlamaError
from ane_llama.tokenizers import sandbox
from ane_llama.tokenizers.formats import LLAMA3_SPLIT, QWEN_SPLIT
from ane_llama.tokenizers.loading import build_tokenizer
from ane_llama.tokenizers.settings import CONFIG
from ane_llama.tokenizers.tokenizer import Tokenizer

# GGUF numbers the kinds of token as SentencePiece does.
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_ADDED_KINDS = (_UNKNOWN, _CONTROL, _USER_DEFINED)
_SENTENCEPIECE = "llama"
_BYTE_LEVEL = "gpt2"

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORD = rf"(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)"
_O200K_SPLIT = "|".join(
    (
        r"[^\r\n\p{L}\p{N}]?" + _CASED_WORD + r"(?i:'(?:[stmd]|re|ve|ll))?",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n/]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    )
)


@dataclass(frozen=True)
class _Rules:
    pattern: str | None = None  # None is GPT-2's
    single_digits: bool = False
    nfc: bool = False
    whole_words: bool = False  # a word that is a token is not merged from its bytes
    bos: bool = False  # where the file does not say


# A GGUF only names its rules for splitting text.
_RULES = {
    **dict.fromkeys(
        ("llama-bpe", "llama3", "llama-v3"), _Rules(LLAMA3_SPLIT, whole_words=True, bos=True)
    ),
    "smaug-bpe": _Rules(LLAMA3_SPLIT, whole_words=True),
    "dbrx": _Rules(LLAMA3_SPLIT),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _Rules(QWEN_SPLIT, nfc=True)),
    "gpt-2": _Rules(),
    **dict.fromkeys(("smollm", "starcoder", "refact"), _Rules(single_digits=True)),
    "gpt-4o": _Rules(_O200K_SPLIT),
}
# Phi's other added tokens take the white space after them, which no key of a GGUF records.
_PHI_KEEPS_SPACE = ("<unk>", "<s>", "<|endoftext|>", "<|endofprompt|>")
_REPLY = "\ufdd0reply\ufdd0"  # U+FDD0 is reserved for such private use


def gguf_tokenizer(values: Mapping[str, Any], path: Path) -> Tokenizer | None:
    own = _own_keys(values)
    kind, rules = own.get("model", "none"), str(own.get("pre") or "unnamed")
    if kind in ("none", "no_vocab"):
        return None
    way_out = "Name the model's own with `tokenizer`."
    if kind not in (_SENTENCEPIECE, _BYTE_LEVEL):
        raise AneLlamaError(
            f"{path} has a tokenizer of kind {kind}, which cannot be reproduced here. {way_out}"
        )
    if kind == _BYTE_LEVEL and rules not in _RULES:
        raise AneLlamaError(
            f"{path} has the pre-tokenizer {rules}, which cannot be reproduced here. {way_out}"
        )
    try:
        files = _files(values)
    except Exception as error:  # the tokenizers library raises the base class
        raise AneLlamaError(f"The tokenizer in {path} is damaged ({error}). {way_out}") from error
    return build_tokenizer(files, path)


def gguf_stop_ids(values: Mapping[str, Any]) -> list[Any]:
    """The tokens that end a text or a turn. The converter keeps only one of a model's EOS ids."""
    own = _own_keys(values)
    stated = [own.get(f"{name}_token_id") for name in ("eos", "eot", "eom")]
    ids = [*stated, _end_of_turn(own, values.get("tokenizer.chat_template"))]
    return [id_ for id_ in ids if id_ is not None]


def _end_of_turn(own: Mapping[str, Any], template: Any) -> int | None:
    """The added token that the template puts right after the assistant's reply."""
    tokens, kinds = own.get("tokens"), own.get("token_type")
    if not (isinstance(template, str) and isinstance(tokens, list) and isinstance(kinds, list)):
        return None
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": _REPLY}]
    variables = {"messages": messages, "add_generation_prompt": False, "tools": None}
    try:
        text = sandbox.render(template, variables | _named_tokens(own))
    except (sandbox.TemplateFailure, sandbox.OverLimit, LookupError, TypeError):
        return None  # chat says what is wrong with it, and plain prompts need no template
    following = text.partition(_REPLY)[2].lstrip()
    added = {
        str(token): id_
        for id_, (token, kind) in enumerate(zip(tokens, kinds, strict=False))
        if token and kind in _ADDED_KINDS
    }
    matching = [token for token in added if following.startswith(token)]
    return added[max(matching, key=len)] if matching else None


def _own_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    prefix = "tokenizer.ggml."
    return {key.removeprefix(prefix): values[key] for key in values if key.startswith(prefix)}


def _named_tokens(own: Mapping[str, Any]) -> dict[str, str]:
    names = [name for name in ("bos_token", "eos_token") if f"{name}_id" in own]
    return {name: own["tokens"][own[f"{name}_id"]] for name in names}


def _files(values: Mapping[str, Any]) -> dict[str, bytes]:
    own = _own_keys(values)
    tokens = list(own["tokens"])
    kinds = list(own.get("token_type") or [_NORMAL] * len(tokens))
    while kinds[len(tokens) - 1] == _UNUSED:  # the converter's names for the head's spare rows
        tokens.pop()
    if own["model"] == _SENTENCEPIECE:
        data, usually_bos = _sentencepiece(own, tokens, kinds), True
    else:
        rules = _RULES[own["pre"]]
        data, usually_bos = _byte_level(own, tokens, rules), rules.bos
    added = {
        id_: {"content": token, "special": kinds[id_] != _USER_DEFINED, "normalized": False}
        | _stripping(values, token)
        for id_, token in enumerate(tokens)
        if kinds[id_] in _ADDED_KINDS
    }
    config = {
        **_named_tokens(own),
        "added_tokens_decoder": added,
        "add_bos_token": own.get("add_bos_token", usually_bos),
        "chat_template": _templates(values),
    }
    return {"tokenizer": data, CONFIG: json.dumps(config).encode()}


def _stripping(values: Mapping[str, Any], token: str) -> dict[str, bool]:
    """Which white space an added token takes with it, as in the model's folder."""
    is_phi = values.get("general.architecture") == "phi3"
    if is_phi and values.get("tokenizer.ggml.pre") == "dbrx":  # Phi-4
        return {"lstrip": True, "rstrip": True}
    # Phi-3 is also converted as a Llama, and then only its name tells.
    named_phi = re.search(r"\bphi[- ]?3", str(values.get("general.name")), re.IGNORECASE)
    return {"rstrip": True} if (is_phi or named_phi) and token not in _PHI_KEEPS_SPACE else {}


def _templates(values: Mapping[str, Any]) -> Any:
    default = values.get("tokenizer.chat_template")
    for_tools = values.get("tokenizer.chat_template.tool_use")
    return {"default": default, "tool_use": for_tools} if for_tools else default


def _byte_level(own: Mapping[str, Any], tokens: list[str], rules: _Rules) -> bytes:
    vocabulary = {token: id_ for id_, token in enumerate(tokens)}
    merges = [(left, right) for left, right in (merge.split(" ") for merge in own["merges"])]
    model = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocabulary, merges, ignore_merges=rules.whole_words)
    )
    steps: list[Any] = []
    if rules.single_digits:
        steps.append(pre_tokenizers.Digits(individual_digits=True))
    if rules.pattern:
        steps.append(pre_tokenizers.Split(tokenizers.Regex(rules.pattern), "isolated"))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not rules.pattern))
    model.pre_tokenizer = pre_tokenizers.Sequence(steps)
    model.decoder = decoders.ByteLevel()
    if rules.nfc:
        model.normalizer = normalizers.NFC()
    return model.to_str().encode()


def _sentencepiece(own: Mapping[str, Any], tokens: list[str], kinds: list[int]) -> bytes:
    scores = own.get("scores") or [0] * len(tokens)
    distinct = {score for score, kind in zip(scores, kinds, strict=True) if kind == _NORMAL}
    if len(distinct) == 1:  # made from a tokenizer.json, whose ids are in the order of its merges
        scores = range(0, -len(tokens), -1)
    # SentencePiece allows one unknown token, and added words are found before it sees the text.
    unknown = kinds.index(_UNKNOWN) if _UNKNOWN in kinds else own.get("unknown_token_id", 0)
    stored_as = {_UNKNOWN: _CONTROL, _USER_DEFINED: _UNUSED}

    model = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
    for id_, token in enumerate(tokens):
        kind = _UNKNOWN if id_ == unknown else stored_as.get(kinds[id_], kinds[id_])
        model.pieces.add(piece=token, score=scores[id_], type=kind)
    trainer = model.trainer_spec
    trainer.model_type = trainer.BPE
    trainer.byte_fallback = _BYTE in kinds
    trainer.bos_piece = tokens[own.get("bos_token_id", 1)]
    trainer.eos_piece = tokens[own.get("eos_token_id", 2)]
    normalizer = model.normalizer_spec
    normalizer.name = "identity"
    normalizer.add_dummy_prefix = own.get("add_space_prefix", True)
    normalizer.remove_extra_whitespaces = own.get("remove_extra_whitespaces", False)
    return model.SerializeToString()
