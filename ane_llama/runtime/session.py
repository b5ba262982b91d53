"""An engine and an InputManager: token ids in, logits out."""

import math
from collections.abc import Iterator, Sequence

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
    """One step's outputs, valid until the next step. The head runs only if logits are read.

    It takes `seq_length` rows at most, so a wider step's logits come a window at a time.
    """

    def __init__(self, engine: Engine, outputs: Sequence[Tensor], rows: int):
        self._engine, self.rows = engine, rows
        self._outputs = _by_role(engine.signature.interface.step, outputs)
        self.new_kv = self._outputs.get("state_rows", [])
        self.window_rows = min(rows, engine.signature.seq_length)
        self._held: tuple[int, dict[str, list[Tensor]]] | None = None

    @property
    def _last_window(self) -> int:
        return self.rows - self.window_rows

    def _head_outputs(self, first: int) -> dict[str, list[Tensor]]:
        """For the window that starts at that row."""
        if "logits" in self._outputs:
            return self._outputs
        if self._held is None or self._held[0] != first:
            signature = self._engine.signature
            rows = slice(first, first + signature.seq_length)
            outputs = self._engine.run(HEAD, [x[:, rows] for x in self._outputs["hidden"]])
            self._held = first, _by_role(signature.interface.methods[HEAD], outputs)
        return self._held[1]

    @property
    def parts(self) -> list[Tensor]:
        """The last window's logits, up to a constant for each row: [rows, a run of ids] each."""
        parts = self._head_outputs(self._last_window)["logits"]
        return [part[0, : self.window_rows] for part in parts]

    def logits(self, row: int | None = None) -> Tensor:
        """Of one row, or of all."""
        if row is not None:
            row = range(self.rows)[row]
            first = min(row, self._last_window)
            return self._logits(first, row - first)
        windows = []
        for start in range(0, self.rows, self.window_rows):
            first = min(start, self._last_window)
            windows.append(self._logits(first, slice(start - first, self.window_rows)))
        return torch.cat(windows) if len(windows) > 1 else windows[0]

    def _logits(self, first: int, rows: int | slice) -> Tensor:
        outputs = self._head_outputs(first)
        # NumPy indexes and joins quicker.
        joined = np.concatenate([part.numpy()[0, rows] for part in outputs["logits"]], -1)
        logits = torch.from_numpy(joined).float()
        for offset in outputs.get("logit_offset", ()):
            logits += offset[0, rows].float()
        if not math.isfinite(logits.sum()):
            raise NumericalError(
                "the model's logits are not finite, most likely from an fp16 overflow. "
                "`ane-llama verify` finds the stage and the op."
            )
        return logits


class _Meter:
    """An engine that counts the bytes of weights and of state that its calls read."""

    def __init__(self, engine: Engine):
        self.engine, self.name, self.signature = engine, engine.name, engine.signature
        self.bytes_read = 0
        inputs = self.signature.interface.step.inputs
        self._state_places = [place for place, spec in enumerate(inputs) if spec.role == "state"]

    def run(self, method: str, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        weights = self.signature.weight_bytes
        if method != HEAD:
            self.bytes_read += weights.body + sum(inputs[i].nbytes for i in self._state_places)
        if method == HEAD or HEAD not in self.signature.interface.methods:
            self.bytes_read += weights.head
        return self.engine.run(method, inputs)


class Session:
    def __init__(
        self,
        engine: Engine,
        n_sinks: int | None = None,
        cache_size: int | None = None,
        eviction: str | None = None,
        all_shapes: bool = True,
    ):
        self.meter = _Meter(engine)
        self.signature = engine.signature
        self.manager = InputManager(
            engine.signature,
            n_sinks=n_sinks,
            cache_size=cache_size,
            eviction=eviction,
            all_shapes=all_shapes,
        )

    @property
    def engine(self) -> Engine:
        return self.meter.engine

    def step(self, tokens: Sequence[int], parents: Sequence[int] | None = None) -> Step:
        """Call the model once. Nothing enters the cache until the manager commits it."""
        inputs = self.manager.prepare(tokens, parents)
        outputs = self.meter.run(self.manager.method, inputs)
        return Step(self.meter, outputs, len(tokens))

    def feed(self, ids: Sequence[int]) -> Iterator[Step]:
        """Put ids into the cache, in as many steps as they need."""
        start = 0
        while start < len(ids):
            chunk = ids[start : start + self.manager.prompt_step(len(ids) - start)]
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
