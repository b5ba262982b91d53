"""The drafter's warm start: what the model tends to write after one, two or three tokens.

The exporter builds it from the model's own samples. A weights folder holds it as an .npz, and a
.pte as plain tables, with the scorer.
"""

import io
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ane_llama.pte.draft_scorer import TABLE_LENGTHS, Scorer, fitted_scorer
from ane_llama.pte.tables import is_tables, pack_tables, unpack_tables

WIDTH = 8  # successors kept per context
TOKEN_BITS = 20  # of each token, plus 1, in a context's key; the latest is lowest
STRENGTH_BITS = 8
FULL_STRENGTH = (1 << STRENGTH_BITS) - 1

_STORED = ("contexts", "proposals", "stand_ins", "common")
_DRAFT_TEMPERATURE = 0.6
_COMMON_WIDTH = 32
_CERTAIN = 255  # a stored chance of 1
_ROW_BYTES = 28  # compressed, erring high
_STORED_ROW_BYTES = 8 + 4 * WIDTH  # in a .pte
_FIXED_BYTES = 5600  # the arrays' headers, the common tokens and the scorer
_SHARE_OF_WEIGHTS = 0.028
_ALWAYS_ALLOWED_BYTES = 10**6


def draft_probs(top_logits: Tensor) -> Tensor:
    """Probabilities of being the next token: sharper than the model's, as decoding usually is."""
    return (top_logits.float() / _DRAFT_TEMPERATURE).softmax(-1)


def as_proposals(ids: np.ndarray, probs: np.ndarray) -> np.ndarray:
    """Each an id above 8 bits of strength, or 0 for none.

    The strength is the probability's fourth root, so that agreement between sources counts for
    more than confidence.
    """
    strengths = (np.sqrt(np.sqrt(probs)) * FULL_STRENGTH).astype(np.uint32)
    return np.where(strengths > 0, ids.astype(np.uint32) << STRENGTH_BITS | strengths, 0)


@dataclass(frozen=True)
class NgramTable:
    contexts: np.ndarray  # sorted keys
    proposals: np.ndarray  # [contexts, WIDTH]
    stand_ins: np.ndarray  # for each token, the most similar one that the samples hold
    common: np.ndarray  # [WIDTH] proposals, for any context
    scorer: Scorer

    @staticmethod
    def unpack(data: bytes) -> "NgramTable":
        if not is_tables(data):  # a weights folder's, or that of a file before format 4
            return _from_arrays(_read_arrays(data))
        _, arrays = unpack_tables(data)
        stored = {name: arrays[name] for name in _STORED}
        return NgramTable(**stored, scorer=Scorer.from_arrays(arrays))

    def pack(self) -> bytes:
        arrays = {name: getattr(self, name) for name in _STORED}
        return pack_tables({}, arrays | self.scorer.arrays())


def with_scorer(packed_table: bytes | None) -> bytes:
    """What a .pte stores: the table, or an empty one, and the fitted scorer."""
    return _from_arrays(_read_arrays(packed_table) if packed_table else _empty_arrays()).pack()


def _from_arrays(arrays: dict[str, np.ndarray]) -> NgramTable:
    order = arrays["contexts"].argsort()
    proposals = as_proposals(arrays["ids"], arrays["chances"] / np.float32(_CERTAIN))
    common = as_proposals(arrays["common_ids"], arrays["common_chances"])
    return NgramTable(
        contexts=arrays["contexts"][order],
        proposals=proposals[order],
        stand_ins=arrays["stand_ins"],
        common=common[:WIDTH],
        scorer=fitted_scorer(),
    )


def _empty_arrays() -> dict[str, np.ndarray]:
    return {
        "contexts": np.zeros(0, np.int64),
        "ids": np.zeros((0, WIDTH), np.int32),
        "chances": np.zeros((0, WIDTH), np.uint8),
        "counts": np.zeros(0, np.uint8),
        "stand_ins": np.zeros(0, np.int32),
        "common_ids": np.zeros(_COMMON_WIDTH, np.int32),
        "common_chances": np.zeros(_COMMON_WIDTH, np.float32),
    }


def _read_arrays(data: bytes) -> dict[str, np.ndarray]:
    return dict(np.load(io.BytesIO(data)))


def _write_arrays(arrays: dict[str, Any]) -> bytes:
    file = io.BytesIO()
    np.savez_compressed(file, **arrays)
    return file.getvalue()


def most_rows(weight_bytes: int) -> int:
    """The table stays within 4% of all but a tiny file."""
    return max(int(_SHARE_OF_WEIGHTS * weight_bytes), _ALWAYS_ALLOWED_BYTES) // _ROW_BYTES


def most_bytes(tokens: int, vocab_size: int, rows: int) -> int:
    """A bound on its size in a .pte, for a table built from that many tokens."""
    contexts = min(tokens, vocab_size) + (len(TABLE_LENGTHS) - 1) * tokens
    return _FIXED_BYTES + _STORED_ROW_BYTES * min(contexts, rows) + 4 * vocab_size


class _Rows(NamedTuple):
    contexts: np.ndarray
    ids: np.ndarray  # each context's likeliest successors
    probs: np.ndarray  # their mean probabilities
    counts: np.ndarray  # how often each context was seen


def pack_ngram_table(
    tokens: Tensor, top_ids: Tensor, top_logits: Tensor, embedding: Tensor, rows: int
) -> bytes:
    """Average by context the model's best predictions after each of [sequences, length] tokens."""
    ids = top_ids.numpy()
    probs = draft_probs(top_logits).numpy()
    table = _most_frequent(_rows_by_length(tokens.numpy(), ids, probs), rows)
    common = average_by_context(np.zeros(tokens.shape, np.int64), ids, probs, _COMMON_WIDTH)
    chances = (table.probs * _CERTAIN).round().astype(np.uint8)
    arrays = {
        "contexts": table.contexts,
        "ids": np.where(chances > 0, table.ids, 0),
        "chances": chances,
        "counts": table.counts.clip(1, 255).astype(np.uint8),
        "stand_ins": _stand_ins(tokens.unique(), embedding),
        "common_ids": common.ids[0],
        "common_chances": common.probs[0],
    }
    return _write_arrays(arrays)


def _rows_by_length(tokens: np.ndarray, ids: np.ndarray, probs: np.ndarray) -> list[_Rows]:
    """For contexts of one token, then two, then three."""
    found = []
    keys = np.zeros_like(tokens)
    length = tokens.shape[1]
    for back in range(max(TABLE_LENGTHS)):
        keys[:, back:] |= (tokens[:, : length - back] + 1) << (TOKEN_BITS * back)
        found.append(average_by_context(keys[:, back:], ids[:, back:], probs[:, back:], WIDTH))
    return found


def average_by_context(keys: np.ndarray, ids: np.ndarray, probs: np.ndarray, width: int) -> _Rows:
    """`ids` and `probs` hold a list of predictions for each of `keys`."""
    contexts, row_of_key, counts = np.unique(keys.ravel(), return_inverse=True, return_counts=True)

    # One integer for each pair of a row and a successor.
    all_pairs = row_of_key[:, None] << 32 | ids.reshape(-1, ids.shape[-1])
    pairs, pair_of_prediction = np.unique(all_pairs.ravel(), return_inverse=True)
    rows, successors = np.divmod(pairs, 1 << 32)
    means = np.bincount(pair_of_prediction, probs.ravel()) / counts[rows]

    order = np.lexsort((-means, rows))
    rows, successors, means = rows[order], successors[order], means[order]
    ranks = np.arange(len(rows)) - rows.searchsorted(rows)
    kept = ranks < width
    best_ids = np.zeros((len(contexts), width), np.int32)
    best_ids[rows[kept], ranks[kept]] = successors[kept]
    best_probs = np.zeros((len(contexts), width), np.float32)
    best_probs[rows[kept], ranks[kept]] = means[kept]
    return _Rows(contexts, best_ids, best_probs, counts)


def _most_frequent(parts: list[_Rows], count: int) -> _Rows:
    """Of equally frequent contexts, those of earlier parts stay."""
    joined = _Rows(*(np.concatenate(columns) for columns in zip(*parts, strict=True)))
    kept = np.sort((-joined.counts).argsort(stable=True)[:count])
    return _Rows(*(column[kept] for column in joined))


def _stand_ins(seen: Tensor, embedding: Tensor) -> np.ndarray:
    """For each token, the one of `seen` whose centred embedding points most nearly its way."""
    mean = embedding[::16].float().mean(0)
    directions = torch.nn.functional.normalize(embedding[seen].float() - mean)
    nearest = [((block.float() - mean) @ directions.T).argmax(1) for block in embedding.split(2048)]
    return seen[torch.cat(nearest)].numpy().astype(np.int32)
