"""The rule of eviction, stated plainly and without `InputManager`, to hold the runner against.

docs/runner-contract.md gives the rule in words. Here nothing is ever evicted or overwritten: each
token gets a cache that is built afresh from all earlier keys and values.
"""

import statistics
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from ane_llama.model.interface import MASKED, Interface, State, TensorSpec
from ane_llama.runtime.engines import Engine
from ane_llama.runtime.session import Step


def visible(interface: Interface, length: int, cache_size: int, n_sinks: int) -> dict[str, Tensor]:
    """By cache group, whether token i sees token j: sinks, the latest tokens, and itself."""
    query, key = torch.arange(length)[:, None], torch.arange(length)
    masks = {}
    for name, group in interface.groups.items():
        pinned, latest = n_sinks, cache_size - n_sinks
        if not group.sinks:
            pinned, latest = 0, min(cache_size, (group.window or length) - 1)
        masks[name] = (key <= query) & ((key < pinned) | (query - key <= latest))
    return masks


class PlainRunner:
    """Notes the keys and values of another runner's steps, and computes a step's first token again.

    Attention sees only distances. So keys are noted without RoPE, and the token to compute stands
    at position 0, with its keys rotated to their distances behind it. The inputs of a cache group
    that has no sinks, such as a recurrent state, are taken as that runner gave them.
    """

    def __init__(self, engine: Engine, cache_size: int, n_sinks: int):
        self._engine, self._cache_size, self._n_sinks = engine, cache_size, n_sinks
        self._interface = engine.signature.interface
        groups = self._interface.groups
        self._states = [state for state in self._interface.states if groups[state.group].sinks]
        self._noted: dict[str, list[Tensor]] = defaultdict(list)  # by the name of a K or V input

    def note(self, inputs: Sequence[Tensor], step: Step) -> None:
        specs = [spec for spec in self._interface.step.outputs if spec.role == "state_rows"]
        outputs = {spec.name: tensor for spec, tensor in zip(specs, step.new_kv, strict=True)}
        for state in self._states:
            keys, values = (outputs[name][:, :, : step.rows] for name in state.outputs)
            if state.rotated:
                keys = _rotated(keys, -self._angles(inputs, state)[: step.rows], state)
            for name, rows in zip(state.inputs, (keys, values), strict=True):
                self._noted[name].append(rows.clone())  # the next step overwrites the outputs

    def logits(self, given: Sequence[Tensor], position: int, sink_shift: int) -> Tensor:
        """For row 0 of a step with these inputs, at a position where the cache is full."""
        cache = self._cache(position, sink_shift)
        pairs = zip(self._interface.step.inputs, given, strict=True)
        inputs = [self._input(spec, tensor, cache) for spec, tensor in pairs]
        outputs = self._engine.run(self._interface.step_method, inputs)
        return Step(self._engine, outputs, 1).logits(0)

    def sinks_error(self, inputs: Sequence[Tensor], position: int, sink_shift: int) -> float:
        """How far the sinks' keys in a step's inputs are from ours, as a share of their size."""
        names = (spec.name for spec in self._interface.step.inputs)
        given, cache = dict(zip(names, inputs, strict=True)), self._cache(position, sink_shift)
        errors = []
        for state in self._states:
            theirs, ours = (held[state.inputs[0]][:, :, : self._n_sinks] for held in (given, cache))
            if state.rotated:
                theirs = _rotated(theirs, -self._angles(inputs, state)[0], state)
            errors.append(((theirs - ours).norm() / ours.float().norm().clamp(min=1e-6)).item())
        return statistics.fmean(errors)

    def _cache(self, position: int, sink_shift: int) -> dict[str, Tensor]:
        """The sinks, and then the tokens before this position."""
        sinks = torch.arange(self._n_sinks)
        window = torch.arange(position - (self._cache_size - self._n_sinks), position)
        in_view = torch.cat([sinks, window])
        distances = torch.cat([sinks + sink_shift, window]) - position
        cache = {name: torch.cat(rows, 2)[:, :, in_view] for name, rows in self._noted.items()}
        for state in self._states:
            rope = self._interface.groups[state.group].rope
            if state.rotated and rope:
                angles = distances[:, None] * torch.tensor(rope.frequencies, dtype=torch.float64)
                keys = state.inputs[0]
                cache[keys] = _rotated(cache[keys], angles, state)
        return cache

    def _input(self, spec: TensorSpec, given: Tensor, cache: dict[str, Tensor]) -> Tensor:
        """Every row sees the cache and the first row."""
        group = self._interface.groups.get(spec.group or "")
        if group is None or not group.sinks or spec.role == "query_scale":
            return given
        tensor = torch.zeros_like(given)  # as `sin` is at position 0
        if spec.role == "state":
            tensor[:, :, : self._cache_size] = cache[spec.name]
        elif spec.role == "mask":
            tensor[:, self._cache_size :] = MASKED
            tensor[:, group.slots] = 0
        elif spec.role == "cos" and group.rope:
            tensor.fill_(group.rope.amplitude)
        return tensor

    def _angles(self, inputs: Sequence[Tensor], state: State) -> Tensor:
        """By which a step's inputs have the graph rotate each row's keys."""
        tables = {
            spec.role: tensor.double().chunk(2, -1)[-1]  # in this half, `sin` has its own sign
            for spec, tensor in zip(self._interface.step.inputs, inputs, strict=True)
            if spec.group == state.group and spec.role in ("cos", "sin")
        }
        return torch.atan2(tables["sin"], tables["cos"])


def _rotated(keys: Tensor, angles: Tensor, state: State) -> Tensor:
    """The graph takes an offset off each key after RoPE, so a rotation must put that back first."""
    offset = torch.zeros_like(keys[:, :, :1], dtype=torch.float32).flatten()
    offset[: len(state.key_offset)] = torch.tensor(state.key_offset)
    offset = offset.view(1, keys.shape[1], 1, -1)
    first, second = (keys + offset).chunk(2, -1)
    cos, sin = angles.cos().float(), angles.sin().float()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1) - offset
