"""A chat template as the fixed texts around each turn, for runners that have no Jinja.

They are found by rendering stand-ins, and checked against the template. Where the template does more than put a message
between fixed texts, the format says so, and a runner refuses that message. docs/runner-contract.md specifies it.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

from ane_llama.errors import AneLlamaError
from ane_llama.tokenizers.chat_template import ChatTemplate, TemplateLimitError

_ROLES = {"s": "system", "u": "user", "a": "assistant"}
_STAND_IN = "\ufdd0"
_LITERAL = re.compile(r"""(?=(['"])((?:(?!\1)[^\\\n]|\\.){1,40})\1)""")
_MOST_LITERALS = 500


def _turns(roles: str) -> list[dict[str, str]]:
    """Mixed case and a number, which show a template that changes a message or moves it."""
    return [
        {"role": _ROLES[role], "content": f"{_STAND_IN}Te xt{i}{_STAND_IN}"}
        for i, role in enumerate(roles)
    ]


def _between(template: ChatTemplate, roles: str) -> list[str]:
    texts = template.undated(_turns(roles)).split(_STAND_IN)[::2]
    if len(texts) != len(roles) + 1:
        raise AneLlamaError("It drops or repeats a message.")
    return texts


def _composed(texts: dict[str, Any], messages: Sequence[dict[str, str]]) -> str:
    text = texts["before_system" if messages[0]["role"] == "system" else "start"]
    for message in messages[:-1]:
        text += message["content"] + texts[f"after_{message['role']}"]
    return text + messages[-1]["content"] + texts["prompt"]


def _rules(holds: Callable[[str, str], bool], literals: Sequence[str]) -> dict[str, Any]:
    """`holds` says whether a message with the first content is rendered as the second."""
    padded = "\n \tx y\t \n"
    edges = "kept" if holds(padded, padded) else "trimmed" if holds(padded, "x y") else "refused"
    triggers = []
    for literal in literals:
        bare = literal.strip()
        uses = (f"x{literal}y", f"{bare}x{bare.replace('<', '</', 1)}", f"x{bare}")
        if not all(holds(use, use) for use in uses):
            triggers.append(bare or literal)
    return {"edges": edges, "may_be_empty": holds("", ""), "triggers": sorted(set(triggers))}


def _probe(template: ChatTemplate) -> dict[str, Any]:
    texts: dict[str, Any] = dict(zip(("start", "prompt"), _between(template, "u"), strict=True))
    conversations = ["u"]

    def agrees(roles: str, role: str = "", given: str = "", shown: str = "") -> bool:
        messages, expected = (
            [
                turn | {"content": content} if turn["role"] == role else turn
                for turn in _turns(roles)
            ]
            for content in (given, shown)
        )
        try:
            return template.undated(messages) == _composed(texts, expected)
        except TemplateLimitError:
            raise
        except AneLlamaError:
            return False

    def extend(shortest: str, names: dict[str, int], checked: list[str]) -> None:
        try:
            found = _between(template, shortest)
        except TemplateLimitError:
            raise
        except AneLlamaError:
            return
        texts.update({name: found[place] for name, place in names.items()})
        conversations.extend(checked if all(map(agrees, checked)) else ())

    if not agrees("u"):
        raise AneLlamaError("It changes the text of a message.")
    extend("uau", {"after_user": 1, "after_assistant": 2}, ["uau", "uauauau"])
    extend("su", {"before_system": 0, "after_system": 1}, ["s" + roles for roles in conversations])
    quoted = {
        match[2].replace("\\n", "\n").replace("\\r", "\r")
        for match in _LITERAL.finditer(template.source)
    }
    if len(quoted) > _MOST_LITERALS:
        raise AneLlamaError("It is too long to check.")

    texts["roles"] = {}
    for letter, role in _ROLES.items():
        if held := [roles for roles in conversations if letter in roles and len(roles) < 5]:

            def holds(given: str, shown: str, role: str = role, held: list[str] = held) -> bool:
                return all(agrees(roles, role, given, shown) for roles in held)

            texts["roles"][role] = _rules(holds, sorted(quoted))
    texts["unpinned"] = template.unpinned([])
    if "system" in texts["roles"]:
        texts["unpinned_after_system"] = template.unpinned(
            [{"role": "system", "content": "Be brief."}]
        )
    return texts


def turn_format(template: ChatTemplate) -> dict[str, Any]:
    try:
        return _probe(template)
    except AneLlamaError as error:
        return {"problem": f"the chat template cannot be stored as fixed texts. {error}"}
