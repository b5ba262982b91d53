"""Facts about characters, asked of the library that tokenizes: each knows another Unicode."""

import itertools
import unicodedata
from collections.abc import Callable, Iterable
from functools import cache

import numpy as np
import tiktoken
import tokenizers
from tokenizers import normalizers, pre_tokenizers

# Beyond these, all of a run behave as its first: they are unassigned, or for private use.
_ASKED = (range(0xD800), range(0xE000, 0x34000), range(0xE0000, 0xE0200), [0xF0000])
_HANGUL_SYLLABLES = range(0xAC00, 0xD7A4)  # which decompose by arithmetic
_LAST_MARK = "\u0345"  # it has the highest combining class, so it is sorted after any other

# From a class in a pattern, such as \p{L}, to its bounds: a range's first code, the code after its
# last, and so on.
Oracle = Callable[[str], np.ndarray]


@cache
def _asked() -> np.ndarray:
    return np.fromiter(itertools.chain(*_ASKED), "<u4")


def _all_text() -> str:
    return _asked().tobytes().decode("utf-32-le")


def _bounds_among_asked(members: str) -> np.ndarray:
    is_member = np.isin(_asked(), np.frombuffer(members.encode("utf-32-le"), "<u4"), kind="table")
    changes = np.flatnonzero(np.diff(is_member, prepend=False))
    return _asked()[changes].astype(np.int32)


def bounds_of(characters: Iterable[str]) -> np.ndarray:
    codes = set(map(ord, characters))
    return np.array(sorted(codes ^ {code + 1 for code in codes}), np.int32)


@cache
def class_in_tokenizers(source: str) -> np.ndarray:
    only_members = normalizers.Replace(tokenizers.Regex(rf"(?:(?!{source})[\s\S]){{1,999}}"), "")
    return _bounds_among_asked(only_members.normalize_str(_all_text()))


@cache
def class_in_tiktoken(source: str) -> np.ndarray:
    """tiktoken drops the text that its pattern does not match."""
    ranks = {bytes([byte]): byte for byte in range(256)}
    pattern = f"(?:{source}){{1,16}}"
    encoding = tiktoken.Encoding("", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    return _bounds_among_asked(bytes(encoding.encode_ordinary(_all_text())).decode())


@cache
def class_of_step(kind: str) -> np.ndarray:
    """The characters that the step "Digits" or "Punctuation" splits off."""
    step = pre_tokenizers.Digits(True) if kind == "Digits" else pre_tokenizers.Punctuation()
    # No letter is either, and letters are most of Unicode.
    text = "a".join(c for c in _all_text() if unicodedata.category(c) not in ("Lo", "Co"))
    alone = (word for word, _ in step.pre_tokenize_str(text) if len(word) == 1)
    return bounds_of(word for word in alone if word != "a")


@cache
def word_class() -> np.ndarray:
    """What may not stand beside an added token that must be a single word."""
    marks = (c for c in _all_text() if unicodedata.category(c).startswith("M"))
    return bounds_of(itertools.chain("_", filter(str.isalnum, _all_text()), marks))


@cache
def decompositions(compatible: bool) -> np.ndarray:
    """Rows of a code and one of its parts, in order."""
    step = normalizers.NFKD() if compatible else normalizers.NFD()
    given = [c for c in _all_text()[1:] if ord(c) not in _HANGUL_SYLLABLES]
    parts = step.normalize_str("\0".join(given)).split("\0")
    changed = ((c, own) for c, own in zip(given, parts, strict=True) if c != own)
    return np.array([(ord(c), ord(part)) for c, own in changed for part in own], np.int32)


@cache
def combining_classes() -> np.ndarray:
    """Rows of a code and its class."""
    step = normalizers.NFD()
    marks = filter(unicodedata.combining, _all_text())
    known = (c for c in marks if step.normalize_str(_LAST_MARK + c).endswith(_LAST_MARK))
    return np.array([(ord(c), unicodedata.combining(c)) for c in known], np.int32)


@cache
def compositions() -> np.ndarray:
    """Rows of two codes and what they become, in order."""
    step, rows = normalizers.NFC(), []
    for whole in filter(unicodedata.decomposition, _all_text()):
        parts = unicodedata.decomposition(whole).split()
        if len(parts) == 2 and not parts[0].startswith("<"):
            codes = [int(part, 16) for part in parts]
            if step.normalize_str("".join(map(chr, codes))) == whole:
                rows.append((*codes, ord(whole)))
    return np.array(sorted(rows), np.int32)
