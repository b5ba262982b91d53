"""What the files beside a tokenizer say about it, read as transformers' AutoTokenizer reads them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from ane_llama.errors import AneLlamaError
from ane_llama.files import parse_json, parse_text

CONFIG, SPECIALS_MAP, ADDED, TEMPLATE, MODEL_CONFIG = COMPANIONS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "config.json",
)
_STANDARD = (
    "bos_token",
    "eos_token",
    "unk_token",
    "sep_token",
    "pad_token",
    "cls_token",
    "mask_token",
)
# The classes that replace a file's own rules for splitting text, and the tokens that they name by default.
_CLASSES = {
    "Llama": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "GPT2": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
    "Qwen2": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
}
_IGNORE_THE_CLASS = (
    "mistral",
    "granite",
    "granitemoehybrid",
    "phi3",
)  # these families take tokenizer.json as it is


class TokenizerSettings:
    def __init__(self, files: Mapping[str, bytes], path: Path, byte_level: bool):
        self._source = path.with_name(CONFIG)
        parsed = {
            name: parse_json(files[name], path.with_name(name))
            for name in COMPANIONS
            if name in files and name != TEMPLATE
        }
        self._values = values = parsed.get(CONFIG, {})
        self.kind = _kind(values, parsed.get(MODEL_CONFIG, {}), byte_level)
        # With this list, the two older files are not read, and a class does not read tokenizer.json's list either.
        self.lists_added = "added_tokens_decoder" in values
        if not self.lists_added:
            values |= parsed.get(SPECIALS_MAP, {})
        extra = values.get("extra_special_tokens")
        names = (
            _CLASSES.get(self.kind or "", {}) | values | (extra if isinstance(extra, dict) else {})
        )
        keys = (
            *_STANDARD,
            *(key for key in names if key.endswith("_token") and not key.startswith("add_")),
        )
        self.named = {
            key: _special(names[key])
            for key in keys
            if isinstance(names.get(key), str | dict) and names[key]
        }
        listed = (
            extra if isinstance(extra, list) and extra else values.get("additional_special_tokens")
        )
        self.extra = list(map(_special, listed or ()))

        self.added = {
            int(id_): added_token(token)
            for id_, token in (values.get("added_tokens_decoder") or {}).items()
        }
        for content, id_ in ({} if self.lists_added else parsed.get(ADDED, {})).items():
            special = any(token.content == content for token in (*self.named.values(), *self.extra))
            self.added[int(id_)] = AddedToken(content, special=special, normalized=not special)
        self.template = values.get("chat_template")
        if TEMPLATE in files:
            self.template = parse_text(files[TEMPLATE], path.with_name(TEMPLATE))

    def flag(self, key: str) -> bool | None:
        value = self._values.get(key)
        if isinstance(value, str):
            value = {"true": True, "false": False}.get(value.lower(), value)
        if value not in (None, True, False):
            raise AneLlamaError(
                f'{self._source} has "{key}": {json.dumps(value)}. It must be true or false.'
            )
        return None if value is None else bool(value)

    @property
    def prepend_scheme(self) -> str:
        """Where the Llama class puts SentencePiece's leading space: after every added token, first only, or nowhere."""
        return (
            "never"
            if self.flag("add_prefix_space") is False
            else "always"
            if self.flag("legacy")
            else "first"
        )

    def tokens_to_add(self, own: Mapping[int, AddedToken]) -> list[AddedToken]:
        """In the order that decides their ids. `own` are those that the tokenizer's file lists."""
        stated = self.added if self.lists_added else self.added | dict(own)
        tokens = {stated[id_].content: stated[id_] for id_ in sorted(stated)}
        for token in self.named.values():
            tokens.setdefault(token.content, token).special = True
        for token in self.extra:
            tokens.setdefault(token.content, token)
        if self.kind == "Qwen2":  # it adds these once more, with default settings
            tokens |= {
                token.content: _special(token.content)
                for token in (*self.named.values(), *self.extra)
            }
        return list(tokens.values())


def added_token(fields: Mapping[str, Any]) -> AddedToken:
    flags = ("single_word", "lstrip", "rstrip", "normalized", "special")
    return AddedToken(
        fields["content"], **{flag: fields[flag] for flag in flags if fields.get(flag) is not None}
    )


def _special(token: str | dict[str, Any]) -> AddedToken:
    return added_token(
        ({"content": token} if isinstance(token, str) else token) | {"special": True}
    )


def _kind(values: Mapping[str, Any], model: Mapping[str, Any], byte_level: bool) -> str | None:
    stated, family = (
        values.get("tokenizer_class") or model.get("tokenizer_class"),
        model.get("model_type"),
    )
    kind = str(stated).removesuffix("Fast").removesuffix("Tokenizer")
    if family == "qwen2" or (family == "qwen3" and not stated):
        kind = "Qwen2"
    # A class for the other kind of vocabulary is a mislabel, and would garble every text.
    return (
        kind
        if kind in _CLASSES and family not in _IGNORE_THE_CLASS and byte_level == (kind != "Llama")
        else None
    )
