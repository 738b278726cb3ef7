"""Cases: how a suite declares them, and the list of them all."""

import importlib
import inspect
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import Any, TypeVar

import pytest

import markers
from conformance import suites
from conformance.harness.options import Options
from conformance.rules import RULES
from reports.record import Depth

Test = TypeVar("Test", bound=Callable[..., None])
Row = Mapping[str, Any]

#: What a test can ask of its trial, by naming it as an argument.
FIXTURES = ("device", "lab", "draw", "options", "site", "verdict")

DESCRIPTIONS = {"rule": "(id, op=''): the rule that a test is for, and the backend method that it tests"}


@dataclass(frozen=True)
class Group:
    rows: Iterable[Row] | Callable[[Options], Iterable[Row]]
    depth: Depth
    smoke: int
    marks: Sequence[pytest.MarkDecorator]


def rule(name: str, op: str = "", also: Sequence[str] = ()) -> pytest.MarkDecorator:
    """The rule that a test is for, and others that it checks on the way. A parameter named `op` overrides `op`."""
    if unknown := {name, *also} - set(RULES):
        raise KeyError(unknown)
    return pytest.mark.rule(name, op, *also)


def cases(
    rows: Iterable[Row] | Callable[[Options], Iterable[Row]] = ({},),
    *marks: pytest.MarkDecorator,
    depth: Depth = "standard",
    smoke: int = 0,
) -> Callable[[Test], Test]:
    """One case per row, of which the first `smoke` also run at smoke depth. Stackable.

    A row's values go to the test by name and into the case's id, except those whose name starts with `_`.
    """

    def add(test: Test) -> Test:
        vars(test).setdefault("groups", []).insert(
            0, Group(rows if callable(rows) else list(rows), depth, smoke, marks)
        )
        return test

    return add


def word(value: object) -> str:
    """A parameter as it stands in an id, which needs no quoting in a shell."""
    if isinstance(value, tuple | list):
        return "+".join(map(word, value)) or "none"
    return str(value).removeprefix("torch.").lower()


@dataclass(frozen=True)
class Spec:
    """One case, before it meets a backend."""

    test: Callable[..., None]
    params: Row
    depth: Depth
    marks: tuple[pytest.MarkDecorator, ...]  #: Those of this row; the test has its own.

    @cached_property
    def area(self) -> str:
        return self.test.__module__.rpartition(".")[2].split("_")[1]

    @cached_property
    def label(self) -> str:
        return ",".join(f"{name}={word(value)}" for name, value in self.params.items() if name[0] != "_")

    @cached_property
    def id(self) -> str:
        return "/".join(filter(None, (self.area, self.test.__name__.removeprefix("test_"), self.label)))

    @cached_property
    def all_marks(self) -> list[pytest.Mark]:
        return [*(mark.mark for mark in self.marks), *getattr(self.test, "pytestmark", [])]

    @cached_property
    def needs(self) -> markers.Needs:
        return markers.Needs.of(self.all_marks)

    @property
    def rule(self) -> str:
        return str(next(mark.args[0] for mark in self.all_marks if mark.name == "rule"))

    @property
    def op(self) -> str:
        return str(
            self.params.get("op") or next((m.args[1] for m in self.all_marks if m.name == "rule" and m.args[1]), "")
        )

    @property
    def dtype(self) -> str:
        return word(self.params.get("dtype", ""))

    @property
    def arguments(self) -> dict[str, Any]:
        return {name.lstrip("_"): value for name, value in self.params.items()}

    @property
    def fixtures(self) -> list[str]:
        code = self.test.__code__
        return [name for name in code.co_varnames[: code.co_argcount] if name in FIXTURES]


def expand(test: Callable[..., None], options: Options) -> Iterator[Spec]:
    """Every case of one test, at any depth. A row that an earlier group has given is left out."""
    seen = set()
    for group in vars(test).get("groups") or [Group([{}], "smoke", 0, ())]:
        for number, row in enumerate(group.rows(options) if callable(group.rows) else group.rows):
            dtypes = [word(value) for value in row.values() if type(value).__name__ == "dtype"]
            marks = (*group.marks, markers.dtype(*dtypes)) if dtypes else tuple(group.marks)
            spec = Spec(test, row, "smoke" if number < group.smoke else group.depth, marks)
            if spec.id not in seen:
                seen.add(spec.id)
                yield spec


def suite_modules() -> list[ModuleType]:
    return [importlib.import_module(m.name) for m in pkgutil.iter_modules(suites.__path__, f"{suites.__name__}.")]


def catalogue(options: Options) -> list[Spec]:
    """The cases that these options select, found without pytest, whose arguments could narrow them."""
    return [
        spec
        for module in suite_modules()
        for name, test in vars(module).items()
        if name.startswith("test_") and inspect.isfunction(test)
        for spec in expand(test, options)
        if options.selects(spec.id, spec.depth)
    ]
