"""Run a failing case again, find the call that fails, shrink it and trace it."""

import io
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from conformance.commands.repro import folder
from conformance.commands.repro.reproduction import Reproduction
from conformance.device import sources, tracing
from conformance.harness.case_run import Assignment, CaseRun, assignments
from conformance.harness.catalogue import catalogue
from conformance.harness.device import Device, Judged
from conformance.harness.errors import HostFault
from conformance.harness.holder import CardHolder
from conformance.harness.options import Options
from conformance.harness.stack import stack_of
from conformance.harness.survey import survey
from conformance.ops.axes import shrink
from conformance.ops.declaration import Call
from conformance.ops.steps import Dummy
from reports.outcome import UsageError
from reports.record import FAILURES, Case

SHRINK_SECONDS = 60.0
#: Beyond `--timeout`: what tracing may take, and the script's start.
TRACE_SECONDS, START_SECONDS = 60.0, 10.0
#: Of a case's last calls, so many are tried alone, and so many are kept if none fails alone.
TRIED_ALONE, KEPT_IN_TURN = 8, 16


@dataclass
class Failing:
    """A case that has just gone wrong on this machine."""

    assignment: Assignment
    holder: CardHolder
    options: Options
    case: Case  #: The row of the last attempt that went wrong in the same way.

    def fails(self, judged: Judged, call: Call) -> bool:
        again = CaseRun(self.assignment, self.holder, self.options).run(lambda device: judged.again(device, call))
        is_same = (again.status, again.rule, again.cause) == (self.case.status, self.case.rule, self.case.cause)
        if is_same:
            self.case = again
        return is_same

    def fewest_calls(self, made: list[Judged]) -> list[Call]:
        """The last call that fails by itself, shrunk; or else, as for a fault of history, all of them in turn."""
        for judged in reversed(made[-TRIED_ALONE:]):
            if judged.again and self.fails(judged, judged.call):
                return [shrink(judged.call, partial(self.fails, judged), SHRINK_SECONDS)]
        return [judged.call for judged in made[-KEPT_IN_TURN:]]

    def traced(self, calls: list[Call]) -> Reproduction:
        installation = self.assignment.installation
        # Either graph of a call may be the one that goes wrong.
        dummies: list[Dummy] = ["short", "long"] if installation.mode == "graph" else ["short"]
        wanted = [(call, dummy) for call in calls for dummy in dummies]
        survives = self.case.status not in ("crashed", "timeout")
        traces: list[tracing.Trace] = []
        files: list[tuple[Path, Path]] = []

        def record(device: Device) -> None:
            for call, dummy in wanted:
                saved = device.run(tracing.record, call, survives, dummy)
                traces.append(torch.load(io.BytesIO(saved), weights_only=False))
            files.extend(device.run(sources.adapter_files))

        patient = replace(self.options, timeout=self.options.timeout + TRACE_SECONDS)
        recording = CaseRun(self.assignment, self.holder, patient).run(record)
        if len(traces) < len(wanted):
            raise HostFault(f"the call could not be traced: {recording.message}")
        calls = [call for call, _ in wanted]
        return Reproduction(self.case, stack_of([installation]), calls, traces, installation.environment, files)


def find_case(scratch: Path, options: Options) -> Assignment:
    installation, specs = survey(scratch, options)[0], catalogue(options)
    if installation.state != "present":
        advice = installation.reason or "run repro where the case failed"
        raise UsageError(f"{installation.name} is {installation.state} on this machine: {advice}")
    if not specs:
        raise UsageError(f"this release of the suite has no case {options.case[0]}")
    return assignments(specs[0], installation)[0]


def reproduce(scratch: Path, options: Options, out: Path, ambient: dict[str, str]) -> tuple[bool, str]:
    """Write the folder. Gives whether its script shows the fault, and what to tell the user."""
    assignment = find_case(scratch, options)
    installation, holder = assignment.installation, CardHolder(scratch, 1)
    first = CaseRun(assignment, holder, options)
    case = first.run()
    if case.status == "not-run":
        raise HostFault(case.message)
    if case.status not in FAILURES and case.status != "degraded":
        return False, f"{case.id} does not go wrong here and now: the fault comes and goes, or the stack has changed"
    made = [judged for device in first.devices for judged in device.judged]
    if not made:
        raise UsageError(f"{case.id} makes no kernel call that could be shrunk; to repeat it: {case.repeat}")
    failing = Failing(assignment, holder, options, case)
    repro = failing.traced(failing.fewest_calls(made))
    # The card must be free for the script, and still leased.
    holder.take(installation, list(assignment.cards))
    seconds = options.timeout + START_SECONDS + (0 if installation.is_host else installation.acquire_seconds)
    shows, summary = folder.write(out, repro, ambient | installation.pins[assignment.cards[0].index], seconds)
    return shows, f"{summary}\nfolder: {out}"
