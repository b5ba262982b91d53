"""The largest logits of each row of a step."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_RUN = 128
_BITS = {torch.float16: torch.int16, torch.float32: torch.int32}


def _largest(bits: np.ndarray, floors: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's largest values and their places. At least `count` reach the row's floor, and few more."""
    found = np.flatnonzero(bits >= floors[:, None])
    values, (rows, places) = bits.ravel()[found], np.divmod(found, bits.shape[1])
    order = ((rows << 32) - values).argsort()
    best = order[rows.searchsorted(np.arange(len(bits)))[:, None] + np.arange(count)]
    return values[best], places[best]


def top_logits(parts: Sequence[Tensor], count: int) -> tuple[Tensor, Tensor]:
    """Each row's `count` largest logits and their ids, without joining or widening the vocabulary's parts."""
    rows, size, dtype = len(parts[0]), sum(part.shape[1] for part in parts), parts[0].dtype
    if not any(part.shape[1] % _RUN for part in parts[:-1]) and size >= _RUN * count:
        padded = (
            torch.nn.functional.pad(parts[-1], (0, -size % _RUN), value=-1)
            if size % _RUN
            else parts[-1]
        )
        # Positive floats order as their bits do, and integers are scanned five times faster than fp16.
        runs = [part.view(_BITS[dtype]).view(rows, -1, _RUN) for part in (*parts[:-1], padded)]
        # The best ids lie in the runs with the best maxima, and a maximum is far cheaper than a top-k.
        peaks = torch.cat([run.amax(2) for run in runs], 1).numpy()
        sets = np.ascontiguousarray(peaks[:, : peaks.shape[1] // count * count].T).reshape(
            -1, count, rows
        )
        peaks, best = _largest(peaks, sets.max(0).min(0), count)
        if peaks.min() >= 0:
            wanted, picked, start = best.ravel(), np.empty((rows * count, _RUN), peaks.dtype), 0
            for run in runs:
                (own,) = ((wanted >= start) & (wanted < start + run.shape[1])).nonzero()
                picked[own] = run.numpy()[own // count, wanted[own] - start]
                start += run.shape[1]
            bits, places = _largest(picked.reshape(rows, -1), peaks[:, -1], count)
            found = best[np.arange(rows)[:, None], places // _RUN] * _RUN + places % _RUN
            return torch.from_numpy(bits).view(dtype).float(), torch.from_numpy(found)
    values, ids = torch.cat(list(parts), 1).float().topk(min(count, size))
    return values, ids
