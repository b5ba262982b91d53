"""Render a conversation through a model's chat template."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ane_llama.errors import AneLlamaError
from ane_llama.tokenizers import sandbox
from ane_llama.tokenizers.ids import shared_length

if TYPE_CHECKING:
    from ane_llama.tokenizers.tokenizer import Tokenizer

# Stand-ins for messages, to find where the template puts them. U+FDD0 is reserved for such private use.
_SYSTEM, _QUESTION, _REPLY, _USER = (
    f"\ufdd0{name}\ufdd0" for name in ("system", "question", "reply", "user")
)
_OURS = ("messages", "tools", "add_generation_prompt")
_USUAL_ROLES = {"user", "assistant"}

Message = Mapping[str, Any]


class TemplateLimitError(AneLlamaError):
    """The template took more time or memory than any real one does."""


def _messages(*turns: tuple[str, str]) -> list[Message]:
    return [{"role": role, "content": content} for role, content in turns]


class ChatTemplate:
    def __init__(self, source: Any, tokenizer: "Tokenizer", token_names: dict[str, str]) -> None:
        self._source, self._tokenizer, self._token_names = source, tokenizer, token_names

    def encode(
        self,
        messages: Sequence[Message],
        tools: Sequence[Any] | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> tuple[list[int], int]:
        """The ids through the generation prompt, and how many of them are the system part."""
        for name in variables or ():
            if name in _OURS or not re.search(rf"\b{re.escape(name)}\b", self._source_for(tools)):
                why = "it is set here" if name in _OURS else "the chat template does not use it"
                raise AneLlamaError(
                    f'"{name}" in `chat_template_kwargs` would have no effect: {why}. Leave it out.'
                )
        messages, given = (
            self._escaped(list(messages)),
            self._escaped({**(variables or {}), "tools": tools}),
        )
        text = self._render(messages, given)
        if tools and text == self._render(
            messages, given | {"tools": [*given["tools"], given["tools"][0]]}
        ):
            raise AneLlamaError(
                "The chat template has no place for `tools`. Use a model that was trained to call them."
            )
        self._check_roles(messages, given, text)
        ids, system = (
            self._start(text),
            list(itertools.takewhile(lambda m: m["role"] == "system", messages)),
        )
        opening = self._opening(system, given)
        # Some templates move the system prompt into the last turn. Then only what does come first counts.
        return ids, min(self._system_length(opening, given), shared_length(opening, ids))

    @property
    def source(self) -> str:
        return self._source_for(None)

    def undated(self, messages: Sequence[Message]) -> str:
        """Through the generation prompt. Where the template asks for the date stands its format, between two U+FDD1."""
        return self._render(messages, {sandbox.DATE_MARK: "\ufdd1"})

    def unpinned(self, system: Sequence[Message]) -> int:
        """How many of the ids before the user's first text are not the system part."""
        opening = self._opening(system, {})
        return len(opening) - self._system_length(opening, {})

    def _opening(self, system: Sequence[Message], given: Mapping[str, Any]) -> list[int]:
        return self._start(
            _around(self._render([*system, *_messages(("user", _USER))], given), _USER)[0]
        )

    def user_prefix(self) -> list[int]:
        return self._opening([], {})

    def user_suffix(self) -> list[int]:
        return self._continue(_around(self._render(_messages(("user", _USER)), {}), _USER)[1])

    def _escaped(self, value: Any) -> Any:
        """Special tokens that a caller typed stay text, wherever they are."""
        if isinstance(value, str):
            return self._tokenizer.escape(value)
        if isinstance(value, Mapping):
            return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        return list(map(self._escaped, value)) if isinstance(value, list | tuple) else value

    def _check_roles(
        self, messages: Sequence[Message], given: Mapping[str, Any], text: str
    ) -> None:
        """Many templates pass over a role that they do not know."""
        for role in {message["role"] for message in messages} - _USUAL_ROLES:
            marked = [
                {**m, "content": m["content"] + _SYSTEM} if m["role"] == role else m
                for m in messages
            ]
            if self._render(marked, given) == text:
                what = (
                    "system prompt. Leave out `system`"
                    if role == "system"
                    else f'role "{role}". Use one that it knows'
                )
                raise AneLlamaError(f"The chat template drops the {what}.")

    def _system_length(self, opening: list[int], given: Mapping[str, Any]) -> int:
        """`opening` runs up to the user's text; all of it but the header of the user's turn counts."""
        exchange = _messages(("user", _QUESTION), ("assistant", _REPLY))
        try:
            following = _around(
                self._render([*exchange, *_messages(("user", _USER))], given), _REPLY
            )[1]
            between = self._continue(_around(following, _USER)[0])
            closing = self._continue(
                _around(self._render(exchange, given, prompt=False), _REPLY)[1]
            )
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

    def _render(
        self, messages: Sequence[Message], given: Mapping[str, Any], prompt: bool = True
    ) -> str:
        variables = {
            "messages": messages,
            "add_generation_prompt": prompt,
            "tools": None,
            "documents": None,
        }
        advice = "Check the messages, and chat_template.jinja or tokenizer_config.json."
        try:
            return sandbox.render(
                self._source_for(given.get("tools")), variables | self._token_names | dict(given)
            )
        except sandbox.OverLimit as error:
            raise TemplateLimitError(
                f"The chat template went over a limit: {sandbox.CPU_SECONDS} s of work, {sandbox.MEGABYTES} MB of "
                f"memory, or {sandbox.CHARACTERS:,} characters. {advice}"
            ) from error
        except sandbox.TemplateFailure as error:
            if messages[0]["role"] == "system":
                advice = "It may not take a system prompt: leave out `system`."
            raise AneLlamaError(f"The chat template failed: {error}. {advice}") from error

    def _source_for(self, tools: Any) -> str:
        """Chosen on first use, so that a broken template does not stand in the way of plain prompts."""
        source = self._source
        if isinstance(source, list):
            source = {
                str(entry.get("name")): entry.get("template")
                for entry in source
                if isinstance(entry, dict)
            }
        if isinstance(source, dict):
            source = source.get("tool_use" if tools and "tool_use" in source else "default")
        if isinstance(source, str):
            return source
        raise AneLlamaError(
            '"chat_template" in tokenizer_config.json must be a text, or name one "default".'
        )


def _around(text: str, stand_in: str) -> tuple[str, str]:
    before, found, after = text.partition(stand_in)
    if not found:
        raise AneLlamaError(
            "The chat template drops the text of a message. Use the model's own template."
        )
    return before, after
