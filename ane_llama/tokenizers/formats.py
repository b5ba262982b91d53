"""The three tokenizer formats behind one interface: tokenizer.json, SentencePiece and Llama 3's tiktoken ranks."""

import base64
import itertools
import json
from typing import Any, Protocol, cast

import tiktoken
import tokenizers
from sentencepiece import SentencePieceProcessor
from tokenizers import AddedToken, decoders, normalizers, pre_tokenizers

from ane_llama.tokenizers.settings import TokenizerSettings, added_token


class Vocabulary(Protocol):
    size: int  # without the added tokens
    added: dict[int, AddedToken]
    finds_words: bool  # `encode` finds the added tokens that are normalized and not special
    bos_id: (
        int | None
    )  # what the format starts prompts with, unless tokenizer_config.json says otherwise
    stop_ids: tuple[int, ...]
    adds_space: bool  # to the start of a text, and decoding takes it off again

    def encode(self, text: str, *, first: bool) -> list[int]:
        """Ids of the plain text before, between or after added tokens."""

    def token_bytes(self, id_: int) -> bytes:
        """The bytes of a token that is not special."""


def sentencepiece_bytes(token: str) -> bytes:
    if len(token) == 6 and token.startswith("<0x") and token.endswith(">"):
        return bytes.fromhex(token[3:5])
    return token.replace("▁", " ").encode()


# Byte-level vocabularies spell a visible Latin-1 byte as itself, and number the others from U+0100.
_INVISIBLE = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
_TO_LATIN_1 = {0x100 + i: byte for i, byte in enumerate(_INVISIBLE)}


LLAMA3_SPLIT = "|".join(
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
QWEN_SPLIT = LLAMA3_SPLIT.replace(r"\p{N}{1,3}", r"\p{N}")


def is_byte_level(spec: dict[str, Any]) -> bool:
    if "model" not in spec:
        raise ValueError('JSON with no "model"')
    kinds = {step["type"] for step in _steps(spec.get("decoder"))}
    if not kinds & {"ByteLevel", "ByteFallback", "Metaspace"}:
        raise ValueError("its decoder is neither byte-level nor SentencePiece's")
    return "ByteLevel" in kinds


def json_from_merges(vocab: dict[str, int], merges: str) -> bytes:
    """GPT-2's two files as one tokenizer.json."""
    lines = [line for line in merges.splitlines() if line and not line.startswith("#version")]
    if not merges.strip():
        raise ValueError("there are no merges")
    pairs = [(left, right) for left, right in map(str.split, lines)]
    model = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, pairs))
    model.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    model.decoder = decoders.ByteLevel()
    return model.to_str().encode()


class JsonVocabulary:
    """Byte-level, or converted from SentencePiece."""

    finds_words, stop_ids = True, cast(tuple[int, ...], ())

    def __init__(self, spec: dict[str, Any], settings: TokenizerSettings) -> None:
        self._byte_level, kind = is_byte_level(spec), settings.kind
        own = {token["id"]: added_token(token) for token in spec.get("added_tokens") or ()}
        # Files saved after training often keep its truncation, padding and dropout switched on.
        spec = spec | {"truncation": None, "padding": None} | ({"added_tokens": []} if kind else {})
        if spec["model"].get("dropout"):
            spec["model"]["dropout"] = None
        self._model = self._continuing = model = tokenizers.Tokenizer.from_str(json.dumps(spec))
        self.size = max(model.get_vocab(with_added_tokens=False).values()) + 1
        if kind:
            _follow_class(model, settings)
        model.add_tokens(settings.tokens_to_add(own))
        self.added = model.get_added_tokens_decoder()
        # The caller finds these, with the whole text in view. As special ones, the library leaves them alone.
        model.add_special_tokens(
            [token.content for token in self.added.values() if not token.normalized]
        )
        self.adds_space = not self._byte_level and model.decoder.decode(["▁a"]) == "a"
        # The Llama class would swallow a text's own leading space, which this file and SentencePiece keep.
        prepends = any(step["type"] == "Prepend" for step in _steps(spec.get("normalizer")))
        self._keeps_space = kind == "Llama" and prepends and self.adds_space

        if model.pre_tokenizer and b'"first"' in model.pre_tokenizer.__getstate__():
            changed = json.loads(model.to_str())
            for step in _steps(changed["pre_tokenizer"]):
                if step.get("prepend_scheme") == "first":
                    step["prepend_scheme"] = "never"
            self._continuing = tokenizers.Tokenizer.from_str(json.dumps(changed))
        model.encode_special_tokens = self._continuing.encode_special_tokens = True
        probe = model.encode("a")
        self.bos_id = probe.ids[0] if probe.special_tokens_mask[:1] == [1] else None

    def encode(self, text: str, *, first: bool) -> list[int]:
        text = " " + text if first and self._keeps_space and text.startswith(" ") else text
        return (
            (self._model if first else self._continuing).encode(text, add_special_tokens=False).ids
        )

    def token_bytes(self, id_: int) -> bytes:
        token = self._model.id_to_token(id_) or ""
        if not self._byte_level:
            return sentencepiece_bytes(token)
        if id_ >= self.size:
            return token.encode()
        try:
            return token.translate(_TO_LATIN_1).encode("latin-1")
        except UnicodeEncodeError:  # an added word that the file keeps among the others
            return token.encode()


def _follow_class(model: tokenizers.Tokenizer, settings: TokenizerSettings) -> None:
    """These classes take only the vocabulary and the merges from the file."""
    model.normalizer, prefix = None, bool(settings.flag("add_prefix_space"))
    if isinstance(model.model, tokenizers.models.BPE):
        model.model.ignore_merges = False
    if settings.kind == "Llama":
        model.pre_tokenizer = pre_tokenizers.Metaspace(
            prepend_scheme=settings.prepend_scheme, split=False
        )
        model.decoder = decoders.Metaspace(prepend_scheme=settings.prepend_scheme)
    elif settings.kind == "Qwen2":
        split = pre_tokenizers.Split(tokenizers.Regex(QWEN_SPLIT), "isolated")
        model.normalizer = normalizers.NFC()
        model.pre_tokenizer = pre_tokenizers.Sequence(
            [split, pre_tokenizers.ByteLevel(add_prefix_space=prefix, use_regex=False)]
        )
    else:
        model.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix)


def _steps(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    if stage is None:
        return []
    return (
        stage.get("normalizers") or stage.get("pretokenizers") or stage.get("decoders") or [stage]
    )


# Protobuf merges appended fields into a message. These switch off two fields of normalizer_spec.
_NO_LEADING_SPACE, _ALL_SPACES = b"\x1a\x02\x18\x00", b"\x1a\x02\x20\x00"


class SentencePieceVocabulary:
    finds_words = False

    def __init__(self, data: bytes, settings: TokenizerSettings) -> None:
        self._model = model = SentencePieceProcessor(model_proto=data)
        self._bare = SentencePieceProcessor(
            model_proto=data + _NO_LEADING_SPACE + _ALL_SPACES * bool(settings.kind)
        )
        self.size, self.adds_space = model.vocab_size(), model.normalize("a").startswith("▁")
        # Without a scheme, SentencePiece itself puts a space before every run of text, as Meta's code does.
        self._scheme = "first" if settings.flag("legacy") is False and self.adds_space else None
        if settings.kind:
            self._scheme, self.adds_space = (
                settings.prepend_scheme,
                settings.prepend_scheme != "never",
            )

        controls = (
            id_ for id_ in range(self.size) if model.is_control(id_) or model.is_unknown(id_)
        )
        self.added = {id_: AddedToken(model.id_to_piece(id_), special=True) for id_ in controls}
        free = itertools.count(self.size)
        for token in settings.tokens_to_add({}):
            if not settings.kind:  # transformers then looks for all added tokens at once
                token = added_token(token.__getstate__() | {"normalized": False})
            id_ = model.piece_to_id(token.content)
            self.added[id_ if model.id_to_piece(id_) == token.content else next(free)] = token
        self.bos_id = model.bos_id() if model.bos_id() >= 0 else None
        # BOS begins another document, which is how llama2.c's stories end.
        self.stop_ids = tuple(id_ for id_ in (model.eos_id(), model.bos_id()) if id_ >= 0)

    def encode(self, text: str, *, first: bool) -> list[int]:
        if self._scheme is None:
            return self._model.encode(text)
        prepend = self._scheme == "always" or (self._scheme == "first" and first)
        return self._bare.encode(" " + text if prepend and text[:1] not in " ▁" else text)

    def token_bytes(self, id_: int) -> bytes:
        return sentencepiece_bytes(
            self.added[id_].content if id_ in self.added else self._model.id_to_piece(id_)
        )


_RANKS, _SPECIALS = 128000, 256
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

    finds_words = adds_space = False

    def __init__(self, data: bytes, settings: TokenizerSettings) -> None:
        ranks = {
            base64.b64decode(token): int(rank)
            for token, rank in map(bytes.split, data.strip().splitlines())
        }
        if sorted(ranks.values()) != list(range(_RANKS)):
            raise ValueError(
                f"{len(ranks)} tiktoken ranks; only Llama 3's {_RANKS} have known split rules"
            )
        self._encoding = tiktoken.Encoding(
            "llama3", pat_str=LLAMA3_SPLIT, mergeable_ranks=ranks, special_tokens={}
        )
        reserved = (f"reserved_special_token_{i}" for i in range(_SPECIALS))
        names = (f"<|{_NAMED.get(i) or next(reserved)}|>" for i in range(_SPECIALS))
        self.size, self.added = (
            _RANKS,
            {id_: AddedToken(name, special=True) for id_, name in enumerate(names, _RANKS)},
        )
        self.added |= settings.added  # by the ids that they state, since they rename reserved ones
        ids = {token.content: id_ for id_, token in self.added.items()}
        for token in settings.tokens_to_add({}):
            self.added[
                ids.get(token.content, ranks.get(token.content.encode(), max(self.added) + 1))
            ] = token
        self.bos_id: int | None = _RANKS
        self.stop_ids: tuple[int, ...] = (_RANKS + 1, _RANKS + 8, _RANKS + 9)

    def encode(self, text: str, *, first: bool) -> list[int]:
        return self._encoding.encode_ordinary(text)

    def token_bytes(self, id_: int) -> bytes:
        return (
            self.added[id_].content.encode()
            if id_ in self.added
            else self._encoding.decode_single_token_bytes(id_)
        )
