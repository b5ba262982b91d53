"""--prompt_cache: a saved prompt that a command starts from, and keeps up to date."""

import logging
from pathlib import Path

from ane_llama.errors import AneLlamaError
from ane_llama.files import check_outputs
from ane_llama.runtime.model import Model
from ane_llama.runtime.saved_prompt import StalePrompt

log = logging.getLogger(__name__)


class PromptCache:
    """With no path, it does nothing."""

    def __init__(self, model: Model, path: Path | None):
        self._model = model
        self._path = path
        self._saved_ids: list[int] = []
        if path is None:
            return
        if not (path.exists() and self._load(path)):
            check_outputs([path])
        model.session.manager.expect_other_questions()

    def _load(self, path: Path) -> bool:
        try:
            self._model.load_state(path)
        except StalePrompt as stale:
            log.info("%s, so it is made again.", stale.cause)
            return False
        self._saved_ids = list(self._model.session.manager.ids)
        return True

    def update(self) -> None:
        """Save the command's first prompt, which the cache now holds, unless the file has it."""
        path, self._path = self._path, None
        ids = self._model.session.manager.ids
        if path is None or self._saved_ids[: len(ids)] == ids:
            return
        try:
            self._model.save_state(path)
        except AneLlamaError as error:  # which is no reason to lose the reply
            log.warning("the prompt is not saved: %s", error)
