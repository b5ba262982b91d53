"""A model with its tokenizer: text in, text out. The Python interface and the commands both use it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch

from ane_llama.checkpoints import Checkpoint
from ane_llama.errors import AneLlamaError
from ane_llama.model.devices import CPU
from ane_llama.pte.container import read_contents
from ane_llama.pte.limits import MAX_SEQ_LENGTH, SEQ_LENGTH, check_window, checked, optional
from ane_llama.pte.ngram_table import NgramTable
from ane_llama.pte.signature import Signature
from ane_llama.quantization.store import Quantized, choose_tokenizer, weights_of
from ane_llama.runtime.drafting import Drafter
from ane_llama.runtime.engines import EagerEngine, Engine, open_engine
from ane_llama.runtime.generation import Generation, decode
from ane_llama.runtime.sampling import DecodingOptions, Sampler
from ane_llama.runtime.session import Session
from ane_llama.tokenizers import TextStream, Tokenizer, unpack_tokenizer


class Model:
    """Each call starts from an empty cache, and `last` holds its ids, stop reason and times."""

    def __init__(
        self,
        signature: Signature,
        tokenizer: Tokenizer,
        engine_for: Callable[[Signature], Engine],
        ngram_table: NgramTable | None = None,
        n_sinks: int | None = None,
        files: Sequence[Path] = (),
    ):
        self.signature, self.tokenizer = signature, tokenizer
        self.files = (*files, *tokenizer.files)  # no output may replace these
        self._engine_for, self._ngram_table, self._n_sinks = engine_for, ngram_table, n_sinks
        self.last: Generation | None = None

    @cached_property
    def session(self) -> Session:
        """Made on first use, so that a command can refuse bad input before the slow load."""
        return Session(self._engine_for(self.signature), self._n_sinks, self.signature.cache_size)

    def resized(self, seq_length: int, cache_size: int, n_sinks: int | None = None) -> "Model":
        """The same weights in other shapes. A .pte keeps its rows, and has its cache masked down."""
        check_window(self.signature.config, cache_size)
        signature = replace(self.signature, seq_length=seq_length, cache_size=cache_size)
        return Model(signature, self.tokenizer, self._engine_for, self._ngram_table, n_sinks)

    def stream(
        self,
        prompt: str,
        *,
        n_steps: int | None = None,
        temperature: float = DecodingOptions.temperature,
        top_p: float = DecodingOptions.top_p,
        top_k: int = DecodingOptions.top_k,
        seed: int | None = None,
        max_seq_length: int | None = None,
        speculation: bool = True,
    ) -> Iterator[str]:
        """The continuation of a prompt, a fragment at a time."""
        limit = self.signature.max_seq_length if max_seq_length is None else max_seq_length
        options = DecodingOptions(temperature, top_p, top_k, seed, n_steps, limit, speculation)
        if not (ids := self.tokenizer.encode_prompt(checked("prompt", prompt))):
            raise AneLlamaError(
                "the prompt has 0 tokens, and this model needs at least 1: it uses no BOS. Give a `prompt`."
            )
        self.restart(options)
        return self.continue_with(ids)

    def generate(self, prompt: str, **options: Any) -> str:
        """The whole continuation. Takes the options of `stream`."""
        return "".join(self.stream(prompt, **options))

    def restart(self, options: DecodingOptions, n_sinks: int | None = None) -> None:
        self.last = None
        self.session.manager.reset(n_sinks=n_sinks)
        self._sampler = Sampler(options, self.tokenizer.vocab_size)
        self._drafter = Drafter(self._ngram_table) if options.speculation else None

    def continue_with(self, ids: list[int]) -> Iterator[str]:
        """The text that follows these ids, after all that the cache holds."""
        length, limit = self.session.manager.position + len(ids), self._sampler.options.max_seq_length
        if limit is not None and length >= limit:
            raise AneLlamaError(
                f"the prompt comes to {length} tokens, and max_seq_length is {limit}. "
                "Shorten it, or raise `max_seq_length`: that needs no new export."
            )
        self.last = Generation(self.session.engine.name, ids)
        return self._text(self.last)

    def _text(self, result: Generation) -> Iterator[str]:
        stop_ids = {*self.signature.stop_ids, *self.tokenizer.stop_ids}
        tokens = decode(self.session, result, self._sampler, self._drafter, stop_ids)
        stream = TextStream(self.tokenizer, result.prompt_token_ids)
        while self.last is result:
            token = next(tokens, None)
            if fragment := stream.flush() if token is None else stream.push(token):
                result.text += fragment
                yield fragment
            if token is None:
                return
        raise AneLlamaError("a later call took over this stream's cache. Load the model twice to run both.")


def from_file(
    path: Path, tokenizer: str | Path | None = None, engine: str | None = None, n_sinks: int | None = None
) -> Model:
    contents = read_contents(path)
    stored = unpack_tokenizer(contents.tokenizer) if contents.tokenizer else None
    if (used := choose_tokenizer(tokenizer, stored, path, contents.signature.config.vocab_size)) is None:
        raise AneLlamaError(f"{path} carries no tokenizer. Name one with `tokenizer`.")
    opened = cache(lambda: open_engine(path, contents.signature, engine))
    table = NgramTable.unpack(contents.ngram_table) if contents.ngram_table else None
    return Model(contents.signature, used, lambda _: opened(), table, n_sinks, [path])


def from_checkpoint(
    source: Checkpoint | Quantized, dtype: str = "fp32", tokenizer: Tokenizer | None = None, device: torch.device = CPU
) -> Model:
    """On the eager engine, in the default shapes until it is resized."""
    config, weights = source.config, cache(lambda: weights_of(source).resident())
    sizes = (SEQ_LENGTH, MAX_SEQ_LENGTH - SEQ_LENGTH, MAX_SEQ_LENGTH)
    return Model(
        Signature(config, *sizes, dtype, "eager", stop_ids=config.stop_ids),
        tokenizer or source.required_tokenizer(),
        lambda shapes: EagerEngine(weights(), shapes, device),
        NgramTable.unpack(source.ngram_table) if isinstance(source, Quantized) else None,
        files=source.files,
    )


def load(
    path: str | Path, *, tokenizer: str | Path | None = None, engine: str | None = None, n_sinks: int | None = None
) -> Model:
    """Open a .pte. `tokenizer` is needed only when the file carries none."""
    given = map(optional, ("tokenizer", "engine", "n_sinks"), (tokenizer, engine, n_sinks))
    model = from_file(Path(checked("path", path)), *given)
    model.restart(DecodingOptions())  # a file that cannot load fails here, and not at the first prompt
    return model
