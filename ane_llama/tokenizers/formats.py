"""The three tokenizer formats behind one interface: tokenizer.json, SentencePiece and Llama 3's tiktoken ranks."""

import base64
import json
from dataclasses import dataclass
from typing import Any, Protocol

import tiktoken
import tokenizers
from sentencepiece import SentencePieceProcessor


@dataclass(frozen=True)
class Special:
    id: int
    lstrip: bool = False  # it swallows the whitespace before it
    rstrip: bool = False


class Vocabulary(Protocol):
    size: int
    specials: dict[str, Special]
    bos_id: int | None  # what the format starts prompts with, unless tokenizer_config.json says otherwise
    stop_ids: tuple[int, ...]

    def encode(self, text: str, *, after_special: bool) -> list[int]:
        """Ids of plain text, in which the name of a special token is text too."""

    def token_bytes(self, id_: int) -> bytes:
        """The bytes of an ordinary token."""


def added_tokens(config: dict[str, Any]) -> dict[str, Special]:
    return {
        token["content"]: Special(int(id_), token.get("lstrip", False), token.get("rstrip", False))
        for id_, token in (config.get("added_tokens_decoder") or {}).items()
    }


def spaces_after_special(config: dict[str, Any]) -> bool:
    """Whether a SentencePiece-style model puts its leading space after each special token too."""
    return bool(config.get("legacy", "tokenizer_class" not in config))


def sentencepiece_bytes(token: str) -> bytes:
    if len(token) == 6 and token.startswith("<0x") and token.endswith(">"):
        return bytes.fromhex(token[3:5])
    return token.replace("▁", " ").encode()


# Byte-level vocabularies spell a visible Latin-1 byte as itself, and number the others from U+0100.
_INVISIBLE = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
_TO_LATIN_1 = {0x100 + i: byte for i, byte in enumerate(_INVISIBLE)}


class JsonVocabulary:
    """Byte-level, or converted from SentencePiece."""

    def __init__(self, spec: dict[str, Any], config: dict[str, Any]) -> None:
        if "model" not in spec:
            raise ValueError('JSON with no "model"')
        decoders = {step["type"] for step in _steps(spec.get("decoder"))}
        if not decoders & {"ByteLevel", "ByteFallback", "Metaspace"}:
            raise ValueError("its decoder is neither byte-level nor SentencePiece's")
        self._byte_level = "ByteLevel" in decoders
        self._model = self._continuing = model = _build(spec)
        if not self._byte_level and not spaces_after_special(config):
            for step in _steps(spec.get("normalizer")) + _steps(spec.get("pre_tokenizer")):
                if step["type"] == "Prepend":
                    step.update(type="Sequence", normalizers=[])
                elif step["type"] == "Metaspace":
                    step.update(prepend_scheme="never")
            self._continuing = _build(spec)

        self._added = model.get_added_tokens_decoder()
        self.specials = {
            token.content: Special(id_, token.lstrip, token.rstrip)
            for id_, token in self._added.items()
            if token.special
        }
        self.size = max(model.get_vocab().values()) + 1
        probe = model.encode("a")
        self.bos_id = probe.ids[0] if probe.special_tokens_mask[:1] == [1] else None
        self.stop_ids: tuple[int, ...] = ()

    def encode(self, text: str, *, after_special: bool) -> list[int]:
        return (self._continuing if after_special else self._model).encode(text, add_special_tokens=False).ids

    def token_bytes(self, id_: int) -> bytes:
        if id_ in self._added:
            return self._added[id_].content.encode()
        token = self._model.id_to_token(id_) or ""
        if self._byte_level:
            return token.translate(_TO_LATIN_1).encode("latin-1", errors="replace")
        return sentencepiece_bytes(token)


def _build(spec: dict[str, Any]) -> tokenizers.Tokenizer:
    # Files saved after training often keep its truncation and padding switched on.
    model = tokenizers.Tokenizer.from_str(json.dumps(spec | {"truncation": None, "padding": None}))
    model.encode_special_tokens = True
    return model


def _steps(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    if stage is None:
        return []
    return stage.get("normalizers") or stage.get("pretokenizers") or stage.get("decoders") or [stage]


# Protobuf merges appended fields into a message. These bytes are normalizer_spec { add_dummy_prefix: false }.
_NO_LEADING_SPACE = b"\x1a\x02\x18\x00"


class SentencePieceVocabulary:
    def __init__(self, data: bytes, config: dict[str, Any]) -> None:
        self._model = self._continuing = model = SentencePieceProcessor(model_proto=data)
        if not spaces_after_special(config):
            self._continuing = SentencePieceProcessor(model_proto=data + _NO_LEADING_SPACE)
        count = model.vocab_size()
        controls = (id_ for id_ in range(count) if model.is_control(id_) or model.is_unknown(id_))
        self.specials = {model.id_to_piece(id_): Special(id_) for id_ in controls}
        self.specials |= {name: token for name, token in added_tokens(config).items() if token.id >= count}
        self.size = max(count, *(token.id + 1 for token in self.specials.values()))
        self.bos_id = model.bos_id() if model.bos_id() >= 0 else None
        # BOS begins another document, which is how llama2.c's stories end.
        self.stop_ids = tuple(id_ for id_ in (model.eos_id(), model.bos_id()) if id_ >= 0)

    def encode(self, text: str, *, after_special: bool) -> list[int]:
        return (self._continuing if after_special else self._model).encode(text)

    def token_bytes(self, id_: int) -> bytes:
        return sentencepiece_bytes(self._model.id_to_piece(id_)) if id_ < self._model.vocab_size() else b""


_RANKS, _SPECIALS = 128000, 256
_SPLIT = "|".join(
    (
        r"(?i:'(?:[stmd]|re|ve|ll))",  # contractions
        r"[^\r\n\p{L}\p{N}]?\p{L}+",  # a word, with the character before it
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",  # punctuation
        r"\s*[\r\n]+",
        r"\s+(?!\S)",  # leaves the last space to the next word
        r"\s+",
    )
)
_NAMED = {
    0: "begin_of_text",
    1: "end_of_text",
    4: "finetune_right_pad_id",
    6: "start_header_id",
    7: "end_header_id",
    8: "eom_id",
    9: "eot_id",
    10: "python_tag",
}


class TiktokenVocabulary:
    """The file holds neither the split pattern nor the special tokens."""

    def __init__(self, data: bytes, config: dict[str, Any]) -> None:
        ranks = {base64.b64decode(token): int(rank) for token, rank in map(bytes.split, data.strip().splitlines())}
        if sorted(ranks.values()) != list(range(_RANKS)):
            raise ValueError(f"{len(ranks)} tiktoken ranks; only Llama 3's {_RANKS} have known split rules")
        self._encoding = tiktoken.Encoding("llama3", pat_str=_SPLIT, mergeable_ranks=ranks, special_tokens={})
        reserved = (f"reserved_special_token_{i}" for i in range(_SPECIALS))
        self.specials = {
            f"<|{_NAMED.get(i) or next(reserved)}|>": Special(_RANKS + i) for i in range(_SPECIALS)
        } | added_tokens(config)
        self.size = max(token.id + 1 for token in self.specials.values())
        self.bos_id: int | None = _RANKS
        self.stop_ids: tuple[int, ...] = (_RANKS + 1, _RANKS + 8, _RANKS + 9)

    def encode(self, text: str, *, after_special: bool) -> list[int]:
        return self._encoding.encode_ordinary(text)

    def token_bytes(self, id_: int) -> bytes:
        return self._encoding.decode_single_token_bytes(id_) if id_ < _RANKS else b""
