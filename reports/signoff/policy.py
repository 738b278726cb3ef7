"""The two files that a lab edits, waivers and scope, and the options that a verdict depends on."""

import re
import sys
from datetime import date
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from reports.outcome import UsageError
from reports.record import AREAS, FAILURES
from reports.text import line

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

#: Bytes in either file: thousands of waivers.
LIMIT = 1 << 20
#: The default threshold of a slowdown, in percent.
SLOWDOWN = 10.0
SLOWER = "slower"
#: Missing evidence is not among them: only a scope file can ask for less.
WAIVABLE = (*sorted(FAILURES), "degraded", "unsupported", SLOWER)

S = TypeVar("S", bound=Struct)


class Options(Struct):
    date: date  #: The day on which waivers are judged.
    slowdown: float = SLOWDOWN
    block_slowdowns: bool = False


class Waiver(Struct):
    case: str
    status: str
    backend: str
    driver: str
    owner: str
    ticket: str
    reason: str
    expires: date  #: The last day on which it holds.

    def names(self, case: str, backend: str) -> bool:
        return matches(case, self.case) and matches(backend, self.backend)

    def obstacle(self, status: str, driver: str, today: date) -> str:
        """Why it does not excuse a case that it names; empty if it does."""
        if self.expires < today:
            return f"expired on {self.expires}"
        if status != self.status:
            return f"it is for {self.status}, and the case is {status}"
        if not in_range(driver, self.driver):
            return f"driver {driver or '(not recorded)'} is outside {self.driver}"
        return ""


class Scope(Struct):
    """What the candidate must have run. A list that is left out narrows nothing."""

    reason: str = ""
    backends: list[str] = []
    devices: list[int | str] = []
    areas: list[str] = []
    cases: list[str] = []
    exclude: list[str] = []

    def has_backend(self, backend: str) -> bool:
        return not self.backends or any(backend.lower() == name.lower() for name in self.backends)

    def has_device(self, device: str) -> bool:
        return not self.devices or device in map(str, self.devices)

    def has_case(self, case: str) -> bool:
        return (
            (not self.areas or case.partition("/")[0] in self.areas)
            and (not self.cases or any(matches(case, pattern) for pattern in self.cases))
            and not any(matches(case, pattern) for pattern in self.exclude)
        )


def matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name.lower(), pattern.lower())


def in_range(driver: str, wanted: str) -> bool:
    """Raises ValueError if `wanted` is no range."""
    if wanted == "*" or wanted.lstrip("= ").lower() == driver.lower() != "":
        return True
    from packaging.specifiers import SpecifierSet

    if re.fullmatch(r"(==)? *\d+(\.\d+)+-\w+", wanted):  # One build, and not this one.
        return False
    clauses = [clause.strip() for clause in wanted.split(",")]
    specifiers = SpecifierSet(",".join(f"=={clause}" if clause[:1].isdigit() else clause for clause in clauses))
    if not len(specifiers):
        raise ValueError(wanted)
    # Vendors append builds that have no order, as in 1.19.0-2427ed8 and 24.1.rc2.b010.
    release = re.match(r"v?\d+(\.\d+)*(\.?rc\d+)?", driver.lower())
    return release is not None and specifiers.contains(release[0], prereleases=True)


def parse_waivers(data: bytes, path: Path) -> list[Waiver]:
    document = _toml(data, path)
    entries = document.pop("waiver", [])
    if document or not isinstance(entries, list):
        found = next(iter(document), "[waiver]")
        raise UsageError(f"{path}: each entry must start with [[waiver]]; found `{line(found)}`")
    return [_waiver(entry, f"{path}: waiver {number}") for number, entry in enumerate(entries, 1)]


def _waiver(entry: object, where: str) -> Waiver:
    if not isinstance(entry, dict):
        raise UsageError(f"{where} must be a [[waiver]] table")
    waiver = _convert(entry, Waiver, where)
    waiver.status = waiver.status.lower()
    if waiver.status not in WAIVABLE:
        raise UsageError(f"{where}: `status` is {line(waiver.status)!r}; use one of {', '.join(WAIVABLE)}")
    try:
        in_range("", waiver.driver)
    except ValueError as error:
        raise UsageError(f'{where}: `driver` is {line(waiver.driver)!r}; write ">=550.54,<560" or "*"') from error
    return waiver


def parse_scope(data: bytes, path: Path) -> Scope:
    scope = _convert(_toml(data, path), Scope, str(path))
    scope.areas = [area.lower() for area in scope.areas]
    for area in scope.areas:
        if area not in AREAS:
            raise UsageError(f"{path}: `areas` has {line(area)!r}; use {', '.join(AREAS)}")
    return scope


def _toml(data: bytes, path: Path) -> dict[str, Any]:
    try:
        document = tomllib.loads(data.decode())
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text: save it as UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {line(str(error))}{_culprit(data, str(error))}") from error
    return _lowered(document, str(path))


def _culprit(data: bytes, error: str) -> str:
    """The entry and line that a syntax error points at."""
    number = re.search(r"at line (\d+)", error)
    lines = data.decode().split("\n")[: int(number[1])] if number else []
    entry = sum(text.strip().lower().startswith("[[waiver") for text in lines)
    return (f" in waiver {entry}" if entry else "") + (f": {line(lines[-1], 80)}" if lines else "")


def _lowered(table: dict[str, Any], where: str) -> dict[str, Any]:
    names = [name.lower() for name in table]
    if len(set(names)) < len(names):
        raise UsageError(f"{where}: `{line(max(names, key=names.count))}` is spelled in two ways; use lower case")
    return dict(zip(names, table.values(), strict=True))


def _convert(table: dict[str, Any], kind: type[S], where: str) -> S:
    """Field by field, so that a mistake is named in the user's terms."""
    table = _lowered(table, where)
    fields = {field.name: field for field in msgspec.structs.fields(kind)}
    values = {}
    for name, given in table.items():
        if name not in fields:
            raise UsageError(f"{where}: unknown field `{line(name)}`; the fields are {', '.join(fields)}")
        value = given.strip() if isinstance(given, str) else given
        if value in ("", []) and name != "exclude":
            raise UsageError(f"{where}: `{name}` is empty")
        try:
            values[name] = msgspec.convert(value, fields[name].type)
        except msgspec.ValidationError as error:
            form = {date: "a date such as 2027-03-31", str: "text in quotes"}.get(fields[name].type, 'a list: ["a"]')
            raise UsageError(f"{where}: `{name}` must be {form}, not {line(str(given), 80)}") from error
    for name, field in fields.items():
        if field.required and name not in values:
            raise UsageError(f"{where}: `{name}` is missing")
    return kind(**values)
