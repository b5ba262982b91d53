"""An engine and an InputManager: token ids in, logits out."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ane_llama.errors import NumericalError
from ane_llama.model.interface import HEAD, Method
from ane_llama.runtime.engines import Engine
from ane_llama.runtime.input_manager import InputManager


def _by_role(method: Method, outputs: Sequence[Tensor]) -> dict[str, list[Tensor]]:
    found: dict[str, list[Tensor]] = {}
    for spec, tensor in zip(method.outputs, outputs, strict=True):
        found.setdefault(spec.role, []).append(tensor)
    return found


class Step:
    """One step's outputs, valid until the next step. The head runs only if logits are read."""

    def __init__(self, engine: Engine, outputs: Sequence[Tensor], rows: int):
        self._engine, self.rows = engine, rows
        self._outputs = _by_role(engine.signature.interface.step, outputs)
        self.new_kv = self._outputs.get("state_rows", [])

    @cached_property
    def _head_outputs(self) -> dict[str, list[Tensor]]:
        if "logits" in self._outputs:
            return self._outputs
        head = self._engine.signature.interface.methods[HEAD]
        return _by_role(head, self._engine.run(HEAD, self._outputs["hidden"]))

    @cached_property
    def parts(self) -> list[Tensor]:
        """The logits up to a constant for each row. Each is [rows, a run of the vocabulary]."""
        return [part[0, : self.rows] for part in self._head_outputs["logits"]]

    @cached_property
    def _arrays(self) -> list[np.ndarray]:
        """The same memory, which NumPy indexes and joins quicker."""
        return [part.numpy()[0, : self.rows] for part in self._head_outputs["logits"]]

    def logits(self, rows: int | slice = slice(None)) -> Tensor:
        joined = np.concatenate([part[rows] for part in self._arrays], -1)
        logits = torch.from_numpy(joined).float()
        for offset in self._head_outputs.get("logit_offset", ()):
            logits += offset[0, : self.rows][rows].float()
        if not math.isfinite(logits.sum()):
            raise NumericalError(
                "the model's logits are not finite, most likely from an fp16 overflow. "
                "`ane-llama verify` finds the stage and the op."
            )
        return logits


class Session:
    def __init__(
        self,
        engine: Engine,
        n_sinks: int | None = None,
        cache_size: int | None = None,
        eviction: str | None = None,
    ):
        self.engine = engine
        self.signature = engine.signature
        self.manager = InputManager(
            engine.signature, n_sinks=n_sinks, cache_size=cache_size, eviction=eviction
        )

    def step(self, tokens: Sequence[int], parents: Sequence[int] | None = None) -> Step:
        """Call the model once. Nothing enters the cache until the manager commits it."""
        inputs = self.manager.prepare(tokens, parents)
        outputs = self.engine.run(self.signature.interface.step_method, inputs)
        return Step(self.engine, outputs, len(tokens))

    def feed(self, ids: Sequence[int]) -> Iterator[Step]:
        """Put ids into the cache, in as many steps as they need."""
        start = 0
        while start < len(ids):
            chunk = ids[start : start + self.manager.prompt_room]
            step = self.step(chunk)
            self.manager.commit(step.new_kv)
            start += len(chunk)
            yield step

    def logits(self, ids: Sequence[int]) -> Tensor:
        return torch.cat([step.logits() for step in self.feed(ids)])

    def logits_after(self, ids: Sequence[int], skip: int) -> Tensor:
        """From an empty cache, the logits of all but the first `skip` ids."""
        self.manager.reset()
        for _ in self.feed(ids[:skip]):
            pass
        return self.logits(ids[skip:])
