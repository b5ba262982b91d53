"""What the last step's rows predicted for each place of the text, whatever tokens led there.

A row below several wrong tokens often still has the right one, or has it a place early or late.
"""

from collections.abc import Sequence

import numpy as np

from ane_llama.pte.draft_scorer import PLACE_SHIFTS
from ane_llama.pte.ngram_table import WIDTH, as_proposals, average_by_context

_EARLIEST = min(PLACE_SHIFTS)


def depths_of(parents: Sequence[int]) -> list[int]:
    depths = [0]
    for parent in parents[1:]:
        depths.append(depths[parent] + 1)
    return depths


class Places:
    def __init__(self) -> None:
        # From the earliest place that the new root's children read. The last row is empty.
        self._proposals = np.zeros((1, WIDTH), np.uint32)

    def learn(self, parents: Sequence[int], ids: np.ndarray, probs: np.ndarray, kept: int) -> None:
        """Each row's likeliest ids, in a step that added `kept` rows to the text."""
        depths = np.array(depths_of(parents))
        ahead = depths >= kept + _EARLIEST
        means = average_by_context(depths[ahead], ids[ahead], probs[ahead], WIDTH)
        self._proposals = np.zeros((len(means.ids) + 1, WIDTH), np.uint32)
        self._proposals[:-1] = as_proposals(means.ids, means.probs)

    def propose(self, depth: int) -> np.ndarray:
        """[PLACE_SHIFTS, WIDTH], to follow any node of that depth."""
        return self._proposals.take(np.add(PLACE_SHIFTS, depth - _EARLIEST), axis=0, mode="clip")
