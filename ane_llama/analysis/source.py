"""The options that name a model to analyse, and the model that they name."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch

from ane_llama.analysis.eager import from_checkpoint
from ane_llama.checkpoints import Checkpoint, check_params
from ane_llama.errors import AneLlamaError
from ane_llama.model.devices import CPU
from ane_llama.options import CHOICES, OPTIONS, PATH, Rule, checked, one_of
from ane_llama.quantization.store import Quantized, open_source
from ane_llama.runtime.model import Model, from_file

FILE = Rule(PATH.need, PATH.accepts, lambda path: Path(PATH.plain(path)))


@dataclass(frozen=True)
class Several:
    """A list of values that each follow a rule. One value alone is a list of one."""

    rule: Rule

    def check(self, name: str, given: Any) -> tuple[Any, ...]:
        is_one = isinstance(given, str) or getattr(given, "shape", None) == ()
        values = [given] if is_one or not isinstance(given, Iterable) else list(given)
        return tuple(self.rule.check(name, value) for value in values)


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """A .pte, a checkpoint, and the options that say how to read the checkpoint."""

    model: Path | None = None
    checkpoint: str | None = None
    params: str | None = None
    tokenizer: str | None = None
    rope_scale_factor: float | None = None
    adapter: str | None = None

    def rules(self) -> dict[str, Rule | Several]:
        return {**OPTIONS, "model": FILE}

    def __post_init__(self) -> None:
        rules = self.rules()
        for option in fields(self):
            given = getattr(self, option.name)
            rule = rules[option.name]
            value = option.default if given is None else rule.check(option.name, given)
            object.__setattr__(self, option.name, value)

    def refuse(self, names: Iterable[str], reason: str) -> None:
        for name in names:
            if getattr(self, name) is not None:
                raise AneLlamaError(f"`{name}` has no effect {reason}. Leave it out.")

    def open_checkpoint(
        self, tokenizer: str | None = None, resolve: bool = True
    ) -> Checkpoint | Quantized:
        return open_source(
            checked("checkpoint", self.checkpoint),
            self.params,
            tokenizer=tokenizer,
            rope_scale_factor=self.rope_scale_factor,
            adapter=self.adapter,
            resolve=resolve,
        )


@dataclass(frozen=True, kw_only=True)
class Source(Inputs):
    """Either a .pte on an engine that can run it, or a checkpoint on the eager engine."""

    engine: str | None = None

    def rules(self) -> dict[str, Rule | Several]:
        return super().rules() | {"engine": one_of((*CHOICES["engine"], "eager"))}

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.model is None) == (self.checkpoint is None):
            raise AneLlamaError(
                "give either `model` with a .pte or `checkpoint` with a checkpoint."
            )
        if self.engine == "eager" and self.model:
            raise AneLlamaError("`engine=eager` needs `checkpoint`.")
        if self.engine not in (None, "eager") and self.checkpoint:
            raise AneLlamaError(f"`engine={self.engine}` needs `model`.")

    def open(self, device: torch.device = CPU) -> Model:
        """No weights are loaded yet. `device` is for a checkpoint."""
        if self.model is None:
            return from_checkpoint(self.open_checkpoint(self.tokenizer), device=device)
        model = from_file(self.model, self.tokenizer, self.engine)
        if self.params:
            check_params(self.params, model.signature.config)
        return model


def with_source(source: str | Path | None, options: dict[str, Any]) -> dict[str, Any]:
    """A first argument is `model` if it is named like a .pte, and otherwise `checkpoint`."""
    if source is None:
        return options
    name = "model" if FILE.check("source", source).suffix.lower() == ".pte" else "checkpoint"
    if options.get(name) is not None:
        raise AneLlamaError(f"`{name}` is given twice: it is also the first argument.")
    return options | {name: source}
