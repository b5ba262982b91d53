"""The prose and the chat answers that quality is measured on, and how any model scores on them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import torch
from harness import hub, key, lasting, revision
from own_texts import dialogues
from torch import Tensor

from ane_llama.analysis.evaluate import WINDOW_SIZE, WINDOWS
from ane_llama.checkpoints import open_checkpoint, open_tokenizer, read_weights
from ane_llama.model.mixers.base import SideInputs
from ane_llama.model.reference import Reference, embed
from ane_llama.model.scoring import Score
from ane_llama.model.weights import Weights
from ane_llama.tokenizers.text import windows

SMALLER, LARGER = ("135M", "granite"), ("olmo", "1.7B-Instruct")


@dataclass(frozen=True)
class Text:
    kind: str  # prose or chat
    ids: list[int]
    first: int  # the logits after this token are the first that count


Predictor = Callable[[Sequence[Text]], Iterator[Tensor]]  # each text's logits that count


def texts(model: str, prose: Path) -> list[Text]:
    """The prose is cut as `ane-llama eval` cuts it. The largest model gets half, to save time."""
    every_window = windows(prose, open_tokenizer(hub(model)), WINDOW_SIZE)
    count = WINDOWS // 2 if model == LARGER[-1] else WINDOWS
    found = [Text("prose", ids, WINDOW_SIZE // 2) for ids in islice(every_window, count)]
    for prompt, answer in dialogues(model, count):
        if answer:
            found.append(Text("chat", prompt + answer, len(prompt) - 1))
    return found


def _final_states(weights: Weights, given: Sequence[Text]) -> list[Tensor]:
    reference = Reference(weights.config, weights.residual_scale)
    batches = [torch.tensor([text.ids[:-1]]) for text in given]
    streams = [embed(weights.embedding, ids) for ids in batches]
    sides = [SideInputs(ids, weights.table) for ids in batches]
    for layer in weights.layers:
        layer = layer.map(lambda _, matrix: matrix.widened())
        streams = [reference.layer(layer, x, side) for x, side in zip(streams, sides, strict=True)]
    return [x[0, text.first :].clone() for x, text in zip(streams, given, strict=True)]


def _logits(weights: Weights, states: Sequence[Tensor]) -> Iterator[Tensor]:
    reference = Reference(weights.config, weights.residual_scale)
    return (reference.logits(weights.head, rows) for rows in states)


def in_float32(weights: Weights) -> Predictor:
    return lambda given: _logits(weights, _final_states(weights, given))


def float_logits(model: str, given: Sequence[Text]) -> Iterator[Tensor]:
    weights = read_weights(open_checkpoint(hub(model)))
    path = lasting(f"states-{model}-{key(revision(model), given)}.pt")
    if not path.exists():
        torch.save(_final_states(weights, given), path)
    return _logits(weights, torch.load(path))


@torch.no_grad()
def scores(model: str, prose: Path, predict: Predictor) -> dict[str, dict[str, float]]:
    """By kind of text."""
    given, found = texts(model, prose), {}
    for text, exact, logits in zip(given, float_logits(model, given), predict(given), strict=True):
        found.setdefault(text.kind, Score()).add(logits, reference=exact)
    return {kind: {"kl": score.kl} for kind, score in found.items()}
