"""How much each of the drafter's sources counts. benchmarks/fit_drafter.py fits these numbers.

A source proposes tokens, each with a strength of up to 255. A token's score is the square of the
sum of strength times vote, and its chance is its share of all the scores.
"""

from dataclasses import dataclass

# What followed in the text so far, by the length of the matching context.
TEXT_VOTES = {5: 183, 3: 137, 2: 75, 1: 21}
# What the model lately predicted on any row, rejected ones too. The key lists the places of the
# context that must match, where 0 is the latest token: without 0, a wrong draft token shows what
# follows the right one. The votes are for the newest prediction, and then for older ones.
RECENT_VOTES = {
    (0, 1, 2): (107,),
    (0, 1): (102, 86, 44),
    (0,): (85, 49, 42),
    (1, 2, 3): (8, 35, 33),
    (1, 2): (31,),
    (0, 2, 3): (119,),
}
# The file's n-gram table, by the length of the context.
TABLE_VOTES = {3: 56, 2: 43, 1: 37}
STAND_IN_VOTE = 23  # its row for a similar token, where the latest token has none
COMMON_VOTE = 38  # its likeliest tokens anywhere
UNKNOWN_VOTES = 25500  # the sum of strength times vote that stands for all tokens not proposed

LARGEST_VOTE = 255


def _by_source() -> dict[str, int]:
    votes = {f"text, length {length}": vote for length, vote in TEXT_VOTES.items()}
    for places, by_age in RECENT_VOTES.items():
        votes |= {f"recent, places {places}, age {age}": vote for age, vote in enumerate(by_age)}
    votes |= {f"table, length {length}": vote for length, vote in TABLE_VOTES.items()}
    return votes | {"table, stand-in": STAND_IN_VOTE, "table, common": COMMON_VOTE}


SOURCES = tuple(_by_source())  # in the order in which a file stores their votes


@dataclass(frozen=True)
class Votes:
    by_source: tuple[int, ...]
    unknown: int


FITTED_VOTES = Votes(tuple(_by_source().values()), UNKNOWN_VOTES)
