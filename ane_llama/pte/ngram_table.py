"""The drafter's warm start: what the model tends to write after one, two or three tokens.

The exporter builds it from the model's own samples, and the .pte carries it as an .npz.
"""

import io
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

WIDTH = 8  # successors kept per context
ORDERS = (3, 2, 1)
BITS = 20  # of each token, plus 1, in a context's key; the latest is lowest
_COMMON = 32
_ROW_BYTES = 28  # compressed, erring high


def draft_probs(top_logits: Tensor) -> Tensor:
    """Probabilities of being the next token. Sharper than the model's own, as decoding usually is."""
    return (top_logits.float() / 0.6).softmax(-1)


def packed(ids: np.ndarray, probs: np.ndarray) -> np.ndarray:
    """Guesses: each an id above 8 bits of strength, or 0 for none.

    The strength is the probability's fourth root, so that agreement between sources counts for more than confidence.
    """
    strengths = (np.sqrt(np.sqrt(probs)) * 255).astype(np.uint32)
    return (ids.astype(np.uint32) << 8 | strengths) * (strengths > 0)


@dataclass(frozen=True)
class NgramTable:
    contexts: np.ndarray  # sorted
    guesses: np.ndarray
    stand_ins: np.ndarray  # for each token, the most similar one that the samples hold
    common: np.ndarray  # one row of guesses, for any context

    @staticmethod
    def unpack(data: bytes) -> "NgramTable":
        arrays = dict(np.load(io.BytesIO(data)))
        order = arrays["contexts"].argsort()
        guesses = packed(arrays["ids"], arrays["chances"] / np.float32(255))[order]
        common = packed(arrays["common_ids"], arrays["common_chances"])[None, :WIDTH]
        widened = (np.pad(rows, ((0, 0), (0, WIDTH - rows.shape[1]))) for rows in (guesses, common))
        return NgramTable(
            arrays["contexts"][order], next(widened), arrays["stand_ins"], next(widened)
        )


def most_rows(weight_bytes: int) -> int:
    """The table stays under 3% of all but a tiny file."""
    return max(int(0.028 * weight_bytes), 10**6) // _ROW_BYTES


def most_bytes(tokens: int, vocab_size: int, rows: int) -> int:
    """A bound on the packed size, for a table built from that many tokens."""
    return 4000 + _ROW_BYTES * min(2 * tokens, rows) + 2 * vocab_size


def _best_by_context(
    keys: np.ndarray, ids: np.ndarray, probs: np.ndarray, width: int = WIDTH
) -> list[np.ndarray]:
    """The contexts, and for each its likeliest successors, their mean probabilities, and its count."""
    contexts, rows, counts = np.unique(keys, return_inverse=True, return_counts=True)
    pairs, places = np.unique(rows[:, None] << 32 | ids, return_inverse=True)
    means = np.bincount(places.ravel(), probs.ravel()) / counts[pairs >> 32]
    order = np.lexsort((-means, pairs >> 32))
    rows, pairs, means = pairs[order] >> 32, pairs[order], means[order]
    ranks = np.arange(len(rows)) - rows.searchsorted(rows)
    best_ids, best_probs = (
        np.zeros((len(contexts), width), np.int32),
        np.zeros((len(contexts), width), np.float32),
    )
    kept = ranks < width
    best_ids[rows[kept], ranks[kept]], best_probs[rows[kept], ranks[kept]] = (
        pairs[kept] & 0xFFFFFFFF,
        means[kept],
    )
    return [contexts, best_ids, best_probs, counts]


def pack_ngram_table(
    tokens: Tensor, top_ids: Tensor, top_logits: Tensor, embedding: Tensor, rows: int
) -> bytes:
    """Average the model's WIDTH best predictions after each token of [sequences, length] by context."""
    ids, probs, padded = top_ids.numpy(), draft_probs(top_logits).numpy(), tokens.numpy() + 1
    parts, keys = [], np.zeros_like(padded)
    for back in range(max(ORDERS)):
        keys[:, back:] |= padded[:, : padded.shape[1] - back] << BITS * back
        own_ids, own_probs = (array[:, back:].reshape(-1, array.shape[2]) for array in (ids, probs))
        parts.append(_best_by_context(keys[:, back:].ravel(), own_ids, own_probs))
    columns = list(map(np.concatenate, zip(*parts, strict=True)))
    frequent = np.sort(
        (-columns[-1]).argsort(stable=True)[:rows]
    )  # the shorter of equally frequent contexts
    contexts, best_ids, best_probs, counts = (column[frequent] for column in columns)
    chances = (best_probs * 255).round().astype(np.uint8)
    flat_ids, flat_probs = (array.reshape(-1, array.shape[2]) for array in (ids, probs))
    _, common_ids, common_probs, _ = _best_by_context(
        np.zeros(len(flat_ids), int), flat_ids, flat_probs, _COMMON
    )

    seen, mean = tokens.unique(), embedding[::16].float().mean(0)
    known = torch.nn.functional.normalize(embedding[seen].float() - mean)
    nearest = torch.cat(
        [((block.float() - mean) @ known.T).argmax(1) for block in embedding.split(2048)]
    )

    file = io.BytesIO()
    np.savez_compressed(
        file,
        contexts=contexts,
        ids=best_ids * (chances > 0),
        chances=chances,
        counts=counts.clip(1, 255).astype(np.uint8),
        stand_ins=seen[nearest].numpy().astype(np.int32),
        common_ids=common_ids[0],
        common_chances=common_probs[0],
    )
    return file.getvalue()
