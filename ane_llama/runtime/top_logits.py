"""The best few logits of every row of a step, without joining or widening the vocabulary's parts."""

from collections.abc import Sequence

import torch
from torch import Tensor

_RUN = 128


def _best_runs(runs: Sequence[Tensor], count: int) -> Tensor:
    if runs[0].dtype == torch.float16:
        # Positive fp16 values order as their bits do, and integers are scanned five times faster.
        peaks, best = torch.cat([run.view(torch.int16).amax(2) for run in runs], 1).topk(count)
        if peaks.min() >= 0:
            return best
    return torch.cat([run.amax(2) for run in runs], 1).float().topk(count).indices


def top_logits(parts: Sequence[Tensor], count: int) -> tuple[Tensor, Tensor]:
    """Each row's `count` largest logits, and their ids."""
    rows, size = len(parts[0]), sum(part.shape[1] for part in parts)
    if any(part.shape[1] % _RUN for part in parts[:-1]) or size < _RUN * count:
        values, ids = torch.cat(list(parts), 1).float().topk(min(count, size))
        return values, ids
    if spare := -size % _RUN:
        parts = [*parts[:-1], torch.nn.functional.pad(parts[-1], (0, spare), value=-torch.inf)]
    # The best ids lie in the runs with the best maxima, and a maximum is far cheaper than a top-k.
    runs = [part.view(rows, -1, _RUN) for part in parts]
    best = _best_runs(runs, count)
    picked, start = torch.empty(rows, count, _RUN, dtype=parts[0].dtype).numpy(), 0
    for run in runs:
        local = best.numpy() - start
        row, rank = ((local >= 0) & (local < run.shape[1])).nonzero()
        picked[row, rank] = run.numpy()[row, local[row, rank]]
        start += run.shape[1]
    values, places = torch.from_numpy(picked).flatten(1).float().topk(count)
    return values, best.gather(1, places // _RUN) * _RUN + places % _RUN
