"""Three formats behind one interface: tokenizer.json, SentencePiece and Llama 3's tiktoken."""

import base64
import itertools
import json
from typing import Any, Protocol

import tiktoken
import tokenizers
from sentencepiece import SentencePieceProcessor
from tokenizers import AddedToken, decoders, normalizers, pre_tokenizers

from ane_llama.tokenizers.settings import TokenizerSettings, added_token


class Vocabulary(Protocol):
    size: int  # without the added tokens
    added: dict[int, AddedToken]
    finds_words: bool  # `encode` finds the added tokens that are normalized and not special
    bos_id: int | None  # what the format starts prompts with, unless the settings say otherwise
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


# A byte-level token spells a visible Latin-1 byte as itself, and numbers the others from U+0100.
_INVISIBLE = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
TO_LATIN_1 = {0x100 + i: byte for i, byte in enumerate(_INVISIBLE)}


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
_MARKS = r"\p{M}"
# Combining marks, such as Indic vowels, are part of a word.
QWEN3_5_SPLIT = QWEN_SPLIT.replace(r"\p{L}+", rf"[\p{{L}}{_MARKS}]+").replace(
    r"[^\s\p{L}", rf"[^\s\p{{L}}{_MARKS}"
)
_CLASS_SPLITS = {"Qwen2": QWEN_SPLIT, "Qwen3_5": QWEN3_5_SPLIT}


def is_byte_level(spec: dict[str, Any]) -> bool:
    if "model" not in spec:
        raise ValueError('JSON with no "model"')
    kinds = {step["type"] for step in steps_of(spec.get("decoder"))}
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

    finds_words = True
    stop_ids: tuple[int, ...] = ()

    def __init__(self, spec: dict[str, Any], settings: TokenizerSettings) -> None:
        self._byte_level = is_byte_level(spec)
        self.model = model = _for_inference(spec, with_added=not settings.kind)
        self.size = max(model.get_vocab(with_added_tokens=False).values()) + 1
        takes_class_rules = _takes_class_rules(spec, settings)
        if takes_class_rules:
            _apply_class_rules(model, settings)

        own = {token["id"]: added_token(token) for token in spec.get("added_tokens") or ()}
        model.add_tokens(settings.tokens_to_add(own))
        self.added = model.get_added_tokens_decoder()
        # The caller finds these, with the whole text in view. As special ones, the library leaves
        # them alone.
        model.add_special_tokens(
            [token.content for token in self.added.values() if not token.normalized]
        )
        self._continuing = _without_leading_space(model)
        model.encode_special_tokens = self._continuing.encode_special_tokens = True

        self.adds_space = not self._byte_level and model.decoder.decode(["▁a"]) == "a"
        # The Llama class would swallow a text's own leading space, which this file keeps.
        prepends = any(step["type"] == "Prepend" for step in steps_of(spec.get("normalizer")))
        self.keeps_space = takes_class_rules and prepends and self.adds_space
        probe = model.encode("a")
        self.bos_id = probe.ids[0] if probe.special_tokens_mask[:1] == [1] else None

    def encode(self, text: str, *, first: bool) -> list[int]:
        if first and self.keeps_space and text.startswith(" "):
            text = " " + text
        model = self.model if first else self._continuing
        return model.encode(text, add_special_tokens=False).ids

    def token_bytes(self, id_: int) -> bytes:
        token = self.model.id_to_token(id_) or ""
        if not self._byte_level:
            return sentencepiece_bytes(token)
        if id_ >= self.size:
            return token.encode()
        try:
            return token.translate(TO_LATIN_1).encode("latin-1")
        except UnicodeEncodeError:  # an added word that the file keeps among the others
            return token.encode()


def _for_inference(spec: dict[str, Any], with_added: bool) -> tokenizers.Tokenizer:
    """Files saved after training often keep its truncation, padding and dropout switched on."""
    spec = spec | {"truncation": None, "padding": None}
    if spec["model"].get("dropout"):
        spec["model"] = spec["model"] | {"dropout": None}
    if not with_added:
        spec["added_tokens"] = []
    return tokenizers.Tokenizer.from_str(json.dumps(spec))


def _without_leading_space(model: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """For text that does not come first, where the model puts a space before the first only."""
    if not model.pre_tokenizer or b'"first"' not in model.pre_tokenizer.__getstate__():
        return model
    spec = json.loads(model.to_str())
    for step in steps_of(spec["pre_tokenizer"]):
        if step.get("prepend_scheme") == "first":
            step["prepend_scheme"] = "never"
    return tokenizers.Tokenizer.from_str(json.dumps(spec))


def _takes_class_rules(spec: dict[str, Any], settings: TokenizerSettings) -> bool:
    """Whether the tokenizer class splits the text, and not the file's own steps.

    transformers 5 always lets the class, but models are trained with the file's steps. So here the
    class only supplies what a file lacks, or applies a stated setting of the leading space.
    """
    steps = steps_of(spec.get("normalizer")) + steps_of(spec.get("pre_tokenizer"))
    if settings.kind is None or spec["model"].get("ignore_merges"):
        return False
    states_prefix = settings.flag("add_prefix_space") is not None
    if settings.kind == "Llama":
        states_spaces = states_prefix or settings.flag("legacy") is not None
        return states_spaces and all(map(_only_marks_spaces, steps))
    if settings.kind == "Qwen3_5" and any(map(_splits_at_marks, steps)):
        return True  # the file was saved by Qwen2's class, which the published config names
    only_gpt2s_split = (
        len(steps) == 1 and steps[0]["type"] == "ByteLevel" and steps[0].get("use_regex", True)
    )
    only_vocabulary = not spec.get("added_tokens")  # as `json_from_merges` makes it
    return only_gpt2s_split and (only_vocabulary or (settings.kind == "GPT2" and states_prefix))


def _splits_at_marks(step: dict[str, Any]) -> bool:
    return step["type"] == "Split" and _MARKS not in step["pattern"].get("Regex", _MARKS)


def _only_marks_spaces(step: dict[str, Any]) -> bool:
    if step["type"] == "Replace":
        return step["pattern"] == {"String": " "}
    if step["type"] == "Metaspace":
        return step.get("split") is False
    return step["type"] == "Prepend"


def _apply_class_rules(model: tokenizers.Tokenizer, settings: TokenizerSettings) -> None:
    prefix = bool(settings.flag("add_prefix_space"))
    if settings.kind == "Llama":
        scheme = settings.prepend_scheme
        model.normalizer = None
        model.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        model.decoder = decoders.Metaspace(prepend_scheme=scheme)
    elif settings.kind in _CLASS_SPLITS:
        split = pre_tokenizers.Split(tokenizers.Regex(_CLASS_SPLITS[settings.kind]), "isolated")
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=prefix, use_regex=False)
        model.normalizer = normalizers.NFC()
        model.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    else:
        model.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix)


def steps_of(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    """The members of a "Sequence", or else the one step."""
    if stage is None:
        return []
    for key in ("normalizers", "pretokenizers", "decoders"):
        if key in stage:
            return [step for member in stage[key] for step in steps_of(member)]
    return [stage]


# Protobuf merges appended fields into a message. These switch off two fields of normalizer_spec.
_NO_DUMMY_PREFIX = b"\x1a\x02\x18\x00"
_KEEP_EXTRA_SPACES = b"\x1a\x02\x20\x00"


class SentencePieceVocabulary:
    finds_words = False

    def __init__(self, data: bytes, settings: TokenizerSettings) -> None:
        self.model = model = SentencePieceProcessor(model_proto=data)
        changes = _NO_DUMMY_PREFIX + _KEEP_EXTRA_SPACES if settings.kind else _NO_DUMMY_PREFIX
        self.bare = SentencePieceProcessor(model_proto=data + changes)
        self.size = model.vocab_size()
        self.adds_space = model.normalize("a").startswith("▁")
        # With no scheme, SentencePiece puts a space before every run of text, as in Meta's code.
        self.scheme = None
        if settings.kind:
            self.scheme = settings.prepend_scheme
            self.adds_space = self.scheme != "never"
        elif settings.flag("legacy") is False and self.adds_space:
            self.scheme = "first"

        self.added = {
            id_: AddedToken(model.id_to_piece(id_), special=True)
            for id_ in range(self.size)
            if model.is_control(id_) or model.is_unknown(id_)
        }
        free_ids = itertools.count(self.size)
        for token in settings.tokens_to_add({}):
            if not settings.kind:  # transformers then looks for all added tokens at once
                token = added_token(token.__getstate__() | {"normalized": False})
            id_ = model.piece_to_id(token.content)
            if model.id_to_piece(id_) != token.content:
                id_ = next(free_ids)
            self.added[id_] = token
        self.bos_id = model.bos_id() if model.bos_id() >= 0 else None
        # BOS begins another document, which is how llama2.c's stories end.
        self.stop_ids = tuple(id_ for id_ in (model.eos_id(), model.bos_id()) if id_ >= 0)

    def encode(self, text: str, *, first: bool) -> list[int]:
        if self.scheme is None:
            return self.model.encode(text)
        wants_space = self.scheme == "always" or (self.scheme == "first" and first)
        if wants_space and text and not text.startswith((" ", "▁")):
            text = " " + text
        return self.bare.encode(text)

    def token_bytes(self, id_: int) -> bytes:
        token = self.added[id_].content if id_ in self.added else self.model.id_to_piece(id_)
        return sentencepiece_bytes(token)


_LLAMA3_RANKS = 128000
_LLAMA3_SPECIALS = 256
_LLAMA3_NAMES = {
    128000: "begin_of_text",
    128001: "end_of_text",
    128004: "finetune_right_pad_id",
    128006: "start_header_id",
    128007: "end_header_id",
    128008: "eom_id",
    128009: "eot_id",
    128010: "python_tag",
}


class TiktokenVocabulary:
    """The file holds neither the split pattern nor the special tokens, so both are Llama 3's."""

    size = _LLAMA3_RANKS
    finds_words = False
    adds_space = False
    bos_id: int | None = 128000
    stop_ids: tuple[int, ...] = (128001, 128008, 128009)

    def __init__(self, data: bytes, settings: TokenizerSettings) -> None:
        lines = map(bytes.split, data.strip().splitlines())
        ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
        if sorted(ranks.values()) != list(range(self.size)):
            raise ValueError(
                f"{len(ranks)} tiktoken ranks; only Llama 3's {self.size} have known split rules"
            )
        self._encoding = tiktoken.Encoding(
            "llama3", pat_str=LLAMA3_SPLIT, mergeable_ranks=ranks, special_tokens={}
        )
        # The settings' tokens go by the ids that they state, since they rename reserved ones.
        self.added = _llama3_specials() | settings.added
        known = {token.content: id_ for id_, token in self.added.items()}
        for token in settings.tokens_to_add({}):
            id_ = known.get(token.content, ranks.get(token.content.encode()))
            self.added[max(self.added) + 1 if id_ is None else id_] = token

    def encode(self, text: str, *, first: bool) -> list[int]:
        return self._encoding.encode_ordinary(text)

    def token_bytes(self, id_: int) -> bytes:
        if id_ in self.added:
            return self.added[id_].content.encode()
        return self._encoding.decode_single_token_bytes(id_)


def _llama3_specials() -> dict[int, AddedToken]:
    reserved = itertools.count()
    specials = {}
    for id_ in range(_LLAMA3_RANKS, _LLAMA3_RANKS + _LLAMA3_SPECIALS):
        name = _LLAMA3_NAMES.get(id_) or f"reserved_special_token_{next(reserved)}"
        specials[id_] = AddedToken(f"<|{name}|>", special=True)
    return specials
