"""An engine and an InputManager: token ids in, logits out."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ane_llama.errors import NumericalError
from ane_llama.runtime.engines import Engine
from ane_llama.runtime.keydiff import KeyDiffManager
from ane_llama.runtime.rewinding import RingManager


@dataclass(frozen=True)
class Step:
    """One call's outputs. They may live in the engine's memory, and are valid until its next call."""

    parts: list[Tensor]  # each [tokens, a run of the vocabulary]
    new_kv: Sequence[Tensor]

    def logits(self, rows: int | slice = slice(None)) -> Tensor:
        logits = torch.cat([part[rows] for part in self.parts], -1).float()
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
        manager = KeyDiffManager if eviction == "keydiff" else RingManager
        self.manager = manager(engine.signature, n_sinks=n_sinks, cache_size=cache_size)

    def step(self, tokens: Sequence[int], parents: Sequence[int] | None = None) -> Step:
        """Call the model once. Nothing enters the cache until the manager commits it."""
        outputs = self.engine(self.manager.prepare(tokens, parents))
        count = len(self.signature.logit_parts)
        return Step([part[0, : len(tokens)] for part in outputs[:count]], outputs[count:])

    def feed(self, ids: Sequence[int]) -> Iterator[Step]:
        """Put ids into the cache, in as many steps as they need."""
        start = 0
        while start < len(ids):
            chunk = ids[start : start + self.manager.room]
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
