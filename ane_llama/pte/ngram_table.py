"""The drafter's warm start: what the model tends to write after one, two or three tokens.

The exporter builds it from the model's own samples, and the .pte carries it as an .npz.
"""

import io
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

WIDTH = 8  # successors kept per context
ORDERS = (1, 2, 3)
LONGEST = 8
_BITS = 20
MASKS = [(1 << _BITS * n) - 1 for n in range(LONGEST + 1)]

Guesses = dict[int, float]  # token -> prob


def follow(context: int, token: int) -> int:
    """A context is its last tokens packed into one integer; `context & MASKS[n]` is the last n."""
    return (context << _BITS | token + 1) & MASKS[LONGEST]


def draft_probs(top_logits: Tensor) -> Tensor:
    """Probabilities of being the next token. Sharper than the model's own, as decoding usually is."""
    return (top_logits.float() / 0.6).softmax(-1)


@dataclass(frozen=True)
class NgramTable:
    rows: dict[int, int]  # context -> row of the arrays
    ids: np.ndarray
    probs: np.ndarray  # out of 255
    counts: np.ndarray
    stand_ins: np.ndarray  # for each token, the most similar one that the samples hold
    common: Guesses
    _decoded: dict[int, tuple[Guesses, float]] = field(default_factory=dict)

    def lookup(self, key: int) -> tuple[Guesses, float] | None:
        """A context's guesses, and a weight that grows with how often the samples held it."""
        if key not in self._decoded and (row := self.rows.get(key)) is not None:
            pairs = zip(self.ids[row].tolist(), self.probs[row].tolist(), strict=True)
            guesses = {token: prob / 255 for token, prob in pairs if prob}
            self._decoded[key] = guesses, min(int(self.counts[row]), 16) ** 0.5
        return self._decoded.get(key)

    @staticmethod
    def unpack(data: bytes) -> "NgramTable":
        arrays = np.load(io.BytesIO(data))
        rows = {key: row for row, key in enumerate(arrays["contexts"].tolist())}
        common = dict(zip(arrays["common_ids"].tolist(), arrays["common_chances"].tolist(), strict=True))
        return NgramTable(rows, arrays["ids"], arrays["chances"], arrays["counts"], arrays["stand_ins"], common)


def most_bytes(tokens: int, vocab_size: int) -> int:
    """A bound on the packed size, for a table built from that many tokens."""
    return 4000 + 56 * tokens + 2 * vocab_size


def pack_ngram_table(tokens: Tensor, top_ids: Tensor, top_logits: Tensor, embedding: Tensor) -> bytes:
    """Average the model's WIDTH best predictions after each token of [sequences, length] by context."""
    totals: dict[int, Counter[int]] = defaultdict(Counter)
    for sequence in zip(tokens.tolist(), top_ids.tolist(), draft_probs(top_logits).tolist(), strict=True):
        context = 0
        for token, ids, probs in zip(*sequence, strict=True):
            context = follow(context, token)
            for key in {context & MASKS[n] for n in (0, *ORDERS)}:
                totals[key].update(dict(zip(ids, probs, strict=True)))
    anywhere = totals.pop(0)
    common = np.array(anywhere.most_common(32))
    counts = np.array([total.total() for total in totals.values()])
    best = np.array([(total.most_common(WIDTH) + [(0, 0)] * WIDTH)[:WIDTH] for total in totals.values()])
    probs = (best[..., 1] / counts[:, None] * 255).round()

    seen, mean = tokens.unique(), embedding[::16].float().mean(0)
    known = torch.nn.functional.normalize(embedding[seen].float() - mean)
    nearest = torch.cat([((block.float() - mean) @ known.T).argmax(1) for block in embedding.split(2048)])

    file = io.BytesIO()
    np.savez_compressed(
        file,
        contexts=np.array(list(totals), np.int64),
        ids=(best[..., 0] * (probs > 0)).astype(np.int32),
        chances=probs.astype(np.uint8),
        counts=counts.round().clip(1, 255).astype(np.uint8),
        stand_ins=seen[nearest].numpy().astype(np.int32),
        common_ids=common[:, 0].astype(np.int32),
        common_chances=(common[:, 1] / anywhere.total()).astype(np.float32),
    )
    return file.getvalue()
