"""A tokenizer's regular expression, as a program for a small backtracking machine."""

import re
from typing import NamedTuple

import numpy as np

from ane_llama.tokenizers.digest.characters import Oracle, bounds_of
from ane_llama.tokenizers.digest.record import Digest, Op, Undigestible

_MOST_INSTRUCTIONS = 10_000
_ANY = r"[\s\S]"
_ANCHORS = {
    "^": r"(?<![^\n])",
    "$": r"(?![^\n])",
    r"\A": f"(?<!{_ANY})",
    r"\z": f"(?!{_ANY})",
    r"\b": r"(?:(?<=\w)(?!\w)|(?<!\w)(?=\w))",
}
_GROUP = re.compile(r"\((\?(?:i?:|[=!>]|<[=!]))?(?!\?)")
_ESCAPE = re.compile(r"\\(?:[pPx]\{[^}]*\}|x\w\w|u\w{4}|[dDsSwWhHrntfv\W_])")
_COUNT = re.compile(r"([?*+])([?+]?)|\{(\d+)(,?)(\d*)\}(\??)")
_COUNTS = {"?": (0, 1), "*": (0, None), "+": (1, None)}
_SUBPROGRAMS = {"?=": Op.AHEAD, "?!": Op.NOT_AHEAD, "?>": Op.ATOMIC}
_OTHER_CASES = {"s": "\u017f", "k": "\u212a"}  # the only letters beyond ASCII that fold into it


class _Part(NamedTuple):
    code: list[tuple[Op, int]]  # jumps count from their own instruction, so it can be copied
    may_be_empty: bool


def add_pattern(digest: Digest, source: str, oracle: Oracle) -> int:
    """Returns its number."""
    parser = _Parser(digest, source, oracle)
    whole = parser.alternatives(ignores_case=False)
    if parser.rest:
        raise parser.refusal()
    return _add_program(digest, whole)


def add_literal(digest: Digest, text: str) -> int:
    return _add_program(digest, _sequence([_take(digest, bounds_of(c)) for c in text]))


def add_class(digest: Digest, bounds: np.ndarray) -> int:
    """A pattern for one character of the class."""
    return _add_program(digest, _take(digest, bounds))


def _add_program(digest: Digest, whole: _Part) -> int:
    program = [
        (op, argument if op in (Op.TAKE, Op.BEHIND, Op.MATCH) else place + argument)
        for place, (op, argument) in enumerate([*whole.code, (Op.MATCH, 0)])
    ]
    return digest.add("pattern", np.array(program, np.int32))


def _take(digest: Digest, bounds: np.ndarray) -> _Part:
    return _Part([(Op.TAKE, digest.add("class", bounds))], False)


def _sequence(parts: list[_Part]) -> _Part:
    code = [instruction for part in parts for instruction in part.code]
    return _Part(code, all(part.may_be_empty for part in parts))


def _either(first: _Part, second: _Part) -> _Part:
    fork, jump = (Op.FORK, len(first.code) + 2), (Op.JUMP, len(second.code) + 1)
    return _Part([fork, *first.code, jump, *second.code], first.may_be_empty or second.may_be_empty)


def _subprogram(op: Op, part: _Part) -> _Part:
    code = [(op, len(part.code) + 2), *part.code, (Op.MATCH, 0)]
    return _Part(code, op != Op.ATOMIC or part.may_be_empty)


def _optional(part: _Part, is_lazy: bool) -> _Part:
    if is_lazy:
        return _either(_sequence([]), part)
    return _Part([(Op.FORK, len(part.code) + 1), *part.code], True)


def _any_number(part: _Part, is_lazy: bool) -> _Part:
    code = _optional(_Part([*part.code, (Op.JUMP, 0)], False), is_lazy).code
    return _Part([*code[:-1], (Op.JUMP, 1 - len(code))], True)


class _Parser:
    def __init__(self, digest: Digest, source: str, oracle: Oracle):
        self._digest, self._source, self._oracle = digest, source, oracle
        self.rest = source

    def refusal(self) -> Undigestible:
        return Undigestible(f"the pattern {self._source!r}, at {self.rest[:8]!r}")

    def alternatives(self, ignores_case: bool) -> _Part:
        parts = []
        while self.rest[:1] not in ("", "|", ")"):
            parts.append(self._repeated(self._atom(ignores_case)))
        if self._accept("|"):
            return _either(_sequence(parts), self.alternatives(ignores_case))
        return _sequence(parts)

    def _accept(self, text: str) -> bool:
        found = self.rest.startswith(text)
        self.rest = self.rest.removeprefix(text)
        return found

    def _repeated(self, part: _Part) -> _Part:
        count = _COUNT.match(self.rest)
        if not count:
            return part
        sign, mode, low, comma, high, lazy = count.groups()
        least, most = _COUNTS.get(sign) or (int(low), int(high) if high else None)
        if low and not comma:
            most = least
        is_endless = most is None and part.may_be_empty
        if is_endless or (most or least) * len(part.code) > _MOST_INSTRUCTIONS:
            raise self.refusal()
        self._accept(count[0])

        is_lazy = "?" in (mode, lazy)
        tail = _any_number(part, is_lazy) if most is None else _sequence([])
        for _ in range(least, most or 0):
            tail = _optional(_sequence([part, tail]), is_lazy)
        whole = _sequence([*[part] * least, tail])
        return _subprogram(Op.ATOMIC, whole) if mode == "+" else whole

    def _atom(self, ignores_case: bool) -> _Part:
        for anchor, meaning in _ANCHORS.items():
            if self._accept(anchor):
                self.rest = meaning + self.rest
                break
        if group := _GROUP.match(self.rest):
            self._accept(group[0])
            return self._group(group[1], ignores_case)
        source = self._class_source()
        self._accept(source)
        if len(source) > 1 or source == "." or (ignores_case and not source.isascii()):
            return _take(self._digest, self._oracle(f"(?i:{source})" if ignores_case else source))
        if ignores_case:
            source += source.swapcase() + _OTHER_CASES.get(source.lower(), "")
        return _take(self._digest, bounds_of(source))

    def _group(self, kind: str | None, ignores_case: bool) -> _Part:
        inner = self.alternatives(ignores_case or kind == "?i:")
        if not self._accept(")"):
            raise self.refusal()
        if kind in ("?<=", "?<!"):
            if len(inner.code) != 1:
                raise self.refusal()
            behind = _Part([(Op.BEHIND, inner.code[0][1])], True)
            return behind if kind == "?<=" else _subprogram(Op.NOT_AHEAD, behind)
        return _subprogram(_SUBPROGRAMS[kind], inner) if kind in _SUBPROGRAMS else inner

    def _class_source(self) -> str:
        """What comes next, if it stands for one character."""
        if escape := _ESCAPE.match(self.rest):
            return escape[0]
        if self.rest[0] not in "[\\(?*+{":
            return self.rest[0]
        depth = 0
        for found in re.finditer(r"\\.|\[\^?\]?|\]", self.rest if self.rest[0] == "[" else ""):
            depth += {"[": 1, "]": -1}.get(found[0][0], 0)
            if not depth:
                return self.rest[: found.end()]
        raise self.refusal()
