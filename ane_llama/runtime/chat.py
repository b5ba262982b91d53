"""A conversation as its callers give it, checked and put in the form that chat templates expect."""

import json
from contextlib import suppress
from typing import Any

from ane_llama.errors import AneLlamaError
from ane_llama.tokenizers.reply_form import REASONING_KEYS

_ROLES = ("system", "user", "assistant", "tool")


def checked_messages(messages: Any) -> list[dict[str, Any]]:
    messages = plain("messages", messages)
    if not isinstance(messages, list) or not messages:
        raise AneLlamaError(
            '`messages` must be a list of one or more like {"role": "user", "content": "Hello"}.'
        )
    return [_message(message, f"message {index}") for index, message in enumerate(messages)]


def checked_variables(variables: Any) -> dict[str, Any]:
    variables = plain("chat_template_kwargs", {} if variables is None else variables)
    if not isinstance(variables, dict):
        raise AneLlamaError(
            '`chat_template_kwargs` must be a JSON object, like {"enable_thinking": false}.'
        )
    return variables


def plain(name: str, value: Any) -> Any:
    """A copy that holds only JSON's types."""
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise AneLlamaError(
            f"`{name}` must hold only dicts, lists, texts and numbers ({error})."
        ) from error


def _message(message: Any, where: str) -> dict[str, Any]:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise AneLlamaError(f'{where} needs a "role", such as {", ".join(_ROLES)}.')
    # Templates ask whether a key is there, and clients send every key that they know, as null.
    message = {key: value for key, value in message.items() if value not in (None, [])}
    calls = message.get("tool_calls")
    if calls:
        if not isinstance(calls, list):
            raise AneLlamaError(f'the "tool_calls" of {where} must be a list.')
        message["tool_calls"] = [_call(call, where) for call in calls]
    if calls or any(key in message for key in REASONING_KEYS):
        message.setdefault("content", "")
    return message | {"content": _content(message.get("content"), where)}


def _content(content: Any, where: str) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(map(_is_text_part, content)):
        return "".join(part["text"] for part in content)
    raise AneLlamaError(
        f'{where} needs a text as its "content". The model reads no images, sound or files.'
    )


def _is_text_part(part: Any) -> bool:
    is_text = isinstance(part, dict) and part.get("type") == "text"
    return is_text and isinstance(part.get("text"), str)


def _call(call: Any, where: str) -> dict[str, Any]:
    """OpenAI's clients give the arguments as JSON in a text, and templates want an object."""
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        function = call["function"]
        arguments = function["arguments"]
        if isinstance(arguments, str):
            arguments = json.loads(arguments or "{}")
        if isinstance(function["name"], str) and isinstance(arguments, dict):
            return call | {"function": function | {"arguments": arguments}}
    raise AneLlamaError(
        f'a tool call of {where} needs a "function" with a "name", '
        'and a JSON object as its "arguments".'
    )
