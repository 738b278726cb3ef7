"""One column of the matrix while it is being filled, from the newest run to the oldest."""

import sys
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

from reports import explain, models
from reports.details import DETAILS, Details
from reports.matrix import Answer, Cell, Column, Model, Source
from reports.outline import Card, CardOutline, RowKey, by_row
from reports.record import Case, Reach, Status

#: The upper edges of the histogram of error over bound; one more bin holds all that lies beyond.
EDGES = [2 ** (step / 2) for step in range(-16, 17)]

K = TypeVar("K")


class _Waiting(NamedTuple):
    """What is shown of a case that was not run, if no older run has a result for it. A killed run's cases share it."""

    row: RowKey
    device: str
    message: str
    reach: Reach
    card_name: str
    run: int


class Draft:
    def __init__(self, column: Column, index: int, runs: list[Source], keep: int) -> None:
        self.column = column
        self.index = index  #: Drafts are numbered as they are met, so a newer stack has a lower number.
        self.runs = runs
        self.keep = keep  #: This column's share of the details of each row.
        self.catalogue: frozenset[str] = frozenset()  #: That of the newest run that has one.
        self.unserved: set[str] = set()  #: The cases of it for which that run had no engine.
        self.seen: dict[Card, frozenset[str]] = {}  #: The cases that have a result.
        self.waiting: dict[Card, dict[str, _Waiting]] = defaultdict(dict)
        self.cells: dict[RowKey, Cell] = defaultdict(Cell)
        self.details: dict[RowKey, Details] = defaultdict(Details)
        self.results: dict[Status, set[str]] = defaultdict(set)
        self.answers: dict[Model, dict[Card, Answer]] = defaultdict(dict)

    def hear(self, card: Card, given: Answer) -> None:
        """A run that gave no answer does not take back an older one."""
        by_card = self.answers[Model(given.answer.model, given.answer.scope)]
        newer = by_card.get(card)
        if newer is None or (newer.answer.verdict == "no-answer" and given.answer.verdict != "no-answer"):
            by_card[card] = given

    def answer(self, model: Model) -> Answer | None:
        return min(self.answers[model].values(), key=lambda given: models.severity(given.answer), default=None)

    def lacks(self, outline: CardOutline) -> frozenset[str]:
        """The card's cases for which no newer run has a result."""
        unseen = outline.listed - self.seen.get(outline.card, frozenset())
        if not unseen:
            return unseen
        # A case that has left the suite can never be run again, so its last result must not stand for ever.
        return unseen - (outline.catalogue - self.catalogue)

    def take(self, outline: CardOutline, cases: list[Case], run: int) -> list[Case]:
        """Enter the results that this column lacks, and give them."""
        lacking = self.lacks(outline)
        waiting = self.waiting[outline.card]
        card_name = outline.name
        alike: dict[_Waiting, _Waiting] = {}
        measured = []
        for case in cases:
            if case.id not in lacking:
                continue
            if case.status != "not-run":
                measured.append(case)
                waiting.pop(case.id, None)
            elif case.id not in waiting:
                left = _Waiting((case.area, case.op, case.dtype), case.device, case.message, case.reach, card_name, run)
                waiting[sys.intern(case.id)] = alike.setdefault(left, left)
        self._enter(measured, card_name, run)
        return measured

    def _enter(self, cases: list[Case], card_name: str, run: int) -> None:
        date = self.runs[run].started[:10]
        for case in cases:
            self.results[case.status].add(case.id)
        for row, group in by_row(cases).items():
            cell = self.cells[row]
            cell.date = min(cell.date or date, date)
            _add(cell.counts, Counter([case.status for case in group]))
            _add(cell.origins, explain.origins(group))
            if ratios := [case.ratio for case in group if case.ratio is not None]:
                cell.ratio = max(cell.ratio or 0, *ratios)
                _add(cell.histogram, Counter([bisect_left(EDGES, ratio) for ratio in ratios]))
            if self.column.superseded:
                # However many columns there are, a cell that did not pass can say why.
                self.details[row].add(group, card_name, run, passes=0, others=self.keep or 1)
            else:
                self.details[row].add(group, card_name, run, passes=self.keep, others=DETAILS)

    def close(self) -> None:
        """After the oldest run: what is still waiting was never run."""
        for waiting in self.waiting.values():
            by_run = defaultdict(list)
            for name, left in waiting.items():
                by_run[left.card_name, left.run].append(self._not_run(name, left))
            for (card_name, run), cases in by_run.items():
                self._enter(cases, card_name, run)
        for cell in self.cells.values():
            cell.status = explain.worst(cell.counts)
        required = self.catalogue - self.unserved
        on_any_card = frozenset().union(*set(self.seen.values()))
        self.column.required = len(required)
        self.column.covered = len(required & on_any_card)

    def _not_run(self, name: str, left: _Waiting) -> Case:
        area, op, dtype = left.row
        backend = self.column.backend
        return Case(name, backend, left.device, area, "not-run", left.message, op=op, dtype=dtype, reach=left.reach)


def _add(total: dict[K, int], counts: Mapping[K, int]) -> None:
    for key, count in counts.items():
        total[key] = total.get(key, 0) + count
