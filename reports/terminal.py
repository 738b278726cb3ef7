"""What a run prints as it ends. Every line starts with words of ours, since a CI runner obeys some beginnings."""

from collections import Counter, defaultdict
from textwrap import indent

from reports import explain, models
from reports.matrix import Matrix
from reports.outcome import Exit, exit_status, gaps
from reports.record import AREAS, FAILURES, Case, ModelAnswer, Run, Status, by_device
from reports.text import line, plural

#: Causes shown in each section; matrix.html has the rest.
MOST = 15
CARDS_PER_TABLE = 4
WORDS = {Exit.OK: "CONFORMS", Exit.FAILED: "DOES NOT CONFORM", Exit.INCOMPLETE: "INCOMPLETE"}


def summary(run: Run) -> str:
    failures = [case for case in run.cases if case.status in FAILURES]
    serving = [case for case in failures if case.reach != "hardening"]
    hardening = [case for case in failures if case.reach == "hardening"]
    sections = [
        "\n".join(f"Blocked: {line(blocker, 2000)}" for blocker in run.blockers),
        _explained("Failures that break serving", serving),
        _explained("Failures in hardening cases, which no known engine sends", hardening),
        _models_of_run(run),
        _matrix(run),
        _explained("Degraded", [case for case in run.cases if case.status == "degraded"]),
        _reasons(run, "unsupported"),
        _reasons(run, "not-run"),
        "\n".join(_absent(run)),
        "\n".join(map(_answer, run.answers)),
        "\n".join(f"Incomplete: {line(gap, 2000)}" for gap in gaps(run)),
        verdict(run),
    ]
    return "\n\n".join(filter(None, sections))


def verdict(run: Run) -> str:
    word = WORDS[exit_status(run)]
    tested = [case for case in run.cases if case.status != "skipped"]
    if word == "CONFORMS" and not tested:
        word = "NOTHING CERTIFIED"
    simulated = {explain.simulated(run.stack, case) for case in tested}
    if simulated == {True}:
        word += " (simulated: no evidence about hardware)"
    elif True in simulated:
        word += " (partly simulated)"
    tally = explain.tally(Counter(case.status for case in run.cases)) or "no case"
    if run.blockers:
        tally += f"; {plural(len(run.blockers), 'blocker')}"
    return f"{word}: {tally}"


def _absent(run: Run) -> list[str]:
    reasons = {case.backend: case.message for case in run.cases if case.status == "skipped"}
    reasons |= {name: info.reason for name, info in run.stack.backends.items() if info.state == "absent"}
    return [line(f"Backend {name} is absent, so it certified nothing: {why}", 600) for name, why in reasons.items()]


def _answer(text: str) -> str:
    first, *details = text.split("\n")
    lines = [line(detail.removeprefix("  - "), 2000) for detail in details]
    return "\n  - ".join([f"Model {line(first, 2000)}", *lines])


def models_of(matrix: Matrix) -> str:
    """The columns are numbered, since two can differ only in their stack."""
    columns = {}
    for number, column in enumerate(matrix.columns, 1):
        columns[f"{number}: {column.title}"] = [given.answer for given in column.models if given]
    return _models(columns)


def _models_of_run(run: Run) -> str:
    columns = defaultdict(list)
    for answer in models.answers(run):
        info = run.stack.backends.get(answer.backend)
        columns[f"{answer.backend} (simulated)" if info and info.simulated else answer.backend].append(answer)
    return _models(columns)


def _models(by_title: dict[str, list[ModelAnswer]]) -> str:
    asked = sorted({(answer.model, answer.scope) for answers in by_title.values() for answer in answers})
    columns = []
    for title, answers in by_title.items():
        said = {(answer.model, answer.scope): line(models.words(answer), 80) for answer in answers}
        if said:
            columns.append([line(title), *(said.get(model, "not tried") for model in asked)])
    return _tables(["models", *(line(f"- {name} ({scope})") for name, scope in asked)], columns)


def _matrix(run: Run) -> str:
    cards = by_device(run.cases)
    present = dict.fromkeys(case.area for case in run.cases)
    areas = [area for area in AREAS if area in present] + [area for area in present if area not in AREAS]
    labels = ["card", "model", *(area if area in AREAS else line(f"area {area}") for area in areas)]
    columns = [_column(run, cards[card], areas) for card in sorted(cards, key=_card_place)]
    return _tables(labels, columns)


def _card_place(card: tuple[str, str]) -> tuple[str, int, str]:
    """Card 10 comes after card 9."""
    backend, device = card
    return backend, len(device), device


def _tables(labels: list[str], columns: list[list[str]]) -> str:
    tables = []
    for start in range(0, len(columns), CARDS_PER_TABLE):
        padded = map(_padded, [labels, *columns[start : start + CARDS_PER_TABLE]])
        tables.append("\n".join("   ".join(row).rstrip() for row in zip(*padded, strict=True)))
    return "\n\n".join(tables)


def _column(run: Run, cases: list[Case], areas: list[str]) -> list[str]:
    backend, device = cases[0].backend, cases[0].device
    title = explain.card(backend, device)
    if explain.simulated(run.stack, cases[0]):
        title += " (simulated)"
    column = [line(title), line(explain.model(run.stack, backend, device), 40)]
    by_area = defaultdict(list)
    for case in cases:
        by_area[case.area].append(case)
    return column + [explain.results(by_area[area]) or "-" for area in areas]


def _padded(column: list[str]) -> list[str]:
    width = max(map(len, column))
    return [text.ljust(width) for text in column]


def _heading(group: list[Case]) -> str:
    cards = ", ".join(sorted({explain.card(case.backend, case.device) for case in group}))
    return line(f"{plural(len(group), 'case')} on {cards}: {explain.cause(group[0])}", 600)


def _section(title: str, entries: list[str], total: int, separator: str) -> str:
    if not entries:
        return ""
    if total > len(entries):
        entries.append(f"and {plural(total - len(entries), 'more cause')}: see matrix.html")
    return f"{title}\n{indent(separator.join(entries), '  ')}"


def _explained(title: str, cases: list[Case]) -> str:
    groups = explain.by_cause(cases)
    entries = []
    for group in groups[:MOST]:
        case = group[0]
        facts: dict[str, str] = {case.status: line(f"{case.id} on {explain.card(case.backend, case.device)}", 600)}
        if case.message not in ("", explain.cause(case)):
            facts["message"] = line(case.message, 1000)
        facts |= explain.facts(case)
        entries.append(f"{_heading(group)}\n{indent(explain.aligned(facts), '  ')}")
    return _section(title, entries, len(groups), "\n\n")


def _reasons(run: Run, status: Status) -> str:
    groups = explain.by_cause(case for case in run.cases if case.status == status)
    title = status.capitalize().replace("-", " ")
    return _section(title, [_heading(group) for group in groups[:MOST]], len(groups), "\n")
