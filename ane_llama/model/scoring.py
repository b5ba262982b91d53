"""Comparing a model's predictions with a text and with another model's."""

import math
from dataclasses import dataclass

from torch import Tensor

_CLEAR_LEAD = 1 / 128  # of the largest logit: far more than fp16's rounding


@dataclass
class Score:
    """Running totals, so that no logits are kept."""

    tokens: int = 0
    _loss: float = 0.0
    _kl: float = 0.0
    _agreed: int = 0
    _upsets: int = 0

    def add(
        self, logits: Tensor, *, targets: Tensor | None = None, reference: Tensor | None = None
    ) -> "Score":
        ours = logits.log_softmax(-1)
        self.tokens += len(logits)
        if targets is not None:
            self._loss -= ours.gather(1, targets[:, None]).sum().item()
        if reference is not None:
            theirs = reference.log_softmax(-1)
            self._kl += (theirs.exp() * (theirs - ours)).sum().item()
            self._agreed += int((logits.argmax(1) == reference.argmax(1)).sum())
            chosen = reference.gather(1, logits.argmax(1, keepdim=True))[:, 0]
            lost_lead = reference.amax(1) - chosen
            self._upsets += int((lost_lead > _CLEAR_LEAD * reference.abs().amax(1)).sum())
        return self

    @property
    def loss(self) -> float:
        return self._loss / self.tokens

    @property
    def perplexity(self) -> float:
        return math.exp(min(self.loss, 700))

    @property
    def kl(self) -> float:
        """KL(reference || ours), in nats per token."""
        return max(self._kl / self.tokens, 0.0)

    @property
    def top1(self) -> float:
        return self._agreed / self.tokens

    @property
    def upsets(self) -> float:
        """The share of tokens whose top-1 lost a clear lead."""
        return self._upsets / self.tokens
