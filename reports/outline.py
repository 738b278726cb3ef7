"""A run in outline: what each card ran, what did not pass, and each row's status and largest error.

That is all that the matrix shows of a run whose every result a newer run has replaced, as is so for most of many runs.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

from msgspec import Struct, structs

from reports import explain, models
from reports.record import Brief, ModelAnswer, Run, Status, by_device

#: These say nothing of the device, so they neither break a case nor mend it.
SILENT = ("not-run", "skipped")

#: Area, op and dtype.
RowKey = tuple[str, str, str]
#: Each row's status and largest error.
RowResults = dict[RowKey, tuple[Status, float | None]]
#: Status, cause and diagnosis id.
Reason = tuple[Status, str, str]

B = TypeVar("B", bound=Brief)


class Product(NamedTuple):
    """What has one history across its stacks."""

    backend: str
    model: str
    simulated: bool


class Card(NamedTuple):
    """What a card is known by from run to run."""

    host: str
    id: str


class CardOutline(Struct):
    product: Product
    card: Card
    device: str
    catalogue: frozenset[str]
    listed: frozenset[str]  #: The ids of its cases.
    silent: frozenset[str]  #: Those of them with a `SILENT` status.
    findings: dict[Reason, frozenset[str]]  #: The others that did not pass.

    @property
    def name(self) -> str:
        name = f"{self.card.host} {explain.card(self.product.backend, self.device)}".strip()
        return name if self.card.id == self.device else f"{name} (id {self.card.id})"


class Outline(Struct):
    run: Run  #: Without its cases, catalogues and models.
    answers: list[ModelAnswer]  #: Without their cases.
    cards: list[CardOutline]
    rows: dict[Product, RowResults]


def outline_of(run: Run) -> Outline:
    """Of each case it reads only the fields of `Brief`."""
    cards = []
    by_product: dict[Product, list[Brief]] = defaultdict(list)
    ids, catalogues = _LastSet(), _LastSet()
    for (backend, device), cases in (by_device(run.cases) or _idle_cards(run)).items():
        product = _product(run, backend, device, cases)
        card = Card(run.stack.host, explain.card_ids(run.stack, backend).get(device, device))
        catalogue = catalogues.of(run.catalogue_of(backend))
        listed = ids.of([case.id for case in cases])
        cards.append(CardOutline(product, card, device, catalogue, listed, *_not_passed(cases)))
        by_product[product] += cases
    return Outline(
        run=structs.replace(run, cases=[], catalogue=[], mode_catalogues={}, models=[]),
        answers=[structs.replace(answer, cases=[]) for answer in models.answers(run)],
        cards=cards,
        rows={product: _row_results(cases) for product, cases in by_product.items()},
    )


def by_row(cases: Iterable[B]) -> dict[RowKey, list[B]]:
    rows = defaultdict(list)
    for case in cases:
        rows[case.area, case.op, case.dtype].append(case)
    return rows


class _LastSet:
    """Most cards have the ids of the card before, and comparing them is cheaper than hashing them."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.as_set: frozenset[str] = frozenset()

    def of(self, names: list[str]) -> frozenset[str]:
        if names != self.names:
            self.names, self.as_set = names, frozenset(names)
        return self.as_set


def _idle_cards(run: Run) -> dict[tuple[str, str], Sequence[Brief]]:
    """A run that ended before it had any case still leaves its gaps on its cards' columns."""
    return {(name, info.cards[0].device if info.cards else ""): [] for name, info in run.stack.backends.items()}


def _product(run: Run, backend: str, device: str, cases: Sequence[Brief]) -> Product:
    info = run.stack.backends.get(backend)
    simulated = bool(info and info.simulated) or any(case.simulated for case in cases)
    return Product(backend, explain.model(run.stack, backend, device), simulated)


def _not_passed(cases: Sequence[Brief]) -> tuple[frozenset[str], dict[Reason, frozenset[str]]]:
    silent = []
    findings = defaultdict(list)
    for case in [case for case in cases if case.status != "passed"]:
        if case.status in SILENT:
            silent.append(case.id)
        else:
            diagnosis = case.diagnosis.id if case.diagnosis else ""
            findings[case.status, explain.cause(case), diagnosis].append(case.id)
    return frozenset(silent), {reason: frozenset(ids) for reason, ids in findings.items()}


def _row_results(cases: list[Brief]) -> RowResults:
    results = {}
    for row, group in by_row(cases).items():
        ratios = [case.ratio for case in group if case.ratio is not None]
        results[row] = explain.worst({case.status for case in group}), max(ratios, default=None)
    return results
