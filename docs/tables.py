"""Rewrites the parts of the manual that restate the code. `nox -s manual` runs it, and a test fails if they are stale.

Each part lies between `<!--generated:NAME-->` and `<!--end-->`, and `PARTS` has its generator. Options and the statuses
in each view come from the code whole. In the other tables the code gives the rows and their first columns, and the
rest is written in the page: a new row says `TODO` until somebody describes it.
"""

import argparse
import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

from nox import registry

import markers
import noxfile  # noqa: F401
from backends.base import METHODS, Backend
from backends.registry import BUILT_IN
from backends.sim.config import FAULTS, Machine
from ci import nightly
from conformance.commands import run
from conformance.oracle.rules import RULES
from reports import allure, junit
from reports.record import STATUSES, Case, Run, Settings, Stack, Status

PAGES = sorted(Path(__file__).parent.glob("*.md"))
GENERATED = re.compile(r"(<!--generated:([\w-]+)-->)(.*?)(<!--end-->)", re.DOTALL)
UNDESCRIBED = "TODO"

#: The specification's tables of rules, by the first word of a rule's id. The table of kernels takes all the others.
RULE_TABLES = {
    "random": "random",
    **dict.fromkeys(["copy", "weights"], "weights"),
    **dict.fromkeys(["acquire", "sharing", "collectives", "power"], "cards"),
    "model": "decoder",
    "engine": "engine",
}
#: The sessions for users. The others check the project itself.
WAYS_IN = re.compile(r"conformance(-(cpu|cuda|rocm|hpu|npu))?|signoff|nightly|allure")

Row = Sequence[str]


def table(header: Row, rows: Iterable[Row]) -> str:
    head, *body = ("|" + "".join(f" {cell} |" if cell else " |" for cell in row) for row in (header, *rows))
    return "\n".join(["", head, "|---" * len(header) + "|", *body, ""])


def either(names: Iterable[str]) -> str:
    *others, last = (f"`{name}`" for name in names)
    return f"{', '.join(others)} or {last}" if others else last


def cells(line: str) -> list[str]:
    return [cell.strip() for cell in line.strip("|").split("|")]


def described(old: str, entries: Mapping[str, Row]) -> str:
    """The table `old` with exactly these entries. Each has its first cells, and keeps its place and its other cells.

    A row may describe several entries at once.
    """
    header, _, *old_rows = map(cells, old.strip().splitlines())
    rows, missing = [], dict(entries)
    for old_row in old_rows:
        names = re.findall(r"`([\w.-]+)[^`]*`", old_row[0])
        found = [missing.pop(name) for name in names if name in missing]
        if found:
            given = found[0]
            first = ", ".join(f"`{entry[0]}`" for entry in found)
            rows.append([first, *given[1:], *old_row[len(given) :]])
    for first, *others in missing.values():
        row = [f"`{first}`", *others]
        rows.append(row + [UNDESCRIBED] * (len(header) - len(row)))
    return table(header, rows)


def named(old: str, names: Iterable[str]) -> str:
    return described(old, {name: [name] for name in names})


def signature(function: Callable[..., object]) -> str:
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return function.__name__ + str(inspect.Signature(bare)).replace("'", '"')


def signatures(old: str, owner: object, names: Iterable[str]) -> str:
    return described(old, {name: [signature(getattr(owner, name))] for name in sorted(names)})


def rules(old: str, part: str) -> str:
    names = [name for name in RULES if RULE_TABLES.get(name.partition(".")[0], "kernels") == part]
    return described(old, {name: [name, RULES[name].level] for name in names})


def option(action: argparse.Action) -> Row:
    usage = " ".join(map(str, filter(None, [*action.option_strings, action.metavar])))
    meaning = str(action.help) % vars(action)
    meaning = meaning[0].upper() + re.sub(r"--[a-z-]+", r"`\g<0>`", meaning[1:])
    if action.choices:
        return f"`{usage} NAME`", f"{either(action.choices)}. {meaning}"
    return f"`{usage}`", meaning


def options(parser: argparse.ArgumentParser) -> str:
    return table(["Option", "Meaning"], [option(action) for action in parser._actions if action.dest != "help"])


def options_of_run(_: str) -> str:
    parser = argparse.ArgumentParser()
    run.configure(parser)
    return options(parser)


def options_of_a_night(_: str) -> str:
    (commands,) = (action.choices for action in nightly.parser()._actions if isinstance(action.choices, dict))
    return options(commands["run"])


def in_junit(status: Status) -> str:
    case = Case("id", "cpu", "0", "swiglu", status, "")
    xml = junit.render(Run(id="", started="", settings=Settings(), stack=Stack(), cases=[case]))
    tags = [element.tag for element in ElementTree.fromstring(xml).findall(".//testcase[@name='id']/*")]
    return next((tag for tag in tags if tag != "system-out"), "passes")


def statuses_in_views(_: str) -> str:
    alike = defaultdict(list)
    for status in STATUSES:
        in_allure = "passed" if status == "passed" else allure.CATEGORIES[status][1]
        alike[in_junit(status), in_allure].append(f"`{status}`")
    return table(["Status", "JUnit", "Allure"], [(", ".join(names), *views) for views, names in alike.items()])


def switches(old: str) -> str:
    def spelled(default: object) -> str:
        if isinstance(default, tuple):
            return f"`{'+'.join(default)}`" if default else "none"
        return f"{default:g}"

    return described(old, {name: [name, spelled(default)] for name, default in asdict(Machine()).items()})


#: Each takes the text that it replaces.
PARTS: dict[str, Callable[[str], str]] = {
    "backends": partial(named, names=BUILT_IN),
    "checks": partial(named, names=[name for name in registry.get() if not WAYS_IN.fullmatch(name)]),
    "markers": partial(signatures, owner=markers, names=markers.DESCRIPTIONS),
    "methods": partial(signatures, owner=Backend, names=METHODS),
    "night-options": options_of_a_night,
    "run-options": options_of_run,
    "simulated-faults": lambda _: either(FAULTS),
    "statuses": partial(named, names=STATUSES),
    "statuses-in-views": statuses_in_views,
    "switches": switches,
    **{f"{part}-rules": partial(rules, part=part) for part in ("kernels", *RULE_TABLES.values())},
}


def rewritten(page: str) -> str:
    def fresh(found: re.Match[str]) -> str:
        start, name, old, end = found.groups()
        return start + PARTS[name](old) + end

    return GENERATED.sub(fresh, page)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(rewritten(path.read_text("utf-8")), "utf-8")
