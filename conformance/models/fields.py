"""Typed access to the fields of a config, with errors that name the field."""

import math
from dataclasses import dataclass
from typing import Any

from reports.outcome import UsageError

#: No size in any published config comes near this.
LARGEST = 1 << 24


@dataclass(frozen=True)
class Fields:
    """A JSON object. A field that is null counts as absent, as it does for transformers."""

    values: dict[str, Any]
    path: str = ""

    def get(self, name: str, default: Any = None) -> Any:
        return default if self.values.get(name) is None else self.values[name]

    def wrong(self, name: str, wanted: str) -> UsageError:
        if self.get(name) is None:
            return UsageError(f"{self.path}{name} is missing")
        return UsageError(f"{self.path}{name} is {self.values[name]!r:.60}, not {wanted}")

    def size(self, name: str, default: int | None = None, most: int = LARGEST) -> int:
        value = self.get(name, default)
        if type(value) not in (int, float) or not 1 <= value <= most or value % 1:
            raise self.wrong(name, f"a whole number from 1 to {most:,}")
        return int(value)

    def number(self, name: str, default: float, most: float = math.inf) -> float:
        value = self.get(name, default)
        if type(value) not in (int, float) or not 0 < value <= min(most, 1e30):
            upper = f" and up to {most:g}" if most < math.inf else ""
            raise self.wrong(name, f"a number above 0{upper}")
        return float(value)

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.get(name, default)
        if not isinstance(value, bool):
            raise self.wrong(name, "true or false")
        return value

    def word(self, name: str, default: str = "") -> str:
        value = self.get(name, default)
        if not isinstance(value, str) or len(value) > 100:
            raise self.wrong(name, "a name")
        return value.strip().lower()

    def words(self, name: str) -> list[str]:
        value = self.get(name, [])
        if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
            raise self.wrong(name, "a list of names")
        return [item.strip().lower() for item in value]

    def part(self, name: str) -> "Fields":
        value = self.get(name, {})
        if not isinstance(value, dict):
            raise self.wrong(name, "an object")
        return Fields(value, f"{self.path}{name}.")
