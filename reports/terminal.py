"""What a run prints as it ends."""

from collections import Counter, defaultdict
from textwrap import indent

from reports import explain
from reports.outcome import Exit, exit_status, gaps
from reports.record import AREAS, FAILURES, Case, Run, Status
from reports.text import line, plain, plural

#: Causes shown in each section; matrix.html has the rest.
MOST = 15
CARDS_PER_TABLE = 4


def summary(run: Run) -> str:
    sections = [
        _matrix(run),
        _explained("Failures", [case for case in run.cases if case.status in FAILURES]),
        _explained("Degraded", [case for case in run.cases if case.status == "degraded"]),
        _reasons(run, "unsupported"),
        _reasons(run, "not-run"),
        "\n".join(f"{name} is absent, so it certified nothing: {line(why)}" for name, why in _absent(run).items()),
        "\n".join(run.answers),
        "\n".join(f"Incomplete: {line(gap, 2000)}" for gap in gaps(run)),
        verdict(run),
    ]
    return plain("\n\n".join(filter(None, sections)))


def verdict(run: Run) -> str:
    counts = Counter(case.status for case in run.cases)
    word = {Exit.OK: "CONFORMS", Exit.FAILED: "DOES NOT CONFORM", Exit.INCOMPLETE: "INCOMPLETE"}[exit_status(run)]
    tested = [case for case in run.cases if case.status != "skipped"]
    if word == "CONFORMS" and not tested:
        word = "NOTHING CERTIFIED"
    labels = {explain.simulated(run.stack, case) for case in tested}
    if True in labels:
        word += " (partly simulated)" if False in labels else " (simulated: no evidence about hardware)"
    return f"{word}: {explain.tally(counts) or 'no case'}"


def _absent(run: Run) -> dict[str, str]:
    skipped = {case.backend: case.message for case in run.cases if case.status == "skipped"}
    return skipped | {name: info.reason for name, info in run.stack.backends.items() if info.state == "absent"}


def _matrix(run: Run) -> str:
    cards: dict[tuple[str, str], list[Case]] = defaultdict(list)
    for case in run.cases:
        cards[case.backend, case.device].append(case)
    present = dict.fromkeys(case.area for case in run.cases)
    areas = [area for area in dict.fromkeys([*AREAS, *present]) if area in present]
    columns = []
    for (backend, device), cases in sorted(cards.items(), key=lambda item: (item[0][0], item[0][1].zfill(8))):
        counts: dict[str, Counter[Status]] = defaultdict(Counter)
        for case in cases:
            counts[case.area][case.status] += 1
        title = explain.card(backend, device) + (" (simulated)" if explain.simulated(run.stack, cases[0]) else "")
        name = explain.model(run.stack, backend, device)
        columns.append([line(title), line(name, 40), *(explain.tally(counts[area]) or "-" for area in areas)])
    tables = []
    for start in range(0, len(columns), CARDS_PER_TABLE):
        table = [["", "", *map(line, areas)], *columns[start : start + CARDS_PER_TABLE]]
        padded = [[text.ljust(max(map(len, column))) for text in column] for column in table]
        tables.append("\n".join(filter(None, ("   ".join(row).rstrip() for row in zip(*padded, strict=True)))))
    return "\n\n".join(tables)


def _heading(group: list[Case]) -> str:
    cards = ", ".join(sorted({explain.card(case.backend, case.device) for case in group}))
    return line(f"{plural(len(group), 'case')} on {cards}: {explain.cause(group[0])}", 600)


def _section(title: str, entries: list[str], total: int, separator: str) -> str:
    if total > len(entries):
        entries.append(f"and {plural(total - len(entries), 'more cause')}: see matrix.html")
    return f"{title}\n{indent(separator.join(entries), '  ')}" if entries else ""


def _explained(title: str, cases: list[Case]) -> str:
    groups = explain.by_cause(cases)
    entries = []
    for group in groups[:MOST]:
        case = group[0]
        found: dict[str, str] = {case.status: line(f"{case.id} on {explain.card(case.backend, case.device)}", 600)}
        message = {"message": line(case.message, 1000)} if case.message not in ("", explain.cause(case)) else {}
        entries.append(
            f"{_heading(group)}\n{indent(explain.aligned({**found, **message, **explain.facts(case)}), '  ')}"
        )
    return _section(title, entries, len(groups), "\n\n")


def _reasons(run: Run, status: Status) -> str:
    groups = explain.by_cause(case for case in run.cases if case.status == status)
    return _section(status.capitalize().replace("-", " "), list(map(_heading, groups[:MOST])), len(groups), "\n")
