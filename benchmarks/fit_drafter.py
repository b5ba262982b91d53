"""Fit the drafter's votes to what a model then writes: python benchmarks/fit_drafter.py MODEL.pte

It uses tuning_prompts.txt, and never the prompts that the figures come from.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from speculation import loops

from ane_llama.runtime import drafting
from ane_llama.runtime.model import Model, load

PROMPTS = Path(__file__).with_name("tuning_prompts.txt").read_text().splitlines()


class Recorder(drafting.Drafter):
    """Keeps what the sources said of each context that the text then reached, as they stood at the draft."""

    def __init__(self, shipped):
        super().__init__(shipped)
        self.offered, self.guesses = {}, []

    def _children(self, contexts):
        self.offered |= dict(zip(map(bytes, contexts), self._guesses(contexts), strict=True))
        return super()._children(contexts)

    def extend(self, tokens):
        for token in tokens:
            super().extend([token])
            self.guesses.append(self.offered.get(bytes(self._context)))
        self.offered = {}


def examples(model: Model) -> list[tuple[np.ndarray, int]]:
    """Each source's guesses, and the token that came."""
    found = []
    for seed, prompt in enumerate(PROMPTS):
        recorder = Recorder(model._ngram_table)
        model.drafter = lambda recorder=recorder: recorder
        model.session.manager.reset()
        model.chat(
            [{"role": "user", "content": prompt}],
            temperature=0.6 * (seed % 3 == 2),
            seed=seed,
            n_steps=128,
        )
        following = (model.last.prompt_token_ids + model.last.token_ids)[1:]
        if not loops(model.last.token_ids):
            found += [
                pair
                for pair in zip(recorder.guesses, following, strict=False)
                if pair[0] is not None
            ]
    return found


def fit(found: list[tuple[np.ndarray, int]]) -> list[int]:
    """By the likelihood of the tokens that came. One that no source named counts as the unknown."""
    sources, width = found[0][0].shape
    strengths, right = (
        torch.zeros(len(found), sources * width, sources),
        torch.full([len(found)], sources * width),
    )
    for number, (guesses, token) in enumerate(found):
        ids, places = np.unique(guesses >> 8, return_inverse=True)
        np.add.at(strengths[number].numpy(), (places, np.arange(sources)[:, None]), guesses & 255)
        if token in ids[strengths[number, : len(ids)].any(1)]:
            right[number] = ids.searchsorted(token)
    logs = torch.full([sources], 4.0, requires_grad=True)
    optimizer = torch.optim.Adam([logs], 0.05)
    for _ in range(300):
        scores = torch.nn.functional.pad(
            (strengths @ logs.exp()).square(), (0, 1), value=drafting.UNKNOWN
        )
        optimizer.zero_grad()
        (scores.sum(1) / scores.gather(1, right[:, None])[:, 0]).log().mean().backward()
        optimizer.step()
    return logs.exp().round().clamp(max=255).int().tolist()


if __name__ == "__main__":
    print("VOTES =", fit(examples(load(sys.argv[1]))))
