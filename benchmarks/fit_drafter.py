"""Fit the drafter's votes to what a model then writes: python benchmarks/fit_drafter.py MODEL.pte

It prints the numbers for ane_llama/pte/draft_votes.py. It uses tuning_prompts.txt, and never the
prompts that the figures come from.
"""

import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from speculation import ANSWER_TOKENS, loops

from ane_llama.pte.container import read_contents
from ane_llama.pte.draft_votes import LARGEST_VOTE, SOURCES, UNKNOWN_VOTES
from ane_llama.pte.ngram_table import FULL_STRENGTH, STRENGTH_BITS, WIDTH, NgramTable
from ane_llama.runtime.drafting import Drafter
from ane_llama.runtime.model import load

PROMPTS = Path(__file__).with_name("tuning_prompts.txt").read_text().splitlines()
TEMPERATURES = (0.0, 0.0, 0.6)  # the prompts take turns
FITTING_STEPS = 300


class Example(NamedTuple):
    proposals: np.ndarray  # [sources, WIDTH]
    token: int  # the one that came


class Recorder(Drafter):
    """Keeps what the sources had proposed, at the draft, for each context that the text reached."""

    def __init__(self, shipped: NgramTable):
        super().__init__(shipped)
        self._offered: dict[bytes, np.ndarray] = {}
        self.after_each_token: list[np.ndarray | None] = []

    def _children(self, contexts):
        for context, proposals in zip(contexts, self._sources.propose(contexts), strict=True):
            self._offered[bytes(context)] = proposals
        return super()._children(contexts)

    def extend(self, tokens):
        for token in tokens:
            super().extend([token])
            self.after_each_token.append(self._offered.get(bytes(self._context)))
        self._offered = {}


def examples(path: Path) -> list[Example]:
    model = load(path)
    table = NgramTable.unpack(read_contents(path).ngram_table)
    found = []
    for seed, prompt in enumerate(PROMPTS):
        recorder = Recorder(table)
        model.drafter = lambda recorder=recorder: recorder
        model.session.manager.reset()
        temperature = TEMPERATURES[seed % len(TEMPERATURES)]
        messages = [{"role": "user", "content": prompt}]
        model.chat(messages, temperature=temperature, seed=seed, n_steps=ANSWER_TOKENS)
        if loops(model.last.token_ids):
            continue
        text = model.last.prompt_token_ids + model.last.token_ids
        for proposals, token in zip(recorder.after_each_token, text[1:], strict=False):
            if proposals is not None:
                found.append(Example(proposals, token))
    return found


def as_tensors(found: list[Example]) -> tuple[torch.Tensor, torch.Tensor]:
    """The strengths as [examples, candidates, sources], and each example's right candidate.

    A token that no source proposed counts as one more candidate, the unknown.
    """
    candidates = len(SOURCES) * WIDTH
    strengths = np.zeros((len(found), candidates, len(SOURCES)), np.float32)
    right = np.full(len(found), candidates)
    sources = np.arange(len(SOURCES))[:, None]
    for number, (proposals, token) in enumerate(found):
        ids, places = np.unique(proposals >> STRENGTH_BITS, return_inverse=True)
        np.add.at(strengths[number], (places, sources), proposals & FULL_STRENGTH)
        proposed = ids[strengths[number, : len(ids)].any(1)]
        if token in proposed:
            right[number] = ids.searchsorted(token)
    return torch.from_numpy(strengths), torch.from_numpy(right)


def fit(found: list[Example]) -> list[int]:
    """The votes under which the tokens that came are likeliest."""
    strengths, right = as_tensors(found)
    log_votes = torch.full([len(SOURCES)], 4.0, requires_grad=True)
    optimizer = torch.optim.Adam([log_votes], lr=0.05)
    for _ in range(FITTING_STEPS):
        sums = torch.nn.functional.pad(strengths @ log_votes.exp(), (0, 1), value=UNKNOWN_VOTES)
        scores = sums.square()
        chances = scores[torch.arange(len(right)), right] / scores.sum(1)
        loss = -chances.log().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return log_votes.exp().round().clamp(max=LARGEST_VOTE).int().tolist()


if __name__ == "__main__":
    for source, vote in zip(SOURCES, fit(examples(Path(sys.argv[1]))), strict=True):
        print(f"{source}: {vote}")
