"""Which errors matter: one backward pass over a few samples, a layer at a time.

With labels sampled from the model itself, the gradient's second moment is the Hessian of the KL.
It runs on the unrotated model: rotating a few gradients is cheaper than rotating every weight.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ane_llama.checkpoints import read_head
from ane_llama.model.devices import moved
from ane_llama.model.input_rotation import InputRotation
from ane_llama.model.matrix import Matrix
from ane_llama.model.mixers.base import Mixer, SideInputs
from ane_llama.model.products import product
from ane_llama.model.weights import BLOCK_ROWS, Layer, Sublayer
from ane_llama.progress import track
from ane_llama.quantization.budget import traded_embedding
from ane_llama.quantization.emphasis import Observed, measured_emphasis, unmeasured_emphasis
from ane_llama.quantization.gptq import HessianFactor, padding
from ane_llama.quantization.narrow_linear import coarse
from ane_llama.quantization.rotation import (
    column_energy,
    fitted_rotation,
    has_fixed_stream,
    is_rotated_in_graph,
)
from ane_llama.quantization.rounding import least_error
from ane_llama.quantization.samples import sample_ids
from ane_llama.quantization.transforms import FloatWeights, is_whitened

_OUTPUT_DAMPING = 1.0
_LEAST_ROW_SHARE = 0.1
_TINY_ROW = 1e-8  # of the mean row's squared size
_CHUNK_TOKENS = 1024
_SAMPLES_PER_CHANNEL = 3
_MOST_OUTPUTS_PER_SAMPLE = 2  # beyond that, a gradient's moment says too little
_SPREAD_ROWS_PER_CHANNEL = 16
_BELL_CURVE_ERROR = 0.108  # of its size, in 4 bits
# It is measured on one sample in this many. An odd stride meets both the plain samples and the
# dialogues, which alternate.
STRIDE = 7
_TENSORS = ("token_shares", "head_spread", "embedding_gradient")

ByLinear = dict[str, list[Tensor]]  # a tensor for each chunk


def _stride(tokens: Tensor) -> int:
    return STRIDE if len(tokens) > 2 * STRIDE else 1


def _prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def _unprefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): tensors[key] for key in tensors if key.startswith(prefix)}


@dataclass(frozen=True)
class Sensitivity:
    costs: dict[str, float]  # by matrix: the KL of rounding it, up to one constant
    token_shares: Tensor  # each token's mean probability
    head_spread: Tensor  # the second moment of the centred head's rows, likely ones counting more
    embedding_gradient: Tensor  # the gradient's second moment, padded for how few the samples are

    def to_tensors(self) -> dict[str, Tensor]:
        costs = {name: torch.tensor(cost, dtype=torch.float64) for name, cost in self.costs.items()}
        return {name: getattr(self, name) for name in _TENSORS} | _prefixed("costs/", costs)

    @staticmethod
    def from_tensors(tensors: Mapping[str, Tensor]) -> "Sensitivity":
        costs = {name: cost.item() for name, cost in _unprefixed("costs/", tensors).items()}
        return Sensitivity(costs, *(tensors[name] for name in _TENSORS))


@dataclass(frozen=True)
class LayerSensitivity:
    emphases: dict[str, Tensor]  # by the first linear of each input group, on the measured samples
    gradients: dict[str, Tensor]  # the second moment at a linear's outputs, where it is of use

    def emphasis_on(self, name: str, tokens: Tensor) -> Tensor:
        """On all the samples."""
        measured = self.emphases[name]
        emphasis = unmeasured_emphasis(tokens, first_token=measured[0, 0].item())
        emphasis[:: _stride(tokens)] = measured
        return emphasis

    def to_tensors(self) -> dict[str, Tensor]:
        return _prefixed("emphases/", self.emphases) | _prefixed("gradients/", self.gradients)

    @staticmethod
    def from_tensors(tensors: Mapping[str, Tensor]) -> "LayerSensitivity":
        emphases, gradients = (_unprefixed(kind, tensors) for kind in ("emphases/", "gradients/"))
        return LayerSensitivity(emphases, gradients)


Keep = Callable[[int, LayerSensitivity], object]


def output_factor(gradient_moment: Tensor, weight: Tensor) -> HessianFactor:
    """A dead head's tiny rows seem not to matter, but others' errors would bring it alive.

    So an error of a row's own size counts for at least a share of what it does in the mean row.
    """
    energies, sizes = gradient_moment.diagonal(), weight.square().sum(1)
    sizes = sizes.clamp(min=_TINY_ROW * sizes.mean() + 1e-30)
    least = _LEAST_ROW_SHARE * (energies * sizes).mean() / sizes
    amounts = (least - energies).clamp(min=_OUTPUT_DAMPING * energies.median())
    return HessianFactor.of(gradient_moment, padding(gradient_moment, amounts))


def _tempered(gradients: Tensor) -> Tensor:
    """Each row at the root of its length, or a few tokens would decide their moment."""
    return gradients / gradients.norm(dim=1, keepdim=True).sqrt().clamp(min=1e-15)


def steers_outputs(mixer: Mixer, name: str, tokens: int) -> bool:
    """Whether rounding gains by the gradient's moment, when so many tokens measure it.

    At the residual stream, and along a linear path to it, all directions matter about alike.
    """
    on_linear_path = mixer.linear_path is not None and name == mixer.linear_path.reader
    if name == mixer.writer or on_linear_path or mixer.independent_readers:
        return False
    return mixer.readers()[name] <= _MOST_OUTPUTS_PER_SAMPLE * tokens


def head_centre(blocks: Iterable[Matrix], shares: Tensor) -> Tensor:
    """What the likely rows have in common."""
    pairs = zip(shares.split(BLOCK_ROWS), blocks, strict=True)
    return torch.stack([share @ block.values for share, block in pairs]).sum(0)


def _unabsorbed(inputs: Tensor) -> float:
    """Of the inputs' mean squared length, what GPTQ cannot pass on to a later channel.

    With few samples any channel seems predictable from the others. So channels are taken in small
    sets, and each sum of squares is divided by its degrees of freedom.
    """
    count, width = inputs.shape
    sets = min(-(-_SAMPLES_PER_CHANNEL * width // count), width)
    total = 0.0
    for start in range(sets):
        part = inputs[:, start::sets]
        freedom = count - torch.arange(part.shape[1], device=part.device).flip(0)
        total += (HessianFactor.damped(product(part.T, part), 0.01).costs / freedom).sum().item()
    return total


@torch.no_grad()
def measure_sensitivity(floats: FloatWeights, tokens: Tensor, seed: int, keep: Keep) -> Sensitivity:
    """`keep` is given each layer's own, which is too large to hold."""
    generator = torch.Generator().manual_seed(seed)
    return _BackwardPass(floats).run(tokens[:: _stride(tokens)], generator, keep)


def _coarse(layer: Layer) -> Layer:
    return layer.map(lambda _, matrix: coarse(matrix))


@dataclass
class _Backward:
    """A chunk of the samples, with the gradient at its stream and at what its layers share."""

    side: SideInputs
    at_stream: Tensor
    at_shared: dict[str, Tensor]

    @staticmethod
    def at_head(side: SideInputs, gradient: Tensor) -> "_Backward":
        zeros = {name: torch.zeros_like(tensor) for name, tensor in side.shared.items()}
        return _Backward(side, gradient, zeros)


class _BackwardPass:
    def __init__(self, floats: FloatWeights):
        assert floats.rotation
        self.rotation = floats.rotation
        self.floats = replace(floats, rotation=None)
        self.reference, self.config = floats.reference, floats.checkpoint.config
        self.costs: dict[str, float] = {}

    def run(self, tokens: Tensor, generator: torch.Generator, keep: Keep) -> Sensitivity:
        n_layers, embedded = self.config.n_layers, self.floats.embed(tokens)
        per_chunk = max(_CHUNK_TOKENS // tokens.shape[1], 1)
        streams = [list(embedded.split(per_chunk))]
        sides = [
            SideInputs(chunk, self.floats.checkpoint.table) for chunk in tokens.split(per_chunk)
        ]
        for index in range(n_layers):
            layer = _coarse(self.floats.layer(index))
            chunks = zip(streams[-1], sides, strict=True)
            streams.append([self.reference.layer(layer, x, side) for x, side in chunks])

        final = streams.pop()
        at_head, shares, variances = self._through_head(final, generator)
        spread = self._price_head(final, shares, variances)
        chunks_back = list(map(_Backward.at_head, sides, at_head))
        for index in track(reversed(range(n_layers)), "Sensitivity", n_layers):
            layer = self.floats.layer(index).folded()
            inputs, outputs = self._through_layer(_coarse(layer), streams.pop(), chunks_back)
            found = LayerSensitivity({}, {})
            for sublayer in layer.sublayers:
                self._price_sublayer(f"layers.{index}.", sublayer, inputs, outputs, found)
            keep(index, found)
        at_embedding = self._price_embedding(embedded, [chunk.at_stream for chunk in chunks_back])
        return Sensitivity(self.costs, shares, spread, at_embedding)

    def _through_head(
        self, stream: list[Tensor], generator: torch.Generator
    ) -> tuple[list[Tensor], Tensor, Tensor]:
        """The gradient at the stream, each token's share, and the variance of its being chosen."""
        head = moved(read_head(self.floats.checkpoint), self.floats.device)
        shares, variances = torch.zeros(2, self.config.vocab_size, device=self.floats.device)
        gradients, cap = [], self.config.logit_cap
        for x in torch.cat(stream).split(1):  # a sequence at a time, since logits are large
            logits = self.reference.logits(head, x)
            probs = logits.softmax(-1)
            shares += probs.sum((0, 1))
            slopes = 1 - (logits / cap).square() if cap else 1
            variances += (probs * (1 - probs) * slopes**2).sum((0, 1))
            # Cross-entropy's gradient: the probabilities, less 1 at the label.
            labels = sample_ids(logits, generator)[..., None]
            probs.scatter_add_(2, labels, -torch.ones_like(x[..., :1])).mul_(slopes)
            at_norm = torch.zeros_like(x)
            for part, block in zip(probs.split(BLOCK_ROWS, -1), head.blocks, strict=True):
                at_norm += product(part, block.dense())
            with torch.enable_grad():
                normed = self.reference.norm(x.requires_grad_(), head.gain)
            gradients.append(torch.autograd.grad(normed, x, at_norm)[0])
        by_chunk = torch.cat(gradients).split([len(chunk) for chunk in stream])
        return list(by_chunk), shares / shares.sum(), variances

    def _price_head(self, stream: list[Tensor], shares: Tensor, variances: Tensor) -> Tensor:
        """Returns the rows' spread."""
        centre, dim = head_centre(self.floats.head_blocks(), shares), self.config.dim
        stride = max(len(shares) // (_SPREAD_ROWS_PER_CHANNEL * dim), 1)
        spread, row_sizes = centre.new_zeros(dim, dim), []
        for block, share in zip(self.floats.head_blocks(), shares.split(BLOCK_ROWS), strict=True):
            rows = block.values - centre
            row_sizes.append(rows.square().mean(1))
            spread += product(rows[::stride].T * (share[::stride].sqrt() + 1e-3), rows[::stride])

        normed = self.reference.norm(torch.cat(stream), None)[:, 1:].flatten(0, 1)
        rows, rotated_spread = self.rotation.rotate(normed), spread
        if is_whitened(self.config) and has_fixed_stream(self.config):
            rotation = fitted_rotation(rows.square().sum(0), spread.diagonal(), is_normed=True)
            rows, rotated_spread = rotation(rows), rotation.undone(rotation.undone(spread).T)
        unabsorbed = _unabsorbed(rows)
        if is_whitened(self.config):
            # Whitening leaves the geometric mean of the rows' variances for the arithmetic one.
            geometric = HessianFactor.damped(rotated_spread, 0.02).costs.log().mean().exp()
            unabsorbed *= (geometric / spread.diagonal().mean().clamp(min=1e-20)).item()
        for number, block_costs in enumerate((variances * torch.cat(row_sizes)).split(BLOCK_ROWS)):
            self.costs[f"head.{number}"] = unabsorbed * block_costs.sum().item()
        return spread

    def _through_layer(
        self, layer: Layer, stream: list[Tensor], chunks: list[_Backward]
    ) -> tuple[ByLinear, ByLinear]:
        """Each linear's inputs, and the gradient at its outputs. The chunks move back past it."""
        names = list(layer.matrices)
        inputs: ByLinear = defaultdict(list)
        outputs: ByLinear = defaultdict(list)
        for x, chunk in zip(stream, chunks, strict=True):
            shared = {name: t.detach().requires_grad_() for name, t in chunk.side.shared.items()}
            side = replace(chunk.side, shared=dict(shared))
            observed = self._forward(layer, x.requires_grad_(), side)
            # What the layer does not make passes through it, and keeps its gradient.
            chunk.at_stream, *gradients = torch.autograd.grad(
                [observed.stream, *side.shared.values()],
                [x, *map(observed.activations.__getitem__, names), *shared.values()],
                [chunk.at_stream, *chunk.at_shared.values()],
                materialize_grads=True,
            )
            chunk.at_shared = dict(zip(shared, gradients[len(names) :], strict=True))
            for name, gradient in zip(names, gradients, strict=False):
                inputs[name].append(observed.weighted_inputs(name))
                weights = observed.weights.get(name)
                outputs[name].append(gradient if weights is None else gradient / weights)
        return inputs, outputs

    @torch.enable_grad()
    def _forward(self, layer: Layer, x: Tensor, side: SideInputs) -> Observed:
        whole = Observed(x, {}, {})
        for sublayer in layer.sublayers:
            own = Observed.of(self.reference, sublayer, whole.stream, side)
            activations, weights = whole.activations | own.activations, whole.weights | own.weights
            whole = Observed(own.stream, activations, weights)
        return whole

    def _price_sublayer(
        self,
        prefix: str,
        sublayer: Sublayer,
        inputs: ByLinear,
        outputs: ByLinear,
        found: LayerSensitivity,
    ) -> None:
        """A cost is the product of what reaches the outputs and of what they count for.

        Emphasis moves from the second to the first, where rounding can act on it.
        """
        mixer = sublayer.mixer
        for group in mixer.input_groups():
            gradients = {name: torch.cat(outputs.pop(name)) for name in group}
            emphasis = found.emphases[group[0]] = measured_emphasis(gradients.values())
            roots = emphasis.sqrt()[..., None].to(self.floats.device)
            rows = torch.cat(inputs.pop(group[0]))
            rotation = self._rotation_in_graph(sublayer, group[0], rows)
            rows = self.rotation.inputs(mixer, group[0], rows.mul_(roots).flatten(0, 1))
            unabsorbed = _unabsorbed(rotation(rows) if rotation else rows)
            for name, gradient in gradients.items():
                later = gradient.div_(roots)[:, 1:].flatten(0, 1)
                price = self._price_outputs(sublayer, name, later, rotation, found)
                self.costs[prefix + name] = unabsorbed * price

    def _rotation_in_graph(
        self, sublayer: Sublayer, name: str, inputs: Tensor
    ) -> InputRotation | None:
        """About the one that calibration will fit, but for a factor, which cancels in a cost."""
        mixer = sublayer.mixer
        if not is_rotated_in_graph(self.config, mixer, name):
            return None
        sharing = [name] if name == mixer.writer else mixer.readers()
        energy = column_energy(sublayer.matrices[each] for each in sharing)
        return fitted_rotation(inputs[:, 1:].square().sum((0, 1)), energy, is_normed=False)

    def _price_outputs(
        self,
        sublayer: Sublayer,
        name: str,
        gradient: Tensor,
        rotation: InputRotation | None,
        found: LayerSensitivity,
    ) -> float:
        mixer, weight = sublayer.mixer, sublayer.matrices[name].values
        if rotation:
            weight = weight / rotation.scales.flatten()  # mixing then leaves a row's size alone
        row_sizes = torch.linalg.vector_norm(weight, dim=1).square() / weight.shape[1]
        if self.rotation.has_outputs(mixer, name):  # which makes the rows alike
            row_sizes = row_sizes.mean().expand_as(row_sizes)
        energy = gradient.square().sum(0)
        if steers_outputs(mixer, name, len(gradient)):
            tempered = _tempered(gradient)
            moment = found.gradients[name] = product(tempered.T, tempered)
            factor = HessianFactor.damped(moment, _OUTPUT_DAMPING)
            left = factor.costs[factor.order.argsort()] / moment.diagonal().clamp(min=1e-30)
            energy = energy * left.clamp(max=1)
        return (energy @ row_sizes).item()

    def _price_embedding(self, embedded: Tensor, gradients: list[Tensor]) -> Tensor:
        """Returns the gradient's second moment."""
        rows = self.rotation.rotate(torch.cat(gradients).flatten(0, 1))
        row_sizes = embedded.square().mean(2).view(-1, 1).sqrt()
        if has_fixed_stream(self.config):  # so the rows keep their outliers
            errors = least_error(embedded.flatten(0, 1), traded_embedding(self.config))
            row_sizes = errors.square().mean(1, keepdim=True).sqrt() / _BELL_CURVE_ERROR
        self.costs["embedding"] = _unabsorbed(rows * row_sizes) * len(rows)
        rows = _tempered(rows)
        moment = product(rows.T, rows)
        scarcity = (self.config.dim / len(rows)) ** 0.5
        moment.diagonal().add_(moment.diagonal().median() * 0.5 * scarcity)
        return moment
