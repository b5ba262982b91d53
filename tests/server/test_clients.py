"""The agent libraries, with their default settings, against a small model."""

import json
import re

import pytest
from scripted import models_with, wish
from serving import serving

from benchmarks.client_programs import NO_TRACING, PROGRAMS, Report, round_trip


@pytest.fixture(scope="module")
def served(tiny, tmp_path_factory):
    model = models_with(tiny, tmp_path_factory)("open think", 800)
    with serving(model) as client:
        yield model, str(client.base_url)


def as_an_assistant_would(prompt):
    """It thinks, calls the tool, and reports what that said, by a second tool if it has one."""
    tools = prompt.partition("<|im_start|>")[0].split(";")[:-1]
    told = re.search(r"tool\nIt is (\d+) degrees Celsius in (\w+)", prompt)
    if told:
        name, arguments = tools[-1], {"city": told[2], "celsius": int(told[1])}
    else:
        name, arguments = tools[0], {"city": re.search(r"weather in (\w+)\?", prompt)[1]}
    if told and len(tools) == 1:
        return f"So.</think>{json.dumps(arguments)}"
    call = json.dumps({"name": name, "arguments": arguments})
    return f"Hm.</think><tool_call>\n{call}\n</tool_call>"


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_tool_round_trip_and_a_typed_answer(served, monkeypatch, program):
    model, url = served
    for name, value in (NO_TRACING | {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": "none"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("OPENAI_API_BASE", raising=False)  # which LangChain would prefer
    wish(monkeypatch, model, as_an_assistant_would)
    assert round_trip(program, "Oslo", 7) == (["Oslo"], Report(city="Oslo", celsius=7))
