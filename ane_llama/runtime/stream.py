"""A generation as it runs: an iterator over its text, which owns its result."""

from collections.abc import Callable, Generator, Iterator

from ane_llama.errors import AneLlamaError
from ane_llama.runtime.generation import Generation
from ane_llama.runtime.reply import Fragment, Reply
from ane_llama.runtime.tools.toolbox import as_messages_hold_them


class Stream(Iterator[str]):
    """Yields the answer in fragments. `result` holds what there is so far, and outlasts the stream.

    `fragments` is the same iteration, with the reasoning too.
    """

    def __init__(
        self,
        result: Generation,
        tokens: Iterator[int],
        reply: Reply,
        has_the_cache: Callable[[], bool],
    ):
        self.result = result
        self._reply = reply
        self.fragments = _recorded(result, _fragments(result, tokens, reply, has_the_cache))

    @property
    def reasoning_tokens(self) -> int:
        return self._reply.reasoning_tokens

    def __next__(self) -> str:
        return next(fragment.text for fragment in self.fragments if fragment.text)

    def close(self) -> None:
        self.fragments.close()


def _recorded(result: Generation, fragments: Iterator[Fragment]) -> Generator[Fragment, None, None]:
    for fragment in fragments:
        if fragment.reasoning or fragment.text:
            result.reasoning += fragment.reasoning
            result.text += fragment.text
            yield fragment


def _fragments(
    result: Generation, tokens: Iterator[int], reply: Reply, has_the_cache: Callable[[], bool]
) -> Iterator[Fragment]:
    while True:
        if not has_the_cache():
            raise AneLlamaError(
                "a later call took over this stream's cache. Load the model twice to run both."
            )
        if next(tokens, None) is None:
            break
        yield reply.take()
    rest, calls = reply.finish(cut_short=not result.is_complete())
    result.tool_calls = as_messages_hold_them(calls, turn=len(result.prompt_token_ids))
    yield rest
