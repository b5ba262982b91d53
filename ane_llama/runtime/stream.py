"""A generation as it runs: an iterator over its text, which owns its result."""

from collections.abc import Callable, Generator, Iterator

from ane_llama.errors import AneLlamaError
from ane_llama.runtime.reply import Fragment
from ane_llama.runtime.replying import Replying


class Stream(Iterator[str]):
    """Yields the answer in fragments. `result` holds what there is so far, and outlasts the stream.

    `fragments` is the same iteration, with the reasoning too.
    """

    def __init__(self, replying: Replying, has_the_cache: Callable[[], bool]):
        self.result = replying.result
        self.fragments = _recorded(replying, has_the_cache)
        self._reply = replying.reply

    @property
    def reasoning_tokens(self) -> int:
        return self._reply.reasoning_tokens

    def __next__(self) -> str:
        return next(fragment.text for fragment in self.fragments if fragment.text)

    def close(self) -> None:
        self.fragments.close()


def _recorded(
    replying: Replying, has_the_cache: Callable[[], bool]
) -> Generator[Fragment, None, None]:
    result, fragments = replying.result, replying.fragments()
    while has_the_cache():
        fragment = next(fragments, None)
        if fragment is None:
            return
        if fragment.reasoning or fragment.text:
            result.reasoning += fragment.reasoning
            result.text += fragment.text
            yield fragment
    raise AneLlamaError(
        "a later call took over this stream's cache. Load the model twice to run both."
    )
