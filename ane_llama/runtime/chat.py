"""A conversation over one cache: each turn feeds only its own tokens."""

from collections.abc import Iterator

from ane_llama.errors import AneLlamaError
from ane_llama.runtime.generation import Generation, Limits
from ane_llama.runtime.runner import Runner
from ane_llama.runtime.sampling import Sampling


class Chat:
    def __init__(self, runner: Runner, system: str | None, sampling: Sampling, limits: Limits, speculation: bool):
        template, manager = runner.tokenizer.chat_template, runner.session.manager
        if template is None:
            raise AneLlamaError(
                "this model's tokenizer has no chat template, and a guessed one gives poor answers. Use "
                "`ane-llama run`, an instruct model, or -t with a folder whose tokenizer_config.json has one."
            )
        pinned = template.first_turn(system, "Hello")[1]
        # Beyond three quarters of the cache, a conversation has no room left beside it.
        if 4 * pinned > 3 * manager.cache_size:
            raise AneLlamaError(
                f"the system prompt has {pinned} tokens, and a cache_size of {manager.cache_size} can pin "
                f"{3 * manager.cache_size // 4}. Give a shorter --system, or export with --cache_size "
                f"{2 * pinned} or more."
            )
        self._runner, self._template, self._system = runner, template, system
        self._sampling, self._limits, self._speculation = sampling, limits, speculation
        self._n_sinks = max(pinned, manager.n_sinks)
        self.reset()

    def reset(self) -> None:
        self._runner.restart(self._sampling, self._speculation, self._n_sinks)
        self._last: Generation | None = None

    def reply(self, user: str) -> tuple[Generation, Iterator[str]]:
        if self._last is None:
            ids = self._template.first_turn(self._system, user)[0]
        else:
            unfed = [] if self._last.stop_reason == "stop_token" else self._last.token_ids[-1:]
            ids = unfed + self._template.next_turn(user)
        self._last, fragments = self._runner.continue_with(ids, self._limits)
        return self._last, fragments
