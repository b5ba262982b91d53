"""Valid and right tool calls, beside float transformers with no grammar.

python benchmarks/tool_calls.py [MODEL.pte]
"""

import copy
import json
import random
import re
from collections.abc import Callable

import jsonschema
import torch
import transformers
from harness import hub, table
from schemas import FLAG, NUMBER, TEXT, WHOLE, one_of, record, several
from served import model_path

import ane_llama

REQUESTS = 100
N_STEPS = 96

SCHEMAS = {
    "get_weather": record(city=TEXT, unit=one_of("celsius fahrenheit")),
    "set_timer": record(minutes={"type": "integer", "minimum": 1, "maximum": 180}),
    "convert_currency": record(
        amount=NUMBER, source=one_of("USD EUR JPY"), target=one_of("USD EUR JPY")
    ),
    "switch_light": record(room=one_of("kitchen bedroom garage"), on=FLAG),
    "add_to_list": record(items=several(record(name=TEXT, quantity=WHOLE), 4)),
}
DESCRIPTIONS = {
    "get_weather": "Get the weather in a city.",
    "set_timer": "Start a timer.",
    "convert_currency": "Convert money.",
    "switch_light": "Switch a room's light on or off.",
    "add_to_list": "Add items to the shopping list.",
}
TOOLS = [
    {"type": "function", "function": {"name": n, "description": DESCRIPTIONS[n], "parameters": s}}
    for n, s in SCHEMAS.items()
]
CURRENCIES = {"USD": "US dollars", "EUR": "euros", "JPY": "yen"}

Call = dict  # with a name and arguments
# For a question, a temperature and a seed. A call that cannot be read is None.
Caller = Callable[[list[dict], float, int], list[Call | None]]


def request(seed: int) -> tuple[str, Call]:
    """A question, and the one call that answers it."""
    rng = random.Random(seed)
    name = list(SCHEMAS)[seed % len(SCHEMAS)]
    if name == "get_weather":
        city = rng.choice(["Oslo", "Lima", "New York", "Nairobi", "Osaka", "Cape Town"])
        arguments = {"city": city, "unit": rng.choice(["celsius", "fahrenheit"])}
        wordings = ["What is the weather in {city}, in {unit}?", "How warm is {city}? Use {unit}."]
    elif name == "set_timer":
        arguments = {"minutes": rng.choice([60, 120, 180])}
        wordings = [
            "Set a timer for {minutes} minutes.",
            f"Time {arguments['minutes'] // 60} h for me.",
        ]
    elif name == "convert_currency":
        source, target = rng.sample(sorted(CURRENCIES), 2)
        arguments = {"amount": rng.randrange(1, 4000) / 4, "source": source, "target": target}
        spelled = f"How much is {{amount}} {CURRENCIES[source]} in {CURRENCIES[target]}?"
        wordings = ["Convert {amount} {source} to {target}.", spelled]
    elif name == "switch_light":
        arguments = {"room": rng.choice(["kitchen", "bedroom", "garage"]), "on": rng.random() < 0.5}
        state, mood = ("on", "dark") if arguments["on"] else ("off", "bright")
        wordings = [f"Turn {state} the {{room}} light.", f"It is too {mood} in the {{room}}."]
    else:
        foods = rng.sample(["eggs", "apples", "lemons", "onions", "bagels"], rng.randint(1, 3))
        arguments = {"items": [{"name": food, "quantity": rng.randint(2, 12)} for food in foods]}
        listed = " and ".join("{quantity} {name}".format(**item) for item in arguments["items"])
        wordings = [f"Add {listed} to my shopping list.", f"We need to buy {listed}."]
    return rng.choice(wordings).format(**arguments), {"name": name, "arguments": arguments}


def ours(path: str) -> Caller:
    model = ane_llama.load(path)

    def calls(messages: list[dict], temperature: float, seed: int) -> list[Call | None]:
        options = {"temperature": temperature, "top_p": 1, "seed": seed, "n_steps": N_STEPS}
        try:
            model.chat(messages, tools=TOOLS, **options)
        except ane_llama.AneLlamaError:
            return [None]
        return [call["function"] for call in model.last.tool_calls]

    return calls


def theirs() -> Caller:
    tokenizer = transformers.AutoTokenizer.from_pretrained(hub("granite"))
    model = transformers.AutoModelForCausalLM.from_pretrained(hub("granite"), dtype=torch.float32)

    def encode(messages: list[dict]) -> torch.Tensor:
        ids = tokenizer.apply_chat_template(messages, TOOLS, add_generation_prompt=True)
        return torch.tensor([ids["input_ids"]])

    one, other = (encode([{"role": "user", "content": text}])[0] for text in "ab")
    with torch.no_grad():
        system = model(one[None, : (one != other).nonzero()[0]]).past_key_values

    def calls(messages: list[dict], temperature: float, seed: int) -> list[Call | None]:
        torch.manual_seed(seed)
        ids = encode(messages)
        sampling = (
            {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {}
        )
        cache = copy.deepcopy(system)
        new = model.generate(ids, cache=cache, max_new_tokens=N_STEPS, **sampling)
        text = tokenizer.decode(new[0, ids.shape[1] :])
        return list(map(parsed, re.findall(r"<tool_call>(.*?)</tool_call>", text, re.DOTALL)))

    return calls


def parsed(text: str) -> Call | None:
    try:
        call = json.loads(text)
        arguments = call["arguments"]
        return call | {
            "arguments": json.loads(arguments) if isinstance(arguments, str) else arguments
        }
    except (ValueError, LookupError, TypeError):
        return None


def is_valid(call: Call | None) -> bool:
    if call is None or call.get("name") not in SCHEMAS:
        return False
    return jsonschema.Draft202012Validator(SCHEMAS[call["name"]]).is_valid(call["arguments"])


def counts(caller: Caller, temperature: float) -> list[int]:
    made = valid = right = 0
    for seed in range(REQUESTS):
        question, expected = request(seed)
        calls = caller([{"role": "user", "content": question}], temperature, seed)
        made += len(calls)
        valid += sum(map(is_valid, calls))
        right += calls == [expected]
    return [made, valid, right]


def main() -> None:
    runner = ours(model_path())
    runs = [("ane-llama", runner, 0), ("ane-llama", runner, 1), ("transformers, fp32", theirs(), 0)]
    rows = ([name, temperature, *counts(caller, temperature)] for name, caller, temperature in runs)
    table(f"Runner | Temperature | Calls | Valid | Of {REQUESTS} requests, the right call", rows)


if __name__ == "__main__":
    main()
