"""Frozen records from the JSON that stored them."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, TypeVar

T = TypeVar("T")


def frozen(value: Any) -> Any:
    """With tuples in place of lists, at any depth."""
    if isinstance(value, list | tuple):
        return tuple(frozen(item) for item in value)
    if isinstance(value, Mapping):
        return {key: frozen(item) for key, item in value.items()}
    return value


def record(kind: type[T], stored: Mapping[str, Any], **parsed: Any) -> T:
    """Keys that the record lacks are left out: a later release may have added them.

    `parsed` holds the fields that are records themselves.
    """
    names = {field.name for field in fields(kind)}  # type: ignore[arg-type]
    known = {key: frozen(value) for key, value in stored.items() if key in names}
    return kind(**known | parsed)
