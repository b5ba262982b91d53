"""What the files beside a tokenizer say about it, as transformers' AutoTokenizer reads them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from ane_llama.errors import AneLlamaError
from ane_llama.files import decode_text, parse_json, refuse_failed_download

CONFIG = "tokenizer_config.json"
SPECIALS_MAP = "special_tokens_map.json"
ADDED = "added_tokens.json"
MODEL_CONFIG = "config.json"
TEMPLATE_FOLDER = "additional_chat_templates"
# Each with its template's name. Of two with one name, the later counts.
TEMPLATE_FILES = {
    "chat_template.jinja": "default",
    f"{TEMPLATE_FOLDER}/default.jinja": "default",
    f"{TEMPLATE_FOLDER}/tool_use.jinja": "tool_use",
}
COMPANIONS = (CONFIG, SPECIALS_MAP, ADDED, MODEL_CONFIG, *TEMPLATE_FILES)

_STANDARD_TOKENS = (
    "bos_token",
    "eos_token",
    "unk_token",
    "sep_token",
    "pad_token",
    "cls_token",
    "mask_token",
)
_QWEN_TOKENS = dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>")
# The tokenizer classes that have rules of their own, and the tokens that each names by default.
_CLASSES = {
    "Llama": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "Gemma": {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")},
    "GPT2": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
    "Qwen2": _QWEN_TOKENS,
    "Qwen3_5": _QWEN_TOKENS,
}
_SENTENCEPIECE_CLASSES = ("Llama", "Gemma")  # the others are byte-level
# By "model_type": the class that transformers takes in place of the stated one,
_FORCED_CLASSES = {
    "qwen2": "Qwen2",
    "qwen3_5": "Qwen3_5",
    **dict.fromkeys(("mistral", "mistral3", "ministral3", "olmo2", "olmo3")),
    **dict.fromkeys(("granite", "granitemoehybrid", "phi3")),
}
# and the class that it takes where none is stated.
_DEFAULT_CLASSES = {
    "qwen3": "Qwen2",
    "qwen3_5_text": "Qwen3_5",
    "gemma3": "Gemma",
    "gemma3_text": "Gemma",
}
# Of a model's rows, those that may have no token. Qwen2.5-7B has 399, and LFM2.5 up to 2,983.
_SPARE_SHARE = 0.01
_SPARE_SHARES = dict.fromkeys(("lfm2", "lfm2_vl"), 0.03)


class TokenizerSettings:
    def __init__(self, files: Mapping[str, bytes], path: Path, byte_level: bool):
        def companion(name: str) -> dict[str, Any]:
            return parse_json(files[name], path.parent / name) if name in files else {}

        self._source = path.parent / CONFIG
        self._values = values = companion(CONFIG)
        model = companion(MODEL_CONFIG)
        self.kind = _class_of(values, model, byte_level)
        self.spare_share = _SPARE_SHARES.get(str(model.get("model_type")), _SPARE_SHARE)
        # With this list, the two older files are not read, and neither is tokenizer.json's list.
        self._lists_added = "added_tokens_decoder" in values
        if not self._lists_added:
            values |= companion(SPECIALS_MAP)
        self.named = _named_tokens(values, self.kind)
        self._extra = _extra_tokens(values)

        listed = values.get("added_tokens_decoder") or {}
        self.added = {int(id_): added_token(token) for id_, token in listed.items()}
        if not self._lists_added:
            specials = {token.content for token in self._specials()}
            for content, id_ in companion(ADDED).items():
                special = content in specials
                self.added[int(id_)] = AddedToken(content, special=special, normalized=not special)

        templates = _templates(values.get("chat_template"), files, path.parent)
        self.chat_template: str | None = templates.get("default")
        self.tool_template: str | None = templates.get("tool_use")

    def _specials(self) -> list[AddedToken]:
        return [*self.named.values(), *self._extra]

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
        """Where the class puts SentencePiece's leading space.

        "always" is after every added token too, and "first" is at the start of the text only.
        """
        if self.kind == "Gemma" or self.flag("add_prefix_space") is False:
            return "never"
        return "always" if self.flag("legacy") else "first"

    @property
    def adds_bos(self) -> bool | None:
        """None leaves it to the vocabulary's file.

        Gemma 4's files leave BOS to the chat template, but no Gemma reads a text well without it.
        """
        stated = self.flag("add_bos_token")
        return True if stated is None and self.kind == "Gemma" else stated

    def tokens_to_add(self, own: Mapping[int, AddedToken]) -> list[AddedToken]:
        """In the order that decides their ids. `own` are those that the tokenizer's file lists."""
        stated = self.added if self._lists_added else self.added | dict(own)
        tokens = {stated[id_].content: stated[id_] for id_ in sorted(stated)}
        for token in self.named.values():
            tokens.setdefault(token.content, token).special = True
        for token in self._extra:
            tokens.setdefault(token.content, token)
        if self.kind == "Qwen2":  # it adds these once more, with default settings
            tokens |= {token.content: _special(token.content) for token in self._specials()}
        return list(tokens.values())


def added_token(fields: Mapping[str, Any]) -> AddedToken:
    flags = ("single_word", "lstrip", "rstrip", "normalized", "special")
    stated = {flag: fields[flag] for flag in flags if fields.get(flag) is not None}
    return AddedToken(fields["content"], **stated)


def _special(token: str | dict[str, Any]) -> AddedToken:
    fields = {"content": token} if isinstance(token, str) else token
    return added_token({**fields, "special": True})


def _named_tokens(values: Mapping[str, Any], kind: str | None) -> dict[str, AddedToken]:
    """Such as "eos_token": the standard ones first, then the model's own."""
    stated = {**_CLASSES.get(kind or "", {}), **values}
    for group in ("model_specific_special_tokens", "extra_special_tokens"):
        if isinstance(values.get(group), dict):
            stated |= values[group]
    own = [key for key in stated if key.endswith("_token") and not key.startswith("add_")]
    tokens = {key: stated.get(key) for key in (*_STANDARD_TOKENS, *own)}
    return {
        key: _special(token)
        for key, token in tokens.items()
        if token and isinstance(token, str | dict)
    }


def _extra_tokens(values: Mapping[str, Any]) -> list[AddedToken]:
    listed = values.get("extra_special_tokens")
    if not listed or not isinstance(listed, list):
        listed = values.get("additional_special_tokens")
    return [_special(token) for token in listed or ()]


def _templates(stated: Any, files: Mapping[str, bytes], folder: Path) -> dict[str, str]:
    """The chat templates by name. `stated` is the config's, which chat_template.jinja replaces."""
    templates = {}
    if "chat_template.jinja" not in files:
        templates = _by_name(stated)
    for file, name in TEMPLATE_FILES.items():
        if file in files:
            refuse_failed_download(files[file], folder / file)  # any text would parse as Jinja
            templates[name] = decode_text(files[file], folder / file)
    return {name: text for name, text in templates.items() if text and isinstance(text, str)}


def _by_name(stated: Any) -> dict[str, Any]:
    if isinstance(stated, list):
        entries = [entry for entry in stated if isinstance(entry, dict)]
        return {str(entry.get("name")): entry.get("template") for entry in entries}
    return dict(stated) if isinstance(stated, dict) else {"default": stated}


def _class_of(values: Mapping[str, Any], model: Mapping[str, Any], byte_level: bool) -> str | None:
    stated = values.get("tokenizer_class") or model.get("tokenizer_class")
    family = str(model.get("model_type"))
    name = str(stated).removesuffix("Fast").removesuffix("Tokenizer")
    kind = _FORCED_CLASSES.get(family, name if stated else _DEFAULT_CLASSES.get(family))
    if kind not in _CLASSES:
        return None
    # A class for the other kind of vocabulary is a mislabel, and would garble every text.
    return None if byte_level == (kind in _SENTENCEPIECE_CLASSES) else kind
