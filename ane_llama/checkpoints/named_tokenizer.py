"""A tokenizer that the user names in place of the one that a file carries."""

import logging
from pathlib import Path

from ane_llama.checkpoints.locate import open_tokenizer
from ane_llama.tokenizers import Tokenizer
from ane_llama.tokenizers.text import tokenizer_difference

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
    difference = tokenizer_difference(used, stored)
    if difference:
        log.warning(
            "%s is not the tokenizer that %s carries: %s. Leave out `tokenizer` to use that one.",
            named,
            path,
            difference,
        )
    return used
