"""A tokenizer that the user names in place of the one that a file carries."""

import logging
from pathlib import Path

from ane_llama.checkpoints.locate import open_tokenizer
from ane_llama.errors import AneLlamaError
from ane_llama.tokenizers import Tokenizer
from ane_llama.tokenizers.comparison import tokenizer_difference, vocabulary_conflict

log = logging.getLogger(__name__)


def choose_tokenizer(
    named: str | Path | None, stored: Tokenizer | None, path: Path, rows: int
) -> Tokenizer | None:
    """The one that the user names, or else the one that `path` carries."""
    used = stored if named is None else open_tokenizer(named)
    if used is None:
        return None
    used.fit_to(rows)
    if stored is None or stored is used:
        return used
    conflict = vocabulary_conflict(used, stored)
    if conflict:
        raise AneLlamaError(
            f"{named} is another model's tokenizer than the one that {path} carries: {conflict}. "
            "Leave out `tokenizer` to use that one."
        )
    difference = tokenizer_difference(used, stored)
    if difference:
        log.warning("%s differs from the tokenizer that %s carries: %s.", named, path, difference)
    return used
