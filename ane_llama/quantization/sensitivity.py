"""Which errors matter: one backward pass over a few samples, a layer at a time.

With labels drawn from the model itself, the gradient's second moment is the Hessian of the KL.
It runs on the unrotated model: turning a few gradients is cheaper than turning every weight.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ane_llama.checkpoints import LINEARS
from ane_llama.model.devices import moved
from ane_llama.model.weights import BLOCK_ROWS, Matrix, read_head
from ane_llama.progress import track
from ane_llama.quantization.gptq import HessianFactor
from ane_llama.quantization.samples import draw
from ane_llama.quantization.transforms import TURNED_OUTPUTS, FloatWeights, Rotation, is_whitened

FIRST_TOKEN_FLOOR = 0.05
OUTPUT_DAMPING = 0.3
_CHUNK_TOKENS = 512
_KINDS, _TENSORS = ("costs", "first_token"), ("token_shares", "head_spread", "embedding_gradient")
_SHARED_INPUTS = (
    ("q", "k"),
    ("v",),
    ("o",),
    ("gate", "up"),
    ("down",),
)  # V weighs the first token its own way


@dataclass(frozen=True)
class Sensitivity:
    costs: dict[
        str, float
    ]  # by matrix or block of the head: the KL of rounding it, up to one constant
    first_token: dict[
        str, float
    ]  # by matrix: what a sequence's first token counts for, against any other
    token_shares: Tensor  # each token's mean probability
    head_spread: Tensor  # the second moment of the head's centred rows, unrotated, the likely ones counting more
    embedding_gradient: (
        Tensor  # the second moment of the gradient there, padded for how few the samples are
    )

    def to_tensors(self) -> dict[str, Tensor]:
        numbers = {
            f"{kind}/{name}": x for kind in _KINDS for name, x in getattr(self, kind).items()
        }
        tensors = {name: getattr(self, name) for name in _TENSORS}
        return tensors | {key: torch.tensor(x, dtype=torch.float64) for key, x in numbers.items()}

    @staticmethod
    def from_tensors(tensors: Mapping[str, Tensor]) -> "Sensitivity":
        costs, first_token = (
            {key.partition("/")[2]: x.item() for key, x in tensors.items() if key.startswith(kind)}
            for kind in _KINDS
        )
        return Sensitivity(costs, first_token, *(tensors[name] for name in _TENSORS))


def token_weights(stream: Tensor) -> Tensor:
    """What an error added to the residual stream counts for, [sequences, length, 1].

    All that follows reads the stream through a norm. So on a token with a massive activation, as attention's sink has,
    an error counts for as much less as the stream is longer. Unweighted, such tokens drown out all the others.
    """
    lengths = torch.linalg.vector_norm(stream, dim=-1, keepdim=True).clamp(min=1e-30)
    return (lengths.median() / lengths).clamp(max=1)


def head_centre(blocks: Iterable[Matrix], shares: Tensor) -> Tensor:
    """What the likely rows have in common. Softmax ignores it, so it need not be stored."""
    return torch.stack(
        [s @ block.values for s, block in zip(shares.split(BLOCK_ROWS), blocks, strict=True)]
    ).sum(0)


@torch.no_grad()
def measure_sensitivity(
    floats: FloatWeights,
    tokens: Tensor,
    seed: int,
    keep: Callable[[int, dict[str, Tensor]], object],
) -> Sensitivity:
    """`keep` is given each layer's second moments of the gradient at its linears' outputs, where they are of use."""
    config, rotation, plain = (
        floats.checkpoint.config,
        floats.rotation,
        replace(floats, rotation=None),
    )
    assert rotation
    states = [
        list((embedded := plain.embed(tokens)).split(max(_CHUNK_TOKENS // tokens.shape[1], 1)))
    ]
    for index in range(config.n_layers):
        layer = plain.layer(index)
        states.append([plain.reference.layer(layer, x) for x in states[-1]])
    gradients, found = _through_head(
        plain, rotation, states.pop(), torch.Generator().manual_seed(seed)
    )
    for index in track(reversed(range(config.n_layers)), "Weighing", config.n_layers):
        gradients, moments = _through_layer(plain, rotation, index, states.pop(), gradients, found)
        keep(index, moments)

    rows = rotation.rotate(torch.cat(gradients).flatten(0, 1))
    found.costs["embedding"] = _unabsorbed(
        rows * embedded.square().mean(2).view(-1, 1).sqrt()
    ) * len(rows)
    rows /= rows.norm(dim=1, keepdim=True).sqrt().clamp(min=1e-15)  # or a few tokens would decide
    moment = rows.T @ rows
    moment.diagonal().add_(moment.diagonal().median() * 0.5 * (config.dim / len(rows)) ** 0.5)
    return replace(found, embedding_gradient=moment)


def _unabsorbed(inputs: Tensor) -> float:
    """Of these inputs' mean squared length, what GPTQ cannot pass on: each channel's part that no later one predicts.

    With few samples any channel seems predictable. So channels are taken in sets of a third as many as there are
    samples, and each sum of squares is divided by its degrees of freedom.
    """
    (count, width), total = inputs.shape, 0.0
    for start in range(sets := min(-(-3 * width // count), width)):
        part = inputs[:, start::sets]
        freedom = count - torch.arange(part.shape[1], device=part.device).flip(0)
        total += (HessianFactor.damped(part.T @ part, 0.01).costs / freedom).sum().item()
    return total


def _through_head(
    floats: FloatWeights, rotation: Rotation, states: list[Tensor], generator: torch.Generator
) -> tuple[list[Tensor], Sensitivity]:
    reference, head = floats.reference, moved(read_head(floats.checkpoint), floats.device)
    assert head.gain is not None
    gradients, (shares, doubts) = (
        [],
        torch.zeros(2, reference.config.vocab_size, device=floats.device),
    )
    for x in states:
        logits = reference.logits(head, x)
        probs = logits.softmax(-1)
        shares += probs.sum((0, 1))
        doubts += (probs * (1 - probs)).sum((0, 1))
        # Cross-entropy's gradient: the probabilities, less 1 at the label.
        probs.scatter_add_(2, draw(logits, generator)[..., None], -torch.ones_like(x[..., :1]))
        gradient = torch.zeros_like(x)
        for part, block in zip(probs.split(BLOCK_ROWS, -1), head.blocks, strict=True):
            gradient += part @ block.dense()
        with torch.enable_grad():
            gradients.append(
                torch.autograd.grad(reference.norm(x.requires_grad_(), head.gain), x, gradient)[0]
            )

    shares = shares / shares.sum()
    centre, dim = head_centre(floats.head_blocks(), shares), len(head.gain)
    spread, stride, sizes = centre.new_zeros(dim, dim), max(len(shares) // (16 * dim), 1), []
    for block, share in zip(floats.head_blocks(), shares.split(BLOCK_ROWS), strict=True):
        sizes.append((rows := block.values - centre).square().mean(1))
        spread += (rows[::stride].T * (share[::stride].sqrt() + 1e-3)) @ rows[::stride]
    inputs = _unabsorbed(
        rotation.rotate(reference.norm(torch.cat(states), None)[:, 1:].flatten(0, 1))
    )
    if is_whitened(
        reference.config
    ):  # which leaves the geometric mean of the rows' variances for the arithmetic one
        variances = HessianFactor.damped(spread, 0.02)
        inputs *= (
            variances.costs.log().mean().exp() / spread.diagonal().mean().clamp(min=1e-20)
        ).item()
    rows_cost = (doubts * torch.cat(sizes)).split(BLOCK_ROWS)
    costs = {
        f"head.{number}": inputs * block.sum().item() for number, block in enumerate(rows_cost)
    }
    return gradients, Sensitivity(costs, {}, shares, spread, torch.empty(0))


def _through_layer(
    floats: FloatWeights,
    rotation: Rotation,
    index: int,
    states: list[Tensor],
    gradients: list[Tensor],
    found: Sensitivity,
) -> tuple[list[Tensor], dict[str, Tensor]]:
    layer, earlier, prefix = floats.layer(index).folded(), [], f"layers.{index}."
    inputs: dict[str, list[Tensor]] = defaultdict(list)
    outputs: dict[str, list[Tensor]] = defaultdict(list)
    for x, gradient in zip(states, gradients, strict=True):
        seen: dict[str, Tensor] = {}
        with torch.enable_grad():
            y = floats.reference.layer(layer, x.requires_grad_(), watch=seen.__setitem__)
        at_input, *at_linears = torch.autograd.grad(
            y, [x, *(seen[name] for name in LINEARS)], gradient
        )
        earlier.append(at_input)
        weights = {
            "o": token_weights(x + seen["o"]),
            "down": token_weights(y),
        }  # as calibration weighs them
        for name, at_linear in zip(LINEARS, at_linears, strict=True):
            own = seen[f"{name}.in"].detach()
            inputs[name].append(own * weights[name] if name in weights else own)
            outputs[name].append(at_linear / weights[name] if name in weights else at_linear)

    moments: dict[str, Tensor] = {}
    for names in _SHARED_INPUTS:
        for name in names:
            at_linear = torch.cat(outputs.pop(name))
            by_position = at_linear.square().sum((0, 2))
            found.first_token[prefix + name] = (
                by_position[0] / by_position[1:].mean().clamp(min=1e-30)
            ).item()
            later = rotation.outputs(name, at_linear[:, 1:].flatten(0, 1))
            sizes, energy = getattr(layer, name).values.square().mean(1), later.square().sum(0)
            sizes = (
                sizes.mean().expand_as(sizes) if name in TURNED_OUTPUTS else sizes
            )  # turned, rows are alike
            # The hidden units' gradients are nearly independent, and too few samples would mislead.
            if name not in ("gate", "up") and len(later) >= 2 * later.shape[1]:
                moments[name] = later.T @ later
                between = HessianFactor.damped(moments[name], OUTPUT_DAMPING)
                energy = energy.minimum(between.costs[between.order.argsort()])
            found.costs[prefix + name] = (energy @ sizes).item()
        rows = torch.cat(inputs.pop(names[0]))
        rows[:, 0] *= (
            max(FIRST_TOKEN_FLOOR, *(found.first_token[prefix + name] for name in names)) ** 0.5
        )
        unabsorbed = _unabsorbed(rotation.inputs(names[0], rows.flatten(0, 1)))
        for name in names:
            found.costs[prefix + name] *= unabsorbed
    return earlier, moments
