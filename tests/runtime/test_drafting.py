"""What a draft holds. That drafts leave the text unchanged is in test_generation.py."""

import random

import numpy as np
import pytest
import torch

from ane_llama.pte.ngram_table import NgramTable, pack_ngram_table
from ane_llama.runtime.draft_copies import LOOK_BACK, Copies
from ane_llama.runtime.drafting import Drafter

VOCAB = 400


def certain(ids):
    return [40 * torch.eye(VOCAB)[ids]]


def follows(draft, ids):
    """The rows that a step would keep, if the model went on from the root with `ids`."""
    rows = {(parent, token): row for row, (token, parent) in enumerate(zip(*draft, strict=True))}
    path = [0]
    while len(path) <= len(ids) and (path[-1], ids[len(path) - 1]) in rows:
        path.append(rows[path[-1], ids[len(path) - 1]])
    return path


def steps_to_write(reply, prompt, drafter):
    """Each step's rows and kept rows. Off the reply's path, the model predicts nothing of use."""
    drafter.evidence.extend(prompt[:-1])
    drafter.evidence.learn(prompt[-1:], [-1], certain(reply[:1]), [0])
    done, steps = 0, []
    while done < len(reply) - 1:
        tokens, parents = draft = drafter.draft(reply[done], 32, 32)
        path = follows(draft, reply[done + 1 : -1])
        predicted = [0] * len(tokens)
        for depth, row in enumerate(path):
            predicted[row] = reply[done + depth + 1]
        drafter.evidence.learn(tokens, parents, certain(predicted), path)
        done += len(path)
        steps.append((len(tokens), len(path)))
    return steps


def test_a_draft_is_a_tree_within_its_rows_and_room():
    rng, drafter = random.Random(0), Drafter()
    drafter.evidence.extend([rng.randrange(5) for _ in range(200)])
    tokens, parents = drafter.draft(1, 16, 3)
    depths = [1]
    for parent in parents[1:]:
        depths.append(depths[parent] + 1)
    assert 4 < len(set(zip(parents, tokens, strict=True))) == len(tokens) <= 16
    assert max(depths) == 3


def test_the_drafter_follows_the_text_the_models_predictions_and_the_files_table():
    texts, steps = Drafter(), Drafter()
    texts.evidence.extend([7, 8, 9, 10, 11, 12, 7, 8])
    assert len(follows(texts.draft(9, 8, 4), [10, 11, 12])) == 4
    steps.evidence.learn([1, 2, 3, 4], range(-1, 3), certain([2, 3, 4, 5]), [0])
    assert len(follows(steps.draft(2, 8, 4), [3, 4, 5])) == 4
    tokens, logits = torch.arange(1, 17).view(2, 8), torch.tensor([40.0] + [0] * 7).expand(2, 8, 8)
    table = pack_ngram_table(
        tokens, (tokens[..., None] + torch.arange(1, 9)) % 20, logits, torch.eye(20), 99
    )
    assert len(follows(Drafter(NgramTable.unpack(table)).draft(11, 8, 4), [12, 13, 14])) == 4


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("row_cost", [0, 0.2])
def test_a_long_copy_fills_the_step(row_cost, seed):
    """Its words recur, so the last few tokens alone would often point to the wrong place."""
    text = random.Random(seed).choices(range(1, 25), k=300)
    _, kept = np.transpose(steps_to_write(text[20:], text, Drafter(row_cost=row_cost)))
    copied_before = kept.cumsum() - kept
    assert set(kept[copied_before >= 40][:-1]) == {32}


def test_rows_that_cost_are_left_out_of_a_guess():
    text = random.Random(0).choices(range(1, 60), k=400)
    prompt, reply = text[:340], text[340:]
    assert {rows for rows, _ in steps_to_write(reply, prompt, Drafter())} == {32}
    costly = steps_to_write(reply, prompt, Drafter(row_cost=0.2))
    assert np.median([rows for rows, _ in costly]) <= 4


@pytest.mark.parametrize(
    "edit",
    [[50, 99, 52], [50, 99, 51, 52], [50, 52], [49, 52]],
    ids=["swap", "add", "cut", "cut 2"],
)
def test_a_copy_is_found_again_after_an_edit(edit):
    """52 also comes later, where a match of one token would point."""
    copies = Copies()
    for token in [*[7] * (LOOK_BACK + 990), *range(30, 60), 52, 8, 9]:
        copies.add(token)
    for token in [*range(35, edit[0]), *edit]:
        copies.follow(token)
    proposed = [int(each) >> 8 for each in copies.propose(copies.scores).ravel() if each]
    # Two tokens left out also read as one swapped or put in, until the next one tells.
    assert 53 in proposed[: 3 if edit == [49, 52] else 1]
