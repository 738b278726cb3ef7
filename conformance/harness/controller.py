"""The pytest hooks of the process that owns the run: the journal, the record, the summary and the exit status."""

import contextlib
import fnmatch
import os
import signal
import sys
import threading
import uuid
from collections.abc import Generator
from typing import Any

import msgspec
import pytest

from conformance.harness.boundary import cleaned
from conformance.harness.context import Plan, RunContext
from conformance.harness.directory import claim_directory
from conformance.harness.lease import is_leased
from conformance.harness.scheduler import CardScheduling
from conformance.harness.supervisor import Supervisor
from conformance.harness.survey import Installation
from conformance.models.answer import add_answers
from reports import journal, store, terminal, text, views
from reports.outcome import Exit, exit_status
from reports.record import Case, Run


def header(installations: list[Installation]) -> list[str]:
    """It asks after each lease, so that one that cannot be had stops the run before that has a directory."""
    lines = []
    for each in installations:
        cards = ", ".join(f"{card.index} {card.name}" for card in each.cards) or each.state
        lines.append(f"{each.name}{' (simulated)' if each.simulated else ''}: {cards}")
        lines += [f"{finding.severity}: {finding.cause} {finding.next_step}" for finding in each.findings]
        lines += [f"waiting for another run on card {card.index}" for card in each.cards if is_leased(each, card)]
    return lines


class Controller:
    def __init__(self, config: pytest.Config, context: RunContext, supervisor: Supervisor) -> None:
        self.context, self.supervisor = context, supervisor
        self.run = Run(
            id=uuid.uuid4().hex, started=store.now(), settings=context.options.settings(), stack=context.stack
        )
        self.header = header(context.installations)
        self.plan: Plan | None = None
        self.session: pytest.Session | None = None
        self.workers: dict[str, int] = {}
        self.interruptible = False
        self.cut_short = self.concluded = False
        restore = contextlib.ExitStack()
        config.add_cleanup(restore.close)
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) != signal.SIG_IGN:
                    former = signal.signal(number, self.interrupt)
                    restore.callback(signal.signal, number, former)
        backends = [installation.name for installation in context.installations]
        self.directory = context.directory = claim_directory(context.options.out, backends)
        self.hold = journal.hold(self.directory)
        self.record(journal.Line(run=self.run))

    def interrupt(self, number: int, _: object) -> None:
        if not (self.cut_short or self.concluded):
            self.cut_short = True
            self.complain(f"the run was interrupted ({signal.Signals(number).name})")
            if self.interruptible:
                raise KeyboardInterrupt

    def complain(self, problem: str) -> None:
        if (problem := cleaned(problem)) not in self.run.problems:
            self.run.problems.append(problem)

    def record(self, line: journal.Line) -> None:
        try:
            journal.append(self.directory, line)
        except OSError as error:
            self.complain(f"the journal could not be written: {error}")

    def adopt_plan(self, worker: str) -> None:
        plan = msgspec.msgpack.decode((self.context.scratch / f"plan-{worker}").read_bytes(), type=Plan)
        self.workers[worker] = plan.pid
        if self.plan is None:
            self.plan = plan
            self.run.stack.torch, self.run.catalogue = plan.torch, plan.catalogue
            self.run.mode_catalogues = plan.mode_catalogues
            self.run.cases = plan.all_rows()
            self.record(journal.Line(run=self.run))

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self.session = session

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self) -> None:
        """pytest ends a session in order only if it has started, so an earlier signal has waited until now."""
        self.interruptible = True
        if self.cut_short:
            raise KeyboardInterrupt

    def pytest_report_header(self) -> list[str]:
        return [text.line(line, 1000) for line in (*self.header, f"run directory: {self.directory}")]

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["conformance"] = str(self.context.scratch)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_make_scheduler(self) -> CardScheduling:
        return CardScheduling(lambda: self.plan.lanes if self.plan else [], self.complain)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, node: Any) -> None:
        self.adopt_plan(node.gateway.id)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self.workers.pop(node.gateway.id, None)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self) -> None:
        self.adopt_plan("main")
        self.workers.clear()

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.complain(f"{report.nodeid} could not be collected: {report.longreprtext.strip().splitlines()[-1]}")

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> bool:
        self.complain(f"the suite itself failed: {excinfo.exconly().strip().splitlines()[-1]}")
        return True

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        if not self.cut_short:
            self.cut_short = True
            self.complain(f"the run was interrupted ({excinfo.value or 'Ctrl-C'})")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        assert self.plan
        if "rows" in vars(report):
            self.plan.rows[report.nodeid] = msgspec.json.decode(vars(report).pop("rows"), type=list[Case])
        elif report.passed or report.when == "teardown":
            return
        else:
            # Such as a worker's death, which may come after the case has its result.
            for row in self.plan.rows[report.nodeid]:
                if row.status == "not-run":
                    row.message = row.cause = f"pytest did not run this case: {cleaned(report.longreprtext)[-300:]}"
        for row in self.plan.rows[report.nodeid]:
            self.record(journal.Line(case=row))

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(
        self, report: pytest.TestReport
    ) -> tuple[str, str, tuple[str, dict[str, bool]]] | None:
        status = vars(report).get("status")
        if status in ("degraded", "unsupported"):
            return status, status[0], (status.upper(), {"yellow": True})
        return None

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self) -> Generator[None, None, None]:
        self.interruptible = False
        if self.cut_short:
            for pid in self.workers.values():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        yield
        self.conclude()

    def pytest_unconfigure(self) -> None:
        if not self.concluded:
            self.complain("the run could not start")
            self.conclude()
            print(f"conformance: {text.line('; '.join(self.run.problems), 2000)}", file=sys.stderr)

    def conclude(self) -> None:
        self.concluded = True
        self.supervisor.close()
        if self.plan:
            self.run.cases = self.plan.all_rows()
        selects_nothing = self.check_selection()
        self.run.finished = None if self.cut_short else store.now()
        no_engine = {each.name: each.no_engine for each in self.context.installations}
        add_answers(self.context.options.targets, self.run, no_engine)
        try:
            views.write_run(self.run, self.directory)
        except OSError as error:
            self.complain(f"the run directory could not be written: {error}")
        else:
            (self.directory / journal.JOURNAL).unlink()
        self.hold.close()
        if self.session and self.session.exitstatus != pytest.ExitCode.USAGE_ERROR:
            self.session.exitstatus = Exit.USAGE if selects_nothing else exit_status(self.run)

    def check_selection(self) -> bool:
        """Complain of what was asked for and has no case. Says whether the `--case` patterns select nothing at all."""
        if self.plan is None:
            return False
        options = self.context.options
        ids, tested = {case.id for case in self.run.cases}, {case.backend for case in self.run.cases}
        modes = sorted({each.mode for each in self.context.installations})
        where = f"at depth {options.depth}"
        if "eager" not in modes:
            where += f" in the mode {' or '.join(modes)}"
        for pattern in options.case:
            if not fnmatch.filter(ids, pattern):
                self.complain(f"--case {pattern} matches no selected case {where}")
        for each in self.context.installations:
            if options.overridden and each.name not in tested and (options.backend or not tested):
                self.complain(f"--overridden leaves no case for {each.name}: it overrides no selected method")
        return bool(options.case) and not ids

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.write_line(f"\n{terminal.summary(self.run)}\nrun directory: {self.directory}")
