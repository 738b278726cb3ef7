"""Cases: how a suite declares them, and the list of them all."""

import importlib
import inspect
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, TypeVar

import numpy as np
import pytest
import torch

import markers
from backends.spec import dtype_name
from conformance import suites
from conformance.harness.options import Options
from conformance.ops.declaration import declared
from conformance.oracle.rules import RULES
from conformance.oracle.sizes import CAPTURED_ROWS
from reports.record import AREAS, Case, Depth, Mode, Reach

Test = TypeVar("Test", bound=Callable[..., None])
Row = dict[str, Any]
Rows = Iterable[Row] | Callable[[Options], Iterable[Row]]
#: The names under which rows give the size of their batch.
BATCH_PARAMETERS = ("tokens", "m", "rows", "times")


@dataclass(frozen=True)
class Group:
    """Rows of one test, each of which is a case.

    A row's values go to the test by name and into the case's id, except that a name that starts with `_` stays out of
    the id. A value named `op` or `_op` is the method under test.
    """

    rows: Rows = ({},)
    marks: Sequence[pytest.MarkDecorator] = ()
    depth: Depth = "standard"
    smoke: int = 0  #: So many of the first rows also run at smoke depth.
    reach: Reach = ""  #: By default, what the op's declaration says of the row.
    core: str = ""  #: The call of Llama 3 8B that the rows make, in each dtype and block size.
    #: The modes besides eager that the rows run in. By default they follow from the op and the row.
    modes: Sequence[Mode] | None = None
    name: str = ""  #: Stands in the ids in place of the test's own.

    def rows_for(self, options: Options) -> Iterable[Row]:
        return self.rows(options) if callable(self.rows) else self.rows

    def __call__(self, test: Test) -> Test:
        vars(test).setdefault("groups", []).insert(0, self)
        return test


def cases(rows: Rows = ({},), *marks: pytest.MarkDecorator, **settings: Any) -> Group:
    """A decorator, which can be stacked. The settings are those of `Group`."""
    return Group(rows if callable(rows) else list(rows), marks, **settings)


def rule(name: str, op: str = "", uses: Sequence[str] = ()) -> pytest.MarkDecorator:
    """The rule that a test is for, the backend method that it tests, and other methods that it tests on the way."""
    if name not in RULES:
        raise KeyError(name)
    return pytest.mark.rule(name, op, *uses)


def word(value: object) -> str:
    """A parameter as it stands in an id, which needs no quoting in a shell."""
    if isinstance(value, tuple | list):
        return "+".join(map(word, value)) or "none"
    return dtype_name(value).lower()


@cache
def required_parameters(test: Callable[..., None]) -> list[str]:
    parameters = inspect.signature(test).parameters.values()
    return [p.name for p in parameters if p.default is p.empty and p.kind is not p.VAR_KEYWORD]


@dataclass(frozen=True)
class CaseSpec:
    """One case, before it meets a backend."""

    test: Callable[..., None]
    group: Group
    row: Row
    depth: Depth
    #: Every declared case of the same test, by id.
    siblings: dict[str, "CaseSpec"] = field(default_factory=dict, repr=False, compare=False)

    @cached_property
    def arguments(self) -> dict[str, Any]:
        return {name.lstrip("_"): value for name, value in self.row.items()}

    @cached_property
    def fixtures(self) -> list[str]:
        return [name for name in required_parameters(self.test) if name not in self.arguments]

    @cached_property
    def marks(self) -> list[pytest.MarkDecorator]:
        """Those of this row; the test has its own."""
        dtypes = [word(value) for value in self.row.values() if isinstance(value, torch.dtype)]
        return [*self.group.marks, markers.dtype(*dtypes)] if dtypes else list(self.group.marks)

    @cached_property
    def needs(self) -> markers.Needs:
        return markers.Needs.of([*(mark.mark for mark in self.marks), *getattr(self.test, "pytestmark", [])])

    @cached_property
    def _rule_mark(self) -> tuple[str, ...]:
        marks = getattr(self.test, "pytestmark", [])
        return next((mark.args for mark in marks if mark.name == "rule"), ("", ""))

    @property
    def rule(self) -> str:
        return self._rule_mark[0]

    @property
    def op(self) -> str:
        return str(self.arguments.get("op") or self._rule_mark[1])

    @property
    def methods(self) -> set[str]:
        return {self.op, *self._rule_mark[2:]} - {""}

    @property
    def dtype(self) -> str:
        return word(self.row.get("dtype", ""))

    @cached_property
    def area(self) -> str:
        """The word after `test_` in the name of its file, or in a file that spans areas that of its op."""
        of_file = self.test.__module__.rpartition(".")[2].split("_")[1]
        if of_file not in AREAS and self.op in declared():
            return declared()[self.op].area
        return of_file

    @cached_property
    def label(self) -> str:
        return ",".join(f"{name}={word(value)}" for name, value in self.row.items() if name[0] != "_")

    @cached_property
    def id(self) -> str:
        name = self.group.name or self.test.__name__.removeprefix("test_")
        return "/".join(filter(None, (self.area, name, self.label)))

    @cached_property
    def reach(self) -> Reach:
        if self.group.reach:
            return self.group.reach
        op = declared().get(self.op)
        return "hardening" if op and not op.serves(self.arguments) else "serving"

    @property
    def revision(self) -> int:
        """Its op's, plus any of its file's, which a file needs whose cases are not all of declared ops."""
        revisions = [self.test.__globals__.get("REVISION", 1)]
        if self.op in declared():
            revisions.append(declared()[self.op].revision)
        return 1 + sum(revision - 1 for revision in revisions)

    def runs_in(self, mode: Mode) -> bool:
        """Graphs are for the decode steps that engines make. A compiler, which takes seconds a shape, gets a few."""
        if mode == "eager":
            return True
        if self.group.modes is not None:
            return mode in self.group.modes
        return self._is_decode and (mode == "graph" or self.depth == "smoke")

    @cached_property
    def _is_decode(self) -> bool:
        op, row = declared().get(self.op), self.arguments
        if op is None or op.decode is None or self.reach == "hardening" or self.needs.memory:
            return False
        if max(np.prod(row.get(name, 1)) for name in BATCH_PARAMETERS) > CAPTURED_ROWS:
            return False
        # A file whose rows name their batches says which of those are decode steps.
        return bool(self.test.__globals__.get("is_decode", op.is_decode)(**row))

    def blank(self, backend: str, simulated: bool, device: str = "") -> Case:
        """Its row in the record until it has run."""
        case = Case(self.id, backend, device, self.area, "not-run", "the run ended before this case")
        case.rule, case.op, case.dtype, case.simulated = self.rule, self.op, self.dtype, simulated
        case.reach, case.core, case.revision = self.reach, self.group.core, self.revision
        return case

    def is_selected(self, options: Options) -> bool:
        return options.selects(self.id, self.depth) and options.reach in ("all", self.reach)

    def twins(self) -> Iterator["CaseSpec"]:
        """The same case for a card that lacks one of its dtypes. There is none of a case about how the two differ."""
        for dtype, substitute in markers.SUBSTITUTES.items():
            if dtype in self.needs.dtypes and substitute not in self.needs.dtypes and not self._is_tied_to(dtype):
                lacking = [name for name, value in self.row.items() if value is getattr(torch, dtype)]
                twin = replace(self, row=self.row | dict.fromkeys(lacking, getattr(torch, substitute)))
                yield self.siblings.get(twin.id, twin)

    def _is_tied_to(self, dtype: str) -> bool:
        """Whether the case needs this dtype's range, or has a format that prescribes it."""
        if dtype == "bfloat16":
            return self.rule == "range.float32"
        return "e4m3-448" in self.needs.capabilities or self.arguments.get("scheme") == "nvfp4"


def expand(test: Callable[..., None], options: Options) -> Iterator[CaseSpec]:
    """Every case of one test, at any depth. A row that an earlier group has given is left out."""
    found: dict[str, CaseSpec] = {}
    for group in vars(test).get("groups") or [Group(depth="smoke")]:
        for number, row in enumerate(group.rows_for(options)):
            depth: Depth = "smoke" if number < group.smoke else group.depth
            spec = CaseSpec(test, group, row, depth, siblings=found)
            found.setdefault(spec.id, spec)
    yield from found.values()
    # A twin has a row in the record like any case, so its id must select it.
    for name in dict.fromkeys(options.case):
        for dtype, substitute in markers.SUBSTITUTES.items():
            original = found.get(markers.renamed(name, substitute, dtype))
            if original and name not in found:
                yield from (twin for twin in original.twins() if twin.id == name)


def catalogue(options: Options) -> list[CaseSpec]:
    """The cases that these options select, found without pytest, whose arguments could narrow them."""
    found = []
    for module in pkgutil.iter_modules(suites.__path__, f"{suites.__name__}."):
        for name, test in vars(importlib.import_module(module.name)).items():
            if name.startswith("test_") and inspect.isfunction(test):
                found += [spec for spec in expand(test, options) if spec.is_selected(options)]
    return found
