"""Whether two tokenizers are the same, whatever the formats of their files."""

import re
from collections.abc import Iterator

from ane_llama.tokenizers.text import PASSAGE
from ane_llama.tokenizers.tokenizer import Tokenizer

# Texts on which rules for splitting part ways.
_PROBES = (
    PASSAGE,
    "x =  12 + 34567.89",
    "if a:\n\n    return f(b)[0];\r\n\tc",
    "I'M sure it's camelCase, isn't it?!",
    "caf\u00e9 cafe\u0301 \ufb01 \u65e5\u672c\u8a9e \U0001f999",
)
# A GGUF's name for an id that has no token.
_PADDING = re.compile(rb"\[PAD\d+\]")
# Ids that a model's makers left free, for fine-tunes to name.
_FREE = re.compile(rb"[<\[]\|?(reserved|unused|placeholder|dummy|control_|SPECIAL_)\w*\d\|?[>\]]")
# A tiktoken file names no special token, and Llama 3's releases fill these ids differently.
_LLAMA3_FREE = re.compile(
    rb"<\|(reserved_special_token_\d+|finetune_right_pad_id|eom_id|python_tag|step_id|image)\|>"
)
# llama.cpp's converter makes every token of this look special.
_LOOKS_SPECIAL = re.compile(r"<[|\uff5c].*[|\uff5c]>")


def vocabulary_conflict(a: Tokenizer, b: Tokenizer) -> str | None:
    """The first id that means one token in `a` and another in `b`, in a user's words."""
    for id_, first, second in _unequal_tokens(a, b):
        if _is_taken(first) and _is_taken(second):
            return _describe(id_, first, second)
    return None


def tokenizer_difference(a: Tokenizer, b: Tokenizer) -> str | None:
    """The first difference in tokens, BOS, stop ids or splitting, in a user's words."""
    for id_, first, second in _unequal_tokens(a, b):
        return _describe(id_, first, second)
    if a.bos_id != b.bos_id:
        return f"one starts prompts with {_start(a)}, and the other with {_start(b)}"
    return _added_difference(a, b) or _stop_difference(a, b) or _splitting_difference(a, b)


def _token(tokenizer: Tokenizer, id_: int) -> bytes:
    """What an id stands for, or nothing. A special token counts by its name."""
    added = tokenizer.vocabulary.added.get(id_)
    token = added.content.encode() if added and added.special else tokenizer.token_bytes(id_)
    return b"" if _PADDING.fullmatch(token) else token


def _is_taken(token: bytes) -> bool:
    return bool(token) and not _FREE.fullmatch(token)


def _unequal_tokens(a: Tokenizer, b: Tokenizer) -> Iterator[tuple[int, bytes, bytes]]:
    if a.digests() == b.digests():
        return
    for id_ in range(max(a.vocab_size, b.vocab_size)):
        first, second = _token(a, id_), _token(b, id_)
        both_free = _LLAMA3_FREE.fullmatch(first) and _LLAMA3_FREE.fullmatch(second)
        if first != second and not both_free:
            yield id_, first, second


def _added_difference(a: Tokenizer, b: Tokenizer) -> str | None:
    for one, other in ((a, b), (b, a)):
        for id_, token in one.vocabulary.added.items():
            twin = other.vocabulary.added.get(id_)
            if twin is None and token.special:
                return f"{_quoted(_token(one, id_))} is an added token in only one"
            if twin and twin.special != token.special and not _LOOKS_SPECIAL.match(token.content):
                return f"{_quoted(_token(one, id_))} is a special token in only one"
    return None


def _stop_difference(a: Tokenizer, b: Tokenizer) -> str | None:
    # A SentencePiece file also stops on BOS, and a tiktoken file on ids that may be free.
    starts = {a.named_id("bos_token"), b.named_id("bos_token")}
    for id_ in sorted(set(a.stop_ids) ^ set(b.stop_ids)):
        token = _token(a, id_)
        if id_ not in starts and token == _token(b, id_):
            return f"only one stops at {_quoted(token)} (id {id_})"
    return None


def _splitting_difference(a: Tokenizer, b: Tokenizer) -> str | None:
    for text in _PROBES:
        if a.encode(text) != b.encode(text):
            shown = "a plain English passage" if text is PASSAGE else repr(text)
            return f"they have the same tokens, but split {shown} differently"
    return None


def _describe(id_: int, first: bytes, second: bytes) -> str:
    return f"id {id_} is {_quoted(first)} in one, and {_quoted(second)} in the other"


def _start(tokenizer: Tokenizer) -> str:
    id_ = tokenizer.bos_id
    return "no BOS" if id_ is None else f"{_quoted(_token(tokenizer, id_))} (id {id_})"


def _quoted(token: bytes) -> str:
    return repr(token.decode(errors="backslashreplace")) if token else "no token"
