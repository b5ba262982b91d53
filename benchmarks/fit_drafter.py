"""Fit the drafter's scorer to what a model then writes, on prompts that no figure comes from.

python benchmarks/fit_drafter.py question.jsonl MODEL.pte...

It rewrites ane_llama/pte/draft_scorer.json. Give it a file whose drafts fill every row, and one
whose drafts are cut to pay.
"""

import json
import random
import sys
from collections.abc import Iterator, Sequence
from itertools import chain, cycle
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from task_prompts import ANSWER_TOKENS, OPEN_CHAT, loops, more_chat, tasks

from ane_llama.pte.container import read_contents
from ane_llama.pte.draft_scorer import CANDIDATE_FEATURES, FITTED, NODE_FEATURES, UNITS, Scorer
from ane_llama.pte.ngram_table import NgramTable
from ane_llama.runtime.draft_evidence import Candidates, Evidence
from ane_llama.runtime.drafting import Drafter
from ane_llama.runtime.model import load

PROMPTS_PER_TASK = 8  # and all of open chat's
# The prompts take turns. Files that were rounded to nearest have no table.
TEMPERATURES = (0.0, 0.0, 0.0, 0.6)
HAS_TABLE = (True,) * 6 + (False,)
EPOCHS, BATCH, PEAK_RATE = 24, 256, 0.04
DECIMALS = 3


class Example(NamedTuple):
    candidates: Candidates  # of one node
    token: int  # the one that came


class Recorder(Evidence):
    """Keeps the evidence, as of the draft, at each node that the text reached."""

    def __init__(self, table: NgramTable | None):
        super().__init__(table)
        self.after_each_token: list[Candidates] = []
        self._is_past_prompt = False

    def learn(self, tokens, parents, parts, path):
        if self._is_past_prompt:
            level = self.root(tokens[0])
            self.after_each_token.append(self.candidates(level))
            for row in path[1:]:
                level = self.below(level, np.array([0]), np.array([tokens[row]]))
                self.after_each_token.append(self.candidates(level))
        self._is_past_prompt = True
        super().learn(tokens, parents, parts, path)


def tuning_prompts(questions: Path) -> list[str]:
    by_task = tasks(questions, tuning=True)
    chat = by_task.pop(OPEN_CHAT) + more_chat(questions)
    others = (prompts[:PROMPTS_PER_TASK] for prompts in by_task.values())
    return [turns[0] for turns in chain(chat, *others)]


def examples(path: Path, prompts: Sequence[str]) -> Iterator[Example]:
    model = load(path)
    table = NgramTable.unpack(read_contents(path).ngram_table)
    conditions = zip(prompts, cycle(TEMPERATURES), cycle(HAS_TABLE))
    for seed, (prompt, temperature, has_table) in enumerate(conditions):
        drafter = Drafter(row_cost=model.signature.row_cost)
        drafter.evidence = recorder = Recorder(table if has_table else None)
        model.drafter = lambda drafter=drafter: drafter
        model.session.manager.reset()
        messages = [{"role": "user", "content": prompt}]
        model.chat(messages, temperature=temperature, seed=seed, n_steps=ANSWER_TOKENS)
        if not loops(model.last.token_ids):
            yield from map(Example, recorder.after_each_token, model.last.token_ids[1:])


def as_batch(found: Sequence[Example]) -> list[torch.Tensor]:
    """The scorer's arguments, and whether each candidate came."""
    columns = [
        [each.features for each, _ in found],
        [each.nodes + number for number, (each, _) in enumerate(found)],
        [each.node_features for each, _ in found],
        [each.tokens == token for each, token in found],
    ]
    return [torch.from_numpy(np.concatenate(column)) for column in columns]


def surprise(scorer: Scorer, batch: list[torch.Tensor]) -> torch.Tensor:
    """The mean negative log of the chance of what came."""
    features, nodes, node_features, came = batch
    scores, of_unknown = scorer.scores(features, nodes, node_features)
    log_odds = (scores - of_unknown[nodes]).double()
    totals = torch.ones(len(of_unknown), dtype=torch.double).index_add(0, nodes, log_odds.exp())
    return (totals.log().sum() - log_odds[came].sum()) / len(totals)


def fit(found: list[Example]) -> Scorer:
    torch.manual_seed(0)
    random.Random(0).shuffle(found)
    batches = [as_batch(found[start : start + BATCH]) for start in range(0, len(found), BATCH)]
    shapes = [(len(CANDIDATE_FEATURES), UNITS), (len(NODE_FEATURES), UNITS), *[(UNITS,)] * 3]
    scorer = Scorer(*((0.1 * torch.randn(shape)).requires_grad_() for shape in shapes))
    optimizer = torch.optim.AdamW(scorer)
    steps = EPOCHS * len(batches)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, PEAK_RATE, total_steps=steps)
    for batch in batches * EPOCHS:
        optimizer.zero_grad()
        surprise(scorer, batch).backward()
        optimizer.step()
        schedule.step()
    return scorer


def save(scorer: Scorer) -> None:
    rounded = (weights.detach().double().round(decimals=DECIMALS).tolist() for weights in scorer)
    text = json.dumps(dict(zip(Scorer._fields, rounded, strict=True)))
    FITTED.write_text(text.replace("], ", "],\n") + "\n")


if __name__ == "__main__":
    questions, *files = map(Path, sys.argv[1:])
    prompts = tuning_prompts(questions)
    save(fit([example for path in files for example in examples(path, prompts)]))
