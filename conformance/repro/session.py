"""Run a failing case again, find the call that fails, shrink it and trace it."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from conformance.harness.bench import Bench
from conformance.harness.catalogue import catalogue
from conformance.harness.device import Device, Judged
from conformance.harness.options import Options
from conformance.harness.provenance import stack_of
from conformance.harness.survey import survey
from conformance.harness.trial import Trial, slots
from conformance.inputs.call import Call
from conformance.programs import tracing
from conformance.repro import folder
from conformance.repro.shrink import shrink
from reports.outcome import UsageError
from reports.record import FAILURES

SHRINK_SECONDS = 60.0


def reproduce(scratch: Path, options: Options, out: Path, environment: dict[str, str]) -> str | None:
    """Write the folder and say what is in it. None if the case does not go wrong here and now."""
    site, specs = survey(scratch, options)[0], catalogue(options)
    if site.state != "present":
        raise UsageError(
            f"{site.name} is {site.state} on this machine: {site.reason or 'run repro where the case failed'}"
        )
    if not specs:
        raise UsageError(f"this release of the suite has no case {options.case[0]}")
    slot, bench = slots(specs[0], site)[0], Bench(scratch, 1)
    trial = Trial(slot, bench, options)
    case = trial.run()
    if case.status not in FAILURES and case.status != "degraded":
        return None
    if "device" not in vars(trial) or not trial.device.judged:
        raise UsageError(f"{case.id} makes no kernel call that could be shrunk; to repeat it: {case.repeat}")

    def fails(judged: Judged, call: Call) -> bool:
        nonlocal case
        again = Trial(slot, bench, options).run(lambda device: judged.again(device, call))
        same = (again.status, again.rule, again.cause) == (case.status, case.rule, case.cause)
        case = again if same else case
        return same

    # The last call that fails by itself; or else, as for a fault of history, all of them in turn.
    culprit = next((j for j in reversed(trial.device.judged[-8:]) if j.again and fails(j, j.call)), None)
    calls: list[Call] = [judged.call for judged in trial.device.judged[-16:]]
    if culprit:
        calls = [shrink(culprit.call, partial(fails, culprit), SHRINK_SECONDS)]
    traces: list[tracing.Trace] = []

    def record(device: Device) -> None:
        survives = case.status not in ("crashed", "timeout")
        traces.extend(device.run(tracing.record, c.op, c.args, c.kwargs, c.layouts, survives) for c in calls)

    tracing_case = Trial(slot, bench, replace(options, timeout=options.timeout + 60)).run(record)
    if len(traces) < len(calls):
        raise UsageError(f"the call could not be traced: {tracing_case.message}")
    # The card must be free for the script, and still leased.
    bench.take(site, list(slot.cards))
    ambient = environment | site.pins[slot.cards[0].index]
    seconds = options.timeout + (0 if site.is_host else site.acquire_seconds) + 10
    return folder.write(out, case, stack_of([site]), calls, traces, site.environment, folder.Runner(ambient, seconds))
