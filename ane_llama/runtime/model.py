"""A model with its tokenizer: text in, text out. The Python interface and the commands both use it."""

import random
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from ane_llama.checkpoints.named_tokenizer import choose_tokenizer
from ane_llama.errors import AneLlamaError, TooLong
from ane_llama.options import checked, optional
from ane_llama.pte.container import read_contents
from ane_llama.pte.ngram_table import NgramTable
from ane_llama.pte.signature import Signature
from ane_llama.runtime.chat import checked_messages, checked_tools, checked_variables
from ane_llama.runtime.drafting import Drafter
from ane_llama.runtime.engines import Engine, open_engine
from ane_llama.runtime.generation import Generation, decode
from ane_llama.runtime.grammar import Grammar, Grammars
from ane_llama.runtime.input_manager import default_sinks
from ane_llama.runtime.reply import Reply
from ane_llama.runtime.sampling import DecodingOptions, Sampler
from ane_llama.runtime.session import Session
from ane_llama.tokenizers import TextStream, Tokenizer, unpack_tokenizer


@dataclass(frozen=True)
class Request:
    """A generation that has been checked and encoded, and has not touched the cache."""

    ids: list[int]
    options: DecodingOptions
    n_sinks: int
    grammar: Grammar | None = None
    tools: Collection[str] = ()


class Model:
    """A call feeds only what it does not share with the last one. `last` holds its ids, stop reason and times."""

    def __init__(
        self,
        signature: Signature,
        tokenizer: Tokenizer,
        engine_for: Callable[[Signature], Engine],
        ngram_table: NgramTable | None = None,
        n_sinks: int | None = None,
        files: Sequence[Path] = (),
        eviction: str | None = None,
    ):
        self.signature, self.tokenizer = signature, tokenizer
        self.files = (*files, *tokenizer.files)  # no output may replace these
        self._engine_for, self._ngram_table, self._eviction = engine_for, ngram_table, eviction
        self._n_sinks = default_sinks(signature.cache_size) if n_sinks is None else n_sinks
        self._stop_ids = {*signature.stop_ids, *tokenizer.stop_ids}
        self._vocab_size = min(tokenizer.vocab_size, signature.vocab_size)
        self.last: Generation | None = None

    @cached_property
    def session(self) -> Session:
        """Made on first use, so that a command can refuse bad input before the slow load."""
        return Session(
            self._engine_for(self.signature),
            self._n_sinks,
            self.signature.cache_size,
            self._eviction,
        )

    @cached_property
    def _grammars(self) -> Grammars:
        return Grammars(self.tokenizer, self._stop_ids, self._vocab_size)

    def resized(
        self,
        seq_length: int,
        cache_size: int,
        n_sinks: int | None = None,
        eviction: str | None = None,
    ) -> "Model":
        """The same weights in other shapes. A .pte keeps its rows, and has its cache masked down."""
        self.signature.check_window(cache_size)
        signature = replace(self.signature, seq_length=seq_length, cache_size=cache_size)
        return Model(
            signature,
            self.tokenizer,
            self._engine_for,
            self._ngram_table,
            n_sinks,
            eviction=eviction,
        )

    def drafter(self) -> Drafter:
        """One that knows only the file's table."""
        return Drafter(self._ngram_table)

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
        stop: str | Sequence[str] = (),
        repetition_penalty: float = DecodingOptions.repetition_penalty,
        min_p: float = DecodingOptions.min_p,
        json_schema: Mapping[str, Any] | None = None,
    ) -> Iterator[str]:
        """The continuation of a prompt, a fragment at a time."""
        options = DecodingOptions(
            temperature,
            top_p,
            top_k,
            seed,
            n_steps,
            max_seq_length,
            speculation,
            stop,
            repetition_penalty,
            min_p,
        )
        return self.run(self.prompt_request(prompt, json_schema=json_schema, **vars(options)))

    def generate(self, prompt: str, **options: Any) -> str:
        """The whole continuation. Takes the options of `stream`."""
        return "".join(self.stream(prompt, **options))

    def chat_stream(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> Iterator[str]:
        """The reply to a conversation, in fragments. Takes `tools`, `chat_template_kwargs` and all of `stream`'s."""
        return self.run(self.chat_request(messages, **options))

    def chat(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> str:
        """The whole reply. Takes the options of `chat_stream`."""
        return "".join(self.chat_stream(messages, **options))

    def prompt_request(self, prompt: str, **options: Any) -> Request:
        if not (ids := self.tokenizer.encode_prompt(checked("prompt", prompt))):
            raise AneLlamaError(
                "the prompt has 0 tokens, and this model needs at least 1: it uses no BOS. Give a `prompt`."
            )
        if options.get("max_seq_length") is None:
            options["max_seq_length"] = self.signature.max_seq_length
        return self._request(ids, self._n_sinks, **options)

    def chat_request(
        self, messages: Any, *, tools: Any = None, chat_template_kwargs: Any = None, **options: Any
    ) -> Request:
        if (template := self.tokenizer.chat_template) is None:
            raise AneLlamaError(
                "this model's tokenizer has no chat template, and a guessed one gives poor answers. Use a plain "
                "prompt, an instruct model, or `tokenizer` with a folder whose tokenizer_config.json has one."
            )
        (tools, names), cache_size = checked_tools(tools), self.signature.cache_size
        ids, pinned = template.encode(
            checked_messages(messages), tools, checked_variables(chat_template_kwargs)
        )
        # Beyond three quarters of the cache, a conversation has no room left beside it.
        if 4 * pinned > 3 * cache_size:
            raise AneLlamaError(
                f"the system prompt{' with the tools' * bool(tools)} has {pinned} tokens, and a cache_size of "
                f"{cache_size} can pin {3 * cache_size // 4}. Shorten it, or export with `cache_size` "
                f"{2 * pinned} or more."
            )
        # A conversation slides on for ever unless the caller limits it; each reply has an end.
        if options.get("n_steps") is None and options.get("max_seq_length") is None:
            options["n_steps"] = self.signature.max_seq_length
        return replace(self._request(ids, max(pinned, self._n_sinks), **options), tools=names)

    def _request(
        self, ids: list[int], n_sinks: int, *, json_schema: Any = None, **given: Any
    ) -> Request:
        options = DecodingOptions(**given)
        if options.max_seq_length is not None and len(ids) >= options.max_seq_length:
            raise TooLong(
                f"the prompt comes to {len(ids)} tokens, and max_seq_length is {options.max_seq_length}. "
                "Shorten it, or raise `max_seq_length`: that needs no new export."
            )
        return Request(
            ids,
            options,
            n_sinks,
            None if json_schema is None else self._grammars.compile(json_schema),
        )

    def run(
        self,
        request: Request,
        numbers: random.Random | None = None,
        cancelled: Callable[[], bool] = lambda: False,
    ) -> Iterator[str]:
        """`numbers` goes on from an earlier call's random numbers, in place of the seed's."""
        reused = self.session.manager.reuse(request.ids, request.n_sinks)
        self.last = Generation(self.session.engine.name, request.ids, reused_tokens=reused)
        options, stream = request.options, TextStream(self.tokenizer, request.ids)
        sampler = Sampler(options, self._vocab_size, request.ids, request.grammar, numbers)
        drafter = self.drafter() if options.speculation else None
        reply = Reply(stream, options.stop, request.tools)
        tokens = decode(
            self.session, self.last, sampler, drafter, self._stop_ids, reply.push, cancelled
        )
        return self._text(self.last, tokens, reply)

    def _text(self, result: Generation, tokens: Iterator[int], reply: Reply) -> Iterator[str]:
        while self.last is result:
            if running := next(tokens, None) is not None:
                fragment = reply.take()
            else:
                fragment, result.tool_calls = reply.finish(len(result.prompt_token_ids))
            if fragment:
                result.text += fragment
                yield fragment
            if not running:
                return
        raise AneLlamaError(
            "a later call took over this stream's cache. Load the model twice to run both."
        )


def from_file(
    path: Path,
    tokenizer: str | Path | None = None,
    engine: str | None = None,
    n_sinks: int | None = None,
    eviction: str | None = None,
) -> Model:
    contents = read_contents(path)
    stored = unpack_tokenizer(contents.tokenizer) if contents.tokenizer else None
    if (used := choose_tokenizer(tokenizer, stored, path, contents.signature.vocab_size)) is None:
        raise AneLlamaError(f"{path} carries no tokenizer. Name one with `tokenizer`.")
    opened = cache(lambda: open_engine(path, contents.signature, engine))
    table = NgramTable.unpack(contents.ngram_table) if contents.ngram_table else None
    return Model(contents.signature, used, lambda _: opened(), table, n_sinks, [path], eviction)


def load(
    path: str | Path,
    *,
    tokenizer: str | Path | None = None,
    engine: str | None = None,
    n_sinks: int | None = None,
    eviction: str | None = None,
) -> Model:
    """Open a .pte. `tokenizer` is needed only when the file carries none."""
    given = map(
        optional,
        ("tokenizer", "engine", "n_sinks", "eviction"),
        (tokenizer, engine, n_sinks, eviction),
    )
    model = from_file(Path(checked("path", path)), *given)
    model.session.manager.reset()  # a file that cannot load fails here, and not at the first prompt
    return model
