"""The one decode loop, on ids. Plain decoding is speculation with an empty draft."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ane_llama.runtime.draft_copies import LOOK_BACK
from ane_llama.runtime.drafting import Drafter
from ane_llama.runtime.sampling import Sampler
from ane_llama.runtime.session import Session, Step


@dataclass
class Generation:
    """The result of a generation. While a stream runs, it holds what there is so far."""

    engine: str
    prompt_token_ids: list[int]
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    stop_reason: str | None = None  # stop_token, stop_text, n_steps or max_seq_length
    prefill_calls: int = 0
    decode_calls: int = 0
    bytes_read: int = 0  # of weights and of the cache, by all those calls
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    reused_tokens: int = 0  # of the prompt, that the cache held already
    evicted_tokens: int = 0  # of the prompt and the reply, that the cache no longer holds
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    reasoning: str = ""
    logprobs: list[dict[str, Any]] | None = None  # one for each of `token_ids`, if asked for

    def is_complete(self) -> bool:
        """Whether the text came to its own end, and was not cut short by a limit."""
        return self.stop_reason in ("stop_token", "stop_text")


def decode(
    session: Session,
    result: Generation,
    sampler: Sampler,
    drafter: Drafter | None,
    stop_ids: Collection[int],
    ends_text: Callable[[int], bool] = lambda token: False,
    cancelled: Callable[[], bool] = lambda: False,
    on_token: Callable[[int, Tensor], None] = lambda token, logits: None,
    after_prompt: Callable[[], None] = lambda: None,
) -> Iterator[int]:
    """Feed what the cache lacks of the result's prompt and ids. Then fill in the result.

    It yields the new ids. `ends_text` and `on_token` see each as it is sampled. `cancelled` is
    asked between model calls, and leaves no stop reason. `after_prompt` is called while the cache
    holds just the prompt, once the first token is out.
    """

    def sample(logits: Tensor) -> int | None:
        """Record the next token. None if the generation ends."""
        token = sampler(logits)
        if token in stop_ids:
            result.stop_reason = "stop_token"
        else:
            result.token_ids.append(token)
            on_token(token, logits)
            result.stop_reason = "stop_text" if ends_text(token) else _limit_met(result, sampler)
        return None if result.stop_reason else token

    start, emitted = time.perf_counter(), len(result.token_ids)
    prompt = result.prompt_token_ids + result.token_ids
    result.stop_reason = None
    with _counting(session, drafter, result):
        last_step = _prefill(session, prompt, result, cancelled)
        if last_step is None:
            return
        sample(last_step.logits(-1))
    result.prefill_seconds += time.perf_counter() - start
    yield from result.token_ids[emitted:]
    after_prompt()

    start = time.perf_counter()
    if drafter and result.stop_reason is None:  # only now, since the first token does not need it
        _show_prompt(drafter, prompt, last_step)
    while result.stop_reason is None and not cancelled():
        emitted = len(result.token_ids)
        with _counting(session, drafter, result):
            _decode_step(session, result.token_ids[-1], sampler, drafter, sample)
        result.decode_calls += 1
        result.decode_seconds += time.perf_counter() - start
        yield from result.token_ids[emitted:]
        start = time.perf_counter()


@contextmanager
def _counting(session: Session, drafter: Drafter | None, result: Generation) -> Iterator[None]:
    def bytes_read() -> int:
        return session.meter.bytes_read + (drafter.bytes_read if drafter else 0)

    before = bytes_read()
    yield
    result.bytes_read += bytes_read() - before
    result.evicted_tokens = session.manager.evicted_tokens


def _limit_met(result: Generation, sampler: Sampler) -> str | None:
    if sampler.grammar and sampler.grammar.finished:
        return "stop_token"  # nothing else could follow, so it needs no call
    if len(result.token_ids) == sampler.options.n_steps:
        return "n_steps"
    if len(result.prompt_token_ids) + len(result.token_ids) == sampler.options.max_seq_length:
        return "max_seq_length"
    return None


def _prefill(
    session: Session, prompt: Sequence[int], result: Generation, cancelled: Callable[[], bool]
) -> Step | None:
    """The prompt's last step, or None if it was cancelled."""
    last_step = None
    for step in session.feed(prompt[session.manager.position :]):
        result.prefill_calls += 1
        if cancelled():
            return None
        last_step = step
    if last_step and session.signature.row_cost:
        last_step.window_rows = 1  # the drafter learns from the others only where they are free
    return last_step


def _show_prompt(drafter: Drafter, prompt: Sequence[int], last_step: Step) -> None:
    """No other step ran the head. What the drafter knows must not depend on how much was reused."""
    parts = last_step.parts
    earlier, chunk = prompt[: -len(parts[0])], prompt[-len(parts[0]) :]
    drafter.evidence.extend(earlier[-LOOK_BACK:])
    drafter.evidence.learn(chunk, range(-1, len(chunk) - 1), parts, range(len(chunk)))


def _decode_step(
    session: Session,
    last_token: int,
    sampler: Sampler,
    drafter: Drafter | None,
    sample: Callable[[Tensor], int | None],
) -> None:
    """Call the model once, and sample for as long as the draft has the next token's row."""
    tokens: Sequence[int] = [last_token]
    parents: Sequence[int] = [-1]
    if drafter:
        rows, room = session.signature.seq_length, session.manager.room
        tokens, parents = drafter.draft(last_token, rows, room, sampler.grammar)
    step = session.step(tokens, parents)

    child_rows = {edge: row for row, edge in enumerate(zip(parents, tokens, strict=True))}
    path = [0]
    while True:
        token = sample(step.logits(path[-1]))
        if token is None or (path[-1], token) not in child_rows:
            break
        path.append(child_rows[path[-1], token])

    session.manager.commit(step.new_kv, path)
    if drafter:
        drafter.evidence.learn(tokens, parents, step.parts, path)
