"""Text that the model writes itself, and what writing it shows: its predictions and its activations' ranges.

The sampler holds the weights in 8 bits, which is close enough to float for this and a quarter of the memory.
"""

import logging
import random
from collections import defaultdict
from collections.abc import Generator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ane_llama.checkpoints import Checkpoint
from ane_llama.config import ModelConfig
from ane_llama.errors import AneLlamaError
from ane_llama.model.reference import Reference, embed
from ane_llama.model.weights import Head, Matrix, Weights, read_head, read_layer
from ane_llama.progress import track
from ane_llama.quantization.grid import Grid
from ane_llama.tokenizers import Tokenizer
from ane_llama.tokenizers.chat_template import TemplateLimitError

log = logging.getLogger(__name__)

TOP = 8
_CACHE_BYTES = 1280 * 2**20
_QUESTION_TOKENS = 32


@dataclass(frozen=True)
class Script:
    tokens: Generator[int, int, None]  # yields the next token, and is sent the model's draw for the one after
    temperature: float = 1.0


@dataclass(frozen=True)
class Samples:
    tokens: Tensor  # [sequences, length]
    top_ids: Tensor  # [sequences, length, TOP]: the best predictions after each token
    top_logits: Tensor
    peaks: dict[tuple[int, str], float]  # by layer and activation, the largest row norm


def _follow(ids: Sequence[int]) -> Generator[int, int, None]:
    for token in ids:
        drawn = yield token
    while True:
        drawn = yield drawn


def fixed(ids: Sequence[int]) -> Script:
    """These tokens, and then whatever the model writes."""
    return Script(_follow(ids))


def _dialogue(prefix: Sequence[int], suffix: Sequence[int], stop_ids: Sequence[int]) -> Generator[int, int, None]:
    """Open a user's turn, and a chat model writes a question; close it, and the model answers."""
    for token in prefix:
        drawn = yield token
    for _ in range(_QUESTION_TOKENS):
        if drawn in stop_ids:
            break
        drawn = yield drawn
    yield from _follow(suffix)


def openings(config: ModelConfig, tokenizer: Tokenizer | None, count: int, seed: int) -> list[Script]:
    """Starts like those that the model will meet. The first token matters: attention uses it as a sink."""
    rng, scripts = random.Random(seed), []
    # Without a tokenizer, Meta's files do not say which id is BOS, or whether there is one.
    guess = config.bos_id if config.bos_id is not None else 128000 if config.vocab_size == 128256 else 1
    turn = None
    try:
        if tokenizer and (template := tokenizer.chat_template):
            turn = template.user_prefix(), template.user_suffix(), tokenizer.stop_ids
    except TemplateLimitError:
        raise
    except AneLlamaError as error:  # the model still serves plain prompts
        log.warning("the samples hold no dialogues. %s", error)
    for i in range(count):
        if turn and i % 2:
            scripts.append(Script(_dialogue(*turn), 0.8))  # nearer to how people sample a chat model
        elif tokenizer and tokenizer.bos_id is not None and tokenizer.bos_id < config.vocab_size:
            scripts.append(fixed([tokenizer.bos_id]))
        else:
            scripts.append(fixed([guess if not tokenizer and i % 2 else rng.randrange(config.vocab_size // 4)]))
    return scripts


def _eight_bit(checkpoint: Checkpoint) -> Weights:
    config, grid = checkpoint.config, Grid(8)
    indices = track(range(config.n_layers), "Reading", config.n_layers)
    layers = tuple(read_layer(checkpoint, i).map(lambda _, matrix: grid.nearest(matrix)) for i in indices)
    head = read_head(checkpoint)
    head = Head(tuple(map(grid.nearest, head.blocks)), head.gain)
    return Weights(config, Matrix(checkpoint.read("embedding")), layers, head)


@torch.no_grad()
def sample(checkpoint: Checkpoint, scripts: Sequence[Script], length: int, seed: int) -> Samples:
    config, weights = checkpoint.config, _eight_bit(checkpoint)
    reference, generator = Reference(config), torch.Generator().manual_seed(seed)
    tokens = torch.empty(len(scripts), length, dtype=torch.long)
    top_ids = torch.empty(*tokens.shape, min(TOP, config.vocab_size), dtype=torch.long)
    top_logits = torch.empty(top_ids.shape)
    peaks: dict[tuple[int, str], float] = defaultdict(float)

    def watch(name: str, value: Tensor) -> None:
        if name in ("v", "o", "up", "down.in", "down", "residual"):
            peaks[index, name] = max(peaks[index, name], torch.linalg.vector_norm(value, dim=-1).max().item())

    cache_bytes = 8 * config.n_layers * config.n_kv_heads * length * config.head_dim
    batches = torch.arange(len(scripts)).tensor_split(-(-len(scripts) // max(_CACHE_BYTES // cache_bytes, 8)))
    cache = torch.empty(config.n_layers, 2, len(batches[0]), config.n_kv_heads, length, config.head_dim)
    tokens[:, 0] = torch.tensor([next(script.tokens) for script in scripts])
    temperatures = torch.tensor([[script.temperature] for script in scripts])
    steps = [(rows, t) for rows in batches for t in range(length)]
    for rows, t in track(steps, "Sampling", len(steps)):
        x = embed(weights.embedding, tokens[rows, t : t + 1])
        for index, layer in enumerate(weights.layers):
            x = reference.layer(layer, x, cache[index, :, : len(rows), :, : t + 1], watch)
            watch("residual", x)
        logits = reference.logits(weights.head, x)[:, 0]
        top_logits[rows, t], top_ids[rows, t] = logits.topk(top_ids.shape[2])
        if t + 1 < length:
            drawn = draw(logits / temperatures[rows], generator).tolist()
            tokens[rows, t + 1] = torch.tensor([scripts[r].tokens.send(d) for r, d in zip(rows, drawn, strict=True)])
    return Samples(tokens, top_ids, top_logits, dict(peaks))


def draw(logits: Tensor, generator: torch.Generator) -> Tensor:
    """One id per row. Many times faster than torch.multinomial on a large vocabulary."""
    mass = logits.softmax(-1).cumsum_(-1)
    point = torch.rand(*mass.shape[:-1], 1, generator=generator) * mass[..., -1:]
    return torch.searchsorted(mass, point)[..., 0].clamp_(max=mass.shape[-1] - 1)
