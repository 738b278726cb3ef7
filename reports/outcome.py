"""What one run amounts to."""

from collections import defaultdict
from enum import IntEnum

from reports import explain
from reports.record import FAILURES, Case, Run


class Exit(IntEnum):
    OK = 0
    FAILED = 1
    USAGE = 2
    INCOMPLETE = 3


class UsageError(Exception):
    """Wrong usage or unreadable input: one line for the user, and exit status 2."""


def _needs_the_kernel(case: Case) -> bool:
    """Writing the cache is a copy, and an empty batch can pass without reaching any kernel."""
    return case.op != "write_kv_cache" and (case.rule, case.status) != ("edges.empty", "passed")


def gaps(run: Run) -> list[str]:
    """Every reason why the run is incomplete."""
    found = list(run.problems)
    if run.finished is None and not found:
        found.append("the run was cut short")
    if not run.cases:
        found.append("no case was run")
    if missing := sum(case.status == "not-run" for case in run.cases):
        found.append(f"{missing} of {len(run.cases)} cases were not run")
    if run.settings.require:
        found += [f"{name} is required but absent" for name, b in run.stack.backends.items() if b.state == "absent"]
    by_card: dict[str, list[Case]] = defaultdict(list)
    for case in run.cases:
        if case.status != "skipped":
            by_card[explain.card(case.backend, case.device)].append(case)
    for card, cases in by_card.items():
        if not any(case.status in ("passed", "degraded") for case in cases):
            found.append(f"nothing passed on {card}")
        for area in ("swiglu", "attention"):
            narrow = {
                case.status
                for case in cases
                if case.area == area and case.dtype in ("bfloat16", "float16") and _needs_the_kernel(case)
            }
            if narrow == {"unsupported"}:
                found.append(f"every 16-bit case of {area} is unsupported on {card}")
    return found


def exit_status(run: Run) -> Exit:
    if any(case.status in FAILURES for case in run.cases):
        return Exit.FAILED
    return Exit.INCOMPLETE if gaps(run) else Exit.OK
