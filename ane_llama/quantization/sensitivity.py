"""Which errors matter: one backward pass over a few samples, a layer at a time.

With labels drawn from the model itself, the gradient's second moment is the Hessian of the KL.
It runs on the unrotated model: turning a few gradients is cheaper than turning every weight.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ane_llama.checkpoints import LINEARS
from ane_llama.model.devices import moved
from ane_llama.model.weights import BLOCK_ROWS, read_head
from ane_llama.progress import track
from ane_llama.quantization.samples import draw
from ane_llama.quantization.transforms import TURNED_OUTPUTS, FloatWeights, Rotation

_CHUNK_TOKENS = 512
_KINDS = ("costs", "first_token")


@dataclass(frozen=True)
class Sensitivity:
    # Each token's mean probability.
    token_shares: Tensor
    # By matrix or block of the head: the KL of rounding it, up to one constant.
    costs: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    # By matrix: what a sequence's first token counts for, against any other.
    first_token: dict[str, float] = field(default_factory=dict)

    def to_tensors(self) -> dict[str, Tensor]:
        numbers = {f"{kind}/{name}": x for kind in _KINDS for name, x in getattr(self, kind).items()}
        return {"token_shares": self.token_shares} | {
            k: torch.tensor(x, dtype=torch.float64) for k, x in numbers.items()
        }

    @staticmethod
    def from_tensors(tensors: Mapping[str, Tensor]) -> "Sensitivity":
        kinds = ({k.partition("/")[2]: x.item() for k, x in tensors.items() if k.startswith(kind)} for kind in _KINDS)
        return Sensitivity(tensors["token_shares"], *kinds)


@torch.no_grad()
def measure_sensitivity(
    floats: FloatWeights, tokens: Tensor, seed: int, keep: Callable[[int, dict[str, Tensor]], object]
) -> Sensitivity:
    """`keep` is given each layer's second moments of the gradient at its linears' outputs, where they are of use."""
    config, rotation, plain = floats.checkpoint.config, floats.rotation, replace(floats, rotation=None)
    assert rotation
    states = [list(plain.embed(tokens).split(max(_CHUNK_TOKENS // tokens.shape[1], 1)))]
    for index in range(config.n_layers):
        layer = plain.layer(index)
        states.append([plain.reference.layer(layer, x) for x in states[-1]])
    found = Sensitivity(torch.zeros(config.vocab_size, device=floats.device))
    gradients = _through_head(plain, states.pop(), torch.Generator().manual_seed(seed), found)
    for index in track(reversed(range(config.n_layers)), "Weighing", config.n_layers):
        gradients, moments = _through_layer(plain, rotation, index, states.pop(), gradients, found)
        keep(index, moments)
    return found


def _spread(inputs: Tensor) -> Tensor:
    """Each token's squared distance from the mean. Rounding spares the mean direction almost for free."""
    inputs = inputs.flatten(0, 1)
    return (inputs - inputs.mean(0)).square().mean(1)


def _through_head(
    floats: FloatWeights, states: list[Tensor], generator: torch.Generator, found: Sensitivity
) -> list[Tensor]:
    reference, head = floats.reference, moved(read_head(floats.checkpoint), floats.device)
    assert head.gain is not None
    gradients, row_costs = [], torch.zeros_like(found.token_shares)
    for x in states:
        logits = reference.logits(head, x)
        probs = logits.softmax(-1)
        found.token_shares.add_(probs.sum((0, 1)))
        row_costs += _spread(reference.norm(x, None)) @ (probs * (1 - probs)).flatten(0, 1)
        # Cross-entropy's gradient: the probabilities, less 1 at the label.
        probs.scatter_add_(2, draw(logits, generator)[..., None], -torch.ones_like(x[..., :1]))
        gradient = torch.zeros_like(x)
        for part, block in zip(probs.split(BLOCK_ROWS, -1), head.blocks, strict=True):
            gradient += part @ block.dense()
        with torch.enable_grad():
            gradients.append(torch.autograd.grad(reference.norm(x.requires_grad_(), head.gain), x, gradient)[0])
    found.token_shares.div_(found.token_shares.sum())
    for number, (costs, block) in enumerate(zip(row_costs.split(BLOCK_ROWS), head.blocks, strict=True)):
        found.costs[f"head.{number}"] = (costs @ (block.dense() * head.gain).square().sum(1)).item()
    return gradients


def _through_layer(
    floats: FloatWeights,
    rotation: Rotation,
    index: int,
    states: list[Tensor],
    gradients: list[Tensor],
    found: Sensitivity,
) -> tuple[list[Tensor], dict[str, Tensor]]:
    layer, earlier, tokens = floats.layer(index).folded(), [], sum(x.shape[:2].numel() for x in states)
    by_position: dict[str, Tensor] = {}
    moments: dict[str, Tensor] = {}
    sizes = {name: torch.linalg.vector_norm(getattr(layer, name).values, dim=1).square() for name in LINEARS}
    sizes |= {name: sizes[name].mean().expand_as(sizes[name]) for name in TURNED_OUTPUTS}  # turned, rows are alike
    for x, gradient in zip(states, gradients, strict=True):
        seen: dict[str, Tensor] = {}
        with torch.enable_grad():
            y = floats.reference.layer(layer, x.requires_grad_(), watch=seen.__setitem__)
        at_input, *at_linears = torch.autograd.grad(y, [x, *(seen[name] for name in LINEARS)], gradient)
        earlier.append(at_input)
        for name, at_linear in zip(LINEARS, at_linears, strict=True):
            key, later = f"layers.{index}.{name}", at_linear[:, 1:].flatten(0, 1)
            by_position[key] = at_linear.square().sum((0, 2)) + by_position.get(key, 0)
            found.costs[key] += (_spread(seen[f"{name}.in"][:, 1:]) @ later.square() @ sizes[name]).item()
            # The hidden units' gradients are nearly independent, and too few samples would mislead.
            if name not in ("gate", "up") and tokens >= 2 * later.shape[1]:
                moments[name] = later.T @ later + moments.get(name, 0)
    for key, total in by_position.items():
        found.first_token[key] = (total[0] / total[1:].mean().clamp(min=1e-30)).item()
    return earlier, {name: rotation.outputs(name, rotation.outputs(name, g).T) for name, g in moments.items()}
