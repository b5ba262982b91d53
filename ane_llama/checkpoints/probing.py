"""Settings that a file leaves open or gets wrong, found from how well the model reads a text.

With the wrong order of Q and K rows, or the wrong rope_theta, a model still exports, and may even
write fluently.
"""

import logging
import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ane_llama.checkpoints.checkpoint import Checkpoint
from ane_llama.checkpoints.reading import read_weights
from ane_llama.errors import AneLlamaError
from ane_llama.model.reference import reference_logits
from ane_llama.progress import track
from ane_llama.tokenizers.prose import PROSE
from ane_llama.tokenizers.text import PASSAGE

log = logging.getLogger(__name__)

USUAL_THETAS = (1e4, 1e5, 5e5, 1e6, 1e7)
# The order shows at once. Too low a theta shows only far into a text.
_ORDER_TOKENS, _THETA_TOKENS = 256, 1000
# A model that does not get its loss under this share of chance's has learnt nothing to go by.
_TRAINED = 0.75
# A loss is clearly lower by this many standard errors, and by at least this many nats.
_STANDARD_ERRORS = 2.5
_ORDER_MARGIN, _THETA_MARGIN, _COPYING_MARGIN = 0.3, 0.02, 0.3
_STATE_THETA = 'Add the model\'s "rope_theta" to its params.json or config.json.'


@dataclass(frozen=True)
class _Probe:
    ids: Sequence[int]
    first_scored: int = 1

    def losses(self, checkpoint: Checkpoint) -> Tensor:
        with torch.no_grad():
            logits = reference_logits(read_weights(checkpoint), self.ids[:-1])
        losses = torch.nn.functional.cross_entropy(
            logits, torch.tensor(self.ids[1:]), reduction="none"
        )
        return losses[self.first_scored - 1 :]


def _probe(checkpoint: Checkpoint, text: str, length: int) -> _Probe:
    """The text, or without a tokenizer random ids twice over, which most models learn to copy."""
    config = checkpoint.config
    length = min(length, config.reach or length)
    if checkpoint.tokenizer:
        return _Probe(checkpoint.tokenizer.encode_prompt(text)[:length])
    rng = random.Random(0)
    ids = [rng.randrange(config.vocab_size // 4) for _ in range(length // 2)]
    return _Probe(ids + ids, first_scored=len(ids) + 1)


def _is_trained(checkpoint: Checkpoint, *losses: Tensor) -> bool:
    chance = math.log(checkpoint.config.vocab_size)
    return any(each.mean() < _TRAINED * chance for each in losses)


def _clearly_lower(losses: Tensor, others: Tensor, margin: float) -> bool:
    gains = others - losses
    standard_error = gains.std().item() / len(gains) ** 0.5
    return gains.mean().item() > max(margin, _STANDARD_ERRORS * standard_error)


def _perplexity(losses: Tensor) -> str:
    return f"{losses.mean().exp().item():.1f}"


def _order_setting(checkpoint: Checkpoint) -> str:
    return '"use_hf_rope": false' if checkpoint.interleaved else '"use_hf_rope": true'


def _other_order_reads_better(checkpoint: Checkpoint) -> str | None:
    """The figures, if it clearly does."""
    probe = _probe(checkpoint, PASSAGE, _ORDER_TOKENS)
    ours, other = probe.losses(checkpoint), probe.losses(checkpoint.in_other_order())
    if not _is_trained(checkpoint, other) or not _clearly_lower(other, ours, _ORDER_MARGIN):
        return None
    return (
        f"perplexity on a test passage is {_perplexity(ours)} as read, and {_perplexity(other)} in "
        "the other order"
    )


def wrong_qk_order(checkpoint: Checkpoint) -> str | None:
    """A message, if the settings state an order that the weights contradict."""
    figures = checkpoint.order_from == "settings" and _other_order_reads_better(checkpoint)
    if not figures:
        return None
    return (
        f"the checkpoint's Q and K rows are in the other order than its settings say: {figures}. "
        f"Set {_order_setting(checkpoint.in_other_order())} in params.json."
    )


def _with_fault(checkpoint: Checkpoint, fault: str, force: bool) -> Checkpoint:
    if not force:
        raise AneLlamaError(fault)
    return replace(checkpoint, fault=fault)


def checked_order(checkpoint: Checkpoint, force: bool = False) -> Checkpoint:
    fault = wrong_qk_order(checkpoint)
    return _with_fault(checkpoint, fault, force) if fault else checkpoint


def resolved(checkpoint: Checkpoint, force: bool = False) -> Checkpoint:
    """Where the settings are silent, the format's default stands unless another choice beats it."""
    if checkpoint.order_from == "default":
        figures = _other_order_reads_better(checkpoint)
        if figures:
            checkpoint = checkpoint.in_other_order()
            setting = _order_setting(checkpoint)
            log.info("The settings omit the order of Q and K. Taking %s: %s.", setting, figures)
        checkpoint = replace(checkpoint, order_from="weights")
    if not checkpoint.rope.theta_stated:
        checkpoint = _with_best_theta(checkpoint, force)
    return checkpoint


def _with_best_theta(checkpoint: Checkpoint, force: bool) -> Checkpoint:
    probe, default = _probe(checkpoint, "\n\n".join(PROSE), _THETA_TOKENS), checkpoint.rope.theta
    thetas = list(dict.fromkeys((default, *USUAL_THETAS)))
    losses = {
        theta: probe.losses(checkpoint.with_theta(theta))
        for theta in track(thetas, "Trying RoPE", len(thetas))
    }
    best = min(thetas, key=lambda theta: losses[theta].mean().item())
    margin = _THETA_MARGIN if checkpoint.tokenizer else _COPYING_MARGIN
    is_trained = _is_trained(checkpoint, *losses.values())
    if not is_trained or not _clearly_lower(losses[best], losses[default], margin):
        return checkpoint

    figures = ", ".join(f"{_perplexity(losses[theta])} at {theta:.0f}" for theta in thetas)
    # Copying shows that a theta is too low, but not which one is right.
    if checkpoint.tokenizer and _is_clear_winner(best, losses):
        log.info("The settings omit rope_theta. Taking %.0f: perplexity is %s.", best, figures)
        return checkpoint.with_theta(best)
    fault = (
        f"the settings omit rope_theta, and the default of {default:.0f} is not the model's: "
        f"perplexity on a test passage is {figures}. {_STATE_THETA}"
    )
    return _with_fault(checkpoint, fault, force)


def _is_clear_winner(best: float, losses: Mapping[float, Tensor]) -> bool:
    """It must not lose at the start: past its trained length, any model gains by a higher theta."""
    start = slice(_ORDER_TOKENS)
    return all(
        _clearly_lower(losses[best], others, _THETA_MARGIN)
        and not _clearly_lower(others[start], losses[best][start], _THETA_MARGIN)
        for theta, others in losses.items()
        if theta != best
    )
