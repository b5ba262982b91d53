"""Texts to measure a model on: a built-in passage, and files, read as ids only as far as they are needed."""

import re
from collections.abc import Iterator
from pathlib import Path

from ane_llama.errors import AneLlamaError
from ane_llama.files import read_bytes, refuse_placeholder
from ane_llama.tokenizers.tokenizer import Tokenizer

# Simple enough for models trained on children's stories.
PASSAGE = (
    "One morning a little girl named Anna found a small brown dog sitting by the garden gate. The dog was wet "
    'and cold, so Anna took him into the house and gave him some warm milk. "Where do you live?" she asked. '
    "The dog looked at her and wagged his tail. Anna's mother said that they should look for his owner. They "
    "walked to the park, and then they walked to the shop, but nobody knew the small brown dog. At last they "
    'met an old man with a red hat. The old man was very happy to see the dog. "Thank you, Anna," he said. '
    '"You can come and play with him every day." Anna smiled and waved goodbye to the old man with the red '
    "hat. The next morning the small brown dog was sitting by the garden gate again, and Anna ran out to play."
)


_BLOCK = 1 << 16
# No tokenizer merges across the gap between two words, so a text can be cut before the last such gap.
_LAST_GAP = re.compile(r".*(\w) (?=\w)", re.DOTALL)


def file_ids(path: Path, tokenizer: Tokenizer) -> Iterator[int]:
    """The ids of the whole text, with no BOS. Special tokens typed in it stay text."""
    refuse_placeholder(read_bytes(path, _BLOCK), path)
    # Each later block is encoded behind the last letter before it, so that it is not taken for a start.
    text, skip = "", 0
    try:
        with path.open(encoding="utf-8-sig") as file:
            while block := file.read(_BLOCK):
                if "\0" in block:
                    raise UnicodeError
                text += block
                if gap := _LAST_GAP.match(text):
                    yield from tokenizer.encode(text[: gap.end(1)])[skip:]
                    text, skip = text[gap.start(1) :], len(tokenizer.encode(gap[1]))
    except UnicodeError as error:
        raise AneLlamaError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    yield from tokenizer.encode(text)[skip:]


def windows(path: Path, tokenizer: Tokenizer, size: int) -> Iterator[list[int]]:
    """Whole windows of the text. As in llama.cpp, a model's BOS takes the first place of each."""
    bos = [] if tokenizer.bos_id is None else [tokenizer.bos_id]
    window, found = list(bos), False
    for token in file_ids(path, tokenizer):
        window.append(token)
        if len(window) == size:
            yield bos + window[len(bos) :]
            window, found = [], True
    if not found:
        raise AneLlamaError(
            f"{path} has {len(window)} tokens, and {size} are needed. Give a longer text, or ask for fewer."
        )


def tokenizer_difference(a: Tokenizer, b: Tokenizer) -> str | None:
    if a.bos_id != b.bos_id:
        return f"one starts prompts with id {a.bos_id}, the other with {b.bos_id}"
    if a.encode(PASSAGE) != b.encode(PASSAGE):
        return f"they encode a test passage differently (vocabularies of {a.vocab_size} and {b.vocab_size})"
    return None
