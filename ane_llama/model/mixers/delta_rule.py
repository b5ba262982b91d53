"""The gated delta rule. Each head keeps a matrix S from keys to values, and for each token:

    S = exp(log_decay) S
    update = beta (v - k S)
    S = S + outer(k, update)
    output = q S

Tensors are [batch, heads, tokens, width], and `beta` and `log_decay` have a width of 1.
"""

import torch
from torch import Tensor, nn

from ane_llama.model.devices import linear_algebra

_CHUNK = 64
_FORGOTTEN = -24.0  # a log decay that leaves nothing. A step's sum of them must fit fp16.


def next_output(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor
) -> Tensor:
    """For one token, as stated above. The state moves on."""
    state *= log_decay.exp()
    state += k.mT * (beta * (v - k @ state))
    return q @ state


def _solve(lower: Tensor, right: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(lower, right, upper=False, unitriangular=True)


def outputs(q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor) -> Tensor:
    """For whole sequences. Within a chunk, the updates solve one triangular system."""
    state = q.new_zeros(*q.shape[:2], k.shape[-1], v.shape[-1])
    chunks = [rows.split(_CHUNK, 2) for rows in (q, k, v, beta, log_decay.clamp(min=_FORGOTTEN))]
    results = []
    for q, k, v, beta, log_decay in zip(*chunks, strict=True):
        since_start = log_decay.cumsum(2).exp()
        each_column = log_decay.expand(-1, -1, -1, q.shape[2])
        between = each_column.tril(-1).cumsum(2).exp().tril()  # the decay from column to row
        missed = v - since_start * (k @ state)
        updates = linear_algebra(_solve, beta * between * (k @ k.mT), beta * missed)
        results.append(since_start * (q @ state) + (between * (q @ k.mT)) @ updates)
        state = since_start[:, :, -1:] * state + (k.mT * between[:, :, -1:]) @ updates
    return torch.cat(results, 2)


def doublings(rows: int) -> int:
    return (rows - 1).bit_length()


class StaticDeltaRule(nn.Module):
    """One chunk, with the matrix of ancestors in place of the causal triangle."""

    identity: Tensor
    ones: Tensor

    def __init__(self, rows: int, dtype: torch.dtype):
        super().__init__()
        self.register_buffer("identity", torch.eye(rows, dtype=dtype))
        self.register_buffer("ones", torch.ones(1, rows, dtype=dtype))
        self.corner_names = [f"corners_{level}" for level in range(doublings(rows))]
        for level, name in enumerate(self.corner_names):
            block = torch.arange(rows) >> level
            is_corner = (block[:, None] == block + 1) & (block % 2 == 0)
            self.register_buffer(name, is_corner.to(dtype))

    def _solved(self, lower: Tensor, right: Tensor) -> Tensor:
        """Of (identity + lower) x = right, by inverting diagonal blocks of twice the size in turn.

        A product of powers needs no more ops, but overflows fp16 when keys are nearly equal.
        """
        if not self.corner_names:  # one row, so `lower` is 0; a backend must see its inputs used
            return right - lower * right
        first, *others = (lower * self.get_buffer(name) for name in self.corner_names)
        inverse = self.identity - first
        for corners in others:
            inverse = inverse - inverse @ (corners @ inverse)
        return inverse @ right

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        beta: Tensor,
        log_decay: Tensor,
        state: Tensor,
        ancestors: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """The outputs and the updates. `log_decay` is [1, heads, 1, rows].

        `ancestors` is [1, rows, rows], and 1 where the column is above the row in the tree.
        """
        _, heads, rows, _ = q.shape
        lineage = ancestors + self.identity
        # Each span is summed by itself: a difference of two running sums would lose its digits.
        own = (log_decay.clamp(min=_FORGOTTEN) * lineage).reshape(1, heads * rows, rows)
        between = (own @ ancestors).exp().reshape(1, heads, rows, rows)
        since_start = nn.functional.linear(own, self.ones).exp().reshape(1, heads, rows, 1)

        both = torch.cat([q, k], 2)
        q_recalled, k_recalled = (both @ state).split(rows, 2)
        q_scores, k_scores = (both @ k.permute(0, 1, 3, 2)).split(rows, 2)
        missed = v - k_recalled * since_start
        updates = self._solved(k_scores * between * ancestors * beta, missed * beta)
        return q_recalled * since_start + (q_scores * between * lineage) @ updates, updates
