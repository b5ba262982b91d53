"""Text that the model writes itself, and what writing it shows: its predictions and its activations' ranges."""

import logging
import random
from collections.abc import Generator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ane_llama.config import ModelConfig
from ane_llama.errors import AneLlamaError
from ane_llama.model.devices import CPU, moved
from ane_llama.model.reference import Reference, embed
from ane_llama.model.weights import Head, Layer, Weights
from ane_llama.progress import track
from ane_llama.quantization.narrow_linear import narrowed
from ane_llama.tokenizers import Tokenizer
from ane_llama.tokenizers.chat_template import TemplateLimitError

log = logging.getLogger(__name__)

TOP = 8
CACHE_BYTES = 896 * 2**20
PEAKS = ("v", "o", "up", "down.in", "down", "residual")
_QUESTION_TOKENS = 32


@dataclass(frozen=True)
class Script:
    tokens: Generator[
        int, int, None
    ]  # yields the next token, and is sent the model's draw for the one after
    temperature: float = 1.0


@dataclass(frozen=True)
class Samples:
    tokens: Tensor  # [sequences, length]
    top_ids: Tensor  # [sequences, length, TOP]: the best predictions after each token
    top_logits: Tensor
    peaks: Tensor  # [layers, PEAKS]: the largest row norm of each activation

    def named_peaks(self) -> dict[tuple[int, str], float]:
        return {
            (i, name): peak
            for i, row in enumerate(self.peaks.tolist())
            for name, peak in zip(PEAKS, row, strict=True)
        }


def _follow(ids: Sequence[int]) -> Generator[int, int, None]:
    for token in ids:
        drawn = yield token
    while True:
        drawn = yield drawn


def fixed(ids: Sequence[int]) -> Script:
    """These tokens, and then whatever the model writes."""
    return Script(_follow(ids))


def _dialogue(
    prefix: Sequence[int], suffix: Sequence[int], stop_ids: Sequence[int]
) -> Generator[int, int, None]:
    """Open a user's turn, and a chat model writes a question; close it, and the model answers."""
    for token in prefix:
        drawn = yield token
    for _ in range(_QUESTION_TOKENS):
        if drawn in stop_ids:
            break
        drawn = yield drawn
    yield from _follow(suffix)


def openings(
    config: ModelConfig, tokenizer: Tokenizer | None, count: int, seed: int
) -> list[Script]:
    """Starts like those that the model will meet. The first token matters: attention uses it as a sink."""
    rng, scripts = random.Random(seed), []
    # Without a tokenizer, Meta's files do not say which id is BOS, or whether there is one.
    guess = (
        config.bos_id if config.bos_id is not None else 128000 if config.vocab_size == 128256 else 1
    )
    turn = None
    try:
        if tokenizer and (template := tokenizer.chat_template):
            turn = template.user_prefix(), template.user_suffix(), tokenizer.stop_ids
    except TemplateLimitError:
        raise
    except AneLlamaError as error:  # the model still serves plain prompts
        log.warning("the samples hold no dialogues. %s", error)
    for i in range(count):
        if turn and turn[0] and i % 2:  # a dialogue needs a first token
            scripts.append(
                Script(_dialogue(*turn), 0.8)
            )  # nearer to how people sample a chat model
        elif tokenizer and tokenizer.bos_id is not None and tokenizer.bos_id < config.vocab_size:
            scripts.append(fixed([tokenizer.bos_id]))
        else:
            scripts.append(
                fixed([guess if not tokenizer and i % 2 else rng.randrange(config.vocab_size // 4)])
            )
    return scripts


def cache_values(config: ModelConfig, length: int) -> int:
    """The size of one sequence's K and V."""
    return 2 * config.n_layers * config.n_kv_heads * length * config.head_dim


def _sampler(weights: Weights, device: torch.device) -> tuple[list[Layer], Head]:
    layers = track(weights.layers, "Reading", len(weights.layers))
    narrow = [
        moved(layer.map(lambda _, matrix: narrowed(matrix, device)), device) for layer in layers
    ]
    return narrow, Head(
        tuple(narrowed(block, device) for block in weights.head.blocks),
        moved(weights.head.gain, device),
    )


@torch.no_grad()
def sample(
    weights: Weights, scripts: Sequence[Script], length: int, seed: int, device: torch.device = CPU
) -> Samples:
    config, embedding, (layers, head) = weights.config, weights.embedding, _sampler(weights, device)
    reference, generator = (
        Reference(config, weights.residual_scale),
        torch.Generator().manual_seed(seed),
    )
    del weights  # the float head can go
    tokens = torch.empty(len(scripts), length, dtype=torch.long)
    top_ids = torch.empty(*tokens.shape, min(TOP, config.vocab_size), dtype=torch.long)
    top_logits, peaks = torch.empty(top_ids.shape), torch.zeros(config.n_layers, len(PEAKS))
    norms: dict[str, list[Tensor]] = {name: [] for name in PEAKS}

    def watch(name: str, value: Tensor) -> None:
        if name in norms:
            norms[name].append(torch.linalg.vector_norm(value, dim=-1).max())

    # Each step reads every weight, so what counts is how many sequences fit in one batch.
    values = cache_values(config, length)
    dtype = torch.float32 if 4 * values * len(scripts) <= CACHE_BYTES else torch.float16
    batches = torch.arange(len(scripts)).tensor_split(
        -(-len(scripts) // max(CACHE_BYTES // (2 * values), 8))
    )
    shape = (config.n_layers, 2, len(batches[0]), config.n_kv_heads, length, config.head_dim)
    cache = torch.empty(shape, dtype=dtype, device=device)
    tokens[:, 0] = torch.tensor([next(script.tokens) for script in scripts])
    temperatures = torch.tensor([[script.temperature] for script in scripts])
    steps = [(rows, t) for rows in batches for t in range(length)]
    for rows, t in track(steps, "Sampling", len(steps)):
        x = embed(embedding, tokens[rows, t : t + 1]).to(device)
        for index, layer in enumerate(layers):
            x = reference.layer(layer, x, cache[index, :, : len(rows), :, : t + 1], watch)
            watch("residual", x)
        peaks = peaks.maximum(torch.stack([torch.stack(norms[name]) for name in PEAKS], 1).cpu())
        norms = {name: [] for name in PEAKS}
        logits = reference.logits(head, x)[:, 0]
        top_logits[rows, t], top_ids[rows, t] = (top.cpu() for top in logits.topk(top_ids.shape[2]))
        if t + 1 < length:
            drawn = draw(logits.div_(temperatures[rows].to(device)), generator).tolist()
            tokens[rows, t + 1] = torch.tensor(
                [scripts[r].tokens.send(d) for r, d in zip(rows, drawn, strict=True)]
            )
    return Samples(tokens, top_ids, top_logits, peaks)


def draw(logits: Tensor, generator: torch.Generator) -> Tensor:
    """One id per row. Many times faster than torch.multinomial on a large vocabulary."""
    mass = logits.softmax(-1).cumsum_(-1)
    point = torch.rand(*mass.shape[:-1], 1, generator=generator).to(mass.device) * mass[..., -1:]
    return torch.searchsorted(mass, point)[..., 0].clamp_(max=mass.shape[-1] - 1)
