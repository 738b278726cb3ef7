"""The pytest hooks of the process that collects and runs cases: an xdist worker, or pytest itself without xdist."""

import gc
import os
from collections.abc import Generator

import msgspec
import pytest
import torch
from _pytest.runner import runtestprotocol

import markers
from conformance.harness import allure
from conformance.harness.bench import Bench
from conformance.harness.catalogue import catalogue, expand
from conformance.harness.lease import lease_names
from conformance.harness.options import Options
from conformance.harness.setting import Plan, Setting
from conformance.harness.trial import Slot, Trial, slots
from reports.record import AREAS, DEFAULT_AREAS, FAILURES, Case


def slot_of(item: pytest.Item) -> Slot | None:
    """None for the placeholder that pytest makes of a test with no selected case."""
    slot = getattr(getattr(item, "callspec", None), "params", {}).get("slot")
    return slot if isinstance(slot, Slot) else None


def lane(slot: Slot) -> str:
    """The host's large cases share one, so that each reuses the memory of the last instead of adding to it."""
    if slot.site.is_host and slot.spec.needs.memory >= markers.GiB:
        return "large"
    return next(iter(lease_names(slot.site, slot.cards[:1])), "")


class Worker:
    def __init__(self, config: pytest.Config, setting: Setting) -> None:
        self.setting = setting
        self.bench = Bench(setting.scratch, setting.threads)
        self.slots: dict[pytest.Item, Slot] = {}
        self.last_rows: list[Case] = []
        torch.set_num_threads(setting.threads)
        if setting.directory:
            allure.attach(config, setting.directory, setting.stack, self.last_rows)

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        """What is collected lives to the end, so the garbage collector need never walk it."""
        gc.disable()
        try:
            return (yield)
        finally:
            gc.freeze()
            gc.enable()

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        options, params = self.setting.options, []
        for spec in expand(metafunc.function, options):
            if options.selects(spec.id, spec.depth):
                for slot in (slot for site in self.setting.sites for slot in slots(spec, site)):
                    names = filter(None, (spec.area, spec.depth, spec.dtype, slot.site.device_type))
                    marks = [*spec.marks, *(getattr(pytest.mark, name) for name in names)]
                    params.append(pytest.param(slot, id=f"{slot.place}-{spec.label}".rstrip("-"), marks=marks))
        # The trial supplies the test's arguments, so that selftest can run a case in just the same way.
        metafunc.fixturenames[:] = ["slot"]
        metafunc.parametrize("slot", params)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        """Card by card, since acquiring is slow; the cases that need whole cards come after, those with all last."""
        names = [site.name for site in self.setting.sites]
        self.slots = {item: slot for item in items if (slot := slot_of(item))}

        def order(item: pytest.Item) -> tuple[object, ...]:
            slot = self.slots[item]
            phase = slot.spec.needs.devices is not None, lane(slot), names.index(slot.site.name)
            return *phase, "lab" in slot.spec.fixtures, AREAS.index(slot.spec.area)

        items[:] = sorted(self.slots, key=order)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        chosen = [self.slots[item] for item in session.items]
        plan = Plan(
            os.getpid(),
            str(torch.__version__),
            [] if session.testsfailed else [spec.id for spec in catalogue(Options(area=list(DEFAULT_AREAS)))],
            [lane(slot) for slot in chosen],
            {item.nodeid: slot.rows(slot.blank()) for item, slot in zip(session.items, chosen, strict=True)},
        )
        assert len(plan.rows) == len(set(session.items)), "two cases share a pytest node id"
        name = getattr(session.config, "workerinput", {}).get("workerid", "main")
        (self.setting.scratch / f"plan-{name}").write_bytes(msgspec.msgpack.encode(plan))

    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
        """A case has no set-up or tear-down worth reporting, and each report costs a round through the controller."""
        if not self.setting.sealed:
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        for report in runtestprotocol(item, log=False, nextitem=nextitem):
            if report.when == "call" or not report.passed:
                item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> bool:
        slot = self.slots[pyfuncitem]
        case = Trial(slot, self.bench, self.setting.options).run()
        self.last_rows[:] = slot.rows(case)
        if case.status in ("skipped", "unsupported"):
            pytest.skip(case.message)
        if case.status in FAILURES or case.status == "not-run":
            pytest.fail(f"{case.status}: {case.message}", pytrace=False)
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.when == "setup":
            self.last_rows.clear()
        elif report.when == "call" and self.last_rows:
            vars(report).update(rows=msgspec.json.encode(self.last_rows).decode(), status=self.last_rows[0].status)
        return report

    def pytest_sessionfinish(self) -> None:
        self.bench.close()
