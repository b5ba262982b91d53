"""Text that the model writes itself, with its predictions and its activations' ranges."""

import logging
import math
import random
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ane_llama.errors import AneLlamaError
from ane_llama.model.devices import CPU, moved
from ane_llama.model.mixers.base import SideInputs
from ane_llama.model.reference import Past, Reference, embed
from ane_llama.model.spec import ModelConfig
from ane_llama.model.weights import Layer, Weights
from ane_llama.progress import track
from ane_llama.quantization.headroom import Activation, bounded_activations
from ane_llama.quantization.narrow_linear import narrowed
from ane_llama.tokenizers import Tokenizer
from ane_llama.tokenizers.chat_template import TemplateLimitError

log = logging.getLogger(__name__)

TOP = 8
CACHE_BYTES = 896 * 2**20
_SMALLEST_BATCH = 8
_QUESTION_TOKENS = 32
_CHAT_TEMPERATURE = 0.8  # nearer to how people sample a chat model
# Without a tokenizer, Meta's files do not say which id is BOS. By the size of the vocabulary:
_META_BOS = {128256: 128000}

# Yields the next token, and is sent the model's sample for the one after.
Tokens = Generator[int, int, None]


@dataclass(frozen=True)
class Script:
    tokens: Tokens
    temperature: float = 1.0


@dataclass(frozen=True)
class Samples:
    tokens: Tensor  # [sequences, length]
    top_ids: Tensor  # [sequences, length, TOP]: the best predictions after each token
    top_logits: Tensor
    peaks: Tensor  # the largest row norm of each of `bounded_activations`

    def without_first(self, count: int) -> "Samples":
        """Those sequences then count only in the peaks."""
        return Samples(
            self.tokens[count:], self.top_ids[count:], self.top_logits[count:], self.peaks
        )

    def named_peaks(self, config: ModelConfig) -> dict[Activation, float]:
        return dict(zip(bounded_activations(config), self.peaks.tolist(), strict=True))


def _follow(ids: Sequence[int]) -> Tokens:
    for token in ids:
        sampled = yield token
    while True:
        sampled = yield sampled


def fixed(ids: Sequence[int]) -> Script:
    """These tokens, and then whatever the model writes."""
    return Script(_follow(ids))


def _dialogue(prefix: Sequence[int], suffix: Sequence[int], stop_ids: Sequence[int]) -> Tokens:
    """Open a user's turn, and a chat model writes a question; close it, and the model answers."""
    for token in prefix:
        sampled = yield token
    for _ in range(_QUESTION_TOKENS):
        if sampled in stop_ids:
            break
        sampled = yield sampled
    yield from _follow(suffix)


def _user_turn(tokenizer: Tokenizer | None) -> tuple[list[int], list[int]]:
    """The ids before and after a first message, or none."""
    try:
        template = tokenizer.chat_template if tokenizer else None
        if template:
            return template.user_prefix(), template.user_suffix()
    except TemplateLimitError:
        raise
    except AneLlamaError as error:  # the model still serves plain prompts
        log.warning("the samples hold no dialogues. %s", error)
    return [], []


def likely_bos(config: ModelConfig) -> int:
    return _META_BOS.get(config.vocab_size, 1) if config.bos_id is None else config.bos_id


def openings(
    config: ModelConfig, tokenizer: Tokenizer | None, count: int, seed: int
) -> list[Script]:
    """Starts like those that the model will meet. The first token matters, as the sink."""
    rng, (prefix, suffix) = random.Random(seed), _user_turn(tokenizer)

    def opening(is_odd: bool) -> Script:
        if tokenizer and prefix and is_odd:
            return Script(_dialogue(prefix, suffix, tokenizer.stop_ids), _CHAT_TEMPERATURE)
        if tokenizer and tokenizer.bos_id is not None and tokenizer.bos_id < config.vocab_size:
            return fixed([tokenizer.bos_id])
        if not tokenizer and is_odd:
            return fixed([likely_bos(config)])
        return fixed([rng.randrange(config.vocab_size // 4)])  # the common tokens come first

    return [opening(number % 2 == 1) for number in range(count)]


def memory_values(config: ModelConfig, length: int) -> int:
    """How many numbers the mixers keep of one sequence."""
    return sum(math.prod(mixer.memory_shape(length)) for mixer in config.mixers())


def sample_ids(logits: Tensor, generator: torch.Generator) -> Tensor:
    """One id per row. Many times faster than torch.multinomial on a large vocabulary."""
    mass = logits.softmax(-1).cumsum_(-1)
    point = torch.rand(*mass.shape[:-1], 1, generator=generator).to(mass.device) * mass[..., -1:]
    return torch.searchsorted(mass, point)[..., 0].clamp_(max=mass.shape[-1] - 1)


class _Decoder:
    """The reference network in 8 bits, a token at a time over a batch of sequences."""

    def __init__(self, weights: Weights, device: torch.device):
        self._device, self._embedding, self._table = device, weights.embedding, weights.table
        self._reference = Reference(weights.config, weights.residual_scale)
        self._layers: list[Layer] = []
        for layer in track(weights.layers, "Reading", len(weights.layers)):
            self._layers.append(moved(layer.map(lambda _, m: narrowed(m, device)), device))
        blocks = tuple(narrowed(block, device) for block in weights.head.blocks)
        self._head = replace(moved(replace(weights.head, blocks=()), device), blocks=blocks)
        self._memory: list[Tensor] = []
        zero = torch.zeros((), device=device)
        self._peaks = dict.fromkeys(bounded_activations(weights.config), zero)

    @property
    def peaks(self) -> Tensor:
        return torch.stack(list(self._peaks.values())).cpu()

    def begin(self, batch: int, length: int, dtype: torch.dtype) -> None:
        self._memory.clear()
        for mixer in self._reference.config.mixers():
            shape = (batch, *mixer.memory_shape(length))
            self._memory.append(torch.zeros(shape, dtype=dtype, device=self._device))

    def _watch(self, layer: int, name: str, value: Tensor) -> None:
        if (layer, name) in self._peaks:
            largest = torch.linalg.vector_norm(value, dim=-1).max()
            self._peaks[layer, name] = self._peaks[layer, name].maximum(largest)

    def logits(self, tokens: Tensor, position: int) -> Tensor:
        x, memories = embed(self._embedding, tokens[:, None]).to(self._device), iter(self._memory)
        side = SideInputs(tokens[:, None], self._table)
        for index, layer in enumerate(self._layers):
            watch = partial(self._watch, index)
            for sublayer in layer.sublayers:
                past = Past(next(memories), position)
                x = self._reference.sublayer(sublayer, x, side, watch, past)
        return self._reference.logits(self._head, x)[:, 0]


@torch.no_grad()
def sample(
    weights: Weights, scripts: Sequence[Script], length: int, seed: int, device: torch.device = CPU
) -> Samples:
    config, decoder = weights.config, _Decoder(weights, device)
    del weights  # the float head can go
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.empty(len(scripts), length, dtype=torch.long)
    tokens[:, 0] = torch.tensor([next(script.tokens) for script in scripts])
    top = min(TOP, config.vocab_size)
    top_ids = torch.empty(*tokens.shape, top, dtype=torch.long)
    top_logits = torch.empty(top_ids.shape)
    temperatures = torch.tensor([[script.temperature] for script in scripts])

    # Each step reads every weight, so what counts is how many sequences fit in one batch.
    values = max(memory_values(config, length), 1)
    fits_in_fp32 = torch.float32.itemsize * values * len(scripts) <= CACHE_BYTES
    largest_batch = max(CACHE_BYTES // (torch.float16.itemsize * values), _SMALLEST_BATCH)
    batches = torch.arange(len(scripts)).tensor_split(math.ceil(len(scripts) / largest_batch))

    steps = [(rows, position) for rows in batches for position in range(length)]
    for rows, position in track(steps, "Sampling", len(steps)):
        if position == 0:
            decoder.begin(len(rows), length, torch.float32 if fits_in_fp32 else torch.float16)
        logits = decoder.logits(tokens[rows, position], position)
        best_logits, best_ids = logits.topk(top)
        top_logits[rows, position], top_ids[rows, position] = best_logits.cpu(), best_ids.cpu()
        if position + 1 < length:
            sampled = sample_ids(logits.div_(temperatures[rows].to(device)), generator).tolist()
            pairs = zip(rows.tolist(), sampled, strict=True)
            following = [scripts[row].tokens.send(token) for row, token in pairs]
            tokens[rows, position + 1] = torch.tensor(following)
    return Samples(tokens, top_ids, top_logits, decoder.peaks)
