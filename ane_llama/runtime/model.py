"""A model with its tokenizer: text in, text out. The Python interface and the commands use it."""

import hashlib
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

from ane_llama.checkpoints.named_tokenizer import choose_tokenizer
from ane_llama.errors import AneLlamaError, TooLong
from ane_llama.files import reading
from ane_llama.options import checked, optional
from ane_llama.pte.container import read_contents
from ane_llama.pte.ngram_table import NgramTable
from ane_llama.pte.signature import Signature
from ane_llama.runtime.chat import checked_messages, checked_variables
from ane_llama.runtime.draft_model import DraftModel
from ane_llama.runtime.drafting import Drafter
from ane_llama.runtime.engines import Engine, open_engine
from ane_llama.runtime.generation import Generation
from ane_llama.runtime.grammar import Vocabulary
from ane_llama.runtime.input_manager import default_sinks
from ane_llama.runtime.reply_rules import chat_rules, ending_before, prompt_rules
from ane_llama.runtime.replying import Hooks, Replying, Request
from ane_llama.runtime.sampling import DecodingOptions
from ane_llama.runtime.saved_prompt import restore_prompt, write_prompt
from ane_llama.runtime.session import Session
from ane_llama.runtime.stream import Stream
from ane_llama.runtime.tools.toolbox import checked_toolbox
from ane_llama.tokenizers import ChatTemplate, Tokenizer, unpack_tokenizer
from ane_llama.tokenizers.reply_form import ReplyForm

log = logging.getLogger(__name__)

_NO_OPTIONS = DecodingOptions()
_NO_HOOKS = Hooks()
_PINNED_SHARE = 0.75  # of the cache, at most: beyond it a conversation has no room
_SAMPLE_TEXT = "Drafts need 12 ids that mean the same: größer, 小さい."


class Model:
    """A call feeds only what it does not share with the last one. `last` is the latest result."""

    def __init__(
        self,
        signature: Signature,
        tokenizer: Tokenizer,
        engine_for: Callable[[Signature], Engine],
        ngram_table: NgramTable | None = None,
        n_sinks: int | None = None,
        files: Sequence[Path] = (),
        eviction: str | None = None,
        checksum: str | None = None,
    ):
        """`checksum` stands for the content of `files`, where they carry one."""
        self.signature = signature
        self.tokenizer = tokenizer
        self.files = (*files, *tokenizer.files)  # no output may replace these
        self.last: Generation | None = None
        self._own_files, self._checksum = files, checksum
        self._engine_for = engine_for
        self._ngram_table = ngram_table
        self._draft_model: Model | None = None
        self._eviction = eviction
        self._n_sinks = default_sinks(signature.cache_size) if n_sinks is None else n_sinks
        self._stop_ids = frozenset((*signature.stop_ids, *tokenizer.stop_ids))
        self._vocab_size = min(tokenizer.vocab_size, signature.vocab_size)
        self._vocabulary = cache(partial(Vocabulary, tokenizer, self._stop_ids, self._vocab_size))

    @cached_property
    def session(self) -> Session:
        """Made on first use, so that a command can refuse bad input before the slow load."""
        engine = self._engine_for(self.signature)
        return Session(engine, self._n_sinks, self.signature.cache_size, self._eviction)

    @cached_property
    def _fingerprint(self) -> str:
        """What ties a saved prompt to this model."""
        if self._checksum:
            return self._checksum
        digest = hashlib.sha256(self.signature.to_json().encode())
        for path in self._own_files:
            with reading(path) as file:
                while block := file.read(1 << 22):
                    digest.update(block)
        return f"sha256:{digest.hexdigest()}"

    def resized(
        self,
        seq_length: int,
        cache_size: int,
        n_sinks: int | None = None,
        eviction: str | None = None,
    ) -> "Model":
        """The same weights in other shapes. A .pte keeps its rows, and its cache is masked down."""
        self.signature.check_rope_limit(cache_size)
        signature = replace(self.signature, seq_length=seq_length, cache_size=cache_size)
        return Model(
            signature,
            self.tokenizer,
            self._engine_for,
            self._ngram_table,
            n_sinks,
            self._own_files,
            eviction,
            self._checksum,
        )

    def draft_with(self, path: Path, engine: str | None = None) -> None:
        """Let a smaller model help with the drafts. It cannot change which tokens are right."""
        contents = read_contents(path)
        tokenizer = unpack_tokenizer(contents.tokenizer) if contents.tokenizer else self.tokenizer
        if tokenizer.encode(_SAMPLE_TEXT) != self.tokenizer.encode(_SAMPLE_TEXT):
            raise AneLlamaError(
                f"the draft model {path} has another vocabulary than the model. Give a smaller "
                "model of the same family as `draft_model`, or leave that out."
            )
        engine_for = partial(open_engine, path, name=engine)
        self._draft_model = Model(contents.signature, self.tokenizer, engine_for)
        self.files = (*self.files, path)

    def drafter(self) -> Drafter:
        """One that has seen nothing of the text."""
        small, helper = self._draft_model, None
        if small:
            helper = DraftModel(small.session, self.session.manager, self.signature.vocab_size)
        return Drafter(self._ngram_table, self.signature.row_cost, helper)

    def reset(self) -> None:
        """Become as if just loaded. A stream that is still open cannot go on."""
        self.last = None
        self.session.manager.reset(n_sinks=self._n_sinks)
        if self._draft_model:
            self._draft_model.reset()

    def save_state(self, path: str | Path) -> None:
        """Write all that the cache holds. It replaces no file but a saved prompt."""
        snapshot = self.session.manager.snapshot()
        write_prompt(Path(checked("path", path)), snapshot, self._fingerprint)

    def load_state(self, path: str | Path) -> None:
        """Become as this model was at `save_state`. A stream that is still open cannot go on."""
        restore_prompt(Path(checked("path", path)), self.session.manager, self._fingerprint)
        self.last = None

    def stream(self, prompt: str, **options: Any) -> Stream:
        """The continuation of a prompt, in fragments. The options are `DecodingOptions`' fields."""
        return self.continue_prompt(prompt, DecodingOptions(**options))

    def generate(self, prompt: str, **options: Any) -> str:
        """The whole continuation. Takes the options of `stream`."""
        return "".join(self.stream(prompt, **options))

    def chat_stream(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Stream:
        """The reply to a conversation, in fragments. Also takes the options of `stream`."""
        request = self.chat_request(
            messages,
            options=DecodingOptions(**options),
            tools=tools,
            tool_choice=tool_choice,
            chat_template_kwargs=chat_template_kwargs,
        )
        return self.run(request)

    def chat(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> str:
        """The whole reply. Takes the options of `chat_stream`."""
        return "".join(self.chat_stream(messages, **options))

    def continue_prompt(
        self, prompt: str, options: DecodingOptions, hooks: Hooks = _NO_HOOKS
    ) -> Stream:
        request = self.prompt_request(prompt, options)
        if len(request.ids) > self.signature.cache_size:
            log.warning(
                "the prompt has %d tokens and the cache holds %d, so part of it is evicted "
                "before the first new token.",
                len(request.ids),
                self.signature.cache_size,
            )
        return self.run(request, hooks)

    def prompt_request(self, prompt: str, options: DecodingOptions = _NO_OPTIONS) -> Request:
        ids = self.tokenizer.encode_prompt(checked("prompt", prompt))
        if not ids:
            raise AneLlamaError(
                "the prompt has 0 tokens, and this model needs at least 1: it uses no BOS. "
                "Give a `prompt`."
            )
        if options.max_seq_length is None:
            options = replace(options, max_seq_length=self.signature.max_seq_length)
        self._check(ids, options)
        rules = prompt_rules(self.tokenizer, self._vocabulary, ids, options.json_schema)
        return Request(ids, options, self._n_sinks, rules)

    def chat_request(
        self,
        messages: Any,
        *,
        options: DecodingOptions = _NO_OPTIONS,
        tools: Any = None,
        tool_choice: Any = None,
        chat_template_kwargs: Any = None,
    ) -> Request:
        template = self.chat_template
        messages = checked_messages(messages)
        toolbox = checked_toolbox(tools, tool_choice)
        tools = toolbox.shown if toolbox else None
        variables = checked_variables(chat_template_kwargs)
        ids, pinned = template.encode(messages, tools, variables)
        self._check_pinned(pinned, with_tools=bool(tools))
        self._check(ids, options)
        form = ending_before(template.reply_form(variables), self.tokenizer, self._stop_ids)
        schema = options.json_schema
        rules = chat_rules(self.tokenizer, self._vocabulary, ids, schema, toolbox, form)

        n_sinks = max(pinned, self._n_sinks)
        history = template.history_length(ids, messages, tools, variables)
        room = self._room_for_a_reply(len(ids), history, n_sinks)
        if options.n_steps is None:
            options = replace(options, n_steps=room)
        return Request(ids, options, n_sinks, rules)

    def run(self, request: Request, hooks: Hooks = _NO_HOOKS) -> Stream:
        replying = Replying(
            self.session, self.tokenizer, self._stop_ids, self.drafter, request, hooks
        )
        self.last = replying.result
        return Stream(replying, has_the_cache=lambda: self.last is replying.result)

    @property
    def chat_template(self) -> ChatTemplate:
        if self.tokenizer.chat_template is None:
            raise AneLlamaError(
                "this model's tokenizer has no chat template, and a guessed one gives poor "
                "answers. Use a plain prompt, an instruct model, or `tokenizer` with a folder "
                "whose tokenizer_config.json has one."
            )
        return self.tokenizer.chat_template

    def _check(self, ids: Sequence[int], options: DecodingOptions) -> None:
        _check_length(ids, options)
        highest = max(options.logit_bias or (), default=0)
        if highest >= self._vocab_size:
            raise AneLlamaError(
                f"`logit_bias` names the token {highest}, and this model's ids end at "
                f"{self._vocab_size - 1}. Use its own tokenizer's ids."
            )

    def _check_pinned(self, pinned: int, with_tools: bool) -> None:
        cache_size = self.signature.cache_size
        most = int(_PINNED_SHARE * cache_size)
        if pinned > most:
            what = "the system prompt with the tools" if with_tools else "the system prompt"
            raise TooLong(
                f"{what} has {pinned} tokens, and a cache_size of {cache_size} can pin {most}. "
                f"Shorten it, or export with `cache_size` {2 * pinned} or more."
            )

    def _room_for_a_reply(self, length: int, history: int, n_sinks: int) -> int:
        """The most new tokens that cannot evict any of the question."""
        cache_size = self.signature.cache_size
        question = length - max(history, n_sinks)
        window = self.session.manager.sure_window(n_sinks)
        # Whatever the rule of eviction, nothing goes before the cache is full.
        room = max(window - question, cache_size - length)
        if room > 0:
            return room
        ways = "Shorten it, or export with a larger `cache_size`."
        if question < cache_size - n_sinks:
            ways = "Shorten it, leave out earlier turns, or use `eviction=sinks`."
        raise TooLong(
            f"the last turn has {question} tokens. Beside {n_sinks} pinned ones, a cache_size of "
            f"{cache_size} is sure to hold {window}, which must take the reply too. {ways}"
        )


def _check_length(ids: Sequence[int], options: DecodingOptions) -> None:
    limit = options.max_seq_length
    if limit is not None and len(ids) >= limit:
        raise TooLong(
            f"the prompt comes to {len(ids)} tokens, and max_seq_length is {limit}. "
            "Shorten it, or raise `max_seq_length`: that needs no new export."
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
    chosen = choose_tokenizer(tokenizer, stored, path, contents.signature.vocab_size)
    if chosen is None:
        raise AneLlamaError(f"{path} carries no tokenizer. Name one with `tokenizer`.")
    if chosen is stored and chosen.chat_template and contents.chat:
        form = json.loads(contents.chat).get("reply")
        chosen.chat_template.stored_form = form and ReplyForm.from_json(form)
    opened = cache(lambda: open_engine(path, contents.signature, engine))
    table = NgramTable.unpack(contents.ngram_table) if contents.ngram_table else None
    return Model(
        contents.signature,
        chosen,
        lambda _: opened(),
        table,
        n_sinks,
        [path],
        eviction,
        checksum=f"{contents.checksum}:{path.stat().st_size}",
    )


def load(
    path: str | Path,
    *,
    tokenizer: str | Path | None = None,
    engine: str | None = None,
    n_sinks: int | None = None,
    eviction: str | None = None,
    draft_model: str | Path | None = None,
) -> Model:
    """Open a .pte. `tokenizer` is needed only when the file carries none."""
    model = from_file(
        Path(checked("path", path)),
        tokenizer=optional("tokenizer", tokenizer),
        engine=optional("engine", engine),
        n_sinks=optional("n_sinks", n_sinks),
        eviction=optional("eviction", eviction),
    )
    if draft_model is not None:
        model.draft_with(Path(checked("draft_model", draft_model)), engine)
    model.reset()  # a file that cannot load fails here, and not at the first prompt
    return model
