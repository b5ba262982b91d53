"""A conversation over one cache: each turn feeds only its own tokens."""

from collections.abc import Iterator

from ane_llama.errors import AneLlamaError
from ane_llama.runtime.model import Model
from ane_llama.runtime.sampling import DecodingOptions


class Chat:
    def __init__(self, model: Model, system: str | None, options: DecodingOptions):
        template, manager = model.tokenizer.chat_template, model.session.manager
        if template is None:
            raise AneLlamaError(
                "this model's tokenizer has no chat template, and a guessed one gives poor answers. Use "
                "`ane-llama run`, an instruct model, or `tokenizer` with a folder whose tokenizer_config.json has one."
            )
        pinned = template.first_turn(system, "Hello")[1]
        # Beyond three quarters of the cache, a conversation has no room left beside it.
        if 4 * pinned > 3 * manager.cache_size:
            raise AneLlamaError(
                f"the system prompt has {pinned} tokens, and a cache_size of {manager.cache_size} can pin "
                f"{3 * manager.cache_size // 4}. Give a shorter `system`, or export with `cache_size` "
                f"{2 * pinned} or more."
            )
        self._model, self._template, self._system, self._options = model, template, system, options
        self._n_sinks = max(pinned, manager.n_sinks)
        self.reset()

    def reset(self) -> None:
        self._model.restart(self._options, self._n_sinks)

    def reply(self, user: str) -> Iterator[str]:
        if (last := self._model.last) is None:
            ids = self._template.first_turn(self._system, user)[0]
        else:
            unfed = [] if last.stop_reason == "stop_token" else last.token_ids[-1:]
            ids = unfed + self._template.next_turn(user)
        return self._model.continue_with(ids)
