"""A small model that looks over a draft tree, and says what it expects after each node."""

from collections.abc import Sequence

import numpy as np

from ane_llama.pte.ngram_table import WIDTH, draft_probs
from ane_llama.runtime.input_manager import InputManager
from ane_llama.runtime.session import Session
from ane_llama.runtime.top_logits import top_logits


class DraftModel:
    """For one generation. Its cache catches up with the large model's only when it is asked."""

    def __init__(self, session: Session, large: InputManager, vocab_size: int):
        """`vocab_size` is the large model's. Either may have spare ids that the other lacks."""
        self._session, self._large, self._vocab_size = session, large, vocab_size
        self._has_started = False

    @property
    def bytes_read(self) -> int:
        return self._session.meter.bytes_read

    def forecast(
        self, tokens: Sequence[int], parents: Sequence[int]
    ) -> tuple[np.ndarray, np.ndarray]:
        """For as many of the tree's rows as fit one call: the likeliest ids and their chances."""
        session, lead = self._session, self._catch_up(tokens[0])
        count = min(len(tokens), self._step_rows() - len(lead))
        step = session.step(
            [*lead, *self._own(tokens[:count])],
            [*range(-1, len(lead) - 1), *(parent + len(lead) for parent in parents[:count])],
        )
        session.manager.commit(step.new_kv, range(len(lead) + 1))
        logits, ids = top_logits([part[len(lead) :] for part in step.parts], WIDTH)
        chances = draft_probs(logits).nan_to_num(0) * (ids < self._vocab_size)
        return ids.numpy(), chances.numpy()

    def _own(self, tokens: Sequence[int]) -> list[int]:
        return np.minimum(np.array(tokens, int), self._session.signature.vocab_size - 1).tolist()

    def _step_rows(self) -> int:
        return min(self._session.signature.seq_length, self._session.manager.room)

    def _catch_up(self, root: int) -> list[int]:
        """Feed the text, but for the last few tokens, which can share the tree's call."""
        manager, text = self._session.manager, self._large.ids
        if not self._has_started:
            manager.reuse(self._own([*text, root]), manager.n_sinks, whole_steps=True)
            self._has_started = True
        steps = self._session.feed(self._own(text[manager.position :]))
        while 2 * (len(text) - manager.position) >= self._step_rows():
            next(steps)
        return self._own(text[manager.position :])
