"""Render a model's chat template, one turn at a time."""

from typing import TYPE_CHECKING, Any

from ane_llama.errors import AneLlamaError
from ane_llama.tokenizers import sandbox

if TYPE_CHECKING:
    from ane_llama.tokenizers.tokenizer import Tokenizer

# Stand-ins for messages, to find where the template puts them. U+FDD0 is reserved for such private use.
_SYSTEM, _QUESTION, _REPLY, _USER = (f"\ufdd0{name}\ufdd0" for name in ("system", "question", "reply", "user"))


class TemplateLimitError(AneLlamaError):
    """The template took more time or memory than any real one does."""


class ChatTemplate:
    def __init__(self, source: Any, tokenizer: "Tokenizer", token_names: dict[str, str]) -> None:
        self._source, self._tokenizer, self._token_names = source, tokenizer, token_names

    def first_turn(self, system: str | None, user: str) -> tuple[list[int], int]:
        """The ids through the generation prompt, and how many of them are the system part."""
        messages = []
        if system is not None:
            _around(self._render(("system", _SYSTEM), ("user", _USER)), _SYSTEM, "system prompt")
            messages = [("system", self._tokenizer.escape(system))]
        ids = self._start(self._render(*messages, ("user", self._tokenizer.escape(user))))
        opening = self._start(_around(self._render(*messages, ("user", _USER)), _USER, "user's text")[0])
        return ids, self._system_length(opening)

    def next_turn(self, user: str) -> list[int]:
        """The ids after the last text token of a reply, through the next generation prompt."""
        return self._continue(self._after_reply(("user", self._tokenizer.escape(user))))

    def user_prefix(self) -> list[int]:
        return self._start(_around(self._render(("user", _USER)), _USER, "user's text")[0])

    def user_suffix(self) -> list[int]:
        return self._continue(_around(self._render(("user", _USER)), _USER, "user's text")[1])

    def _system_length(self, opening: list[int]) -> int:
        """`opening` runs up to the user's text; all of it but the header of the user's turn counts."""
        try:
            between = self._continue(_around(self._after_reply(("user", _USER)), _USER, "user's text")[0])
            closing = self._continue(self._after_reply(prompt=False))
        except AneLlamaError:  # a template for single turns
            between = closing = []
        # Some templates always add the generation prompt; their turns close with a single token.
        header = between[len(closing) if between[: len(closing)] == closing else 1 :]
        if header and opening[-len(header) :] == header:
            return max(len(opening) - len(header), int(self._tokenizer.bos_id is not None))
        # The system prompt is inside the user's turn, where its last token can merge with the user's text.
        return len(opening) - any(map(self._tokenizer.token_bytes, opening[-1:]))

    def _start(self, text: str) -> list[int]:
        return self._tokenizer.with_bos(self._tokenizer.encode_escaped(text))

    def _continue(self, text: str) -> list[int]:
        return self._tokenizer.encode_escaped(text, continuing=True)

    def _after_reply(self, *messages: tuple[str, str], prompt: bool = True) -> str:
        text = self._render(("user", _QUESTION), ("assistant", _REPLY), *messages, prompt=prompt)
        return _around(text, _REPLY, "assistant's reply")[1]

    def _render(self, *messages: tuple[str, str], prompt: bool = True) -> str:
        chat = [{"role": role, "content": content} for role, content in messages]
        variables = {"messages": chat, "add_generation_prompt": prompt, "tools": None, "documents": None}
        advice = "Check chat_template.jinja or tokenizer_config.json."
        try:
            return sandbox.render(self._default_source(), variables | self._token_names)
        except sandbox.OverLimit as error:
            raise TemplateLimitError(
                f"The chat template went over a limit: {sandbox.CPU_SECONDS} s of work, {sandbox.MEGABYTES} MB of "
                f"memory, or {sandbox.CHARACTERS:,} characters. {advice}"
            ) from error
        except sandbox.TemplateFailure as error:
            if messages[0][0] == "system":
                advice = "It may not take a system prompt: leave out `system`."
            raise AneLlamaError(f"The chat template failed: {error}. {advice}") from error

    def _default_source(self) -> str:
        """Chosen on first use, so that a broken template does not stand in the way of plain prompts."""
        source = self._source
        if isinstance(source, list):
            source = {str(entry.get("name")): entry.get("template") for entry in source if isinstance(entry, dict)}
        if isinstance(source := source.get("default") if isinstance(source, dict) else source, str):
            return source
        raise AneLlamaError('"chat_template" in tokenizer_config.json must be a text, or name one "default".')


def _around(text: str, stand_in: str, what: str) -> tuple[str, str]:
    before, found, after = text.partition(stand_in)
    if not found:
        advice = "Leave out `system`." if stand_in == _SYSTEM else "Use the model's own template."
        raise AneLlamaError(f"The chat template drops the {what}. {advice}")
    return before, after
