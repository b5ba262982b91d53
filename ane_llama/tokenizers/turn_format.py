"""A chat template as the fixed texts around each turn, for runners that have no Jinja.

They are found by rendering stand-ins, and checked against the template. Where the template does
more than put a message between fixed texts, the format says so, and a runner refuses that message.
docs/runner-contract.md specifies it.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

from ane_llama.errors import AneLlamaError
from ane_llama.tokenizers.chat_template import ChatTemplate, TemplateLimitError

# A conversation's shape is written as the first letters of its roles, such as "suau".
_ROLES = {"s": "system", "u": "user", "a": "assistant"}
_LONGEST_FOR_RULES = len("suau")
_MARK = "\ufdd0"  # around a stand-in; Unicode reserves it for such use
# A short quoted text in the template's source, which it may look for in a message.
_LITERAL = re.compile(r"""(?=(['"])((?:(?!\1)[^\\\n]|\\.){1,40})\1)""")
_MOST_LITERALS = 500

Messages = list[dict[str, str]]


def turn_format(template: ChatTemplate) -> dict[str, Any]:
    stored: dict[str, Any] = {}
    try:
        stored["reply"] = template.reply_form().to_json()
        return _Probe(template.undated).run(template) | stored
    except AneLlamaError as error:
        return {"problem": f"the chat template cannot be stored as fixed texts. {error}"} | stored


def fixed_texts(render: Callable[[Messages], str]) -> tuple[dict[str, str], list[str]]:
    """The texts around the messages, and the roles for which they hold."""
    probe = _Probe(render)
    return probe.texts, probe.roles


class _Probe:
    def __init__(self, render: Callable[[Messages], str]):
        self._render = render
        self.texts: dict[str, str] = {}
        self._shapes: list[str] = []  # of the conversations that the texts give right
        self._find_texts()
        self.roles = [role for letter, role in _ROLES.items() if letter in "".join(self._shapes)]

    def run(self, template: ChatTemplate) -> dict[str, Any]:
        literals = _literals(template.source)
        roles = {role: self._rules(role[0], literals) for role in self.roles}
        found = {**self.texts, "roles": roles, "unpinned": template.unpinned([])}
        if "system" in roles:
            system = [{"role": "system", "content": "Be brief."}]
            found["unpinned_after_system"] = template.unpinned(system)
        return found

    def _find_texts(self) -> None:
        self.texts["start"], self.texts["prompt"] = self._around_messages("u")
        if not self._agrees(_stand_ins("u"), _stand_ins("u")):
            raise AneLlamaError("It changes the text of a message.")
        self._shapes = ["u"]
        self._extend("uau", {"after_user": 1, "after_assistant": 2}, ["uau", "uauauau"])
        with_system = ["s" + shape for shape in self._shapes]
        self._extend("su", {"before_system": 0, "after_system": 1}, with_system)

    def _extend(self, shortest: str, places: dict[str, int], shapes: list[str]) -> None:
        """Take more texts from the shortest conversation that has them, and try them on others."""
        try:
            found = self._around_messages(shortest)
        except TemplateLimitError:
            raise
        except AneLlamaError:
            return
        self.texts |= {name: found[place] for name, place in places.items()}
        if all(self._agrees(_stand_ins(shape), _stand_ins(shape)) for shape in shapes):
            self._shapes += shapes

    def _around_messages(self, shape: str) -> list[str]:
        texts = self._render(_stand_ins(shape)).split(_MARK)[::2]
        if len(texts) != len(shape) + 1:
            raise AneLlamaError("It drops or repeats a message.")
        return texts

    def _rules(self, letter: str, literals: Sequence[str]) -> dict[str, Any]:
        """What the template does to the content of one role."""
        role = _ROLES[letter]
        shapes = [s for s in self._shapes if letter in s and len(s) <= _LONGEST_FOR_RULES]

        def becomes(given: str, shown: str) -> bool:
            return all(
                self._agrees(_with_content(shape, role, given), _with_content(shape, role, shown))
                for shape in shapes
            )

        padded = "\n \tx y\t \n"
        if becomes(padded, padded):
            edges = "kept"
        elif becomes(padded, padded.strip()):
            edges = "trimmed"
        else:
            edges = "refused"

        triggers = set()
        for literal in literals:
            bare = literal.strip()
            closing = bare.replace("<", "</", 1)
            uses = (f"x{literal}y", f"{bare}x{closing}", f"x{bare}")
            if not all(becomes(use, use) for use in uses):
                triggers.add(bare or literal)
        return {"edges": edges, "may_be_empty": becomes("", ""), "triggers": sorted(triggers)}

    def _agrees(self, given: Messages, shown: Messages) -> bool:
        """Whether the template renders the first messages as the fixed texts do the second."""
        try:
            return self._render(given) == self._composed(shown)
        except TemplateLimitError:
            raise
        except AneLlamaError:
            return False

    def _composed(self, messages: Messages) -> str:
        text = self.texts["before_system" if messages[0]["role"] == "system" else "start"]
        for message in messages[:-1]:
            text += message["content"] + self.texts[f"after_{message['role']}"]
        return text + messages[-1]["content"] + self.texts["prompt"]


def _stand_ins(shape: str) -> Messages:
    """Mixed case and a number, which show a template that changes a message or moves it."""
    return [
        {"role": _ROLES[letter], "content": f"{_MARK}Te xt{index}{_MARK}"}
        for index, letter in enumerate(shape)
    ]


def _with_content(shape: str, role: str, content: str) -> Messages:
    return [
        message | {"content": content} if message["role"] == role else message
        for message in _stand_ins(shape)
    ]


def _literals(source: str) -> list[str]:
    quoted = {match[2] for match in _LITERAL.finditer(source)}
    literals = {text.replace("\\n", "\n").replace("\\r", "\r") for text in quoted}
    if len(literals) > _MOST_LITERALS:
        raise AneLlamaError("It is too long to check.")
    return sorted(literals)
