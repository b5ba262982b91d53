"""The one decode loop, on ids. Plain decoding is speculation with an empty draft."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ane_llama.runtime.drafting import Drafter
from ane_llama.runtime.sampling import Sampler
from ane_llama.runtime.session import Session


@dataclass
class Generation:
    """The result of a generation. While a stream runs, it holds what there is so far."""

    engine: str
    prompt_token_ids: list[int]
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    stop_reason: str | None = None  # stop_token, stop_text, n_steps or max_seq_length
    decode_calls: int = 0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    reused_tokens: int = 0  # of the prompt, that the cache held already
    tool_calls: list[dict[str, Any]] = field(default_factory=list)


def decode(
    session: Session,
    result: Generation,
    sampler: Sampler,
    drafter: Drafter | None,
    stop_ids: Collection[int],
    ends_text: Callable[[int], bool] = lambda token: False,
    cancelled: Callable[[], bool] = lambda: False,
) -> Iterator[int]:
    """Feed the part of the result's prompt that is not reused, then fill in the result and yield its ids.

    `ends_text` sees each id as it is drawn. `cancelled` is asked between model calls, and leaves no stop reason.
    """
    manager, prompt, options = (
        session.manager,
        result.prompt_token_ids[result.reused_tokens :],
        sampler.options,
    )
    length = len(result.prompt_token_ids)

    def accept(token: int) -> bool:
        """Record a drawn token, and say whether to go on."""
        if token in stop_ids:
            result.stop_reason = "stop_token"
            return False
        result.token_ids.append(token)
        if ends_text(token):
            result.stop_reason = "stop_text"
        elif (
            sampler.grammar and sampler.grammar.finished
        ):  # only a stop token could follow, so it needs no call
            result.stop_reason = "stop_token"
        elif len(result.token_ids) == options.n_steps:
            result.stop_reason = "n_steps"
        elif length + len(result.token_ids) == options.max_seq_length:
            result.stop_reason = "max_seq_length"
        return result.stop_reason is None

    start, fed = time.perf_counter(), 0
    if drafter:
        drafter.extend(result.prompt_token_ids[: result.reused_tokens][-4096:])
    for step in session.feed(prompt):
        if cancelled():
            return
        chunk = prompt[fed : fed + step.rows]
        fed += len(chunk)
        if drafter:
            if fed == len(prompt):  # the other chunks never run the head
                drafter.learn(chunk, range(-1, len(chunk) - 1), step.parts)
            drafter.extend(chunk)
    accept(sampler(step.logits(-1)))
    result.prefill_seconds = time.perf_counter() - start
    yield from list(result.token_ids)

    while result.stop_reason is None and not cancelled():
        start, emitted = time.perf_counter(), len(result.token_ids)
        tokens: Sequence[int] = result.token_ids[-1:]
        parents: Sequence[int] = [-1]
        if drafter:
            tokens, parents = drafter.draft(
                tokens[0], session.signature.seq_length, manager.room, sampler.grammar
            )
        step = session.step(tokens, parents)
        # Each token is drawn from the model's own row. The draft only decides whether the next row is at hand.
        children = {edge: row for row, edge in enumerate(zip(parents, tokens, strict=True))}
        path = [0]
        while accept(token := sampler(step.logits(path[-1]))) and (path[-1], token) in children:
            path.append(children[path[-1], token])
        manager.commit(step.new_kv, path)
        if drafter:
            drafter.learn(tokens, parents, step.parts)
            drafter.extend([tokens[row] for row in path])
        result.decode_calls += 1
        result.decode_seconds += time.perf_counter() - start
        yield from result.token_ids[emitted:]
