"""A digest's steps, from a text to its words, so that export can check them."""

import bisect
import itertools
import re
import unicodedata
from collections.abc import Iterator

import numpy as np

from ane_llama.tokenizers.digest.matching import Pattern
from ane_llama.tokenizers.digest.record import Digest, Step

Word = str | int  # text, or the id of an added token

_HANGUL = re.compile("[\u1100-\u11ff\uac00-\ud7a3]+")  # its rules are arithmetic, and never change


def words_of(digest: Digest, text: str, first: bool) -> list[Word]:
    words: list[Word] = [text]
    for step in digest.fields["steps"]:
        finer: list[Word] = []
        for index, word in enumerate(words):
            if isinstance(word, int) or (step.get("first_only") and (index or not first)):
                finer.append(word)
            else:
                finer += (part for part in _STEPS[step["step"]](digest, step, word) if part != "")
        words = finer
    return words


def _prepend(digest: Digest, step: Step, word: str) -> Iterator[Word]:
    is_wanted = word.startswith(step.get("before", ""))
    is_there = word.startswith(tuple(step.get("unless", ())))
    yield step["text"] + word if is_wanted and not is_there else word


def _runs(digest: Digest, step: Step, word: str) -> Iterator[tuple[str, bool]]:
    """The matches and the text between them, each with whether it is a match."""
    done = 0
    for start, end in Pattern(digest, step["pattern"]).spans(word):
        if start > done:
            yield word[done:start], False
        yield word[start:end], True
        done = end
    if done < len(word):
        yield word[done:], False


def _replace(digest: Digest, step: Step, word: str) -> Iterator[Word]:
    yield "".join(step["text"] if found else text for text, found in _runs(digest, step, word))


def _split(digest: Digest, step: Step, word: str) -> Iterator[Word]:
    behavior, held, last_found = step["behavior"], "", None
    for text, is_match in _runs(digest, step, word):
        found = is_match != step["invert"]
        joining = "MergedWithPrevious" if found else "MergedWithNext"
        if behavior != ("Contiguous" if found == last_found else joining):
            yield held
            held = ""
        if not (found and behavior == "Removed"):
            held += text
        last_found = found
    yield held


def _spell_bytes(digest: Digest, step: Step, word: str) -> Iterator[Word]:
    yield "".join(map(chr, digest.arrays["byte_codes"][list(word.encode())]))


def _find_added(digest: Digest, step: Step, word: str) -> Iterator[Word]:
    tokens = {t["normalized"]: t for t in digest.fields["added"] if t.get("normalized")}
    names = sorted((name for name in tokens if name in word), key=len, reverse=True)
    done = 0
    for found in re.finditer("|".join(map(re.escape, names)) or "(?!)", word):
        token, (start, end) = tokens[found[0]], found.span()
        beside = word[start - 1 : start] + word[end : end + 1]
        if token.get("special") or (token.get("single_word") and _has_word_part(digest, beside)):
            continue
        yield word[done:start].rstrip() if token.get("lstrip") else word[done:start]
        yield token["id"]
        done = len(word) - len(word[end:].lstrip()) if token.get("rstrip") else end
    yield word[done:]


def _has_word_part(digest: Digest, text: str) -> bool:
    return any(bisect.bisect(digest.arrays["word_class"], ord(c)) % 2 for c in text)


def _normalize(digest: Digest, step: Step, word: str) -> Iterator[Word]:
    parts = digest.arrays[f"decompositions{step['decompositions']}"]
    classes = dict(digest.arrays["combining_classes"].tolist())
    codes: list[int] = []
    for code in map(ord, _hangul("NFD", word)):
        codes += parts[parts[:, 0] == code, 1].tolist() or [code]
    runs = itertools.groupby(codes, classes.__contains__)
    codes = [code for _, run in runs for code in sorted(run, key=lambda c: classes.get(c, 0))]
    if step["composes"]:
        yield _hangul("NFC", "".join(map(chr, _composed(digest, codes, classes))))
    else:
        yield "".join(map(chr, codes))


def _hangul(form: str, text: str) -> str:
    return _HANGUL.sub(lambda found: unicodedata.normalize(form, found[0]), text)  # type: ignore[arg-type]


def _composed(digest: Digest, codes: list[int], classes: dict[int, int]) -> list[int]:
    wholes = {(left, right): whole for left, right, whole in digest.arrays["compositions"].tolist()}
    result: list[int] = []
    starter = None
    for code in codes:
        if starter is not None and (result[starter], code) in wholes:
            is_next = starter == len(result) - 1
            if is_next or classes[result[-1]] < classes.get(code, 0):
                result[starter] = wholes[result[starter], code]
                continue
        if code not in classes:
            starter = len(result)
        result.append(code)
    return result


def token_text(digest: Digest, id_: int) -> bytes:
    start, end = digest.arrays["text_starts"][id_ : id_ + 2]
    return digest.arrays["texts"][start:end].tobytes()


def unsplit_start(digest: Digest, data: bytes) -> bytes:
    """The longest of the pieces that are never divided, with which the data begins."""
    ids = digest.arrays.get("unsplit", np.zeros(0, np.int32))
    while end := bisect.bisect(ids, data, key=lambda id_: token_text(digest, id_)):
        nearest = token_text(digest, ids[end - 1])
        if data.startswith(nearest):
            return nearest
        data = data[: min(len(nearest), len(data)) - 1]
    return b""


def _rewrite(digest: Digest, step: Step, word: str) -> Iterator[Word]:
    texts, rest, result = digest.arrays["rewrite_texts"].tobytes(), word.encode(), b""
    while rest:
        kept = unsplit_start(digest, rest)
        length, offset = (0, 0) if kept else _longest_rule(digest.arrays["rewrite_trie"], rest)
        result += texts[offset : texts.index(0, offset)] if length else kept or rest[:1]
        rest = rest[length or len(kept) or 1 :]
    yield result.decode()


def _longest_rule(trie: np.ndarray, data: bytes) -> tuple[int, int]:
    """Its length, and where its replacement begins. The trie is darts-clone's double array."""

    def jump(unit: int) -> int:
        return unit >> 10 << (8 if unit & 0x200 else 0)

    found, node = (0, 0), jump(int(trie[0]))
    for length, byte in enumerate(data, 1):
        unit = int(trie[node ^ byte])
        if unit & 0x800000FF != byte:
            break
        node ^= byte ^ jump(unit)
        if unit & 0x100:
            found = length, int(trie[node]) & 0x7FFFFFFF
    return found


_STEPS = {
    "prepend": _prepend,
    "replace": _replace,
    "split": _split,
    "spell_bytes": _spell_bytes,
    "find_added": _find_added,
    "normalize": _normalize,
    "rewrite": _rewrite,
}
