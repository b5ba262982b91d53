"""Working out a model's `ReplyForm`, from how its chat template writes stand-ins."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from ane_llama.tokenizers.ids import shared_length
from ane_llama.tokenizers.reply_form import (
    BARE_JSON,
    ID_MARK,
    JSON_LIST,
    NAME_MARK,
    PYTHON_CALL,
    PYTHON_LIST,
    REASONING_KEYS,
    TAG,
    USUAL_THINK_TAGS,
    WORD,
    XML_CALL,
    CallForm,
    ReplyForm,
    ResultForm,
    Tags,
    json_form,
)

_CALL_TAG = re.compile(r"(tool|function).?call", re.IGNORECASE)
_CLOSING_TAG = re.compile(r"/|end", re.IGNORECASE)
_THINK_TAG = re.compile(r"<[\w:]*think\w*>", re.IGNORECASE)
_RESULT_TAG = re.compile(r"response|result|observation", re.IGNORECASE)
# Liquid's first templates print no calls. Their models write a Python list between these tokens.
_LIQUID_TAGS = ("<|tool_call_start|>", "<|tool_call_end|>")

_REPLY, _THOUGHT, _RESULT = "StandInReply", "StandInThought", "StandInResult"
_NAME, _TEXT = "stand_in_tool", "StandInValue"
_NUMBERS = {"stand_in_key1": 70001, "stand_in_key2": 70002}  # which have no quotes in any form
_CALL_ID = re.compile(r"standin0\d")  # Mistral's templates insist on nine letters or digits

STAND_IN_TOOL = {
    "type": "function",
    "function": {
        "name": _NAME,
        "description": "A stand-in.",
        "parameters": {
            "type": "object",
            "properties": {key: {"type": "integer", "description": "A key."} for key in _NUMBERS},
            "required": [],
        },
    },
}

Message = dict[str, Any]
# The text that follows a question with these messages, and with the generation prompt if asked.
# It is empty where the template does not take them.
Render = Callable[[Sequence[Message], bool], str]


class _NoForm(ValueError):
    """The template's calls are not fixed texts around names, keys and values."""


def named_think_tags(known_text: str) -> list[Tags]:
    """`known_text` holds the template's source and the names of the added tokens."""
    named = [(tag, "</" + tag[1:]) for tag in _THINK_TAG.findall(known_text)]
    known = [tags for tags in USUAL_THINK_TAGS if WORD.findall(tags[0])[0] in known_text]
    return known + [tags for tags in named if tags[1] in known_text]


def learn_reasoning(render: Render, known_text: str) -> ReplyForm:
    known = named_think_tags(known_text)
    key = None
    # Some templates keep reasoning only beside a call.
    for message in (_reply(), _calling(_NUMBERS)):
        thoughts = {name: f"{_THOUGHT}{index}" for index, name in enumerate(REASONING_KEYS)}
        found = re.search(rf"{_THOUGHT}(\d)", render([message | thoughts], False))
        if found:
            key = REASONING_KEYS[int(found[1])]
            before, after = found.string[: found.start()], found.string[found.end() :]
            opening = before[_shared_start(before, render([message], False)) :].strip()
            closing = TAG.match(after.lstrip())
            if closing and TAG.match(opening):
                known.insert(0, (opening, closing[0]))
            break
    return ReplyForm(think_tags=tuple(dict.fromkeys(known)), reasoning_key=key)


def learn_calls(
    form: ReplyForm, render: Render, known_text: str, end_tokens: Collection[str]
) -> ReplyForm:
    """Add the calls and results to what is known of the reasoning."""
    probe = _CallProbe(render, (*form.think_tags, *USUAL_THINK_TAGS), end_tokens)
    turn, end_tag = probe.turn(_NUMBERS)
    if _NAME not in turn:
        return _from_tags(form, known_text)
    form = replace(form, end_tag=end_tag)
    try:
        calls = probe.call_form()
    except _NoForm:
        return replace(form, unread_trigger=_trigger(turn.partition(_NAME)[0]))
    return replace(form, calls=_with_variants(calls), results=probe.result_form())


class _CallProbe:
    def __init__(self, render: Render, think_tags: Sequence[Tags], end_tokens: Collection[str]):
        self._render = render
        self._think_tags = think_tags
        self._end_tokens = end_tokens
        self._prompt = render([], True)
        self._before_reply, _, self._after_reply = render([_reply()], False).partition(_REPLY)

    def turn(self, *calls: dict[str, Any]) -> tuple[str, str]:
        """What the model writes for calls with these arguments, and any tag that then ends it."""
        text = self._render([_calling(*calls)], False)
        start = max(_shared_start(text, self._before_reply), _shared_start(text, self._prompt))
        text = text[start:]
        for _, closing in self._think_tags:
            text = text.rpartition(closing)[2]
        text = text[: len(text) - _shared_end(text, self._after_reply)]
        for name in self._end_tokens:
            text = text.partition(name)[0]
        text = _CALL_ID.sub(ID_MARK, text).strip()
        if re.search(r"\{\s*'", text):  # some templates print Python's dicts for JSON
            text = text.replace("'", '"')
        last = WORD.findall(text)[-1] if text else ""
        if TAG.fullmatch(last) and _RESULT_TAG.search(last) and not _CLOSING_TAG.search(last):
            return text.removesuffix(last).rstrip(), last
        return text, ""

    def call_form(self) -> CallForm:
        (key1, value1), (key2, value2) = _NUMBERS.items()
        pairs = (key1, str(value1), key2, str(value2))
        texts = _around(self.turn(_NUMBERS)[0], _NAME, *pairs)
        opening, before_key, after_key, between_arguments, _, ending = texts

        after_arguments, between_calls = ending, None
        twice = self.turn(_NUMBERS, _NUMBERS)[0]
        if twice.count(_NAME) == 2:
            to_next_call = _around(twice, _NAME, *pairs, _NAME, *pairs)[len(pairs) + 1]
            after_arguments = ending[: _shared_start(ending, to_next_call)].rstrip()
            between_calls = to_next_call.removeprefix(after_arguments)
        closing = ending.removeprefix(after_arguments)

        empty = self.turn({})[0]
        form = CallForm(
            opening,
            before_key,
            after_key,
            between_arguments,
            after_arguments,
            no_arguments=_around(empty, _NAME)[1].removesuffix(closing),
            between_calls=between_calls,
            closing=closing,
            trigger=_trigger(opening),
        )
        if not all(text.strip() for text in (before_key, after_key, after_arguments)):
            raise _NoForm
        return self._with_values(form)

    def _with_values(self, form: CallForm) -> CallForm:
        """What stands around a string, and not around a number, tells the style."""
        key = next(iter(_NUMBERS))
        *_, before, after = _around(self.turn({key: _TEXT})[0], _NAME, key, _TEXT)
        quote = before.removeprefix(form.after_key)
        if not before.startswith(form.after_key) or not after.startswith(quote):
            raise _NoForm
        if TAG.fullmatch(quote):
            return replace(form, values="tagged", quote=quote)
        if quote in ("'", '"'):
            is_json = quote == '"' and form.after_key.strip() != "="
            return form if is_json else replace(form, values="python")

        ends = form.between_arguments, form.after_arguments
        tag = TAG.search(ends[0][: _shared_start(*ends)])
        if quote or not tag:
            raise _NoForm
        return replace(
            form,
            values="text",
            after_value=ends[0][: tag.end()],
            between_arguments=ends[0][tag.end() :],
            after_arguments=ends[1][tag.end() :],
        )

    def result_form(self) -> ResultForm | None:
        last_value = str(list(_NUMBERS.values())[-1])
        ending = self.turn(_NUMBERS)[0].rpartition(last_value)[2]

        def around_results(count: int) -> list[str]:
            calling = _calling(*[_NUMBERS] * count)
            results = [
                {"role": "tool", "tool_call_id": call["id"], "name": _NAME, "content": _RESULT}
                for call in calling["tool_calls"]
            ]
            text = _CALL_ID.sub(ID_MARK, self._render([calling, *results], True))
            text = text.rpartition(last_value)[2].removeprefix(ending)
            return text.replace(_NAME, NAME_MARK).split(_RESULT)

        one, two = around_results(1), around_results(2)
        if len(one) != 2:
            return None
        return ResultForm(one[0], two[1] if len(two) == 3 else None, one[1])


def _reply() -> Message:
    return {"role": "assistant", "content": _REPLY}


def _calling(*arguments: dict[str, Any]) -> Message:
    calls = [
        {"id": f"standin0{index}", "type": "function", "function": {"name": _NAME, "arguments": a}}
        for index, a in enumerate(arguments)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _around(text: str, *stand_ins: str) -> list[str]:
    """The texts before, between and after the stand-ins, which must come once each, in order."""
    parts = re.split(f"({'|'.join(stand_ins)})", text)
    if tuple(parts[1::2]) != stand_ins:
        raise _NoForm
    return parts[::2]


def _trigger(opening: str) -> str:
    tag = TAG.match(opening)
    return tag[0] if tag else re.split(rf"[\[{{{ID_MARK}]", opening)[0].strip()


def _with_variants(form: CallForm) -> tuple[CallForm, ...]:
    if form.trigger:
        return (form,)
    if form.values == "python":
        return tuple(dict.fromkeys((form, PYTHON_LIST, PYTHON_CALL)))
    if form.around_json() and form.opening.startswith(("{", "[")):
        return tuple(dict.fromkeys((form, *BARE_JSON)))
    return (form,)


def _from_tags(form: ReplyForm, known_text: str) -> ReplyForm:
    """For a template that prints no calls."""
    if all(tag in known_text for tag in _LIQUID_TAGS):
        return replace(form, calls=(PYTHON_LIST.inside(*_LIQUID_TAGS),), calls_in_content=True)
    tags = [tag for tag in TAG.findall(known_text) if _CALL_TAG.search(tag)]
    openings = [tag for tag in tags if not _CLOSING_TAG.search(tag)]
    closings = [tag for tag in tags if _CLOSING_TAG.search(tag)]
    if not openings:
        return replace(form, calls=BARE_JSON)
    bodies = (json_form(), JSON_LIST, XML_CALL, PYTHON_LIST, PYTHON_CALL)
    closing = f"\n{closings[0]}" if closings else ""
    return replace(form, calls=tuple(body.inside(openings[0], closing) for body in bodies))


def _shared_start(a: str, b: str) -> int:
    """In characters, of whole words and tags."""
    return _shared_size(WORD.findall(a), WORD.findall(b))


def _shared_end(a: str, b: str) -> int:
    return _shared_size(WORD.findall(a)[::-1], WORD.findall(b)[::-1])


def _shared_size(a: Sequence[str], b: Sequence[str]) -> int:
    return sum(map(len, a[: shared_length(a, b)]))
