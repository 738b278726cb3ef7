"""What each card ran in each run and what did not pass, so that the page can tell the history of any case.

Most runs repeat the same cases with the same findings, so each set of cases and each finding is kept once.
"""

from collections.abc import Iterable, Mapping
from typing import TypeVar

from reports.matrix import Finding, Ledger, Visit
from reports.outline import Card, CardOutline, Reason, RowKey
from reports.record import Case
from reports.text import line

K = TypeVar("K")


class Recorder:
    def __init__(self) -> None:
        self.rows: dict[str, RowKey] = {}  #: Of each case, as the newest run has it.
        self.known: set[str] = set()  #: The keys of `rows`, which compare faster as a set.
        # Each of these gives the index in the ledger.
        self.cards: dict[tuple[str, Card], int] = {}
        self.sets: dict[frozenset[str], int] = {}
        self.findings: dict[tuple[Reason, int], int] = {}
        self.names: list[str] = []  #: A card keeps its history, and its newest name, if its index changes.

    def knows(self, ids: frozenset[str]) -> bool:
        return ids <= self.known

    def learn(self, cases: list[Case]) -> None:
        for case in cases:
            self.rows.setdefault(case.id, (case.area, case.op, case.dtype))
        self.known.update(self.rows)

    def visit(self, outline: CardOutline) -> Visit:
        card = _number(self.cards, (outline.product.backend, outline.card))
        if card == len(self.names):
            self.names.append(outline.name)
        findings = [_number(self.findings, (reason, self.set_of(ids))) for reason, ids in outline.findings.items()]
        ran = outline.listed - outline.silent if outline.silent else outline.listed
        return Visit(card, self.set_of(ran), self.set_of(outline.catalogue), findings)

    def set_of(self, ids: Iterable[str]) -> int:
        return _number(self.sets, frozenset(ids))

    def ledger(self, rows: list[RowKey]) -> Ledger:
        places = {row: index for index, row in enumerate(rows)}
        cases = sorted((places[row], name) for name, row in self.rows.items() if row in places)
        numbers = {name: number for number, (_, name) in enumerate(cases)}
        findings = [
            Finding(status, line(cause, 600), diagnosis, ids) for (status, cause, diagnosis), ids in self.findings
        ]
        return Ledger(cases, self.names, [_spans(ids, numbers) for ids in self.sets], findings)


def _number(numbers: dict[K, int], key: K) -> int:
    return numbers.setdefault(key, len(numbers))


def _spans(ids: frozenset[str], numbers: Mapping[str, int]) -> list[tuple[int, int]]:
    """The numbers of these cases, as half-open ranges."""
    spans: list[tuple[int, int]] = []
    for number in sorted(numbers[name] for name in ids if name in numbers):
        if spans and spans[-1][1] == number:
            spans[-1] = spans[-1][0], number + 1
        else:
            spans.append((number, number + 1))
    return spans
