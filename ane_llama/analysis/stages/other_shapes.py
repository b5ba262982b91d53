"""One text in a file's usual shape, and in the others that a runner picks for a prompt."""

from collections.abc import Sequence
from itertools import cycle, islice

import torch
from torch import Tensor

from ane_llama.pte.signature import Signature
from ane_llama.runtime.engines import Engine
from ane_llama.runtime.session import Session

_AFTER_WIDE_STEP = 7  # tokens that read what it left in the cache
_KEPT = 64  # the last tokens, whose logits are compared


def has_other_shapes(signature: Signature) -> bool:
    return signature != signature.in_one_shape()


def last_logits(engine: Engine, text: Sequence[int], all_shapes: bool) -> Tensor:
    ids = list(islice(cycle(text), engine.signature.most_rows + _AFTER_WIDE_STEP))
    session, kept = Session(engine, all_shapes=all_shapes), torch.zeros(0)
    for step in session.feed(ids):
        if session.manager.position > len(ids) - _KEPT:
            kept = torch.cat([kept, step.logits()])[-_KEPT:]
    return kept
