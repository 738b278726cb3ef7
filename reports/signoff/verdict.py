"""The verdict: a pure function of two runs, the waivers, the scope and the options."""

from collections import Counter
from statistics import median
from typing import Literal

from msgspec import Struct

from reports import store
from reports.outcome import Exit
from reports.record import FORMAT, Run
from reports.signoff import evidence
from reports.signoff.compare import REJECTING, Change, Comparison
from reports.signoff.policy import SLOWER, Options, Scope, Waiver
from reports.text import plural


class Side(Struct):
    """What one run was made on."""

    id: str
    started: str
    stack: dict[str, str]


class WaiverUse(Struct):
    waiver: Waiver
    excused: int = 0  #: Results.
    why_not: str = ""  #: Why it excused none.


class Verdict(Struct):
    format: int
    verdict: Literal["approved", "rejected", "incomplete"]
    options: Options
    scope: Scope | None
    baseline: Side
    candidate: Side
    compared: int  #: Results that both runs have for the same inputs.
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


def decide(baseline: Run, candidate: Run, waivers: list[Waiver], scope: Scope | None, options: Options) -> Verdict:
    comparison = Comparison(baseline, candidate, options)
    changes = comparison.changes
    uses = _waive(changes, waivers, candidate, options)
    gaps = evidence.gaps(baseline, candidate, scope or Scope())
    if unjudged := sum(change.kind == "unjudged" and change.waiver is None for change in changes):
        gaps.append(f"{plural(unjudged, 'result')} may have got worse, and these two runs cannot tell")
    lower = [change for change in changes if change.kind == "changed" and change.lower]
    for backend in sorted(filter((scope or Scope()).has_backend, comparison.pairs)):
        if not comparison.compared[backend] and any(change.backend == backend for change in lower):
            gaps.append(f"{backend}: some statuses are lower, and the runs have no case with the same inputs")
        if options.block_slowdowns and all(name != backend for name, _ in comparison.timed):
            gaps.append(f"{backend}: slowdowns are to block, but the runs have no timings on the same card model")
    rejected = any(rejects(change, options) for change in changes)
    before, after = _side(baseline), _side(candidate)
    notes = []
    if store.moment(candidate.started) < store.moment(baseline.started):
        notes.append("the candidate is older than the baseline: check that the two are not swapped")
    if before.stack == after.stack and any(change.kind == "fixed" for change in changes):
        notes.append("cases improved although the recorded stack is the same: the fault may come back")
    if lower:
        notes.append(f"lower status with other inputs or another bound: {plural(len(lower), 'result')}, listed below")
    if baseline.finished is None:
        notes.append("the baseline was cut short")
    return Verdict(
        format=FORMAT,
        verdict="rejected" if rejected else "incomplete" if gaps else "approved",
        options=options,
        scope=scope,
        baseline=before,
        candidate=after,
        compared=sum(comparison.compared.values()),
        timed=len(comparison.noise),
        noise=round(100 * (median(comparison.noise or [1]) - 1)),
        gaps=gaps,
        notes=notes,
        changes=changes,
        waivers=uses,
    )


def _waive(changes: list[Change], waivers: list[Waiver], candidate: Run, options: Options) -> list[WaiverUse]:
    """Mark each change with the first waiver that excuses it."""
    drivers = {name: info.versions.get("driver", "") for name, info in candidate.stack.backends.items()}
    # A clock that runs behind must not revive a waiver.
    today = max(options.date, store.moment(candidate.started).date())
    adverse: dict[tuple[str, str], dict[str, list[Change]]] = {}
    for change in changes:
        if change.kind in REJECTING or change.kind in ("slower", "unjudged"):
            status = SLOWER if change.kind == "slower" else str(change.after)
            adverse.setdefault((change.backend, status), {}).setdefault(change.id, []).append(change)
    uses = []
    for number, waiver in enumerate(waivers, 1):
        use = WaiverUse(waiver, why_not=f"expired on {waiver.expires}" if waiver.expires < today else "")
        for (backend, status), by_id in adverse.items():
            named = [change for name, group in by_id.items() if waiver.names(name, backend) for change in group]
            if named and (obstacle := waiver.obstacle(status, drivers.get(backend, ""), today)):
                use.why_not = obstacle
                continue
            for change in named:
                if change.waiver is None:
                    change.waiver, use.excused = number, use.excused + 1
        use.why_not = "" if use.excused else use.why_not or "no case needs it"
        uses.append(use)
    return uses


def _side(run: Run) -> Side:
    stack = {}
    for name, info in run.stack.backends.items():
        cards = ", ".join(f"{count} x {model}" for model, count in Counter(card.name for card in info.cards).items())
        stack[f"{name} cards"] = (cards or info.state) + " (simulated)" * info.simulated
        stack |= {f"{name} {key}": version for key, version in info.versions.items()}
    stack |= {name: getattr(run.stack, name) for name in ("host", "os", "python", "torch", "suite", "revision")}
    stack |= {"depth": run.settings.depth, "seed": str(run.settings.seed), "timeout": f"{run.settings.timeout:g} s"}
    return Side(run.id, run.started, stack)
