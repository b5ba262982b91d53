"""A conversation as its callers give it, checked and put in the form that chat templates expect."""

import json
from contextlib import suppress
from typing import Any

from ane_llama.errors import AneLlamaError

_ROLES = ("system", "user", "assistant", "tool")


def _plain(name: str, value: Any) -> Any:
    """A copy that holds only JSON's types."""
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise AneLlamaError(
            f"`{name}` must hold only dicts, lists, texts and numbers ({error})."
        ) from error


def _content(content: Any, where: str) -> str:
    if isinstance(content, list) and all(
        isinstance(part, dict) and part.get("type") == "text" for part in content
    ):
        with suppress(KeyError, TypeError):
            return "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise AneLlamaError(
            f'{where} needs a text as its "content". The model reads no images, sound or files.'
        )
    return content


def _call(call: Any, where: str) -> dict[str, Any]:
    """OpenAI's clients give the arguments as JSON in a text, and templates want them as an object."""
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        function = call["function"]
        arguments = (
            json.loads(function["arguments"] or "{}")
            if isinstance(function["arguments"], str)
            else function["arguments"]
        )
        if isinstance(function["name"], str) and isinstance(arguments, dict):
            return call | {"function": function | {"arguments": arguments}}
    raise AneLlamaError(
        f'a tool call of {where} needs a "function" with a "name", and a JSON object as its "arguments".'
    )


def checked_messages(messages: Any) -> list[dict[str, Any]]:
    if not isinstance(messages := _plain("messages", messages), list) or not messages:
        raise AneLlamaError(
            '`messages` must be a list of one or more like {"role": "user", "content": "Hello"}.'
        )
    result = []
    for index, message in enumerate(messages):
        where = f"message {index}"
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise AneLlamaError(f'{where} needs a "role", such as {", ".join(_ROLES)}.')
        # Templates ask whether a key is there, and clients send every key that they know, as null.
        message = {key: value for key, value in message.items() if value not in (None, [])}
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [
                _call(call, where) for call in (calls if isinstance(calls, list) else [None])
            ]
        result.append(
            message | {"content": _content(message.get("content", "" if calls else None), where)}
        )
    return result


def checked_tools(tools: Any) -> tuple[list[dict[str, Any]] | None, set[str]]:
    """The tools, and their names."""
    with suppress(LookupError, TypeError, AttributeError):
        if isinstance(tools := _plain("tools", [] if tools is None else tools), list):
            names = {tool.get("function", tool)["name"] for tool in tools}
            if all(isinstance(name, str) for name in names):
                return tools or None, names
    raise AneLlamaError(
        '`tools` must be a list of ones like {"type": "function", "function": {"name": ..., "parameters": ...}}.'
    )


def checked_variables(variables: Any) -> dict[str, Any]:
    if not isinstance(
        variables := _plain("chat_template_kwargs", {} if variables is None else variables), dict
    ):
        raise AneLlamaError(
            '`chat_template_kwargs` must be a JSON object, like {"enable_thinking": false}.'
        )
    return variables
