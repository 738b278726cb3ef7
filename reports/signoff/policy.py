"""The two files that a lab edits, waivers and scope, and the options that a verdict depends on."""

import re
import reprlib
import sys
from collections import Counter
from collections.abc import Mapping
from datetime import date
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from reports.outcome import UsageError
from reports.record import AREAS, FAILURES, STACK_KEYS, Reach
from reports.text import line

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

#: Bytes in either file: thousands of waivers.
LIMIT = 1 << 20
#: The default threshold of a slowdown, in percent.
SLOWDOWN = 10.0
SLOWER, COMPOSED = "slower", "composed"
#: Missing evidence is not among them: only a scope file can ask for less.
WAIVABLE = (*sorted(FAILURES), "degraded", "unsupported", SLOWER, COMPOSED)

#: A dotted key costs the parser time and memory by the square of its depth, and Python cannot print a huge number.
_OUTSIZED = re.compile(r"""(?:\.[ \t]*(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*){16}|\b0[xob]\w{100}""")
_FORMS = {date: "a date such as 2027-03-31", str: "text in quotes", bool: "true or false"}

S = TypeVar("S", bound=Struct)


class Options(Struct):
    date: date  #: The day on which waivers are judged.
    slowdown: float = SLOWDOWN
    block_slowdowns: bool = False


class Waiver(Struct, kw_only=True, omit_defaults=True):
    case: str
    status: str
    backend: str
    # The versions for which it holds, one field for each of `STACK_KEYS`. At least one is given.
    driver: str = ""
    firmware: str = ""
    toolkit: str = ""
    kernels: str = ""
    torch: str = ""
    plugin: str = ""
    mode: str = ""
    owner: str
    ticket: str
    reason: str
    expires: date  #: The last day on which it holds.

    @property
    def pins(self) -> dict[str, str]:
        return {key: getattr(self, key) for key in STACK_KEYS if getattr(self, key)}

    def names(self, case: str, backend: str) -> bool:
        return matches(case, self.case) and matches(backend, self.backend)

    def obstacle(self, status: str, reach: Reach, versions: Mapping[str, str], today: date) -> str:
        """Why it does not excuse a case that it names; empty if it does."""
        if self.expires < today:
            return f"expired on {self.expires}"
        # Release 0.1.0 called the clean refusal of a hardening case an error, and waivers outlive releases.
        is_refusal = (self.status, status, reach) == ("error", "unsupported", "hardening")
        if status != self.status and not is_refusal:
            return f"it is for {self.status}, and the case is {status}"
        for key, wanted in self.pins.items():
            version = versions.get(key, "")
            if not fits(key, version, wanted):
                return f"{key} {version or '(not recorded)'} is outside {wanted}"
        return ""


class Scope(Struct):
    """What the candidate must have run. A list that is left out narrows nothing."""

    reason: str = ""
    backends: list[str] = []
    devices: list[int | str] = []
    areas: list[str] = []
    cases: list[str] = []
    exclude: list[str] = []
    older_candidate: bool = False  #: The candidate may have run before the baseline, as for a rollback.
    other_cards: bool = False  #: It may have run on another card model, or without a card that failed.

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


def fits(key: str, version: str, wanted: str) -> bool:
    """Whether a version of the stack is one that a waiver pins. Raises ValueError for a range that is none."""
    if key == "driver":
        return in_range(version, wanted)
    # The others may be words, as "lazy" is, or start with a name, as "cuDNN 9.1.0" does.
    is_text = not re.search(r"[<>=]|^\d[\d.]*(\.\*)?$", wanted)
    if is_text:
        return wanted == "*" or (version != "" and matches(version, wanted))
    return in_range(re.sub(r"^[A-Za-z][\w-]* ", "", version), wanted)


def in_range(version: str, wanted: str) -> bool:
    """Raises ValueError if `wanted` is no range."""
    if wanted == "*" or wanted.lstrip("= ").lower() == version.lower() != "":
        return True
    from packaging.specifiers import SpecifierSet

    if re.fullmatch(r"(==)? *\d+(\.\d+)+-\w+", wanted):  # One build, and not this one.
        return False
    clauses = [clause.strip() for clause in wanted.split(",")]
    specifiers = SpecifierSet(",".join(f"=={clause}" if clause[:1].isdigit() else clause for clause in clauses))
    if not len(specifiers):
        raise ValueError(wanted)
    # Vendors append builds that have no order, as in 1.19.0-2427ed8 and 24.1.rc2.b010.
    release = re.match(r"v?\d+(\.\d+)*(\.?rc\d+)?", version.lower())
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
    if not waiver.pins:
        raise UsageError(f"{where}: `driver` is missing; pin it, or one of {', '.join(STACK_KEYS[1:])}")
    for key, wanted in waiver.pins.items():
        try:
            fits(key, "0", wanted)
        except ValueError as error:
            raise UsageError(f'{where}: `{key}` is {line(wanted)!r}; write ">=550.54,<560" or "*"') from error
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
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text: save it as UTF-8") from error
    if outsized := _OUTSIZED.search(text):
        raise UsageError(f"{path} has a key or number that no field could be: {line(outsized[0], 80)}")
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {line(str(error))}{_culprit(text, str(error))}") from error
    return _lowered(document, str(path))


def _culprit(text: str, error: str) -> str:
    """The entry and line that a syntax error points at."""
    number = re.search(r"at line (\d+)", error)
    if not number:
        return ""
    lines = text.split("\n")[: int(number[1])]
    entry = sum(each.strip().lower().startswith("[[waiver") for each in lines)
    place = f" in waiver {entry}" if entry else ""
    return f"{place}: {line(lines[-1], 80)}"


def _lowered(table: dict[str, Any], where: str) -> dict[str, Any]:
    lowered = {name.lower(): value for name, value in table.items()}
    if len(lowered) < len(table):
        twice, _ = Counter(name.lower() for name in table).most_common(1)[0]
        raise UsageError(f"{where}: `{line(twice)}` is spelled in two ways; use lower case")
    return lowered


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
            form = _FORMS.get(fields[name].type, 'a list: ["a"]')
            raise UsageError(f"{where}: `{name}` must be {form}, not {line(reprlib.repr(given), 80)}") from error
    for name, field in fields.items():
        if field.required and name not in values:
            raise UsageError(f"{where}: `{name}` is missing")
    return kind(**values)
