"""The C++ runner's grammars, on a model that wishes for a text and otherwise writes at random."""

import json
from functools import lru_cache
from types import SimpleNamespace

from ane_llama.exporting.runner_parts import chat_format

QUESTION = [{"role": "user", "content": "hi"}]
stored_format = lru_cache(chat_format)


def steered(probe, tokenizer, wish, **request):
    probe.use(tokenizer)
    script = tokenizer.encode(wish, special=True)
    request = {"messages": QUESTION, "script": script, "seed": 0} | request
    *texts, (ended,) = probe("steer", stored_format(tokenizer), request)
    text, reasoning, calls = (bytes(line).decode() for line in texts)
    functions = [call["function"] for call in json.loads(calls)]
    return SimpleNamespace(text=text, reasoning=reasoning, calls=functions, ended=bool(ended))
