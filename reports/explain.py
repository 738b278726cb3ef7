"""How cases and cards are named, ranked, grouped and explained, the same in every view."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from reports import released
from reports.record import UNBOUNDED, Brief, Case, Origin, Stack, Status
from reports.text import line, plain

#: Worst first. A set of cases takes the first status that it holds, so a pass outranks a documented limit.
ORDER: tuple[Status, ...] = (
    *("crashed", "timeout", "error", "failed", "not-run"),
    *("degraded", "passed", "unsupported", "skipped"),
)
ORIGINS: tuple[Origin, ...] = ("own", "composed", "inherited")
STDERR_LINES = 12


def worst(statuses: Iterable[Status]) -> Status:
    return min(statuses, key=ORDER.index)


def origins(cases: Iterable[Case]) -> Counter[Origin]:
    """The passes, by whose kernel gave them."""
    return Counter([case.origin for case in cases if case.origin and case.status == "passed"])


def tally(counts: Mapping[Status, int], whose: Mapping[Origin, int] | None = None) -> str:
    """Such as "2 failed, 9 passed (5 own, 4 inherited)"."""
    parts = {status: f"{counts[status]:,} {status}" for status in ORDER if counts.get(status)}
    if whose and "passed" in parts:
        one_gave_all = list(whose.values()) == [counts["passed"]]
        shares = [origin if one_gave_all else f"{whose[origin]:,} {origin}" for origin in ORIGINS if origin in whose]
        parts["passed"] += f" ({', '.join(shares)})"
    return ", ".join(parts.values())


def results(cases: Sequence[Case]) -> str:
    return tally(Counter([case.status for case in cases]), origins(cases))


def card(backend: str, device: str) -> str:
    return f"{backend}:{device}" if device else backend


def model(stack: Stack, backend: str, device: str) -> str:
    """The card's product name; empty where the backend has no card."""
    info = stack.backends.get(backend)
    for each in info.cards if info else ():
        if each.device == device:
            return each.name
    return ""


def card_ids(stack: Stack, backend: str) -> dict[str, str]:
    """What each card is known by from run to run, by its index in this one."""
    cards = stack.backends[backend].cards if backend in stack.backends else []
    counts = Counter(each.id for each in cards)
    # Cards that share an id must not hide each other.
    return {each.device: each.id if counts[each.id] == 1 else f"{each.id} at {each.device}" for each in cards}


def simulated(stack: Stack, case: Case) -> bool:
    return case.simulated or (case.backend in stack.backends and stack.backends[case.backend].simulated)


def cause(case: Brief) -> str:
    if case.cause:
        return case.cause
    return case.diagnosis.cause if case.diagnosis else case.message.partition("\n")[0]


def by_cause(cases: Iterable[Case]) -> list[list[Case]]:
    """The largest group first, and in each the worst case first, with serving before hardening."""

    def rank(case: Case) -> tuple[int, bool, float]:
        return ORDER.index(case.status), case.reach == "hardening", -(case.ratio or 0)

    groups: dict[str, list[Case]] = defaultdict(list)
    for case in sorted(cases, key=rank):
        groups[cause(case)].append(case)
    return sorted(groups.values(), key=len, reverse=True)


def times(ratio: float) -> str:
    """An error over its bound, never rounded onto the other side of 1."""
    if ratio >= UNBOUNDED:
        return "not finite"
    return f"{ratio:.6g}" if 0.999 < ratio < 1.01 else f"{ratio:.3g}"


def kernels(case: Case) -> str:
    """Only a composed kernel is marked: an override that names none may be either."""
    return ", ".join(name if fused else f"{name} (composed)" for name, fused in released.kernels(case).items())


def traits(case: Case) -> dict[str, str]:
    """What every view says even of a case that passed, by label."""
    found: dict[str, str] = {}
    if case.reach:
        found["reach"] = case.reach
    if case.origin:
        found["origin"] = case.origin
    return found


def facts(case: Case) -> dict[str, str]:
    """What a reader needs of one case beyond its message, by label. Only stderr has several lines."""
    found = {"rule": ", ".join([case.rule, *case.also_broken]), **traits(case)}
    if case.worst:
        found |= {"worst element": str(case.worst.index), "expected": case.worst.expected, "got": case.worst.got}
        found["bound"] = case.worst.bound
    if case.ratio is not None:
        # The message of a failure gives the error over the MUST bound, which is wider.
        found["error / bound"] = f"{times(case.ratio)} (the SHOULD bound)"
    if case.flaky:
        found["intermittent"] = "the same call was both right and wrong"
    found["kernels"] = kernels(case)
    if case.diagnosis:
        found["diagnosis"] = f"{case.diagnosis.cause} [{case.diagnosis.id}]"
        found["next step"] = case.diagnosis.next_step
    found["signal"] = case.signal
    found = {label: line(value, 2000) for label, value in found.items()}
    found["stderr"] = "\n".join(line(text) for text in case.stderr.rstrip().splitlines()[-STDERR_LINES:])
    found["repeat"] = line(case.repeat, 4000)
    return {label: value for label, value in found.items() if value}


def aligned(pairs: Mapping[str, str]) -> str:
    """Labels and values in two columns. A bar starts each further line of a value, so that the value never does."""
    width = max(map(len, pairs), default=0) + 2
    further = "\n" + "| ".rjust(width)
    return "\n".join(label.ljust(width) + value.replace("\n", further) for label, value in pairs.items())


def details(case: Case) -> str:
    return plain(aligned(facts(case) | {f"note: {name}": note for name, note in case.notes.items()}))
