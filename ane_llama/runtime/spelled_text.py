"""Generated text in which special tokens, which print nothing, stand by their names."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import compress

from ane_llama.tokenizers import TextStream, Tokenizer


@dataclass(frozen=True)
class SpelledText:
    text: str = ""
    printed: bytes = b""  # for each character, 0 in the name of a special token and else 1

    @staticmethod
    def plain(text: str) -> "SpelledText":
        return SpelledText(text, b"\1" * len(text))

    @staticmethod
    def special(name: str) -> "SpelledText":
        return SpelledText(name, bytes(len(name)))

    def __len__(self) -> int:
        return len(self.text)

    def __add__(self, other: "SpelledText") -> "SpelledText":
        return SpelledText(self.text + other.text, self.printed + other.printed)

    def __getitem__(self, span: slice) -> "SpelledText":
        return SpelledText(self.text[span], self.printed[span])

    @property
    def shown(self) -> str:
        return "".join(compress(self.text, self.printed))

    def place_of(self, index: int) -> int:
        """Where a character of `shown` is in `text`."""
        return list(compress(range(len(self)), self.printed))[index]


class Speller:
    """The text that follows a prompt, one token at a time."""

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Iterable[int]):
        self._stream = TextStream(tokenizer, prompt_ids)
        self._names = tokenizer.special_names

    def push(self, token: int) -> SpelledText:
        if token in self._names:
            return SpelledText.special(self._names[token])
        return SpelledText.plain(self._stream.push(token))

    def flush(self) -> SpelledText:
        return SpelledText.plain(self._stream.flush())


def unfinished_start(text: str, wanted: str) -> int:
    """Where the text's end begins to spell `wanted`, or else the text's length."""
    starts = range(max(len(text) - len(wanted) + 1, 0), len(text))
    return next((start for start in starts if wanted.startswith(text[start:])), len(text))
