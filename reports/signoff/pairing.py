"""Which backend, card and row of the baseline stands against which of the candidate."""

from typing import NamedTuple

from reports import explain
from reports.record import FAILURES, Case, Run, Status

#: Higher is better. Any failure is 0, and a status that says nothing of the device has no grade.
GRADES: dict[Status, int] = {"passed": 3, "degraded": 2, "unsupported": 1, **dict.fromkeys(FAILURES, 0)}


class Card(NamedTuple):
    model: str
    id: str


class Results:
    """The rows of one run that say something of a device."""

    def __init__(self, run: Run) -> None:
        self.run = run
        #: By backend, case id and card index.
        self.rows: dict[str, dict[str, dict[str, Case]]] = {}
        for case in run.cases:
            if case.status in GRADES:
                self.rows.setdefault(case.backend, {}).setdefault(case.id, {})[case.device] = case
        #: By backend and index: every card that the run saw, selected or not.
        self.cards: dict[str, dict[str, Card]] = {}
        listed = [(backend, card.device) for backend, info in run.stack.backends.items() for card in info.cards]
        for backend, device in dict.fromkeys(listed + [(case.backend, case.device) for case in run.cases]):
            card_id = explain.card_ids(run.stack, backend).get(device, device)
            self.cards.setdefault(backend, {})[device] = Card(explain.model(run.stack, backend, device), card_id)

    def models(self, backend: str) -> set[str]:
        return {card.model for card in self.cards[backend].values()}

    def devices_used(self, backend: str) -> set[str]:
        return {case.device for case in self.run.cases if case.backend == backend}

    def closest(self, backend: str, name: str, card: Card) -> tuple[Case, Card] | None:
        """The case's result on this very card; or else the best one, on the same model if there is one."""
        rows = self.rows.get(backend, {}).get(name)
        if not rows:
            return None
        cards = self.cards[backend]
        for device, case in rows.items():
            if cards[device] == card:
                return case, card

        def rank(case: Case) -> tuple[bool, int, float]:
            return cards[case.device].model == card.model, GRADES[case.status], -(case.ratio or 0)

        best = max(rows.values(), key=rank)
        return best, cards[best.device]


def counterparts(old: Results, new: Results) -> dict[str, str]:
    """For each backend of the candidate, the baseline's: the same name, or the only other one on the same cards."""
    pairs = {backend: backend for backend in new.rows if backend in old.rows}
    gone, added = old.rows.keys() - new.rows.keys(), new.rows.keys() - old.rows.keys()
    if len(gone) == len(added) == 1:
        before, after = gone.pop(), added.pop()
        if old.models(before) == new.models(after):
            pairs[after] = before
    return pairs
