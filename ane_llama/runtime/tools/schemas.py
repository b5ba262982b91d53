"""Taking a tool's JSON schema apart."""

import json
import re
from collections import deque
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

_TYPES = ("string", "number", "boolean", "null", "array", "object")
_CHOICES = ("anyOf", "oneOf")
_MOST_CHOICES = 1000  # and references, which may form a cycle
_ROOT = "#/$defs/root"
# They say nothing of what is valid.
_NOTES = {"title", "description", "default", "examples", "deprecated", "discriminator", "$comment"}
_NOTES |= {"$schema", "$id", "$defs", "definitions", "x-guidance"}


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """The cases of a schema. Each has one "const" or one "type", and no reference or choice."""
    cases: list[Schema] = []
    waiting = deque([] if schema is False else [without_notes(schema)])
    for _ in range(_MOST_CHOICES):
        if not waiting:
            break
        schema = waiting.popleft()
        for key in ("$ref", "allOf", *_CHOICES):
            if parts := _parts(key, schema.get(key), root):
                rest = {name: value for name, value in schema.items() if name != key}
                waiting += (_merged(part, rest) for part in parts if part is not False)
                break
        else:
            cases += _plain_cases(schema)
    return cases


def _plain_cases(schema: Schema) -> list[Schema]:
    if "const" in schema:
        return [{"const": schema["const"]}]
    if isinstance(schema.get("enum"), list):
        return [{"const": value} for value in schema["enum"]]
    stated = schema.get("type")
    listed = stated if isinstance(stated, list) else [stated]
    types = [name for name in listed if name in (*_TYPES, "integer")]
    return [schema | {"type": name} for name in types or _TYPES]


def _parts(key: str, value: Any, root: Schema) -> list[Any]:
    if key == "$ref":
        return [_target(value, root)] if isinstance(value, str) else []
    if not isinstance(value, list) or (key == "allOf" and len(value) > 1):
        return []
    return value


def _target(reference: str, root: Schema) -> Any:
    found: Any = root if reference.startswith("#") else None
    for step in unquote(reference).split("/")[1:]:
        if isinstance(found, list):
            found = {str(index): item for index, item in enumerate(found)}
        key = step.replace("~1", "/").replace("~0", "~")
        found = found.get(key) if isinstance(found, dict) else None
    return found


def _merged(part: Any, rest: Schema) -> Schema:
    part = without_notes(part)
    merged = rest | part
    if "properties" in merged:
        merged["properties"] = _mapping(rest, "properties") | _mapping(part, "properties")
    if "required" in merged:
        merged["required"] = required_of(rest) + required_of(part)
    return merged


def without_notes(schema: Any) -> Schema:
    if not isinstance(schema, dict):
        return {}
    return {key: value for key, value in schema.items() if key not in _NOTES}


def _mapping(schema: Schema, key: str) -> Schema:
    return schema[key] if isinstance(schema.get(key), dict) else {}


def required_of(schema: Schema) -> list[str]:
    names = schema.get("required")
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


def properties_of(schema: Schema) -> Schema:
    """The required ones first, whether or not they are described."""
    described = _mapping(schema, "properties")
    properties = {name: described.get(name, {}) for name in required_of(schema)} | described
    return {name: value for name, value in properties.items() if value is not False}


def standing_alone(schema: Any, root: Schema) -> Schema:
    """A part of `root` whose references still hold."""
    schema = without_notes(schema)
    if '"$ref"' not in json.dumps(schema):
        return schema
    whole = {key: value for key, value in root.items() if key not in ("$id", "$schema")}
    return _relocated(schema) | {"$defs": {"root": _relocated(whole)}}


def _relocated(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_relocated(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _relocated(item) for key, item in schema.items()}
    reference = schema.get("$ref")
    if isinstance(reference, str) and reference.startswith("#"):
        moved["$ref"] = _ROOT + reference.removeprefix("#")
    return moved


def misfit(value: Any, schema: Any, root: Schema) -> str | None:
    """Why a value does not fit a part of `root`. A schema that is itself unsound finds no fault."""
    import jsonschema  # which only a call needs
    import referencing
    from referencing.exceptions import Unresolvable

    unsound = (jsonschema.exceptions.UnknownType, Unresolvable, re.error, RecursionError)
    try:
        kind = jsonschema.validators.validator_for(root, jsonschema.Draft202012Validator)
        # With an empty registry, a reference is never fetched.
        validator = kind(standing_alone(schema, root), registry=referencing.Registry())
        return next((error.message for error in validator.iter_errors(value)), None)
    except (*unsound, TypeError, ValueError, AttributeError, ArithmeticError):
        return None
