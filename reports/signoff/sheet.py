"""The verdict on one page: the same sections for the terminal, Markdown and HTML."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from textwrap import indent

from msgspec import structs

from reports import explain, page
from reports.signoff.compare import Change, Kind
from reports.signoff.verdict import Verdict, rejects
from reports.text import line, markdown, markdown_table, plural

#: Rows of a list of changes that are shown at once; verdict.json has them all.
MOST = 12

REASONS: dict[Kind, str] = {
    "failure": "fails",
    "intermittent": "comes and goes",
    "worse": "got worse",
    "sibling": "differs from sibling cards",
    "slower": "slower",
    "unjudged": "may be worse",
}
LISTED: dict[Kind, str] = {
    "slower": "Slower, not blocking",
    "grew": "Error grew twofold, not blocking",
    "fixed": "Fixed or improved",
    "changed": "Other inputs or bound, not compared",
    "new": "New since the baseline",
    "dropped": "Only in the baseline",
}


@dataclass
class Section:
    title: str
    head: list[str]
    rows: list[list[str]]
    most: int | None = None

    @property
    def rest(self) -> list[list[str]]:
        return self.rows[self.most :] if self.most else []


def headline(verdict: Verdict) -> str:
    blocking = sum(rejects(change, verdict.options) for change in verdict.changes)
    waived = sum(use.excused for use in verdict.waivers)
    parts = [
        f"{plural(blocking, 'result')} {'blocks' if blocking == 1 else 'block'} approval" if blocking else "",
        f"{plural(len(verdict.gaps), 'gap')} in the evidence" if verdict.gaps else "",
        f"{plural(verdict.compared, 'result')} compared",
        f"{waived:,} waived" if waived else "",
        "within a narrowed scope" if verdict.scope else "",
    ]
    return "; ".join(filter(None, parts)) + "."


def _terms(verdict: Verdict) -> str:
    options = verdict.options
    if not verdict.timed:
        return f"Judged on {options.date}. Speed was not compared: the runs share no timings on one card model."
    effect = "blocks" if options.block_slowdowns else "is reported"
    return (
        f"Judged on {options.date}. Speed was compared for {plural(verdict.timed, 'result')}; "
        f"a slowdown beyond both {options.slowdown:g}% and the noise (typically {verdict.noise:,}%) {effect}."
    )


def sections(verdict: Verdict) -> list[Section]:
    old, new = verdict.baseline, verdict.candidate
    stack = [[key, old.stack.get(key, ""), new.stack.get(key, "")] for key in new.stack | old.stack]
    runs = [["run", old.id, new.id], ["started", old.started, new.started]]
    scope = structs.asdict(verdict.scope) if verdict.scope else {}
    open_changes = [change for change in verdict.changes if change.waiver is None]
    blocking = [change for change in open_changes if rejects(change, verdict.options)]
    others = [change for change in open_changes if not rejects(change, verdict.options)]
    waivers = [
        [
            f"waiver {number}",
            f"excused {plural(use.excused, 'result')}" if use.excused else f"unused: {use.why_not}",
            f"{use.waiver.case} {use.waiver.status} on {use.waiver.backend}, driver {use.waiver.driver}",
            f"{use.waiver.owner}, {use.waiver.ticket}, until {use.waiver.expires}: {use.waiver.reason}",
        ]
        for number, use in enumerate(verdict.waivers, 1)
    ]
    found = [
        Section("Stack changes", ["", "Baseline", "Candidate"], runs + [row for row in stack if row[1] != row[2]]),
        _by_cause("Blocking", blocking),
        Section("Missing evidence", ["Gap"], [[gap] for gap in verdict.gaps]),
        _by_cause("Cannot be judged", [change for change in others if change.kind == "unjudged"]),
        Section("Scope", ["Field", "Value"], [[key, _words(value)] for key, value in scope.items() if value]),
        Section("Waivers", ["Entry", "Effect", "For", "Owner, ticket and reason"], waivers),
        _by_cause("Waived", [change for change in verdict.changes if change.waiver]),
        Section("Notes", ["Note"], [[note] for note in verdict.notes]),
        *(_by_case(title, [change for change in others if change.kind == kind]) for kind, title in LISTED.items()),
        Section("Unchanged", ["Stack"], [["; ".join(f"{key} {a}" for key, a, b in stack if a == b != "")]]),
    ]
    return [section for section in found if section.rows]


def _words(value: str | list[object]) -> str:
    return value if isinstance(value, str) else "; ".join(map(str, value))


def _grouped(changes: Iterable[Change], key: Callable[[Change], object]) -> list[list[Change]]:
    groups = defaultdict(list)
    for change in changes:
        groups[key(change), change.kind, change.before, change.after, change.waiver].append(change)
    return list(groups.values())


def _status(change: Change) -> str:
    return f"{change.before or 'no result'} -> {change.after or 'no result'}"


def _cards(group: list[Change]) -> str:
    return ", ".join(sorted({explain.card(change.backend, change.device) for change in group}))


def _by_cause(title: str, changes: list[Change]) -> Section:
    rows = []
    for group in sorted(_grouped(changes, lambda change: change.detail), key=len, reverse=True):
        first, more = group[0], len({change.id for change in group}) - 1
        why = REASONS[first.kind] + (f" (waiver {first.waiver})" if first.waiver else "")
        cases = first.id + (f" and {more:,} more" if more else "")
        rows.append([f"{why}: {_status(first)}", _cards(group), cases, first.detail, first.repeat])
    return Section(title, ["Why", "Cards", "Cases", "Cause", "Repeat"], rows, MOST)


def _by_case(title: str, changes: list[Change]) -> Section:
    groups = sorted(_grouped(changes, lambda change: change.id), key=lambda g: (not g[0].lower, g[0].after == "passed"))
    rows = [[group[0].id, _cards(group), _status(group[0]), group[0].detail] for group in groups]
    return Section(f"{title} ({len(rows):,})", ["Case", "Cards", "Status", "Detail"], rows, MOST)


def as_text(verdict: Verdict) -> str:
    parts = []
    for section in sections(verdict):
        rows = [[line(cell, 2000) for cell in row] for row in section.rows[: section.most]]
        if section.title == "Stack changes":
            body = explain.aligned({key: f"{old or '-'} -> {new or '-'}" for key, old, new in rows})
        elif section.title == "Scope":
            body = explain.aligned({row[0]: row[1] for row in rows})
        else:
            body = "\n".join("\n    ".join(filter(None, ["  ".join(row[:2]), *row[2:]])) for row in rows)
        more = f"\nand {len(section.rest):,} more in verdict.json" if section.rest else ""
        parts.append(f"{section.title}\n{indent(body + more, '  ')}")
    return "\n\n".join([*parts, _terms(verdict), f"{verdict.verdict.upper()}: {headline(verdict)}"])


def as_markdown(verdict: Verdict) -> str:
    parts = [f"# Sign-off: {verdict.verdict}\n", f"{headline(verdict)} {_terms(verdict)}\n"]
    for section in sections(verdict):
        parts += [f"## {markdown(section.title)}\n", markdown_table(section.head, section.rows[: section.most])]
        if section.rest:
            parts.append(f"And {len(section.rest):,} more in verdict.json.\n")
    return "\n".join(parts)


def as_html(verdict: Verdict) -> str:
    text = {"headline": headline(verdict), "terms": _terms(verdict)}
    return page.render("signoff.html", verdict=verdict.verdict, sections=sections(verdict), **text)
