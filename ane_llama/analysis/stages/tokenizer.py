"""The stage `tokenizer`: the tokenizers agree, and the model can read their ids."""

import math

import torch

from ane_llama.analysis.stages.outcome import Failed, Skipped
from ane_llama.analysis.stages.subject import Subject, Text
from ane_llama.errors import AneLlamaError
from ane_llama.model.reference import reference_logits
from ane_llama.model.scoring import Score
from ane_llama.tokenizers.comparison import tokenizer_difference

_FIX = "Export and run with the model's own tokenizer (`tokenizer`)."
# Losses, as shares of that of guessing among all ids.
_NOISE, _FAMILIAR = 0.8, 0.5


def tokenizer(subject: Subject) -> str:
    if not subject.tokenizers:
        raise Skipped(
            "there is none in the .pte or beside the checkpoint. Name one with `tokenizer`."
        )
    (origin, used), *others = subject.tokenizers.items()
    try:
        used.fit_to(subject.signature.vocab_size)
    except AneLlamaError as error:
        raise Failed(str(error)) from error
    found = f"from {origin}"
    for other_origin, other in others:
        difference = tokenizer_difference(used, other)
        if difference:
            both = f"the tokenizers from {origin} and from {other_origin}"
            raise Failed(f"{both} differ: {difference}. {_FIX}")
        found += f", the same as from {other_origin}"
    if not subject.passage:
        raise Skipped(f"{found}, but not tried on the checkpoint, whose vocabulary differs")

    english, own = _score(subject, [subject.passage]), _score(subject, subject.samples)
    figures = (
        f"perplexity {english.perplexity:.1f} on a test passage, "
        f"{own.perplexity:.1f} on the model's own text"
    )
    # A trained model is sure of its own text. If plain English is noise to it, the ids are not its
    # ids, unless its settings have a fault, which the next stage reports.
    chance = math.log(used.vocab_size)
    is_illiterate = english.loss > _NOISE * chance and own.loss < _FAMILIAR * chance
    if is_illiterate and not subject.source.fault:
        raise Failed(
            f"the model cannot read the ids of the tokenizer from {origin}: {figures}. {_FIX}"
        )
    return f"{found}; {figures}"


def _score(subject: Subject, texts: list[Text]) -> Score:
    score = Score()
    for text in texts:
        score.add(reference_logits(subject.weights, text[:-1]), targets=torch.tensor(text[1:]))
    return score
