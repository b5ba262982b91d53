"""Typed access to the keys of a config file, with errors that name the file and the key."""

import json
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from ane_llama.errors import AneLlamaError


@dataclass(frozen=True)
class Keys:
    """A key whose value is null counts as absent."""

    source: str
    values: Mapping[str, Any]

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def show(self, key: str) -> str:
        value = json.dumps(self.values.get(key), default=str)
        return f'"{key}": {value if len(value) <= 60 else value[:57] + "..."}'

    def screen(self, read: Collection[str], harmless: re.Pattern[str], only: Mapping[str, tuple]) -> None:
        """Refuse each key that is not `read`, not `harmless`, and not at a value that `only` allows."""
        refused = [
            key
            for key, value in self.values.items()
            if value is not None
            and (value not in only[key] if key in only else key not in read and not harmless.fullmatch(key))
        ]
        if refused:
            raise AneLlamaError(
                f"{self.source} has settings that are not implemented and could change the results: "
                f"{', '.join(map(self.show, refused))}. Use an unquantized Llama, Mistral, Qwen2 or Qwen3 "
                "model, or remove a key that you know to have no effect."
            )

    def size(self, key: str) -> int:
        value = self.number(key)
        if value != int(value):
            raise self._invalid(key, "a whole number")
        return int(value)

    def optional_size(self, key: str) -> int | None:
        return self.size(key) if key in self else None

    def number(self, key: str, default: float | None = None) -> float:
        if key not in self:
            if default is None:
                raise AneLlamaError(f'{self.source} lacks "{key}". Add it, or give the model\'s own file.')
            return default
        value = self.values[key]
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self._invalid(key, "a positive number, without quotes")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.values[key] if key in self else default
        if value not in (True, False):
            raise self._invalid(key, "true or false, without quotes")
        return bool(value)

    def optional_flag(self, key: str) -> bool | None:
        return self.flag(key) if key in self else None

    def ids(self, key: str) -> tuple[int, ...]:
        value = self.values[key] if key in self else []
        ids = value if isinstance(value, list) else [value]
        if any(type(id_) not in (int, float) or id_ % 1 for id_ in ids):
            raise self._invalid(key, "a token id or a list of them")
        return tuple(int(id_) for id_ in ids if id_ >= 0)

    def _invalid(self, key: str, expected: str) -> AneLlamaError:
        return AneLlamaError(f"{self.source} has {self.show(key)}. It must be {expected}.")
