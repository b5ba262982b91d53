"""How a stage ends other than by passing, and the comparison that most of them make."""

from collections.abc import Iterable

from torch import Tensor

from ane_llama.model.scoring import Score

EXACT_KL = 1e-4  # two float32 computations of one model
REPORT = "Please report this."


class Failed(Exception):
    """The stage's figures, and the fix to try."""


class Skipped(Exception):
    """What the stage could not check, and why."""


def compare(
    ours: Iterable[Tensor],
    expected: Iterable[Tensor],
    against: str,
    limit: float,
    fix: str,
    most_upsets: float = 1,
) -> str:
    """The figures of logits against the expected ones, text by text, if they are within limits."""
    score = Score()
    for logits, reference in zip(ours, expected, strict=True):
        score.add(logits, reference=reference)
    figures = f"KL {score.kl:.2g} to {against} (limit {limit:.2g})"
    figures += f", top-1 agreement {score.top1:.0%}"
    if not score.kl <= limit or score.upsets > most_upsets:  # a NaN fails too
        raise Failed(f"{figures}. {fix}")
    return figures
