"""The small network that turns the drafter's evidence into chances, and what it is shown.

benchmarks/fit_drafter.py fits it. One fit serves every model, since it never sees which token a
candidate is. A file carries it, so that a runner holds no fitted number.
"""

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

FITTED = Path(__file__).with_suffix(".json")
UNITS = 16

# What followed in the text so far, by the length of the matching context.
TEXT_LENGTHS = (5, 3, 2, 1)
# What the model lately predicted on any row, rejected ones too. The key lists the places of the
# context that must match, where 0 is the latest token: without 0, a wrong draft token shows what
# follows the right one. The value is how many predictions are kept, the newest first.
RECENT_AGES = {(0, 1, 2): 1, (0, 1): 3, (0,): 3, (1, 2, 3): 3, (1, 2): 1, (0, 2, 3): 1, (1,): 2}
# The file's n-gram table, by the length of the context.
TABLE_LENGTHS = (3, 2, 1)
# What the last step predicted for the token's place in the text, and for those beside it.
PLACE_SHIFTS = (-1, 0, 1)

BEST_COPY = "copy, the best aligned place"
HIT_RATE = "how often copying was right lately"

SOURCES = (
    *(f"text, length {length}" for length in TEXT_LENGTHS),
    *(
        f"recent, {places}, age {age}"
        for places, ages in RECENT_AGES.items()
        for age in range(ages)
    ),
    *(f"table, length {length}" for length in TABLE_LENGTHS),
    "table, the row of a similar token",
    "table, the likeliest tokens anywhere",
    *(f"last step, {shift} places on" for shift in PLACE_SHIFTS),
    BEST_COPY,
    "copy, other places",
)
# A source's feature is the strength that it gives the candidate.
CANDIDATE_FEATURES = (
    *SOURCES,
    "its logit in the root's place, under the root",
    "its logit in the root's place, further down",
    "how much the model predicted it lately",
    "it repeats the last token",
    "it repeats the one before",
    "it repeats one of the three before that",
)
# A source's feature is the strength of its first proposal.
NODE_FEATURES = (*SOURCES, HIT_RATE, "it is the root", "its depth")


class Scorer(NamedTuple):
    """One hidden layer. A candidate's chance is a softmax over its node's, and the unknown."""

    candidate: Any  # [CANDIDATE_FEATURES, UNITS]
    node: Any  # [NODE_FEATURES, UNITS]
    bias: Any  # [UNITS]
    unknown: Any  # [UNITS], in place of a candidate's part, for all the tokens not proposed
    output: Any  # [UNITS]

    @staticmethod
    def from_arrays(arrays: Mapping[str, np.ndarray]) -> "Scorer":
        return Scorer(*(arrays[f"scorer_{name}"] for name in Scorer._fields))

    def arrays(self) -> dict[str, np.ndarray]:
        return {f"scorer_{name}": array for name, array in self._asdict().items()}

    def scores(self, features: Any, nodes: Any, node_features: Any) -> tuple[Any, Any]:
        """Of the candidates, which lie under `nodes`, and of each node's unknown.

        It takes NumPy's arrays or torch's tensors.
        """
        shared = node_features @ self.node + self.bias
        hidden = (features @ self.candidate + shared[nodes], self.unknown + shared)
        of_candidates, of_unknown = (units.clip(min=0) @ self.output for units in hidden)
        return of_candidates, of_unknown


@cache
def fitted_scorer() -> Scorer:
    stored = json.loads(FITTED.read_text())
    return Scorer(*(np.array(stored[name], np.float32) for name in Scorer._fields))
