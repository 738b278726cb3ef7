"""What happened to each case between the two runs."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from reports import explain
from reports.record import FAILURES, Case, Run, Status
from reports.signoff import evidence, speed
from reports.signoff.policy import Options

Kind = Literal[
    "failure", "intermittent", "worse", "sibling", "unjudged", "slower", "fixed", "grew", "changed", "new", "dropped"
]
REJECTING: frozenset[Kind] = frozenset({"failure", "intermittent", "worse", "sibling"})

#: Higher is better. Any failure is 0, and a status that says nothing of the device has no grade.
GRADES: dict[Status, int] = {"passed": 3, "degraded": 2, "unsupported": 1, **dict.fromkeys(FAILURES, 0)}


class Change(Struct, omit_defaults=True):
    kind: Kind
    id: str
    backend: str
    device: str
    before: Status | None
    after: Status | None
    detail: str = ""
    repeat: str = ""
    waiver: int | None = None  #: The number of the entry that excuses it.

    @property
    def lower(self) -> bool:
        return self.before is not None and self.after is not None and GRADES[self.after] < GRADES[self.before]


class Comparison:
    def __init__(self, baseline: Run, candidate: Run, options: Options) -> None:
        self.baseline, self.candidate, self.options = baseline, candidate, options
        self.pairs = evidence.counterparts(baseline, candidate)
        self.short = {new for new, old in self.pairs.items() if evidence.fewer_cards(baseline, candidate, old, new)}
        self.known = set(baseline.catalogue)
        self.old, self.new = _index(baseline), _index(candidate)
        #: By backend: cases that both runs measured on the same inputs, and those of them that both timed.
        self.compared: dict[str, int] = defaultdict(int)
        self.timed: dict[tuple[str, str], list[tuple[Case, Case]]] = defaultdict(list)
        self.noise: list[float] = []
        found = (self.judge(case, model) for rows in self.new.values() for case, model in rows)
        self.changes = [*filter(None, found), *self.slower(), *self.dropped()]

    def earlier(self, case: Case, model: str) -> tuple[Case | None, bool]:
        """The baseline's result on the same card, or else its best; and whether the card is the same model."""
        rows = self.old.get((self.pairs.get(case.backend, ""), case.id))
        if not rows:
            return None, False
        old, its = max(rows, key=lambda row: (row[1] == model, row[0].device == case.device, GRADES[row[0].status]))
        return old, its == model

    def judge(self, case: Case, model: str) -> Change | None:
        old, same_model = self.earlier(case, model)
        grade = GRADES[case.status]
        altered = old is not None and _altered(old, case)
        if old and not altered:
            self.compared[case.backend] += 1
            if same_model and speed.usable(old.timings) and speed.usable(case.timings):
                self.timed[case.backend, case.device].append((old, case))
        better = [c for c, its in self.new[case.backend, case.id] if its == model and GRADES[c.status] > grade]
        detail = explain.cause(case) if case.status != "passed" else ""
        if better:
            detail += f" (unlike {', '.join(explain.card(each.backend, each.device) for each in better)})"
        kind: Kind
        if case.flaky:
            kind = "intermittent"
        elif case.status in FAILURES:
            kind = "failure"
        elif doubt := self.doubt(old, case):
            kind, detail = ("sibling", detail) if better else ("unjudged", f"{doubt}: {detail}")
        elif old and not altered and grade < GRADES[old.status]:
            kind = "worse"
        elif better:
            kind = "sibling"
        elif old is None or altered:
            kind = "changed" if old else "new"
        elif grade > GRADES[old.status]:
            kind = "fixed"
        elif old.ratio is not None and case.ratio and case.ratio >= 2 * old.ratio:
            kind, detail = "grew", f"error / bound {explain.times(old.ratio)} to {explain.times(case.ratio)}"
        else:
            return None
        before = old.status if old else None
        return Change(kind, case.id, case.backend, case.device, before, case.status, detail, case.repeat)

    def doubt(self, old: Case | None, case: Case) -> str:
        """Why the way the runs were made leaves it open whether the case got worse. A suite update is no reason."""
        if old is None:
            skipped = case.status != "passed" and (case.id in self.known or not self.known)
            return "the baseline did not run it" if skipped and case.backend in self.pairs else ""
        declined = case.status == "unsupported" and GRADES[case.status] < GRADES[old.status]
        return "the candidate used fewer cards" if declined and case.backend in self.short else ""

    def slower(self) -> Iterator[Change]:
        for pairs in self.timed.values():
            paces = speed.compare([(old.timings, new.timings) for old, new in pairs])
            self.noise += [pace.noise for pace in paces]
            for (old, new), pace in zip(pairs, paces, strict=True):
                if pace.slower(self.options.slowdown):
                    yield Change(
                        "slower", new.id, new.backend, new.device, old.status, new.status, str(pace), new.repeat
                    )

    def dropped(self) -> Iterator[Change]:
        """Cases that only the baseline has. Missing required ones are gaps instead."""
        required = set(self.candidate.catalogue)
        renamed = {old: new for new, old in self.pairs.items()}
        for (backend, name), rows in self.old.items():
            if backend in renamed and name not in required and (renamed[backend], name) not in self.new:
                detail = "no longer in the suite" if name in self.known else "not part of a default run"
                yield from (Change("dropped", name, backend, old.device, old.status, None, detail) for old, _ in rows)


def _altered(old: Case, new: Case) -> bool:
    if new.status == "unsupported" != old.status:  # Cards decline shapes and dtypes, and those are in the id.
        return False
    return bool(old.fingerprint and new.fingerprint) and old.fingerprint != new.fingerprint


def _index(run: Run) -> dict[tuple[str, str], list[tuple[Case, str]]]:
    """By backend and case id: each card's result and model."""
    models = {(name, card.device): card.name for name, info in run.stack.backends.items() for card in info.cards}
    rows: dict[tuple[str, str], list[tuple[Case, str]]] = {}
    for case in run.cases:
        if case.status in GRADES:
            rows.setdefault((case.backend, case.id), []).append((case, models.get((case.backend, case.device), "")))
    return rows
