"""How a model writes reasoning and tool calls, and reads results, as fixed texts.

Export stores this record, and docs/runner-contract.md specifies it.
"""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

# Unicode reserves these for such use.
ID_MARK = "\ufdd0"  # stands for a call's id
NAME_MARK = "\ufdd2"  # stands for the tool's name, in a result

TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
WORD = re.compile(rf"{TAG.pattern}|\w+|.", re.DOTALL)

Tags = tuple[str, str]  # an opening and its closing

# Templates often leave the reasoning's tags to the model, so these count in any chat.
USUAL_THINK_TAGS: tuple[Tags, ...] = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<thinking>", "</thinking>"),
    ("<thought>", "</thought>"),
    ("<|channel>thought", "<channel|>"),
)
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # of a message


@dataclass(frozen=True)
class CallForm:
    """The texts around the names, keys and values of a run of calls.

    run  = opening call (between_calls call)* closing
    call = NAME no_arguments | NAME before_key pair (between_arguments pair)* after_arguments
    pair = KEY after_key VALUE after_value
    """

    opening: str
    before_key: str
    after_key: str
    between_arguments: str
    after_arguments: str
    no_arguments: str
    after_value: str = ""
    between_calls: str | None = None  # None where a turn has one call
    closing: str = ""
    trigger: str = ""  # the start of `opening` that shows that a call is meant; none if it is bare
    # "text" is a string as it is, and otherwise JSON. "tagged" has bare keys, and `quote`.
    values: Literal["json", "python", "text", "tagged"] = "json"
    quote: str = ""

    def around_json(self) -> tuple[str, str] | None:
        """If the arguments are one JSON object, the texts between it and the name, and after it."""
        before, brace, rest = self.before_key.rpartition("{")
        after = self.after_arguments.lstrip()
        if self.values == "json" and brace and rest.strip() == '"' and after.startswith("}"):
            return before, after.removeprefix("}")
        return None

    def inside(self, opening: str, closing: str) -> "CallForm":
        """The same calls between two tags."""
        return replace(
            self, trigger=opening, opening=opening + self.opening, closing=self.closing + closing
        )


@dataclass(frozen=True)
class ResultForm:
    before: str  # from the end of the calls
    between: str | None
    after: str  # through the generation prompt


@dataclass(frozen=True)
class ReplyForm:
    think_tags: tuple[Tags, ...] = ()  # that the template or the vocabulary has
    reasoning_key: str | None = None  # under which the template reads a message's reasoning
    calls: tuple[CallForm, ...] = ()  # those that the model may write, the likeliest first
    unread_trigger: str = ""  # of a form that no CallForm describes
    calls_in_content: bool = False  # the template leaves it to us to write earlier calls
    results: ResultForm | None = None
    end_tag: str = ""  # the model writes it after its calls, to ask for the results

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def from_json(stored: Mapping[str, Any]) -> "ReplyForm":
        results = stored["results"]
        return replace(
            _record(ReplyForm, stored),
            think_tags=tuple((opening, closing) for opening, closing in stored["think_tags"]),
            calls=tuple(_record(CallForm, form) for form in stored["calls"]),
            results=results and _record(ResultForm, results),
        )


def _record(kind: Any, stored: Mapping[str, Any]) -> Any:
    """A later release may add keys."""
    return kind(**{key: stored[key] for key in kind.__dataclass_fields__ if key in stored})


def json_form(opening: str = '{"name": "', key: str = "arguments") -> CallForm:
    return CallForm(
        opening,
        before_key=f'", "{key}": {{"',
        after_key='": ',
        between_arguments=', "',
        after_arguments="}}",
        no_arguments=f'", "{key}": {{}}}}',
    )


JSON_LIST = replace(json_form('[{"name": "'), between_calls=', {"name": "', closing="]")
PYTHON_CALL = CallForm("", "(", "=", ", ", ")", "()", values="python")
PYTHON_LIST = replace(PYTHON_CALL, opening="[", between_calls=", ", closing="]")
XML_CALL = CallForm(
    "<function=",
    before_key=">\n<parameter=",
    after_key=">\n",
    after_value="\n</parameter>",
    between_arguments="\n<parameter=",
    after_arguments="\n</function>",
    no_arguments=">\n</function>",
    values="text",
)
# With no tag to hold them to one spelling, models drift among these.
BARE_JSON = (
    *(
        json_form(opening, key)
        for opening in ('{"name": "', '{"type": "function", "name": "')
        for key in ("arguments", "parameters")
    ),
    JSON_LIST,
)
