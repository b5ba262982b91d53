"""A generation as it runs: an iterator over its text, which owns its result."""

from collections.abc import Callable, Generator, Iterator

from ane_llama.errors import AneLlamaError
from ane_llama.runtime.generation import Generation
from ane_llama.runtime.reply import Reply, as_messages_hold_them


class Stream(Iterator[str]):
    """Yields fragments. `result` holds what there is so far, and stays after later calls."""

    def __init__(
        self,
        result: Generation,
        tokens: Iterator[int],
        reply: Reply,
        has_the_cache: Callable[[], bool],
    ):
        self.result = result
        self._fragments = _fragments(result, tokens, reply, has_the_cache)

    def __next__(self) -> str:
        fragment = ""
        while not fragment:
            fragment = next(self._fragments)
        self.result.text += fragment
        return fragment

    def close(self) -> None:
        self._fragments.close()


def _fragments(
    result: Generation, tokens: Iterator[int], reply: Reply, has_the_cache: Callable[[], bool]
) -> Generator[str, None, None]:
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
