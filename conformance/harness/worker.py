"""The pytest hooks and fixtures that run a case, in an xdist worker or in pytest itself."""

from collections.abc import Generator

import msgspec
import pytest
import torch

from backends.spec import Unsupported
from conformance.harness import allure_results
from conformance.harness.case_run import Assignment, CaseRun
from conformance.harness.collector import assignment_of
from conformance.harness.context import RunContext
from conformance.harness.device import Device
from conformance.harness.errors import HostFault
from conformance.harness.holder import CardHolder
from conformance.harness.launcher import Launcher
from conformance.harness.options import Options
from conformance.harness.survey import Installation
from conformance.oracle.draw import Draw
from conformance.oracle.rules import Observations, Violation
from reports import text
from reports.record import FAILURES, Case

Hook = Generator[None, None, None]
#: pytest's own outcomes are no `Exception`.
ENDINGS = (Exception, pytest.skip.Exception, pytest.fail.Exception)


class Worker:
    run: CaseRun

    def __init__(self, config: pytest.Config, context: RunContext) -> None:
        self.context = context
        self.holder = CardHolder(context.scratch, context.threads)
        #: The result of the case in hand, once it has one, and whether a report has yet to carry it.
        self.case: Case | None = None
        self.unreported = False
        torch.set_num_threads(context.threads)
        if context.directory:
            allure_results.attach(config, context, self._first_row)

    @pytest.fixture(autouse=True)
    def _assigned(self, assignment: Assignment) -> None:
        """Makes `assignment` a parameter of every test."""

    @pytest.fixture
    def case_run(self) -> CaseRun:
        """The case in hand."""
        return self.run

    @pytest.fixture
    def device(self) -> Device:
        """The long-lived process on the card."""
        return self.run.device

    @pytest.fixture
    def launcher(self) -> Launcher:
        """The card itself, to start and kill processes on."""
        return self.run.launcher

    @pytest.fixture
    def draw(self) -> Draw:
        """Random inputs, seeded by the run's seed and the case's id."""
        return self.run.draw

    @pytest.fixture
    def options(self) -> Options:
        """The run's options."""
        return self.run.options

    @pytest.fixture
    def installation(self) -> Installation:
        """What is known of the backend on this machine."""
        return self.run.installation

    @pytest.fixture
    def observed(self) -> Observations:
        """What the case has found so far."""
        return self.run.observed

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Function) -> Hook:
        assignment = assignment_of(item)
        assert assignment
        self.run, self.case = CaseRun(assignment, self.holder, self.context.options), None
        try:
            self.run.begin([*item.fixturenames, *self.run.spec.fixtures])
            yield
        except ENDINGS as ending:
            self._conclude(ending)

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> bool:
        """Call the test with its fixtures and its row."""
        spec, set_up = self.run.spec, pyfuncitem.funcargs
        fixtures = {name: set_up[name] if name in set_up else getattr(self.run, name) for name in spec.fixtures}
        # A reference is thousands of small ops, and this spares each its bookkeeping for autograd.
        with torch.inference_mode():
            pyfuncitem.obj(**fixtures, **spec.arguments)
        return True

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self) -> Hook:
        try:
            yield
        except ENDINGS as ending:
            self._conclude(ending)
        else:
            self._conclude(None)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self) -> Hook:
        try:
            yield
        except ENDINGS as ending:
            if self.case and self.case.status not in FAILURES:
                self._conclude(HostFault(f"a fixture failed in its teardown: {text.line(str(ending))}"))
            raise

    def _conclude(self, ending: BaseException | None) -> None:
        """Make the case's row, and raise the outcome that stands for it in pytest."""
        if isinstance(ending, pytest.skip.Exception):
            ending = Unsupported(ending.msg)
        elif isinstance(ending, pytest.fail.Exception):
            ending = Violation(self.run.spec.rule or "form.result", str(ending))
        assert ending is None or isinstance(ending, Exception)
        self.case = case = self.run.end(ending)
        self.unreported = True
        self.holder.streaks.note(self.run.assignment.place, case)
        message = text.line(case.message, 2000)
        if case.status in ("skipped", "unsupported"):
            raise pytest.skip.Exception(message) from None
        if case.status not in ("passed", "degraded"):
            raise pytest.fail.Exception(f"{case.status}: {message}", pytrace=False) from None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        # Selecting is over, and xdist would serialize these for each phase of each case.
        report.keywords = {}
        if self.case and self.unreported:
            rows = self.run.replaced + self.run.assignment.rows(self.case)
            vars(report).update(rows=msgspec.json.encode(rows).decode(), status=self.case.status)
            self.unreported = False
        return report

    def pytest_sessionfinish(self) -> None:
        self.holder.close()

    def _first_row(self) -> Case | None:
        return self.run.assignment.rows(self.case)[0] if self.case else None
