"""The drafter's votes travel in the file."""

from dataclasses import replace

import pytest
from conftest import RELEASED

from ane_llama.pte.draft_votes import FITTED_VOTES, SOURCES, Votes
from ane_llama.pte.ngram_table import NgramTable, with_votes
from ane_llama.runtime.drafting import Drafter


def draft(table):
    drafter = Drafter(table and NgramTable.unpack(table))
    drafter.extend([7, 8, 9, 5, 9, 6, 7, 8])
    return drafter.draft(9, 8, 4)


@pytest.mark.parametrize("folder", [None, "weights1", "weights2"])
def test_adding_the_votes_changes_no_draft(folder):
    table = folder and (RELEASED / folder / "ngram_table.npz").read_bytes()
    stored = with_votes(table)
    assert NgramTable.unpack(stored).votes == FITTED_VOTES
    assert draft(stored) == draft(table)


def test_the_files_own_votes_count():
    by_source = tuple(255 * (source == "text, length 1") for source in SOURCES)
    votes = Votes(by_source, FITTED_VOTES.unknown)
    table = replace(NgramTable.unpack(with_votes(None)), votes=votes)
    # 5 followed the longer match, and 6 is what followed the last token most recently.
    assert draft(with_votes(None))[0][1] == 5
    assert draft(table.pack())[0][1] == 6
