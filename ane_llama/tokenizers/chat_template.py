"""Render a conversation through a model's chat template."""

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, Protocol

from ane_llama.errors import AneLlamaError
from ane_llama.tokenizers import sandbox
from ane_llama.tokenizers.form_learning import STAND_IN_TOOL, learn_calls, learn_reasoning
from ane_llama.tokenizers.ids import shared_length
from ane_llama.tokenizers.reply_form import CallForm, ReplyForm

Message = Mapping[str, Any]
Variables = Mapping[str, Any]

# Stand-ins for messages, and a mark for a caller's own texts, to find where the template puts them.
# Plain letters come through tojson and a printed dict unchanged.
_QUESTION, _REPLY, _USER = "StandInQuestion", "StandInAnswer", "StandInUser"
_TRACER = "qzxtracer"
_DATE_MARK = "\ufdd1"
_OUR_VARIABLES = ("messages", "tools", "add_generation_prompt")
_FORMS_KEPT = 8
_USUAL_ROLES = ("user", "assistant")
_USE_A_TOOL_TEMPLATE = "Use a template that prints it, or write it into the text of a message."


class TemplateLimitError(AneLlamaError):
    """The template took more time or memory than any real one does."""


class Encoder(Protocol):
    """What a template needs of its tokenizer."""

    bos_id: int | None
    stop_ids: tuple[int, ...]

    def escape(self, text: str) -> str: ...
    def unescape(self, text: str) -> str: ...
    def encode_escaped(self, text: str, *, continuing: bool = False) -> list[int]: ...
    def with_bos(self, ids: list[int]) -> list[int]: ...
    def token_bytes(self, id_: int) -> bytes: ...
    def added_names(self) -> Mapping[int, str]: ...


class ChatTemplate:
    def __init__(
        self,
        source: str | None,
        tool_source: str | None,
        encoder: Encoder,
        token_names: dict[str, str],
    ) -> None:
        self._source = source
        self._tool_source = tool_source or source
        self._encoder = encoder
        self._token_names = token_names
        self.stored_form: ReplyForm | None = None  # from a .pte
        self._learnt_form = lru_cache(_FORMS_KEPT)(self._learn_form)

    @property
    def source(self) -> str:
        return self._source_for(None)

    @property
    def all_sources(self) -> str:
        return f"{self._source or ''} {self._tool_source or ''}"

    def uses(self, variable: str) -> bool:
        """Whether it reads that variable, with tools and without."""
        sources = filter(None, (self._source, self._tool_source))
        return all(_mentions(source, variable) for source in sources)

    def encode(
        self,
        messages: Sequence[Message],
        tools: Sequence[Any] | None = None,
        variables: Variables | None = None,
    ) -> tuple[list[int], int]:
        """The ids through the generation prompt, and how many of them are the system part."""
        self._check_variables(tools, variables or {})
        messages = self._prepared(messages)
        given = self._given(tools, variables)
        text = self._render(messages, given)
        if tools:
            self._check_tools(messages, given, text)
        self._check_nothing_dropped(messages, given)

        ids = self._start(text)
        opening = self._opening(_system_part(messages), given)
        # Some templates move the system prompt into the last turn. Only what comes first counts.
        return ids, min(self._system_length(opening, given), shared_length(opening, ids))

    def history_length(
        self,
        ids: Sequence[int],
        messages: Sequence[Message],
        tools: Sequence[Any] | None = None,
        variables: Variables | None = None,
    ) -> int:
        """How many of a conversation's ids come before its question.

        The question is all that follows the text of the message before the last user's message.
        """
        messages = self._prepared(messages)
        users = [index for index, message in enumerate(messages) if message["role"] == "user"]
        if not users or users[-1] == len(_system_part(messages)):
            return 0
        earlier, asking = messages[users[-1] - 1], messages[users[-1]]
        earlier["content"] += _TRACER
        asking["content"] = _TRACER + asking["content"]  # in case the earlier text is left out
        history = self._render(messages, self._given(tools, variables)).partition(_TRACER)[0]
        return shared_length(self._start(history), ids)

    def reply_form(self, variables: Variables | None = None) -> ReplyForm:
        """How the model writes reasoning and calls. A template named `tool_use` shows the calls."""
        if variables:  # which may choose another form
            return self._learnt_form(json.dumps(variables))
        return self.stored_form or self._learnt_form("{}")

    def undated(
        self,
        messages: Sequence[Message],
        tools: Sequence[Any] | None = None,
        variables: Variables | None = None,
    ) -> str:
        """Through the generation prompt. A date is left as its format, between two U+FDD1."""
        given = self._given(tools, variables) | {sandbox.DATE_MARK: _DATE_MARK}
        return self._render(self._prepared(messages) if tools else messages, given)

    def unpinned(
        self,
        system: Sequence[Message],
        tools: Sequence[Any] | None = None,
        variables: Variables | None = None,
    ) -> int:
        """How many of the ids before the user's first text are not the system part."""
        given = self._given(tools, variables)
        opening = self._opening(system, given)
        return len(opening) - self._system_length(opening, given)

    def user_prefix(self) -> list[int]:
        return self._opening([], {})

    def user_suffix(self) -> list[int]:
        text = self._render([_message("user", _USER)], {})
        return self._continue(_around(text, _USER)[1])

    def _learn_form(self, variables: str) -> ReplyForm:
        """`variables` is JSON."""
        given = self._given([STAND_IN_TOOL], json.loads(variables))
        added = self._encoder.added_names()
        known_text = " ".join([self.all_sources, *added.values()])
        end_tokens = [added[id_] for id_ in self._encoder.stop_ids if id_ in added]

        def render(messages: Sequence[Message], prompt: bool) -> str:
            messages = [_message("user", _QUESTION), *messages]
            try:
                text = self._render(messages, given, prompt)
            except TemplateLimitError:
                raise
            except AneLlamaError:  # it does not take such a message, so it shows no form
                return ""
            return text.partition(_QUESTION)[2]

        return learn_calls(learn_reasoning(render, known_text), render, known_text, end_tokens)

    def _prepared(self, messages: Sequence[Message]) -> list[dict[str, Any]]:
        """An escaped copy, in which any call stands where the template will print it."""
        prepared = self._escaped(list(messages))
        for message in prepared:
            if message.get("tool_calls") and self.reply_form().calls_in_content:
                calls = [call["function"] for call in message.pop("tool_calls")]
                message["content"] += _written(calls, self.reply_form().calls[0])
        return prepared

    def _given(self, tools: Sequence[Any] | None, variables: Variables | None) -> dict[str, Any]:
        return self._escaped({**(variables or {}), "tools": tools})

    def _escaped(self, value: Any) -> Any:
        """A copy in which the special tokens that a caller typed stay text, wherever they are."""
        if isinstance(value, str):
            return self._encoder.escape(value)
        if isinstance(value, Mapping):
            return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._escaped(item) for item in value]
        return value

    def _check_variables(self, tools: Sequence[Any] | None, variables: Variables) -> None:
        for name in variables:
            if name in _OUR_VARIABLES:
                why = "it is set here"
            elif not _mentions(self._source_for(tools), name):
                why = "the chat template does not use it"
            else:
                continue
            raise AneLlamaError(
                f'"{name}" in `chat_template_kwargs` would have no effect: {why}. Leave it out.'
            )

    def _check_tools(self, messages: Sequence[Message], given: Variables, text: str) -> None:
        one_more = [*given["tools"], given["tools"][0]]
        if self._render(messages, {**given, "tools": one_more}) == text:
            raise AneLlamaError(
                "The chat template has no place for `tools`. "
                "Use a model that was trained to call them."
            )

    def _check_nothing_dropped(self, messages: Sequence[Message], given: Variables) -> None:
        """Many templates pass over tool calls, and roles that they do not know."""
        problems: dict[str, str] = {}  # by a tracer, what it means if that is not printed

        def tracer(problem: str) -> str:
            name = f"{_TRACER}{len(problems)}x"
            problems[name] = problem
            return name

        traced = []
        for index, original in enumerate(messages):
            message = dict(original)
            if message["role"] not in _USUAL_ROLES:
                message["content"] += tracer(_dropped_role(message["role"], index))
            if message.get("tool_calls"):
                problem = f"a tool call of message {index}. {_USE_A_TOOL_TEMPLATE}"
                calls = message["tool_calls"]
                message["tool_calls"] = [_with_argument(call, tracer(problem)) for call in calls]
            traced.append(message)
        text = self._render(traced, given).lower() if problems else ""
        for name, problem in problems.items():
            if name not in text:
                raise AneLlamaError(f"The chat template drops {problem}")

    def _opening(self, system: Sequence[Message], given: Variables) -> list[int]:
        """The ids before the user's first text."""
        text = self._render([*system, _message("user", _USER)], given)
        return self._start(_around(text, _USER)[0])

    def _system_length(self, opening: list[int], given: Variables) -> int:
        """All of the opening counts, but for the header of the user's turn."""
        header = self._user_header(given)
        if header and opening[-len(header) :] == header:
            bos_length = 0 if self._encoder.bos_id is None else 1
            return max(len(opening) - len(header), bos_length)
        # The system prompt is inside the user's turn, and its end can merge with the user's text.
        ends_in_text = opening and self._encoder.token_bytes(opening[-1])
        return len(opening) - 1 if ends_in_text else len(opening)

    def _user_header(self, given: Variables) -> list[int]:
        exchange = [_message("user", _QUESTION), _message("assistant", _REPLY)]
        try:
            continued = self._render([*exchange, _message("user", _USER)], given)
            after_reply = _around(continued, _REPLY)[1]
            between = self._continue(_around(after_reply, _USER)[0])
            ended = self._render(exchange, given, prompt=False)
            closing = self._continue(_around(ended, _REPLY)[1])
        except AneLlamaError:  # a template for single turns
            return []
        if between[: len(closing)] == closing:
            return between[len(closing) :]
        # Some templates always add the generation prompt. Their turns close with a single token.
        return between[1:]

    def _start(self, text: str) -> list[int]:
        return self._encoder.with_bos(self._encoder.encode_escaped(text))

    def _continue(self, text: str) -> list[int]:
        return self._encoder.encode_escaped(text, continuing=True)

    def _render(self, messages: Sequence[Message], given: Variables, prompt: bool = True) -> str:
        variables = {
            "messages": messages,
            "add_generation_prompt": prompt,
            "tools": None,
            "documents": None,
            **self._token_names,
            **given,
        }
        advice = "Check the messages, and chat_template.jinja or tokenizer_config.json."
        try:
            return sandbox.render(self._source_for(given.get("tools")), variables)
        except sandbox.OverLimit as error:
            raise TemplateLimitError(
                f"The chat template went over a limit: {sandbox.CPU_SECONDS} s of work, "
                f"{sandbox.MEGABYTES} MB of memory, or {sandbox.CHARACTERS:,} characters. {advice}"
            ) from error
        except sandbox.TemplateFailure as error:
            if messages[0]["role"] == "system":
                advice = "It may not take a system prompt: leave out `system`."
            problem = self._encoder.unescape(str(error))  # it may quote a message
            raise AneLlamaError(f"The chat template failed: {problem}. {advice}") from error

    def _source_for(self, tools: Any) -> str:
        source = self._tool_source if tools else self._source
        if source is None:
            raise AneLlamaError(
                'The tokenizer has a chat template only for `tools`. Name one "default" in '
                '"chat_template" of tokenizer_config.json.'
            )
        return source


def _mentions(source: str, variable: str) -> bool:
    return bool(re.search(rf"\b{re.escape(variable)}\b", source))


def _dropped_role(role: str, index: int) -> str:
    if role == "system" and index == 0:
        return "the system prompt. Leave out `system`."
    if role == "tool":
        return f"the tool's result in message {index}. {_USE_A_TOOL_TEMPLATE}"
    return f'the role "{role}" of message {index}. Use one that it knows in that place.'


def _written(calls: Sequence[Mapping[str, Any]], form: CallForm) -> str:
    """For a form with Python's values."""

    def literal(value: Any) -> str:
        return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)

    def written(call: Mapping[str, Any]) -> str:
        pairs = [key + form.after_key + literal(value) for key, value in call["arguments"].items()]
        arguments = form.before_key + form.between_arguments.join(pairs) + form.after_arguments
        return call["name"] + (arguments if pairs else form.no_arguments)

    return form.opening + (form.between_calls or "").join(map(written, calls)) + form.closing


def _with_argument(call: Mapping[str, Any], name: str) -> dict[str, Any]:
    function = call["function"]
    return {**call, "function": {**function, "arguments": {**function["arguments"], name: name}}}


def _message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _system_part(messages: Sequence[Message]) -> list[Message]:
    return list(itertools.takewhile(lambda message: message["role"] == "system", messages))


def _around(text: str, stand_in: str) -> tuple[str, str]:
    before, found, after = text.partition(stand_in)
    if not found:
        raise AneLlamaError(
            "The chat template drops the text of a message. Use the model's own template."
        )
    return before, after
