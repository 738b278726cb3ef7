"""Typed access to the fields of a config, with errors that name the field."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from reports.outcome import UsageError

#: No size in any published config comes near this.
LARGEST = 1 << 24
#: Nor does any other number come near this, which float32 still holds.
LARGEST_NUMBER = 1e30
LONGEST_WORD = 100


@dataclass(frozen=True)
class Fields:
    """A JSON object. A field that is null counts as absent, as it does for transformers.

    It remembers which fields were asked for, so that the rest can be named.
    """

    values: dict[str, Any]
    path: str = ""
    asked: set[str] = field(default_factory=set)
    parts: dict[str, "Fields"] = field(default_factory=dict)

    def get(self, name: str, default: Any = None) -> Any:
        self.asked.add(name)
        return default if self.values.get(name) is None else self.values[name]

    def ignore(self, *names: str) -> None:
        """Count these as read: they change no case here, so they are not to be named as untested."""
        self.asked.update(names)

    def which(self, *names: str) -> str:
        """Of the names that families have for one thing, the first that is set."""
        self.ignore(*names)
        return next((name for name in names if self.get(name) is not None), names[0])

    def wrong(self, name: str, wanted: str) -> UsageError:
        if self.get(name) is None:
            return UsageError(f"{self.path}{name} is missing")
        return UsageError(f"{self.path}{name} is {self.values[name]!r:.60}, not {wanted}")

    def size(self, name: str, default: int | None = None, most: int = LARGEST) -> int:
        value = self.get(name, default)
        if type(value) not in (int, float) or not 1 <= value <= most or value % 1:
            raise self.wrong(name, f"a whole number from 1 to {most:,}")
        return int(value)

    def count(self, *names: str) -> int:
        """A size that may be 0 or absent."""
        name = self.which(*names)
        return 0 if self.get(name, 0) == 0 else self.size(name)

    def optional(self, name: str) -> float | None:
        """A number that 0 switches off."""
        return None if self.get(name, 0) == 0 else self.number(name, 1.0)

    def number(self, name: str, default: float, most: float = math.inf) -> float:
        value = self.get(name, default)
        if type(value) not in (int, float) or not 0 < value <= min(most, LARGEST_NUMBER):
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
        if not isinstance(value, str) or len(value) > LONGEST_WORD:
            raise self.wrong(name, "a name")
        return value.strip().lower()

    def _list(self, name: str, is_item: Callable[[Any], bool], wanted: str) -> list[Any]:
        value = self.get(name, [])
        if not isinstance(value, list) or not all(map(is_item, value)):
            raise self.wrong(name, f"a list of {wanted}")
        return value

    def words(self, name: str) -> list[str]:
        return [item.strip().lower() for item in self._list(name, lambda item: isinstance(item, str), "names")]

    def numbers(self, name: str) -> list[Any]:
        return self._list(name, lambda item: isinstance(item, int | float) and 0 <= item <= LARGEST, "numbers")

    def items(self, name: str) -> list["Fields"]:
        value = self._list(name, lambda item: isinstance(item, dict), "objects")
        path = f"{self.path}{name}."
        return [self.parts.setdefault(f"{name}.{number}", Fields(item, path)) for number, item in enumerate(value)]

    def part(self, name: str) -> "Fields":
        value = self.get(name, {})
        if not isinstance(value, dict):
            raise self.wrong(name, "an object")
        return self.parts.setdefault(name, Fields(value, f"{self.path}{name}."))

    def unread(self) -> list[tuple[str, str, Any]]:
        """The path, name and value of each field that is set and that nothing has asked for."""
        found = []
        for name, value in self.values.items():
            if name not in self.asked and value not in (None, [], {}):
                found.append((self.path, name, value))
        for part in self.parts.values():
            found += part.unread()
        return found
