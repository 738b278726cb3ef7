"""The verdict on one page: the same sections for the terminal, Markdown and HTML.

The page opens with what was judged: each backend's cards, host, versions and counts by status. Each cause has its ops
and dtypes, its largest error, the next step and a repeat command, and each gap says how to close it. `signoff.html`
lists every cause and case; the terminal and `signoff.md` show twelve rows of each list.

Fused kernels that became composed are shown first, even when they are waived.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from msgspec import structs

from reports import explain, page
from reports.signoff import advice
from reports.signoff.compare import Change, Kind
from reports.signoff.policy import COMPOSED
from reports.signoff.verdict import Verdict, WaiverUse, rejects
from reports.text import line, markdown, markdown_table, plural

#: Rows of a list of changes that are shown at once; signoff.html and verdict.json have them all.
MOST = 12
STACK_CHANGES = "Stack changes"

REASONS: dict[Kind, str] = {
    "failure": "fails",
    "intermittent": "comes and goes",
    "worse": "got worse",
    "sibling": "differs from sibling cards",
    "composed": "became composed",
    "slower": "slower",
    "untimed": "may be slower",
    "unjudged": "may be worse",
}
LISTED: dict[Kind, str] = {
    "slower": "Slower, not blocking",
    "untimed": "Speed could not be compared",
    "grew": "Error grew twofold, not blocking",
    "fixed": "Fixed or improved",
    "kernel": "Other kernels, not blocking",
    "changed": "Other inputs or bound, and no worse",
    "new": "New since the baseline",
    "dropped": "Only in the baseline",
}


@dataclass
class Section:
    title: str
    head: list[str]
    rows: list[list[str]]
    most: int | None = None
    #: For each row, every case that it stands for, with its cards and error. The page shows all such rows.
    cases: list[list[list[str]]] = field(default_factory=list)

    @property
    def rest(self) -> list[list[str]]:
        return self.rows[self.most :] if self.most else []


def headline(verdict: Verdict) -> str:
    parts = []
    if blocking := sum(rejects(change, verdict.options) for change in verdict.changes):
        verb = "blocks" if blocking == 1 else "block"
        parts.append(f"{plural(blocking, 'result')} {verb} approval")
    if composed := sum(change.kind == "composed" for change in verdict.changes):
        parts.append(f"{composed:,} became composed")
    if verdict.gaps:
        parts.append(f"{plural(len(verdict.gaps), 'gap')} in the evidence")
    parts.append(f"{plural(verdict.compared, 'result')} compared")
    if waived := sum(use.excused for use in verdict.waivers):
        parts.append(f"{waived:,} waived")
    if verdict.scope:
        parts.append("within a narrowed scope")
    return "; ".join(parts) + "."


def _subjects(verdict: Verdict) -> list[str]:
    lead = "Approved" if verdict.verdict == "approved" else "Not approved"
    return [f"{lead}: {subject}." for subject in verdict.subjects]


def _terms(verdict: Verdict) -> str:
    options = verdict.options
    sentences = [f"Judged on {options.date}."]
    if verdict.timed:
        effect = "blocks" if options.block_slowdowns else "is reported"
        sentences.append(
            f"Speed was compared for {plural(verdict.timed, 'result')}; "
            f"a slowdown beyond both {options.slowdown:g}% and the noise (typically {verdict.noise:,}%) {effect}."
        )
    if untimed := sum(change.kind == "untimed" for change in verdict.changes):
        sentences.append(f"Speed could not be compared for {plural(untimed, 'result')}.")
    elif not verdict.timed:
        sentences.append("Speed could not be compared: the runs share no timings on one card model.")
    return " ".join(sentences)


def sections(verdict: Verdict) -> list[Section]:
    old, new = verdict.baseline, verdict.candidate
    both_sides = ["", "Baseline", "Candidate"]
    stack = _side_by_side(old.stack, new.stack)
    differing = [["run", old.id, new.id], ["started", old.started, new.started]]
    differing += [[key, before, after] for key, before, after in stack if before != after]
    unchanged = "; ".join(f"{key} {before}" for key, before, after in stack if before and before == after)
    scope = structs.asdict(verdict.scope) if verdict.scope else {}
    waivers = [_waiver(number, use) for number, use in enumerate(verdict.waivers, 1)]
    changes: dict[str, list[Change]] = defaultdict(list)
    for change in verdict.changes:
        changes[_heading(change, verdict)].append(change)
    found = [
        _by_cause("Kernels that became composed", changes["composed"]),
        _by_cause("Blocking", changes["blocking"]),
        Section("Missing evidence", ["Gap", "Next step"], [[gap, advice.for_gap(gap)] for gap in verdict.gaps]),
        _by_cause("Cannot be judged", changes["unjudged"]),
        Section(STACK_CHANGES, both_sides, differing),
        Section("Results, and whose kernels passed", both_sides, _side_by_side(old.results, new.results)),
        Section("Scope", ["Field", "Value"], [[key, _words(value)] for key, value in scope.items() if value]),
        Section("Waivers", ["Entry", "Effect", "For", "Owner, ticket and reason"], waivers),
        _by_cause("Waived", changes["waived"]),
        Section("Notes", ["Note"], [[note] for note in verdict.notes]),
        *(_by_case(title, changes[kind]) for kind, title in LISTED.items()),
        Section("Unchanged", ["Stack"], [[unchanged]]),
    ]
    return [section for section in found if section.rows]


def _heading(change: Change, verdict: Verdict) -> str:
    """Where on the sheet a change goes. A kernel that became composed stays at the top even when it is waived."""
    if change.waive_as == COMPOSED:
        return "composed"
    if change.waiver:
        return "waived"
    return "blocking" if rejects(change, verdict.options) else change.kind


def _side_by_side(old: dict[str, str], new: dict[str, str]) -> list[list[str]]:
    return [[key, old.get(key, ""), new.get(key, "")] for key in new | old]


def _waiver(number: int, use: WaiverUse) -> list[str]:
    waiver = use.waiver
    effect = f"excused {plural(use.excused, 'result')}" if use.excused else f"unused: {use.why_not}"
    pins = ", ".join(f"{key} {wanted}" for key, wanted in waiver.pins.items())
    subject = f"{waiver.case} {waiver.status} on {waiver.backend}, {pins}"
    account = f"{waiver.owner}, {waiver.ticket}, until {waiver.expires}: {waiver.reason}"
    return [f"waiver {number}", effect, subject, account]


def _words(value: object) -> str:
    return "; ".join(map(str, value)) if isinstance(value, list) else str(value)


def _grouped(changes: Iterable[Change], key: Callable[[Change], object]) -> list[list[Change]]:
    groups = defaultdict(list)
    for change in changes:
        groups[key(change), change.kind, change.before, change.after, change.reach, change.waiver].append(change)
    return list(groups.values())


def _status(change: Change) -> str:
    status = f"{change.before or 'no result'} -> {change.after or 'no result'}"
    return f"{status} ({change.reach})" if change.reach else status


def _cards(group: list[Change]) -> str:
    return ", ".join(sorted({explain.card(change.backend, change.device) for change in group}))


def _by_cause(title: str, changes: list[Change]) -> Section:
    groups = _grouped(sorted(changes, key=lambda change: -(change.ratio or 0)), lambda change: change.detail)
    groups.sort(key=lambda group: (group[0].reach == "hardening", -len(group)))
    rows = []
    for group in groups:
        first = group[0]
        why = REASONS[first.kind]
        if first.waiver:
            why += f" (waiver {first.waiver})"
        step = "" if first.waiver else advice.for_changes(group)
        rows.append([f"{why}: {_status(first)}", _cards(group), _extent(group), _cause(group), step, first.repeat])
    head = ["Why", "Cards", "Cases", "Cause", "Next step", "Repeat"]
    return Section(title, head, rows, MOST, list(map(_cases, groups)))


def _extent(group: list[Change]) -> str:
    """The worst case, and where the others are."""
    count = len({change.id for change in group})
    if count == 1:
        return group[0].id
    dtypes: dict[str, set[str]] = defaultdict(set)
    for change in group:
        dtypes[change.op].add(change.dtype)
    ops = []
    for op in sorted(dtypes):
        named = ", ".join(sorted(dtypes[op] - {""}))
        ops.append(" in ".join(filter(None, [op, named])))
    return f"{count:,} cases of {'; '.join(ops)}, such as {group[0].id}"


def _cause(group: list[Change]) -> str:
    first = group[0]
    if first.ratio is None or first.after == "passed":
        return first.detail
    return f"{first.detail} (largest error / SHOULD bound: {explain.times(first.ratio)})"


def _cases(group: list[Change]) -> list[list[str]]:
    rows = []
    for same in _grouped(group, lambda change: change.id):
        ratio = same[0].ratio
        rows.append([same[0].id, _cards(same), "" if ratio is None else explain.times(ratio)])
    return rows


def _by_case(title: str, changes: list[Change]) -> Section:
    groups = sorted(_grouped(changes, lambda change: change.id), key=lambda group: group[0].after == "passed")
    rows = [[group[0].id, _cards(group), _status(group[0]), group[0].detail] for group in groups]
    return Section(f"{title} ({len(rows):,})", ["Case", "Cards", "Status", "Detail"], rows, MOST)


def as_text(verdict: Verdict) -> str:
    parts = []
    for section in sections(verdict):
        lines = [text for row in section.rows[: section.most] for text in _lines(section, row)]
        if section.rest:
            lines.append(f"and {len(section.rest):,} more in signoff.html")
        parts.append("\n  ".join([section.title, *lines]))
    parts.append("\n".join(line(subject, 2000) for subject in _subjects(verdict)))
    return "\n\n".join(filter(None, [*parts, _terms(verdict), f"{verdict.verdict.upper()}: {headline(verdict)}"]))


def _lines(section: Section, row: list[str]) -> list[str]:
    """Each starts with a dash or a label, since a CI runner obeys some beginnings."""
    cells = [line(cell, 2000) for cell in row]
    if section.title == STACK_CHANGES:
        key, old, new = cells
        return [f"- {key}: {old or '-'} -> {new or '-'}"]
    inline = 1 if section.head[0] in ("", "Gap") else 2
    labelled = zip(section.head[inline:], cells[inline:], strict=True)
    return [f"- {'  '.join(cells[:inline])}", *(f"    {label.lower()}: {cell}" for label, cell in labelled if cell)]


def as_markdown(verdict: Verdict) -> str:
    parts = [f"# Sign-off: {verdict.verdict}\n", f"{headline(verdict)} {_terms(verdict)}\n"]
    parts += [f"{markdown(subject)}\n" for subject in _subjects(verdict)]
    for section in sections(verdict):
        parts += [f"## {markdown(section.title)}\n", markdown_table(section.head, section.rows[: section.most])]
        if section.rest:
            parts.append(f"And {len(section.rest):,} more in signoff.html.\n")
    return "\n".join(parts)


def as_html(verdict: Verdict) -> str:
    text = {"headline": headline(verdict), "subjects": _subjects(verdict), "terms": _terms(verdict)}
    return page.render("signoff.html", (), verdict=verdict.verdict, sections=sections(verdict), **text)
