"""The pytest hooks that turn the suites' rows into items, one for each case and card, and put them in order."""

import os
from collections.abc import Generator

import msgspec
import pytest
import torch

from conformance.harness.case_run import Assignment, assignments
from conformance.harness.catalogue import CaseSpec, catalogue, expand
from conformance.harness.context import Plan, RunContext
from conformance.harness.lease import is_large, lease_names
from conformance.harness.options import Options
from conformance.harness.runtime import for_keeps
from reports.record import AREAS, DEFAULT_AREAS, ENGINE_CASE

#: The fixtures that are just attributes of a `CaseRun`.
PLAIN_FIXTURES = {"assignment", "device", "launcher", "draw", "options", "installation", "observed"}
#: The method that every case of a mode goes through.
MODE_HOOKS = {"graph": "capture", "compiled": "compile"}


def assignment_of(item: pytest.Item) -> Assignment | None:
    """None for the placeholder that pytest makes of a test with no selected case."""
    callspec = getattr(item, "callspec", None)
    found = callspec.params.get("assignment") if callspec else None
    return found if isinstance(found, Assignment) else None


def lane(assignment: Assignment) -> str:
    """The queue of a card, which one worker serves. Any worker takes the host's cases, except the large ones."""
    if assignment.installation.is_host and is_large(assignment.spec.needs.memory, card_is_host=True):
        # They have to take turns anyway. In one queue no worker waits, and each gets the pages that the last freed.
        return "large"
    return next(iter(lease_names(assignment.installation, assignment.cards[:1])), "")


def drop_unused_logging(config: pytest.Config, items: list[pytest.Item]) -> None:
    """pytest's log capture walks all of torch's loggers six times a case. Only a fixture or an option can want it."""
    has_fixtures = any(getattr(item, "fixturenames", None) != ["assignment"] for item in items)
    has_options = any(value for name, value in vars(config.option).items() if name.startswith("log_"))
    if not has_fixtures and not has_options and config.pluginmanager.has_plugin("logging-plugin"):
        config.pluginmanager.unregister(name="logging-plugin")


class Collector:
    def __init__(self, context: RunContext) -> None:
        self.context = context
        self.assignments: dict[pytest.Item, Assignment] = {}

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        with for_keeps():
            return (yield)

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if metafunc.definition.get_closest_marker("parametrize"):
            pytest.fail(f"{metafunc.definition.name} must use `cases` for its rows, which gives each a stable id")
        options = self.context.options
        specs = [spec for spec in expand(metafunc.function, options) if spec.is_selected(options)]
        names = [name for name in metafunc.fixturenames if specs and name in specs[0].arguments]
        # Each name costs a fixture's set-up. Unless another fixture could ask for one, the worker hands them over.
        plain = PLAIN_FIXTURES - vars(metafunc.module).keys()
        if set(metafunc.fixturenames) <= {*names, *plain, "_assigned"}:
            metafunc.fixturenames[:] = ["assignment"]
            names = []
        params = []
        for spec in specs:
            values = [spec.arguments[name] for name in names]
            for assignment in self._assign(spec):
                labels = filter(None, (spec.area, spec.depth, spec.dtype, assignment.installation.device_type))
                marks = [*spec.marks, *(getattr(pytest.mark, label) for label in labels)]
                params.append(pytest.param(assignment, *values, id=f"{assignment.place}-{spec.id}", marks=marks))
        metafunc.parametrize(["assignment", *names], params)

    def _assign(self, spec: CaseSpec) -> list[Assignment]:
        # One row says that there is no engine, unless the user has named the cases.
        needs_engine = spec.area == "engine" and spec.id != ENGINE_CASE and not self.context.options.case
        found = []
        for installation in self.context.installations:
            if needs_engine and installation.no_engine:
                continue
            only_own = self.context.options.overridden and installation.state == "present"
            is_own = not installation.overridden.isdisjoint({*spec.methods, MODE_HOOKS.get(installation.mode)})
            if spec.runs_in(installation.mode) and (is_own or not only_own):
                found += assignments(spec, installation)
        return found

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        """Card by card, since acquiring is slow; the cases that need whole cards come after, those with all last."""
        backends = [installation.name for installation in self.context.installations]
        areas = {area: number for number, area in enumerate(AREAS)}
        self.assignments = {item: assignment for item in items if (assignment := assignment_of(item))}

        def order(item: pytest.Item) -> tuple[object, ...]:
            assignment = self.assignments[item]
            spec, backend = assignment.spec, backends.index(assignment.installation.name)
            takes_all_cards = spec.needs.devices is not None
            starts_processes = "launcher" in spec.fixtures
            return takes_all_cards, lane(assignment), backend, starts_processes, areas.get(spec.area, len(areas))

        items[:] = sorted(self.assignments, key=order)
        drop_unused_logging(config, items)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        chosen = {item.nodeid: self.assignments[item] for item in session.items}
        assert len(chosen) == len(set(session.items)), "two cases share a pytest node id"
        default = [] if session.testsfailed else catalogue(Options(area=list(DEFAULT_AREAS)))
        modes = sorted({each.mode for each in self.context.installations} - {"eager"})
        plan = Plan(
            pid=os.getpid(),
            torch=str(torch.__version__),
            catalogue=[spec.id for spec in default],
            mode_catalogues={mode: [spec.id for spec in default if spec.runs_in(mode)] for mode in modes},
            lanes=[lane(self.assignments[item]) for item in session.items],
            rows={node: assignment.rows(assignment.blank()) for node, assignment in chosen.items()},
        )
        name = getattr(session.config, "workerinput", {}).get("workerid", "main")
        (self.context.scratch / f"plan-{name}").write_bytes(msgspec.msgpack.encode(plan))
