"""Small models with templates in real families' forms, which can be made to wish for a text."""

import json
from functools import cache
from pathlib import Path

import tokenizers
import transformers
from tiny_models import VOCAB_SIZE, save_tokenizer

from ane_llama.analysis.eager import from_checkpoint
from ane_llama.checkpoints import open_checkpoint
from ane_llama.runtime.sampling import Sampler


def template(calls, prompt="", system=""):
    return (
        system + "{% for t in tools or [] %}{{ t.function.name }};{% endfor %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{% if m.tool_calls %}{% set calls = m.tool_calls | map(attribute='function') | list %}"
        + calls
        + "{% endif %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n" + prompt + "{% endif %}"
    )


def each_call(text, between=""):
    return "{% for c in calls %}" + text + "{{ '" + between + "' if not loop.last }}{% endfor %}"


def each_argument(text, between=""):
    ending = "{{ '" + between + "' if not loop.last }}{% endfor %}"
    return "{% for k, v in c.arguments.items() %}" + text + ending


def thinking(source, key, opening, closing):
    shown = "{% if m.KEY %}OPENING{{ m.KEY }}CLOSING{% endif %}{{ m.content }}"
    shown = shown.replace("KEY", key).replace("OPENING", opening).replace("CLOSING", closing)
    return source.replace("{{ m.content }}", shown)


HERMES = each_call("{{ '\\n' }}<tool_call>\n{{ c | tojson }}\n</tool_call>")
PYTHON = each_call(
    "{{ c.name }}(" + each_argument("{{ k }}={{ ([v] | string)[1:-1] }}", ", ") + ")", ", "
)
PYTHON_LINES = each_call(
    "{{ c.name }}(" + each_argument("{{ k }}={{ v | tojson }}", ", ") + ")", "\\n"
)
TEXT_VALUE = "{{ v | tojson if v is iterable and v is not string else v }}"
XML = each_call(
    "{{ '\\n' }}<tool_call>\n<function={{ c.name }}>\n"
    + each_argument("<parameter={{ k }}>\n" + TEXT_VALUE + "\n</parameter>\n")
    + "</function>\n</tool_call>"
)
KEYS = each_call(
    "<tool_call>{{ c.name }}"
    + each_argument(f"<k>{{{{ k }}}}</k><v>{TEXT_VALUE}</v>")
    + "</tool_call>"
)
TAGGED_VALUE = (
    "{% macro value(v) %}{% if v is string %}<|'|>{{ v }}<|'|>{% elif v is mapping %}"
    "{{ '{' }}{% for k in v | sort %}{{ k }}:{{ value(v[k]) }}"
    "{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is iterable %}[{% for x in v %}{{ value(x) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
TAGGED = each_call("<|call|>call:{{ c.name }}{{ value(c.arguments) }}<|/call|>") + "<|result|>"
READABLE = {
    "json": template(HERMES),
    "bare": template('{"name": "{{ calls[0].name }}", "parameters": ARGUMENTS}').replace(
        "ARGUMENTS", "{{ calls[0].arguments | tojson }}"
    ),
    "list": template("[TOOL_CALLS] {{ calls | tojson }}"),
    "args": template(each_call("[TOOL_CALLS]{{ c.name }}[ARGS]{{ c.arguments | tojson }}")),
    "xml": template(XML),
    "keys": template(KEYS),
    "python": template(f"[{PYTHON}]"),
    "tagged python": template(f"<|call|>[{PYTHON}]<|/call|>"),
    "python lines": template(f"<calls>{PYTHON_LINES}</calls>"),
    "tagged values": template(TAGGED, system=TAGGED_VALUE),
}
TEMPLATES = READABLE | {
    "open think": template(HERMES, prompt="<think>\n"),
    "closed think": template(HERMES, prompt="<think>\n\n</think>\n\n"),
    "special think": template(HERMES, prompt="[THINK]"),
    "own think": thinking(template(HERMES), "thinking", "<hm>", "</hm>"),
    "channel": thinking(template(HERMES), "reasoning", "<|aside>thought\n", "\n<aside|>"),
    "not built": template(each_call("<act>{{ c.name }} {{ c.arguments.values() | list }}")),
    "only told": template("", system="Put calls in <tool_call></tool_call>. "),
    "liquid": template("", system="{# <|tool_call_start|> <|tool_call_end|> #}"),
    "no results": template(HERMES).replace("m in messages", "m in messages if m.role != 'tool'"),
    "first only": template("<tool_call>{{ calls[0] | tojson }}</tool_call>"),
}
SPECIALS = ["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]", "<|call|>", "<|/call|>", "<|python|>"]
SPECIALS += ["<|'|>", "<|result|>", "<|aside>", "<aside|>"]
QUESTION = [{"role": "user", "content": "hi"}]
# Real vocabularies have tokens that run past the end of a tag.
OVERRUNS = [">{", ">.", ">T"]


def save_with_template(folder, source):
    """`source` is a template, or the name of one of ours."""
    size = VOCAB_SIZE - len(SPECIALS) - len(OVERRUNS) - 2
    path = str(save_tokenizer(folder, size, chat_template=TEMPLATES.get(source, source)))
    vocabulary = tokenizers.Tokenizer.from_file(path)
    vocabulary.add_special_tokens(SPECIALS)
    if source == "liquid":
        vocabulary.add_special_tokens(["<|tool_call_start|>", "<|tool_call_end|>"])
    stored = json.loads(vocabulary.to_str())
    for token in stored["added_tokens"]:
        stored["model"]["vocab"].setdefault(token["content"], token["id"])
    for piece in OVERRUNS:  # which no merge leads to, so only the model writes them
        stored["model"]["vocab"][piece] = len(stored["model"]["vocab"])
    Path(path).write_text(json.dumps(stored))
    return folder


def models_with(tiny, tmp_path_factory):
    @cache
    def make(source, cache_size=400):
        folder = save_with_template(tmp_path_factory.mktemp("tools"), source)
        model = from_checkpoint(open_checkpoint(tiny.folder, tokenizer=folder)).resized(
            16, cache_size
        )
        model.folder = folder
        return model

    return make


@cache
def theirs(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


def wish(monkeypatch, model, wished, otherwise=None, ends=True):
    """Raise the logits of the tokens that go on with a text, for as long as the reply keeps to it.

    `wished` is the text, or gives it for the prompt. All else, grammars too, works as ever.
    `otherwise` is a text whose tokens are raised once the reply has left the wished one, and the
    reply then `ends` as soon as it may.
    """
    tokenizer = model.tokenizer
    names = tokenizer.special_names
    pieces = [names.get(i, "").encode() or tokenizer.token_bytes(i) for i in range(VOCAB_SIZE)]
    end = tokenizer.encode("<|im_end|>", special=True)[0]

    @cache
    def text_for(prompt):
        return wished(tokenizer.spelled(prompt)) if callable(wished) else wished

    def sample(sampler, logits):
        result, logits = model.last, logits.clone()
        text = text_for(tuple(result.prompt_token_ids))
        written = b"".join(pieces[token] for token in result.token_ids)
        if text.encode().startswith(written):
            rest = text.encode()[len(written) :]
            logits[end] += 0 if rest else 100
            for token, piece in enumerate(pieces):
                if piece and rest.startswith(piece):
                    logits[token] += 50 + 20 * len(piece)
        else:
            logits[end] += 100 * ends
            logits[tokenizer.encode(otherwise or "", special=True)] += 30
        return SAMPLE(sampler, logits)

    monkeypatch.setattr(Sampler, "__call__", sample)


SAMPLE = Sampler.__call__
