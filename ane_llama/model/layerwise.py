"""Running a checkpoint in float32 with one layer in memory at a time."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ane_llama.checkpoints import Checkpoint
from ane_llama.model.plain import Plain, embed
from ane_llama.model.scoring import Score
from ane_llama.model.weights import LINEARS, Matrix, read_head, read_layer


def final_states(checkpoint: Checkpoint, tokens: Tensor) -> Tensor:
    plain, x = Plain(checkpoint.config), embed(Matrix(checkpoint.read("embedding")), tokens)
    for index in range(checkpoint.config.n_layers):
        x = plain.layer(read_layer(checkpoint, index), x)
    return x


def float_logits(checkpoint: Checkpoint, ids: Sequence[int]) -> Tensor:
    states = final_states(checkpoint, torch.tensor([ids]))
    return Plain(checkpoint.config).logits(read_head(checkpoint), states)[0]


def text_loss(checkpoint: Checkpoint, ids: Sequence[int]) -> float:
    return Score().add(float_logits(checkpoint, ids[:-1]), targets=torch.tensor(ids[1:])).loss


def wrong_qk_order(checkpoint: Checkpoint, ids: Sequence[int]) -> str | None:
    """Advice, if the model reads a text clearly better with its Q and K rows in the other order."""
    if checkpoint.qk_layout_fix is None:
        return None
    ours, other = text_loss(checkpoint, ids), text_loss(checkpoint.other_qk_layout(), ids)
    # An untrained model is no better than chance in either order.
    if other > ours - 0.3 or other > 0.75 * math.log(checkpoint.config.vocab_size):
        return None
    return (
        f"the checkpoint's Q and K rows seem to be in the other order: perplexity on a test passage is "
        f"{math.exp(ours):.1f} as read, and {math.exp(other):.1f} in the other order. "
        f"Set {checkpoint.qk_layout_fix} in params.json and export again."
    )


def fingerprint(checkpoint: Checkpoint) -> tuple[float, ...]:
    """A number of size about 1 per matrix kind, which another format or dtype of the same weights keeps."""

    def project(name: str) -> float:
        blocks = checkpoint.read(name).split(2048)
        rows, columns = (
            torch.arange(n, dtype=torch.float64).square().sin().float() for n in (2048, blocks[0].shape[1])
        )
        total = sum((rows[: len(block)] @ block.float() @ columns).item() for block in blocks)
        size = math.hypot(*(block.float().norm().item() for block in blocks))
        return 2 * total / (size or 1)

    layers = range(checkpoint.config.n_layers)
    kinds = [sum(project(f"layers.{i}.{name}") for i in layers) / len(layers) ** 0.5 for name in LINEARS]
    return tuple(round(value, 4) for value in (project("embedding"), *kinds, project("head")))
