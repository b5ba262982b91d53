"""Comparing a model's predictions with a text and with another model's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ane_llama.checkpoints import Checkpoint
from ane_llama.model.reference import reference_logits
from ane_llama.model.weights import Weights, read_weights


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
            best, chosen = (
                reference.amax(1),
                reference.gather(1, logits.argmax(1, keepdim=True))[:, 0],
            )
            self._upsets += int((best - chosen > reference.abs().amax(1) / 128).sum())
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
        """The share of tokens whose favourite lost a lead that is far more than fp16's rounding of a logit."""
        return self._upsets / self.tokens


def text_loss(weights: Weights, ids: Sequence[int]) -> float:
    return Score().add(reference_logits(weights, ids[:-1]), targets=torch.tensor(ids[1:])).loss


def wrong_qk_order(checkpoint: Checkpoint, ids: Sequence[int]) -> str | None:
    """Advice, if the model reads a text clearly better with its Q and K rows in the other order."""
    if checkpoint.qk_layout_fix is None:
        return None
    ours, other = (
        text_loss(read_weights(c), ids) for c in (checkpoint, checkpoint.other_qk_layout())
    )
    # An untrained model is no better than chance in either order.
    if other > ours - 0.3 or other > 0.75 * math.log(checkpoint.config.vocab_size):
        return None
    return (
        f"the checkpoint's Q and K rows seem to be in the other order: perplexity on a test passage is "
        f"{math.exp(ours):.1f} as read, and {math.exp(other):.1f} in the other order. "
        f"Set {checkpoint.qk_layout_fix} in params.json and export again."
    )
