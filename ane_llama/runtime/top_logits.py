"""The largest logits of each row of a step, far quicker than a top-k over the vocabulary.

The best ids lie in the blocks with the best maxima, and a maximum is cheap. Floats that are not
negative order as their bits do, and integers are scanned five times faster than fp16.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_BLOCK = 128
_INTEGER_TYPES = {torch.float16: np.int16, torch.float32: np.int32}


def top_logits(parts: Sequence[Tensor], count: int) -> tuple[Tensor, Tensor]:
    """Each row's `count` largest logits and their ids. `parts` divide the vocabulary."""
    size = sum(part.shape[1] for part in parts)
    whole_blocks = all(part.shape[1] % _BLOCK == 0 for part in parts[:-1])
    if whole_blocks and size >= _BLOCK * count:
        found = _top_by_blocks(parts, count)
        if found is not None:
            return found
    logits, ids = torch.cat(list(parts), 1).float().topk(min(count, size))
    return logits, ids


def _top_by_blocks(parts: Sequence[Tensor], count: int) -> tuple[Tensor, Tensor] | None:
    """None where a negative logit could be among the largest."""
    blocks = [_as_blocks(part) for part in parts]
    maxima = np.concatenate([torch.from_numpy(part).amax(2).numpy() for part in blocks], 1)
    best_maxima, best_blocks = _largest(maxima, _floors(maxima, count), count)
    if best_maxima.min() < 0:
        return None
    bits, places = _largest(_gather(blocks, best_blocks), best_maxima[:, -1], count)
    ranks, offsets = np.divmod(places, _BLOCK)
    rows = np.arange(len(places))[:, None]
    ids = best_blocks[rows, ranks] * _BLOCK + offsets
    return torch.from_numpy(bits).view(parts[0].dtype).float(), torch.from_numpy(ids)


def _as_blocks(part: Tensor) -> np.ndarray:
    """[rows, blocks, _BLOCK], as integers."""
    rows, width = part.shape
    if width % _BLOCK:
        part = torch.nn.functional.pad(part, (0, -width % _BLOCK), value=-1)
    return part.numpy().view(_INTEGER_TYPES[part.dtype]).reshape(rows, -1, _BLOCK)


def _floors(values: np.ndarray, count: int) -> np.ndarray:
    """For each row, a value that at least `count` reach: the least of `count` groups' maxima."""
    rows, width = values.shape
    by_column = np.ascontiguousarray(values[:, : width - width % count].T)
    return by_column.reshape(-1, count, rows).max(0).min(0)


def _largest(values: np.ndarray, floors: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's largest values and their columns. Only those that reach its floor are sorted."""
    found = np.flatnonzero(values >= floors[:, None])
    candidates = values.ravel()[found]
    rows, columns = np.divmod(found, values.shape[1])
    order = ((rows << 32) - candidates).argsort()  # by row, and then the largest first
    row_starts = rows.searchsorted(np.arange(len(values)))
    best = order[row_starts[:, None] + np.arange(count)]
    return candidates[best], columns[best]


def _gather(parts: list[np.ndarray], wanted: np.ndarray) -> np.ndarray:
    """Each row's `wanted` blocks, side by side. Their numbers run on through the parts."""
    rows, count = wanted.shape
    numbers = wanted.ravel()
    gathered = np.empty((rows * count, _BLOCK), parts[0].dtype)
    start = 0
    for part in parts:
        end = start + part.shape[1]
        (here,) = ((numbers >= start) & (numbers < end)).nonzero()
        gathered[here] = part[here // count, numbers[here] - start]
        start = end
    return gathered.reshape(rows, -1)
