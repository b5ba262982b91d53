"""The one decode loop, on ids. Plain decoding is speculation with an empty draft."""

import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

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
    stop_reason: str | None = None  # stop_token, n_steps or max_seq_length
    decode_calls: int = 0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0


def decode(
    session: Session, result: Generation, sampler: Sampler, drafter: Drafter | None, stop_ids: Collection[int]
) -> Iterator[int]:
    """Feed the result's prompt after what the session holds, then fill in the result and yield its ids.

    The cache ends up holding every id that was yielded, except the last when a limit ended the run.
    """
    manager, prompt, options = session.manager, result.prompt_token_ids, sampler.options
    length = manager.position + len(prompt)

    def accept(token: int) -> bool:
        """Record a drawn token, and say whether to go on."""
        if token in stop_ids:
            result.stop_reason = "stop_token"
            return False
        result.token_ids.append(token)
        if len(result.token_ids) == options.n_steps:
            result.stop_reason = "n_steps"
        elif length + len(result.token_ids) == options.max_seq_length:
            result.stop_reason = "max_seq_length"
        return result.stop_reason is None

    start, fed = time.perf_counter(), 0
    for step in session.feed(prompt):
        chunk = prompt[fed : fed + len(step.parts[0])]
        fed += len(chunk)
        if drafter:
            drafter.learn(chunk, range(-1, len(chunk) - 1), step.parts)
            drafter.extend(chunk)
    accept(sampler(step.logits(-1)))
    result.prefill_seconds = time.perf_counter() - start
    yield from list(result.token_ids)

    while result.stop_reason is None:
        start, emitted = time.perf_counter(), len(result.token_ids)
        tokens: Sequence[int] = result.token_ids[-1:]
        parents: Sequence[int] = [-1]
        if drafter:
            tokens, parents = drafter.draft(tokens[0], session.signature.seq_length, manager.room)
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
