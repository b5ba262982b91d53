"""Validity and tokens per call under JSON schemas: python benchmarks/schemas.py [MODEL.pte]"""

import json
import sys

import jsonschema
from harness import exported, table

import ane_llama
from ane_llama.runtime.model import Model

TEXT, WHOLE, NUMBER, FLAG = ({"type": kind} for kind in ("string", "integer", "number", "boolean"))


def record(**properties: dict) -> dict:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def several(item: dict, most: int) -> dict:
    return {"type": "array", "items": item, "minItems": 1, "maxItems": most}


def one_of(words: str) -> dict:
    return {"enum": words.split()}


POINT = {"$ref": "#/$defs/point"}
CASES = {
    "Invent a person.": record(first_name=TEXT, last_name=TEXT, age=WHOLE, is_student=FLAG),
    "Classify this review: The soup was cold, but the waiter was kind.": record(
        sentiment=one_of("positive negative mixed"),
        confidence={"type": "number", "minimum": 0, "maximum": 1},
    ),
    "Give a forecast for Oslo.": record(
        city=TEXT,
        temperature=NUMBER,
        unit=one_of("celsius fahrenheit"),
        conditions=one_of("sunny cloudy rain snow"),
    ),
    "List three fruits.": several(TEXT, 3),
    "Write an order for a bakery.": record(
        order_id=WHOLE, items=several(record(product=TEXT, quantity=WHOLE), 3)
    ),
    "Put a dentist's visit on 3 May 2027 in my calendar.": record(
        title=TEXT,
        date={"type": "string", "format": "date"},
        duration_minutes=WHOLE,
        location={"type": ["string", "null"]},
    ),
    "Give an address in the United States.": record(
        name=TEXT,
        address=record(
            street=TEXT, city=TEXT, zip_code={"type": "string", "pattern": "^[0-9]{5}$"}
        ),
    ),
    "Describe a line between two points.": record(start=POINT, end=POINT)
    | {"$defs": {"point": record(x=WHOLE, y=WHOLE)}},
    "Turn the kitchen light on.": {
        "anyOf": [
            record(action={"const": "switch"}, device=TEXT, on=FLAG),
            record(action={"const": "ask"}, question=TEXT),
        ]
    },
    "Summarize the story of Cinderella in one sentence.": record(
        title=TEXT, summary=TEXT, keywords=several(TEXT, 3)
    ),
}

SEEDS = 10
EXPORT_FLAGS = "--coreml-quantize c4w --backend xnnpack --seq_length 32 --max_seq_length 256"


def counts(model: Model, prompt: str, schema: dict) -> list[int]:
    """Answers that finished and that are valid, and their decoded tokens and calls."""
    validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    messages = [{"role": "user", "content": f"{prompt} Answer in JSON."}]
    finished = valid = tokens = calls = 0
    for seed in range(SEEDS):
        text = model.chat(messages, json_schema=schema, seed=seed, n_steps=128)
        result = model.last
        if result.stop_reason != "stop_token":  # an answer that runs on is too easy to draft
            continue
        finished += 1
        valid += validator.is_valid(json.loads(text))
        tokens += len(result.token_ids) - 1
        calls += result.decode_calls
    return [finished, valid, tokens, calls]


def main() -> None:
    path = sys.argv[1] if sys.argv[1:] else exported("135M-Instruct", EXPORT_FLAGS)[0]
    model = ane_llama.load(path)
    results = {prompt: counts(model, prompt, schema) for prompt, schema in CASES.items()}
    results["All"] = [sum(column) for column in zip(*results.values(), strict=True)]
    rows = [
        [prompt, finished, valid, tokens, calls, f"{tokens / max(calls, 1):.2f}"]
        for prompt, (finished, valid, tokens, calls) in results.items()
    ]
    table("Prompt | Finished | Valid | Tokens | Calls | Per call", rows)


if __name__ == "__main__":
    main()
