"""A text that is long enough to evict and to move the sinks, fed through `InputManager`."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from typing import NamedTuple

import torch
from torch import Tensor

from ane_llama.analysis.stages.outcome import REPORT, Failed
from ane_llama.analysis.stages.plain_runner import PlainRunner
from ane_llama.pte.signature import Signature
from ane_llama.runtime.engines import Engine
from ane_llama.runtime.input_manager import InputManager
from ane_llama.runtime.session import Step

_AFFORDABLE_SLOTS, _MASKED_SLOTS = 2048, 256  # a cache above the first is masked to the second
_STRIDE = 64  # the sinks are made to move this soon after the cache fills
_BEFORE_EVICTING = 128  # tokens whose logits are kept


class StepInputs(NamedTuple):
    position: int
    tensors: list[Tensor]


@dataclass
class LongRun:
    ids: list[int]
    cache_size: int
    n_sinks: int
    plain: PlainRunner | None  # where there are sinks, whose rule it knows
    unmoved: dict[int, Tensor] = field(default_factory=dict)  # logits by position
    moved: dict[int, Tensor] = field(default_factory=dict)  # of the step after the sinks moved
    sink_shift: int = 0
    sinks_error: float = 0  # against the plain runner's, in that step
    # Of the last step before the move, and of that one.
    before: StepInputs | None = None
    after: StepInputs | None = None

    @property
    def logits(self) -> Tensor:
        return torch.stack([*self.unmoved.values(), *self.moved.values()])


def run_past_a_move(engine: Engine, text: Sequence[int]) -> LongRun:
    """The text is repeated as often as that takes."""
    interface, slots = engine.signature.interface, engine.signature.cache_size
    cache_size = slots if slots <= _AFFORDABLE_SLOTS else _MASKED_SLOTS
    manager = InputManager(
        _trained_on(engine.signature, cache_size + _STRIDE), cache_size=cache_size
    )
    ids = list(islice(cycle(text), cache_size + _STRIDE + 1))
    has_sinks = any(group.sinks for group in interface.groups.values())
    plain = PlainRunner(engine, cache_size, manager.n_sinks) if has_sinks else None
    run = LongRun(ids, cache_size, manager.n_sinks, plain)

    while manager.position < len(ids) and not run.moved:
        start = manager.position
        positions = range(start, min(start + manager.room, len(ids)))
        inputs = manager.prepare(ids[start : positions.stop])
        step = Step(engine, engine.run(interface.step_method, inputs), len(positions))
        if plain:
            plain.note(inputs, step)
        if manager.sink_shift:
            run.sink_shift, run.after = manager.sink_shift, _copied(start, inputs)
            run.moved.update(zip(positions, step.logits(), strict=True))
            if plain:
                run.sinks_error = plain.sinks_error(inputs, start, run.sink_shift)
        elif positions.stop > cache_size - _BEFORE_EVICTING:
            run.before = _copied(start, inputs)
            run.unmoved.update(zip(positions, step.logits(), strict=True))
        manager.commit(step.new_kv)
    if has_sinks and run.n_sinks and not run.moved:
        raise Failed(f"the sinks did not move in {len(ids)} tokens. {REPORT}")
    return run


def _copied(position: int, inputs: Sequence[Tensor]) -> StepInputs:
    return StepInputs(position, [tensor.clone() for tensor in inputs])


def _trained_on(signature: Signature, length: int) -> Signature:
    """A runner keeps the sinks within the trained length, so a shorter one moves them sooner."""
    groups = {
        name: replace(group, trained_length=min(group.trained_length or length, length))
        for name, group in signature.interface.groups.items()
    }
    return replace(signature, interface=replace(signature.interface, groups=groups))
