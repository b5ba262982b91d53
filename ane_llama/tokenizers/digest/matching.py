"""Running a pattern's program. native/src/text/pattern.cpp does the same."""

import bisect
from collections.abc import Iterator

from ane_llama.tokenizers.digest.record import Digest, Op


class Pattern:
    def __init__(self, digest: Digest, number: int):
        self._program = digest.arrays[f"pattern{number}"].tolist()
        used = {argument for op, argument in self._program if op in (Op.TAKE, Op.BEHIND)}
        self._classes = {each: digest.arrays[f"class{each}"].tolist() for each in used}

    def spans(self, text: str) -> Iterator[tuple[int, int]]:
        start = 0
        while start < len(text):
            end = self._run(text, 0, start, least_end=start + 1)
            if end is not None:
                yield start, end
            start = end or start + 1

    def _holds(self, number: int, character: str) -> bool:
        return bool(character) and bisect.bisect(self._classes[number], ord(character)) % 2 == 1

    def _run(self, text: str, counter: int, place: int, least_end: int = 0) -> int | None:
        waiting = [(counter, place)]
        while waiting:
            counter, place = waiting.pop()
            op, argument = self._program[counter]
            if op == Op.MATCH:
                if place >= least_end:
                    return place
            elif op == Op.TAKE:
                if self._holds(argument, text[place : place + 1]):
                    waiting.append((counter + 1, place + 1))
            elif op == Op.BEHIND:
                if self._holds(argument, text[place - 1 : place]):
                    waiting.append((counter + 1, place))
            elif op == Op.FORK:
                waiting += [(argument, place), (counter + 1, place)]
            elif op == Op.JUMP:
                waiting.append((argument, place))
            else:
                end = self._run(text, counter + 1, place)
                if (end is None) == (op == Op.NOT_AHEAD):
                    waiting.append((argument, end if end and op == Op.ATOMIC else place))
        return None
