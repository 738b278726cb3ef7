"""The pytest hooks of the process that owns the run: the journal, the record, the summary and the exit status."""

import contextlib
import fnmatch
import os
import signal
import threading
import uuid
from collections.abc import Generator
from typing import Any

import msgspec
import pytest

from conformance.harness.lease import is_leased
from conformance.harness.nursery import CAN_FORK, Nursery
from conformance.harness.scheduler import CardScheduling
from conformance.harness.setting import Plan, Setting
from conformance.models.answer import answers
from reports import journal, store, terminal, text, views
from reports.outcome import Exit, exit_status
from reports.record import Case, Run, Settings


class Controller:
    def __init__(self, config: pytest.Config, setting: Setting, nursery: Nursery) -> None:
        assert setting.directory
        self.config, self.setting, self.nursery, self.directory = config, setting, nursery, setting.directory
        options = setting.options
        settings = Settings(options.depth, options.seed, options.timeout, options.require or bool(os.environ.get("CI")))
        self.run = Run(id=uuid.uuid4().hex, started=store.now(), settings=settings, stack=setting.stack)
        self.plan: Plan | None = None
        self.workers: dict[str, int] = {}
        self.cut_short = False
        self.record(journal.Line(run=self.run))
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) != signal.SIG_IGN:
                    previous = signal.signal(number, self.interrupt)
                    config.add_cleanup(lambda n=number, p=previous: signal.signal(n, p))  # type: ignore[misc,arg-type]

    def interrupt(self, number: int, _: object) -> None:
        if not self.cut_short:
            raise KeyboardInterrupt(signal.Signals(number).name)

    def complain(self, problem: str) -> None:
        if problem not in self.run.problems:
            self.run.problems.append(problem)

    def record(self, line: journal.Line) -> None:
        try:
            journal.append(self.directory, line)
        except OSError as error:
            self.complain(f"the journal could not be written: {error}")

    def adopt_plan(self, worker: str) -> None:
        plan = msgspec.msgpack.decode((self.setting.scratch / f"plan-{worker}").read_bytes(), type=Plan)
        self.workers[worker] = plan.pid
        if self.plan is None:
            self.plan = plan
            self.run.stack.torch, self.run.catalogue = plan.torch, plan.catalogue
            self.run.cases = [row for rows in plan.rows.values() for row in rows]
            self.record(journal.Line(run=self.run))

    def pytest_report_header(self) -> list[str]:
        lines = []
        for site in self.setting.sites:
            cards = ", ".join(f"{card.index} {card.name}" for card in site.cards) or site.state
            lines.append(f"{site.name}{' (simulated)' if site.simulated else ''}: {cards}")
            lines += [f"  {finding.severity}: {finding.cause} {finding.next_step}" for finding in site.findings]
            lines += [f"  waiting for another run on card {card.index}" for card in site.cards if is_leased(site, card)]
        return [text.line(line, 1000) for line in (*lines, f"run directory: {self.directory}")]

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_setupnodes(self, specs: list[Any]) -> None:
        for spec in specs:
            if CAN_FORK and spec.popen and not spec.python:
                spec.python = self.nursery.interpreter

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["conformance"] = str(self.setting.scratch)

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

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self.complain(f"the suite itself failed: {excinfo.exconly().strip().splitlines()[-1]}")

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self.cut_short = True
        self.complain(f"the run was interrupted ({excinfo.value or 'Ctrl-C'})")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        assert self.plan
        if "rows" in vars(report):
            self.plan.rows[report.nodeid] = msgspec.json.decode(vars(report).pop("rows"), type=list[Case])
        elif report.passed or report.when == "teardown":
            return
        else:
            for row in self.plan.rows[report.nodeid]:
                row.message = row.cause = f"pytest did not run this case: {report.longreprtext.strip()[-300:]}"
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
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        if self.cut_short:
            for pid in self.workers.values():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        yield
        self.nursery.close()
        ids = {row.id for rows in self.plan.rows.values() for row in rows} if self.plan else set()
        options = self.setting.options
        unmatched = [pattern for pattern in options.case if self.plan and not fnmatch.filter(ids, pattern)]
        for pattern in unmatched:
            self.complain(f"--case {pattern} matches no selected case at depth {options.depth}")
        self.conclude()
        if session.exitstatus != pytest.ExitCode.USAGE_ERROR:
            session.exitstatus = Exit.USAGE if unmatched and not ids else exit_status(self.run)

    def conclude(self) -> None:
        if self.plan:
            self.run.cases = [row for rows in self.plan.rows.values() for row in rows]
        self.run.finished = None if self.cut_short else store.now()
        self.cut_short = True  # A signal from here on must not tear the record.
        self.run.answers = answers(self.setting.options.target, self.run)
        try:
            views.write_run(self.run, self.directory)
        except OSError as error:
            self.complain(f"the run directory could not be written: {error}")
        else:
            (self.directory / journal.JOURNAL).unlink()

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.write_line(f"\n{terminal.summary(self.run)}\nrun directory: {self.directory}")
