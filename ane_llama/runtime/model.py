"""The Python interface for running a .pte."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ane_llama.errors import AneLlamaError
from ane_llama.pte.container import read_contents
from ane_llama.runtime.generation import Generation, Limits
from ane_llama.runtime.loading import open_runner
from ane_llama.runtime.runner import Runner
from ane_llama.runtime.sampling import Sampling


class Model:
    """A loaded .pte. Each call starts from an empty cache, and `last` holds its ids, stop reason and times."""

    def __init__(self, runner: Runner):
        self._runner = runner
        self.signature = runner.session.signature
        self.last: Generation | None = None

    def stream(
        self,
        prompt: str,
        *,
        n_steps: int | None = None,
        temperature: float = Sampling.temperature,
        top_p: float = Sampling.top_p,
        top_k: int = Sampling.top_k,
        seed: int | None = None,
        max_seq_length: int | None = None,
        speculation: bool = True,
    ) -> Iterator[str]:
        """The continuation of a prompt, a fragment at a time."""
        limits = Limits(n_steps, self.signature.max_seq_length if max_seq_length is None else max_seq_length)
        self._runner.restart(Sampling(temperature, top_p, top_k, seed), speculation)
        self.last = None
        self.last, fragments = self._runner.continue_with(self._runner.encode(prompt), limits)
        return self._while_last(self.last, fragments)

    def _while_last(self, result: Generation, fragments: Iterator[str]) -> Iterator[str]:
        while self.last is result:
            if (fragment := next(fragments, None)) is None:
                return
            yield fragment
        raise AneLlamaError("a later call took over this stream's cache. Load the model twice to run both.")

    def generate(self, prompt: str, **options: Any) -> str:
        """The whole continuation. Takes the options of `stream`."""
        return "".join(self.stream(prompt, **options))


def load(
    path: str | Path, *, tokenizer: str | Path | None = None, engine: str | None = None, n_sinks: int | None = None
) -> Model:
    """Open a .pte. `tokenizer` is needed only when the file carries none."""
    return Model(open_runner(Path(path), read_contents(Path(path)), tokenizer, engine, n_sinks))
