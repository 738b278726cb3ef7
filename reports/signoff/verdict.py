"""The verdict: a pure function of two runs, the waivers, the scope and the options.

The rule: every result of the baseline is matched by one that is no worse, or is excused by a waiver or the scope.
Whatever cannot be compared is incomplete. `compare` says what is worse, and `evidence` what is missing.
"""

from collections import Counter, defaultdict
from statistics import median
from typing import Literal, get_args

from msgspec import Struct, structs

from reports import explain, released, store
from reports.outcome import Exit
from reports.record import FORMAT, BackendInfo, CardInfo, Case, Reach, Run, split_mode
from reports.signoff import evidence
from reports.signoff.compare import Change, Comparison, Rejecting
from reports.signoff.policy import Options, Scope, Waiver
from reports.text import plural

#: Rises whenever the same inputs would give other bytes in a verdict or its pages. Release 0.1.0 wrote none, and is 1.
RULES = 3
REJECTING = frozenset(get_args(Rejecting))

Word = Literal["approved", "rejected", "incomplete"]


class Side(Struct):
    """What one run was made on, and what came of it."""

    id: str
    started: str
    stack: dict[str, str]
    results: dict[str, str] = {}  #: For each backend, its statuses and the ops that passed by each origin.


class WaiverUse(Struct):
    waiver: Waiver
    excused: int = 0  #: Results.
    why_not: str = ""  #: Why it excused none.


class Verdict(Struct, kw_only=True):
    format: int
    rules: int = 1
    verdict: Word
    options: Options
    scope: Scope | None
    baseline: Side
    candidate: Side
    subjects: list[str] = []  #: What was judged: for each backend in the scope, its cards, stack and statuses.
    compared: int  #: Results that both runs have.
    timed: int  #: Those of them whose speed was compared.
    noise: int  #: Their median noise, in percent.
    gaps: list[str]
    notes: list[str]
    changes: list[Change]
    waivers: list[WaiverUse]

    def exit_status(self) -> Exit:
        return {"approved": Exit.OK, "rejected": Exit.FAILED, "incomplete": Exit.INCOMPLETE}[self.verdict]


def rejects(change: Change, options: Options) -> bool:
    blocking = change.kind in REJECTING or (change.kind == "slower" and options.block_slowdowns)
    return blocking and change.waiver is None


def conclude(changes: list[Change], gaps: list[str], options: Options) -> Word:
    if any(rejects(change, options) for change in changes):
        return "rejected"
    return "incomplete" if gaps else "approved"


def decide(baseline: Run, candidate: Run, waivers: list[Waiver], scope: Scope | None, options: Options) -> Verdict:
    reaches = {case.id: case.reach for case in candidate.cases}
    baseline, candidate = _regraded(baseline, reaches), _regraded(candidate, reaches)
    comparison = Comparison(baseline, candidate, options)
    changes = comparison.changes
    uses = _waive(changes, waivers, candidate, options)
    required = scope or Scope()
    gaps = evidence.gaps(comparison, required) + _doubts(comparison, required, options)
    before, after = _side(baseline), _side(candidate)
    notes = [f"the candidate's own run is blocked: {blocker}" for blocker in candidate.blockers]
    if before.stack == after.stack and any(change.kind == "fixed" for change in changes):
        notes.append("cases improved although the recorded stack is the same: the fault may come back")
    if baseline.finished is None:
        notes.append("the baseline had not finished")
    return Verdict(
        format=FORMAT,
        rules=RULES,
        verdict=conclude(changes, gaps, options),
        options=options,
        scope=scope,
        baseline=before,
        candidate=after,
        subjects=_subjects(evidence.required_part(candidate, required)),
        compared=comparison.compared,
        timed=len(comparison.noise),
        noise=round(100 * (median(comparison.noise or [1]) - 1)),
        gaps=gaps,
        notes=notes,
        changes=changes,
        waivers=uses,
    )


def _regraded(run: Run, reaches: dict[str, Reach]) -> Run:
    cases = [released.regraded(case, reaches.get(case.id, "")) for case in run.cases]
    return structs.replace(run, cases=cases)


def _doubts(comparison: Comparison, scope: Scope, options: Options) -> list[str]:
    """The gaps that results leave although both runs have them."""
    found = []
    unwaived = Counter(change.kind for change in comparison.changes if change.waiver is None)
    if unwaived["unjudged"]:
        found.append(f"{plural(unwaived['unjudged'], 'result')} may have got worse, and these two runs cannot tell")
    if not options.block_slowdowns:
        return found
    if unwaived["untimed"]:
        results = plural(unwaived["untimed"], "result")
        found.append(f"slowdowns are to block, but the speed of {results} could not be compared")
    for backend in sorted(comparison.pairs):
        # Compiled code has no timing cases.
        if scope.has_backend(backend) and split_mode(backend)[1] != "compiled" and not comparison.timed[backend]:
            found.append(f"{backend}: slowdowns are to block, but the runs have no usable timings on one card model")
    return found


def _waive(changes: list[Change], waivers: list[Waiver], candidate: Run, options: Options) -> list[WaiverUse]:
    """Mark each change with the first waiver that excuses it."""
    versions = {name: info.versions for name, info in candidate.stack.backends.items()}
    # A clock that runs behind must not revive a waiver.
    today = max(options.date, store.moment(candidate.started).date())
    # By all that a waiver looks at, so that it is tried once for any number of cards.
    adverse: dict[tuple[str, str, Reach], dict[str, list[Change]]] = defaultdict(lambda: defaultdict(list))
    for change in changes:
        if change.waive_as:
            adverse[change.backend, change.waive_as, change.reach][change.id].append(change)
    uses = []
    for number, waiver in enumerate(waivers, 1):
        use = WaiverUse(waiver, why_not="no case needs it")
        if waiver.expires < today:
            use.why_not = f"expired on {waiver.expires}"
        for (backend, status, reach), by_id in adverse.items():
            named = [change for name, group in by_id.items() if waiver.names(name, backend) for change in group]
            stack = {"torch": candidate.stack.torch} | versions.get(backend, {})
            if named and (obstacle := waiver.obstacle(status, reach, stack, today)):
                use.why_not = obstacle
                continue
            for change in named:
                if change.waiver is None:
                    change.waiver = number
                    use.excused += 1
        if use.excused:
            use.why_not = ""
        uses.append(use)
    _waive_in_other_modes(changes, uses)
    return uses


def _waive_in_other_modes(changes: list[Change], uses: list[WaiverUse]) -> None:
    """What is excused in an eager call is the same fault in a graph. One that shows only there is not."""
    excused = {(change.backend, change.device, change.id, change.waive_as): change.waiver for change in changes}
    for change in changes:
        eager_twin = split_mode(change.backend)[0], change.device, change.id, change.waive_as
        if change.waiver is None and (twin_number := excused.get(eager_twin)):
            change.waiver = twin_number
            uses[twin_number - 1].excused += 1


def _side(run: Run) -> Side:
    stack = {}
    for name, info in run.stack.backends.items():
        stack[f"{name} cards"] = _cards(info, info.cards)
        stack[f"{name} card ids"] = ", ".join(sorted(card.id for card in info.cards))
        stack[f"{name} adapter revision"] = str(info.revision)
        stack |= {f"{name} {key}": version for key, version in info.versions.items()}
    stack |= {name: getattr(run.stack, name) for name in ("host", "os", "python", "torch", "suite", "revision")}
    stack |= {"depth": run.settings.depth, "seed": str(run.settings.seed), "timeout": f"{run.settings.timeout:g} s"}
    return Side(run.id, run.started, stack, _results(run))


def _cards(info: BackendInfo, cards: list[CardInfo]) -> str:
    models = Counter(card.name for card in cards)
    words = ", ".join(f"{count} x {model}" for model, count in models.items()) or info.state
    return f"{words} (simulated)" if info.simulated else words


def _subjects(run: Run) -> list[str]:
    found = []
    for backend, info in run.stack.backends.items():
        cases = [case for case in run.cases if case.backend == backend and case.status != "skipped"]
        if not cases:
            continue
        devices = {case.device for case in cases}
        used = [card for card in info.cards if card.device in devices]
        cards = _cards(info, used)
        if len(used) < len(info.cards):
            cards += f" (only {', '.join(explain.card(backend, card.device) for card in used)})"
        stack = [cards, f"host {run.stack.host}", *(f"{key} {version}" for key, version in info.versions.items())]
        found.append(f"{backend} on {', '.join(stack)}: {explain.tally(Counter(case.status for case in cases))}")
    return found


def _results(run: Run) -> dict[str, str]:
    by_backend: dict[str, list[Case]] = defaultdict(list)
    for case in run.cases:
        by_backend[case.backend].append(case)
    found = {}
    for backend, cases in by_backend.items():
        found[backend] = explain.results(cases)
        passing = {(case.origin, case.op or case.area) for case in cases if case.status == "passed"}
        for origin in explain.ORIGINS:
            if ops := sorted(op for its, op in passing if its == origin):
                found[f"{backend}, {origin}"] = ", ".join(ops)
    return found
