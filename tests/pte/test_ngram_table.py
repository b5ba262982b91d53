"""The drafter's scorer travels in the file."""

from dataclasses import replace

import numpy as np
import pytest
from conftest import RELEASED

from ane_llama.pte.draft_scorer import SOURCES, UNITS, Scorer
from ane_llama.pte.ngram_table import NgramTable, with_scorer
from ane_llama.runtime.drafting import Drafter


def draft(table):
    drafter = Drafter(table and NgramTable.unpack(table))
    drafter.evidence.extend([7, 8, 9, 5, 9, 6, 7, 8])
    return drafter.draft(9, 8, 4)


@pytest.mark.parametrize("folder", [None, "weights1", "weights2"])
def test_adding_the_scorer_changes_no_draft(folder):
    table = folder and (RELEASED / folder / "ngram_table.npz").read_bytes()
    assert draft(with_scorer(table)) == draft(table)


def test_the_files_own_scorer_counts():
    table = NgramTable.unpack(with_scorer(None))
    scorer = Scorer(*map(np.zeros_like, table.scorer))._replace(output=np.ones(UNITS, np.float32))
    scorer.candidate[SOURCES.index("text, length 1")] = 1
    # 5 followed the longer match, and 6 is what followed the last token most recently.
    assert draft(table.pack())[0][1] == 5
    assert draft(replace(table, scorer=scorer).pack())[0][1] == 6
