"""How cases and cards are named, ranked, grouped and explained, the same in every view."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from reports.record import UNBOUNDED, Case, Stack, Status
from reports.text import line, plain

#: Worst first. A set of cases takes the first status that it holds, so a pass outranks a documented limit.
ORDER: tuple[Status, ...] = (
    *("crashed", "timeout", "error", "failed", "not-run"),
    *("degraded", "passed", "unsupported", "skipped"),
)
STDERR_LINES = 12


def worst(statuses: Iterable[Status]) -> Status:
    return min(statuses, key=ORDER.index)


def tally(counts: Mapping[Status, int]) -> str:
    return ", ".join(f"{counts[status]:,} {status}" for status in ORDER if counts.get(status))


def card(backend: str, device: str) -> str:
    return f"{backend}:{device}" if device else backend


def model(stack: Stack, backend: str, device: str) -> str:
    """The card's product name; empty where the backend has no card."""
    info = stack.backends.get(backend)
    return next((each.name for each in info.cards if each.device == device), "") if info else ""


def simulated(stack: Stack, case: Case) -> bool:
    return case.simulated or (case.backend in stack.backends and stack.backends[case.backend].simulated)


def cause(case: Case) -> str:
    return case.cause or (case.diagnosis.cause if case.diagnosis else case.message.partition("\n")[0])


def by_cause(cases: Iterable[Case]) -> list[list[Case]]:
    """The largest group first, and in each the worst case first."""
    groups: dict[str, list[Case]] = defaultdict(list)
    for case in sorted(cases, key=lambda case: (ORDER.index(case.status), -(case.ratio or 0))):
        groups[cause(case)].append(case)
    return sorted(groups.values(), key=len, reverse=True)


def times(ratio: float) -> str:
    """An error over its bound, never rounded onto the other side of 1."""
    if ratio >= UNBOUNDED:
        return "not finite"
    return f"{ratio:.6g}" if 0.999 < ratio < 1.01 else f"{ratio:.3g}"


def facts(case: Case) -> dict[str, str]:
    """What a reader needs of one case beyond its message, by label."""
    found = {"rule": case.rule}
    if case.worst:
        found |= {"worst element": str(case.worst.index), "expected": case.worst.expected, "got": case.worst.got}
        found["bound"] = case.worst.bound
    if case.ratio is not None:
        found["error / bound"] = times(case.ratio)
    if case.flaky:
        found["intermittent"] = "the same call was both right and wrong"
    found["kernels"] = ", ".join(f"{name} ({'fused' if fused else 'composed'})" for name, fused in case.kernels.items())
    if case.diagnosis:
        found["diagnosis"] = f"{case.diagnosis.cause} [{case.diagnosis.id}]"
        found["next step"] = case.diagnosis.next_step
    found["signal"] = case.signal
    found["stderr"] = "\n".join(line(text) for text in case.stderr.rstrip().splitlines()[-STDERR_LINES:])
    found["repeat"] = case.repeat
    return {label: plain(value) for label, value in found.items() if value}


def aligned(pairs: Mapping[str, str]) -> str:
    width = max(map(len, pairs), default=0) + 2
    return "\n".join(label.ljust(width) + value.replace("\n", "\n" + " " * width) for label, value in pairs.items())


def details(case: Case) -> str:
    return plain(aligned(facts(case) | {f"note: {name}": note for name, note in case.notes.items()}))
