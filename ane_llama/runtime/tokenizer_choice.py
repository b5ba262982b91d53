"""Which tokenizer goes with a model: the one that the user names, or else the model's own."""

import logging
from pathlib import Path

from ane_llama.checkpoints import Checkpoint
from ane_llama.errors import AneLlamaError
from ane_llama.pte.container import Contents
from ane_llama.tokenizers import Tokenizer, find_tokenizer, load_tokenizer, unpack_tokenizer
from ane_llama.tokenizers.text import PASSAGE

log = logging.getLogger(__name__)


def pte_tokenizer(path: Path, contents: Contents, source: str | Path | None) -> Tokenizer:
    """The tokenizer that the user names, or else the one in the file."""
    stored = unpack_tokenizer(contents.tokenizer) if contents.tokenizer else None
    tokenizer = stored if source is None else load_tokenizer(source)
    if tokenizer is None:
        raise AneLlamaError(f"{path} carries no tokenizer. Name one with -t.")
    tokenizer.check_fits(contents.signature.config.vocab_size)
    if stored and stored is not tokenizer and (difference := tokenizer_difference(tokenizer, stored)):
        log.warning(
            "%s is not the tokenizer that %s carries: %s. Leave out -t to use that one.", source, path, difference
        )
    return tokenizer


def tokenizer_difference(a: Tokenizer, b: Tokenizer) -> str | None:
    if a.bos_id != b.bos_id:
        return f"one starts prompts with id {a.bos_id}, the other with {b.bos_id}"
    if a.encode(PASSAGE) != b.encode(PASSAGE):
        return f"they encode a test passage differently (vocabularies of {a.vocab_size} and {b.vocab_size})"
    return None


def checkpoint_tokenizer(checkpoint: Checkpoint, source: str | Path | None) -> Tokenizer:
    tokenizer = find_tokenizer(checkpoint.folder) if source is None else load_tokenizer(source)
    if tokenizer is None:
        raise AneLlamaError(f"there is no tokenizer in {checkpoint.folder}. Name one with -t.")
    tokenizer.check_fits(checkpoint.config.vocab_size)
    return tokenizer


def tokenizer_beside(checkpoint: Checkpoint) -> Tokenizer | None:
    """For work that can do without one: the folder may hold none, or another model's."""
    try:
        if tokenizer := find_tokenizer(checkpoint.folder):
            tokenizer.check_fits(checkpoint.config.vocab_size)
    except AneLlamaError as error:
        log.warning("the tokenizer in %s is not used. %s", checkpoint.folder, error)
        return None
    return tokenizer
