"""Follow a model from its checkpoint to the device, and name the first stage where it diverges."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from ane_llama.analysis.source import Inputs
from ane_llama.analysis.stages.checkpoint import checkpoint
from ane_llama.analysis.stages.device import device
from ane_llama.analysis.stages.network import lowered_program, quantized_weights, static_graph
from ane_llama.analysis.stages.outcome import Failed, Skipped
from ane_llama.analysis.stages.subject import Subject
from ane_llama.analysis.stages.tokenizer import tokenizer
from ane_llama.errors import NumericalError

Check = Callable[[Subject], str]
_CHECKS: tuple[Check, ...] = (
    tokenizer,
    checkpoint,
    static_graph,
    quantized_weights,
    lowered_program,
)


@dataclass(frozen=True)
class Stage:
    name: str
    status: Literal["passed", "failed", "skipped"]
    ok: bool  # unless it failed
    detail: str


@dataclass(frozen=True)
class Verification:
    ok: bool  # unless a stage failed
    verdict: str
    stages: list[Stage]  # up to the first that failed

    @staticmethod
    def of(stages: list[Stage]) -> "Verification":
        last = stages[-1]
        skipped = ", ".join(stage.name for stage in stages if stage.status == "skipped")
        if last.status == "failed":
            verdict = f"The stage {last.name} failed, and no later stage was run."
        elif skipped:
            verdict = "No stage failed, but not everything was checked."
        else:
            verdict = "Every stage passed."
        if skipped:
            verdict += f" Skipped: {skipped}."
        return Verification(last.ok, verdict, stages)


def verify(model: str | Path, checkpoint: str | Path, **options: Any) -> Verification:
    """Check a .pte against what it was exported from. The options are named as the flags are."""
    given = {"model": model, "checkpoint": checkpoint, **options}
    return Verification.of(list(run_stages(Inputs(**given))))


def run_stages(inputs: Inputs) -> Iterator[Stage]:
    """In order, up to the first that fails."""
    subject = Subject(inputs)
    checks = [*_CHECKS, device] if subject.signature.backend == "coreml" else _CHECKS
    for check in checks:
        stage = _run(check, subject)
        yield stage
        if not stage.ok:
            return


@torch.no_grad()
def _run(check: Check, subject: Subject) -> Stage:
    name = check.__name__
    try:
        return Stage(name, "passed", True, check(subject))
    except Skipped as reason:
        return Stage(name, "skipped", True, str(reason))
    except (Failed, NumericalError) as error:
        return Stage(name, "failed", False, str(error))
