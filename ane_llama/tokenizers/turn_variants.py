"""A chat template's fixed texts again, with tools and for values of its variables."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from ane_llama.errors import AneLlamaError
from ane_llama.tokenizers.chat_template import ChatTemplate
from ane_llama.tokenizers.turn_format import fixed_texts
from ane_llama.tokenizers.turn_tools import TOOLS, ToolProbe

VALUE_MARK = "\ufdd4"  # stands for a variable's text
_MOST_SETTINGS = 24
_COMMENT = re.compile(r"\{#.*?#\}", re.DOTALL)
_CODE = re.compile(r"\{%.*?%\}|\{\{.*?\}\}", re.DOTALL)
_QUOTED = re.compile(r"""(['"])(?:(?!\1)[^\\]|\\.)*\1""", re.DOTALL)
_PARAMETERS = re.compile(r"\bmacro\s+\w+\(([^)]*)")
_TESTED = re.compile(r"(?<![\w.])(\w+)\s*(?:is\s+(?:not\s+)?(?:un)?defined|\|\s*default)")
_BRANCHED_ON = re.compile(r"\bif\s+(?:not\s+)?(?!not\b)([a-zA-Z_]\w*)\b(?![.\[(])")
_BOUND = re.compile(r"\b(?:set|for)\s+(\w+)(?:\s*,\s*(\w+))?")
_NOT_A_CALLERS = re.compile(
    r"messages|tools|documents|add_generation_prompt|strftime_now|\w+_token"
)
_SYSTEM = {"role": "system", "content": "Be brief."}
_CHAT = [{"role": role, "content": "Hi"} for role in ("user", "assistant", "user")]

Variables = Mapping[str, Any]


def turn_variants(template: ChatTemplate) -> list[dict[str, Any]]:
    """Those that fixed texts can give. A runner refuses any other."""
    variants = []
    for variables in [{}, *itertools.islice(_settings(template), _MOST_SETTINGS)]:
        with suppress(AneLlamaError):
            if variables:
                variants.append(_plain(template, variables))
        with suppress(AneLlamaError):
            variants.append(_with_tools(template, variables))
    return variants


def _settings(template: ChatTemplate) -> Iterator[Variables]:
    """Each variable alone, and then pairs of those that change something."""
    source = " ".join(_CODE.findall(_COMMENT.sub("", template.all_sources)))
    source = _QUOTED.sub("''", source)
    bound = {name for names in _BOUND.findall(source) for name in names}
    names = {*_TESTED.findall(source), *(set(_BRANCHED_ON.findall(source)) - bound)}
    names -= set(re.findall(r"\w+", " ".join(_PARAMETERS.findall(source))))
    effective: list[tuple[str, Any]] = []
    for name in sorted(itertools.filterfalse(_NOT_A_CALLERS.fullmatch, names)):
        is_printed = VALUE_MARK in _sample(template, {name: VALUE_MARK})
        is_compared = re.search(rf"\b{name}\s*(?:[=!]=|(?:not\s+)?in\b|\|\s*+(?!default))", source)
        values = [VALUE_MARK] if is_printed and not is_compared else [True, False]
        yield from ({name: value} for value in values)
        if len({_sample(template, given) for given in ({}, *({name: v} for v in values))}) > 1:
            effective += ((name, value) for value in values)
    for first, second in itertools.combinations(effective, 2):
        if first[0] != second[0] and (first[1], second[1]) != (VALUE_MARK, VALUE_MARK):
            yield dict([first, second])


def _sample(template: ChatTemplate, variables: Variables) -> str:
    with suppress(AneLlamaError):
        return template.undated(_CHAT, None, variables)
    return ""


def _plain(template: ChatTemplate, variables: Variables) -> dict[str, Any]:
    texts, roles = fixed_texts(partial(template.undated, variables=variables))
    return _variant(template, variables, None, texts, roles)


def _with_tools(template: ChatTemplate, variables: Variables) -> dict[str, Any]:
    forms = template.reply_form().calls
    if not forms or forms[0].values == "tagged":
        raise AneLlamaError("Its calls have a form that only Python writes.")
    probe = ToolProbe(partial(template.undated, variables=variables), forms[0])
    texts, roles = fixed_texts(probe.marked)
    return _variant(template, variables, TOOLS, texts, roles) | {"tools": probe.run(texts)}


def _variant(
    template: ChatTemplate,
    variables: Variables,
    tools: Sequence[Any] | None,
    texts: Mapping[str, str],
    roles: Sequence[str],
) -> dict[str, Any]:
    found: dict[str, Any] = {"variables": variables, **texts, "takes": roles}
    found["unpinned"] = template.unpinned([], tools, variables)
    if "system" in roles:
        found["unpinned_after_system"] = template.unpinned([_SYSTEM], tools, variables)
    return found
