"""Texts to measure a model on: a built-in passage, and files, read only as far as is needed."""

from collections.abc import Iterator
from pathlib import Path

from ane_llama.errors import AneLlamaError
from ane_llama.files import reading_text
from ane_llama.tokenizers.ids import shared_length
from ane_llama.tokenizers.tokenizer import Tokenizer

# Simple enough for models trained on children's stories.
PASSAGE = (
    "One morning a little girl named Anna found a small brown dog sitting by the garden gate. "
    "The dog was wet and cold, so Anna took him into the house and gave him some warm milk. "
    '"Where do you live?" she asked. The dog looked at her and wagged his tail. '
    "Anna's mother said that they should look for his owner. They walked to the park, and then "
    "they walked to the shop, but nobody knew the small brown dog. At last they met an old man "
    'with a red hat. The old man was very happy to see the dog. "Thank you, Anna," he said. '
    '"You can come and play with him every day." Anna smiled and waved goodbye to the old man '
    "with the red hat. The next morning the small brown dog was sitting by the garden gate "
    "again, and Anna ran out to play."
)

# In characters.
_BLOCK = 1 << 16
_OVERLAP = 2048
_LONGEST_TOKEN = 256


def _overlap(text: str, ids: list[int], tokenizer: Tokenizer) -> tuple[str, int, int]:
    """An end of the text that encodes alone to the same last ids.

    Returns it, its number of ids, and how many of those agree.
    """
    # A run such as "aaaa" or of digits agrees only when it is cut in step with its tokens.
    for length in range(_OVERLAP, _OVERLAP + _LONGEST_TOKEN):
        end = tokenizer.encode(text[-length:])
        agreed = shared_length(reversed(ids), reversed(end))
        if 2 * agreed >= len(end):
            return text[-length:], len(end), agreed
    return text[-length:], len(end), 0


def file_ids(path: Path, tokenizer: Tokenizer) -> Iterator[int]:
    """The ids of the whole text, with no BOS. Special tokens typed in it stay text."""
    text = ""
    given = 0  # how many of the ids of `text` have been yielded
    with reading_text(path) as file:
        while block := file.read(_BLOCK):
            text += block
            if len(text) <= 2 * _OVERLAP:
                continue
            ids = tokenizer.encode(text)
            # What follows can change the last ids, so those are encoded again with the next block.
            text, count, agreed = _overlap(text, ids, tokenizer)
            held_back = agreed // 2
            yield from ids[given : len(ids) - held_back]
            given = count - held_back
    yield from tokenizer.encode(text)[given:]


def windows(path: Path, tokenizer: Tokenizer, size: int) -> Iterator[list[int]]:
    """Whole windows of the text. As in llama.cpp, a model's BOS takes the first place of each."""
    bos = [] if tokenizer.bos_id is None else [tokenizer.bos_id]
    window = list(bos)
    found = False
    for token in file_ids(path, tokenizer):
        window.append(token)
        if len(window) == size:
            yield bos + window[len(bos) :]
            window = []
            found = True
    if not found:
        raise AneLlamaError(
            f"{path} has {len(window)} tokens, and {size} are needed. Give a longer text, or ask "
            "for fewer."
        )
