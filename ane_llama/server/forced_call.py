"""The JSON schema under which the model can write nothing but a call."""

from collections.abc import Sequence
from typing import Any

from ane_llama.errors import AneLlamaError


def call_schema(functions: Sequence[dict[str, Any]]) -> dict[str, Any]:
    calls = [_call(function, f"#/anyOf/{index}") for index, function in enumerate(functions)]
    return {"anyOf": calls}


def _call(function: dict[str, Any], place: str) -> dict[str, Any]:
    parameters = function.get("parameters") or {"properties": {}}
    if not isinstance(parameters, dict):
        raise AneLlamaError(f"the parameters of {function['name']} must be a JSON schema.")
    implied: dict[str, Any] = {"type": "object"}
    if "properties" in parameters:
        implied["additionalProperties"] = False
    arguments = _relocated(implied | parameters, f"{place}/properties/arguments")
    return {
        "type": "object",
        "properties": {"name": {"const": function["name"]}, "arguments": arguments},
        "required": ["name", "arguments"],
        "additionalProperties": False,
    }


def _relocated(schema: Any, place: str) -> Any:
    """A schema whose references to its own parts still hold once it lies inside another."""
    if isinstance(schema, list):
        return [_relocated(item, place) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _relocated(item, place) for key, item in schema.items()}
    reference = schema.get("$ref")
    if isinstance(reference, str) and reference.startswith("#"):
        moved["$ref"] = place + reference.removeprefix("#")
    return moved
