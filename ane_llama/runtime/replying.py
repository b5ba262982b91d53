"""One request as it runs: the decode loop, with its sampler, its grammars and its text."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from torch import Tensor

from ane_llama.runtime.drafting import Drafter
from ane_llama.runtime.generation import Generation, decode
from ane_llama.runtime.logprobs import token_logprobs
from ane_llama.runtime.reply import Fragment, Reply
from ane_llama.runtime.reply_rules import ReplyRules
from ane_llama.runtime.sampling import DecodingOptions, Sampler
from ane_llama.runtime.session import Session
from ane_llama.runtime.steering import Steering
from ane_llama.runtime.tools.finding import BareFinder, UnreadableCall
from ane_llama.runtime.tools.toolbox import as_messages_hold_them
from ane_llama.tokenizers import Tokenizer


@dataclass(frozen=True)
class Request:
    """A generation that has been checked and encoded, and has not touched the cache."""

    ids: list[int]
    options: DecodingOptions
    n_sinks: int
    rules: ReplyRules


@dataclass(frozen=True)
class Hooks:
    """What a command or the server adds to a request."""

    numbers: random.Random | None = None  # an earlier call's, to go on from in place of the seed
    cancelled: Callable[[], bool] = lambda: False  # as for `decode`
    after_prompt: Callable[[], None] = lambda: None  # likewise
    whole_steps: bool = False  # as for `InputManager.reuse`


@dataclass
class Replying:
    """Making one takes the cache back to what it shares with the prompt."""

    session: Session
    tokenizer: Tokenizer
    stop_ids: frozenset[int]
    new_drafter: Callable[[], Drafter]
    request: Request
    hooks: Hooks

    def __post_init__(self) -> None:
        ids, engine = self.request.ids, self.session.engine
        self.result = Generation(engine.name, ids, reused_tokens=self._reuse(ids))
        self.result.logprobs = None if self.request.options.logprobs is None else []
        self.reply = self._new_reply(self.request.rules)  # of the first attempt

    def fragments(self) -> Iterator[Fragment]:
        """One for each token, which may be empty, and then the rest."""
        rules, result = self.request.rules, self.result
        try:
            yield from self._attempt(rules, self.reply, self.hooks)
        except UnreadableCall:
            if rules.must_call or not isinstance(rules.finder, BareFinder):
                raise
            # With no trigger, the name comes before the text shows itself to be a call. None of
            # it has been shown, so the model writes it again, and now under the grammar.
            del result.token_ids[self.reply.reasoning_tokens :]
            del (result.logprobs or [])[self.reply.reasoning_tokens :]
            self._reuse(self._text)
            held = rules.for_a_call()
            hooks = replace(self.hooks, after_prompt=lambda: None)
            yield from self._attempt(held, self._new_reply(held), hooks)

    @property
    def _text(self) -> list[int]:
        return self.result.prompt_token_ids + self.result.token_ids

    def _reuse(self, ids: list[int]) -> int:
        n_sinks, whole_steps = self.request.n_sinks, self.hooks.whole_steps
        return self.session.manager.reuse(ids, n_sinks, whole_steps=whole_steps)

    def _new_reply(self, rules: ReplyRules) -> Reply:
        defaults = self.session.signature.generation
        stops = self.request.options.stop_texts(defaults, rules.binds_answer)
        return Reply(self.tokenizer, self._text, stops, rules.think, rules.finder)

    def _attempt(self, rules: ReplyRules, reply: Reply, hooks: Hooks) -> Iterator[Fragment]:
        options, result, signature = self.request.options, self.result, self.session.signature
        is_steered = rules.binds_answer or rules.finder
        steering = Steering(rules, self.tokenizer, self._text) if is_steered else None
        vocab_size = min(self.tokenizer.vocab_size, signature.vocab_size)
        tokens = decode(
            self.session,
            result,
            Sampler(options, vocab_size, self._text, steering, hooks.numbers, signature.generation),
            self.new_drafter() if options.speculation else None,
            self.stop_ids | rules.end_ids,
            ends_text=reply.push,
            cancelled=hooks.cancelled,
            on_token=self._record_logprobs,
            after_prompt=hooks.after_prompt,
        )
        for _ in tokens:
            yield reply.take()
        rest, calls = reply.finish(cut_short=not result.is_complete())
        result.tool_calls = as_messages_hold_them(calls, turn=len(result.prompt_token_ids))
        yield rest

    def _record_logprobs(self, token: int, logits: Tensor) -> None:
        if self.result.logprobs is not None:
            count = self.request.options.logprobs or 0
            self.result.logprobs.append(token_logprobs(self.tokenizer, logits, token, count))
