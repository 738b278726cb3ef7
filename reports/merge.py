"""Any number of runs merged into op and dtype against card and stack.

A cell holds the latest result of each case on each card, known by its host and id, so a narrow or killed run cannot
hide an earlier failure, nor can a healthy card hide a sick one. Every run is read in outline. Those that still have
something to put into a cell are then read in full, newest first and one at a time.

A mix of `passed` and `unsupported` shows as passed, with both counts. A column that lacks some default cases says how
many it has.
"""

from collections.abc import Hashable, Iterable
from datetime import datetime
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple, TypeVar, cast

from msgspec import json

from reports import bulk, models, store
from reports.abstract import read_outline
from reports.details import DETAILS
from reports.draft import EDGES, Draft
from reports.history import Recorder
from reports.matrix import Answer, Column, Matrix, Night, Row, Source, Visit
from reports.outcome import gaps
from reports.outline import SILENT, Card, CardOutline, Outline, Product, RowKey, RowResults, outline_of
from reports.record import AREAS, FAILURES, FORMAT, Run, Stack, by_device, split_mode, stood_for

#: Bytes of records from which other processes repay their start.
PARALLEL_FROM = 200 << 20

#: A backend and its versions.
StackKey = tuple[str, tuple[tuple[str, str], ...]]

H = TypeVar("H", bound=Hashable)


@bulk.uncollected()
def merge(directories: Iterable[Path], *, parallel: bool = False) -> Matrix:
    """The matrix of the runs in these directories. A run named twice counts once.

    `parallel` allows other processes. They import the main script again, and mask only the environment's secrets.
    """
    paths = list(directories)
    is_large = sum(map(store.size, paths)) >= PARALLEL_FROM
    shared = _Shared()
    found = {}
    with bulk.mapped(read_outline, paths, parallel=parallel and is_large) as outlines:
        for path, outline in zip(paths, outlines, strict=True):
            found[outline.run.id, outline.run.stack.host] = shared.within(outline), path
    newest_first = sorted(found.values(), key=lambda pair: _age(pair[0].run), reverse=True)
    stacks = [outline.run.stack for outline, _ in newest_first]
    columns = {_stack_key(stack, backend) for stack in stacks for backend in stack.backends}
    merger = _Merger(len(columns), shared)
    for outline, path in newest_first:
        if merger.needs_in_full(outline):
            merger.add(store.load(path))
        else:
            merger.add_outline(outline)
    return merger.finish()


@bulk.uncollected()
def build(newest_first: Iterable[Run], columns: int = 1) -> Matrix:
    merger = _Merger(columns, _Shared())
    for run in newest_first:
        merger.add(run)
    return merger.finish()


def _age(run: Run) -> tuple[datetime, str]:
    return store.moment(run.started), run.id


def _stack_key(stack: Stack, backend: str) -> StackKey:
    versions = stack.backends[backend].versions if backend in stack.backends else {}
    return backend, tuple(sorted(versions.items()))


class _Shared:
    """One copy of each value that nearly every run repeats."""

    def __init__(self) -> None:
        self.values: dict[Hashable, Hashable] = {}

    def __call__(self, value: H) -> H:
        return cast(H, self.values.setdefault(value, value))

    def within(self, outline: Outline) -> Outline:
        for card in outline.cards:
            card.catalogue, card.listed, card.silent = self(card.catalogue), self(card.listed), self(card.silent)
            card.findings = {self(reason): self(ids) for reason, ids in card.findings.items()}
        for product, rows in outline.rows.items():
            outline.rows[product] = {self(row): self(result) for row, result in rows.items()}
        return outline


class _Night(NamedTuple):
    """A `Night` before the order of the rows and columns is known."""

    run: int
    draft: Draft
    rows: RowResults
    visits: list[Visit]


class _Merger:
    def __init__(self, columns: int, shared: _Shared) -> None:
        self.keep = DETAILS // max(columns, 1)
        self.shared = shared
        self.runs: list[Source] = []
        self.drafts: dict[tuple[Product, StackKey], Draft] = {}
        self.histories: dict[Product, list[_Night]] = {}
        self.recorder = Recorder()
        self.met: set[tuple[Product, Card]] = set()  #: The cards whose newest stack is known.

    def needs_in_full(self, outline: Outline) -> bool:
        """Whether a run has a card, a catalogue, a result or a case that no newer run has."""
        for card in outline.cards:
            draft = self.drafts.get((card.product, _stack_key(outline.run.stack, card.product.backend)))
            if draft is None or card.card not in draft.seen:
                return True
            if card.catalogue and not draft.catalogue:
                return True
            if draft.lacks(card) or not self.recorder.knows(card.listed):
                return True
        return False

    def add_outline(self, outline: Outline) -> None:
        """Enter a run into the histories, and its answers into the columns."""
        run, index = outline.run, len(self.runs)
        started = store.moment(run.started).strftime("%Y-%m-%dT%H:%M:%SZ")
        stack, settings = run.stack, run.settings
        self.runs.append(Source(run.id, started, stack.host, stack.revision, settings.depth, settings.seed))
        for card in outline.cards:
            draft = self.draft(run, card.product)
            history = self.histories[card.product]
            if not history or history[-1].run != index:
                history.append(_Night(index, draft, outline.rows[card.product], []))
            history[-1].visits.append(self.recorder.visit(card))
            for answer in outline.answers:
                if answer.backend == card.product.backend:
                    draft.hear(card.card, Answer(answer, index))

    def add(self, run: Run) -> None:
        """Enter a run into the histories, and what no newer run has into the cells."""
        index = len(self.runs)
        outline = self.shared.within(outline_of(run))
        self.add_outline(outline)
        cases_of = by_device(run.cases)
        run_gaps = gaps(run)
        blockers = models.other_blockers(run.blockers, outline.answers)
        for card in outline.cards:
            cases = cases_of.get((card.product.backend, card.device), [])
            if not self.recorder.knows(card.listed):
                self.recorder.learn(cases)
            draft = self.draft(run, card.product)
            if not draft.catalogue:
                draft.catalogue, draft.unserved = card.catalogue, stood_for(cases, card.catalogue)
            is_newest = card.card not in draft.seen
            if is_newest:
                self.meet(draft, card, run_gaps)
            standing = draft.take(card, cases, index)
            draft.seen[card.card] = self.shared(draft.seen[card.card].union([case.id for case in standing]))
            # A later run without `--model` does not unblock the model: only one that repeats its cases does.
            of_the_model = [case for case in standing if case.area == "model" and case.id not in card.catalogue]
            if is_newest or any(case.status != "passed" for case in of_the_model):
                draft.column.blockers = _joined(draft.column.blockers, blockers)

    def meet(self, draft: Draft, card: CardOutline, run_gaps: list[str]) -> None:
        """At a card's newest run on a stack."""
        draft.seen[card.card] = frozenset()
        draft.column.gaps = _joined(draft.column.gaps, run_gaps)
        if (card.product, card.card) not in self.met:
            self.met.add((card.product, card.card))
            draft.column.superseded = False

    def draft(self, run: Run, product: Product) -> Draft:
        key = product, _stack_key(run.stack, product.backend)
        if key not in self.drafts:
            self.histories.setdefault(product, [])
            info = run.stack.backends.get(product.backend)
            column = Column(
                backend=product.backend,
                card=product.model,
                versions=info.versions if info else {},
                simulated=product.simulated,
                history=list(self.histories).index(product),
                superseded=True,
                date=self.runs[-1].started[:10],
                answers=run.answers,
                key=sha256(json.encode(key)).hexdigest()[:10],
            )
            self.drafts[key] = Draft(column, len(self.drafts), self.runs, self.keep)
        return self.drafts[key]

    def finish(self) -> Matrix:
        drafts = list(self.drafts.values())
        for draft in drafts:
            draft.close()
        rows = sorted({row for draft in drafts for row in draft.cells}, key=_row_place)
        asked = sorted({model for draft in drafts for model in draft.answers})
        for row in rows:
            self.share_details(row)
        for draft in drafts:
            column = draft.column
            column.cells = [draft.cells.get(row) for row in rows]
            column.models = [draft.answer(model) for model in asked]
            column.results = {status: self.recorder.set_of(ids) for status, ids in draft.results.items()}
            column.outside = self.outside(draft, rows)
            column.unrepeated = _unrepeated(draft, drafts[: draft.index])
        drafts.sort(key=lambda draft: _column_place(draft.column))
        places = {draft: place for place, draft in enumerate(drafts)}

        def placed(night: _Night) -> Night:
            return Night(night.run, places[night.draft], [night.rows.get(row) for row in rows], night.visits)

        return Matrix(
            format=FORMAT,
            edges=EDGES,
            runs=self.runs,
            rows=[Row(*row) for row in rows],
            columns=[draft.column for draft in drafts],
            histories=[list(map(placed, history)) for history in self.histories.values()],
            models=asked,
            ledger=self.recorder.ledger(rows),
        )

    def share_details(self, row: RowKey) -> None:
        """Neither passes nor earlier stacks take any room from what does not pass today."""
        drafts = [draft for draft in self.drafts.values() if row in draft.cells]
        troubled = [draft for draft in drafts if draft.details[row].others and not draft.column.superseded]
        for draft in drafts:
            room = DETAILS // len(troubled) if draft in troubled else self.keep
            draft.cells[row].cases = draft.details[row].entries(passes=self.keep, others=room or 1)

    def outside(self, draft: Draft, rows: list[RowKey]) -> list[int]:
        """The rows of which a column's mode runs no case."""
        if split_mode(draft.column.backend)[1] == "eager" or not draft.catalogue:
            return []
        known = self.recorder.rows
        inside = {known[name] for name in draft.catalogue if name in known} | draft.cells.keys()
        # A case that no run has could be in any row of its area.
        unsure_areas = {name.partition("/")[0] for name in draft.catalogue if name not in known}
        return [index for index, row in enumerate(rows) if row not in inside and row[0] not in unsure_areas]


def _unrepeated(draft: Draft, newer_drafts: list[Draft]) -> int:
    """A narrow run on a new stack supersedes the old one, and must not put its failures out of sight."""
    failed = {name for status, ids in draft.results.items() if status in FAILURES for name in ids}
    if not failed or not draft.column.superseded:
        return 0
    for newer in newer_drafts:
        if newer.column.history != draft.column.history:
            continue
        for status, ids in newer.results.items():
            if status not in SILENT:
                failed -= ids
        if newer.catalogue:
            failed -= draft.catalogue - newer.catalogue
    return len(failed)


def _row_place(row: RowKey) -> tuple[int, RowKey]:
    area = row[0]
    return AREAS.index(area) if area in AREAS else len(AREAS), row


def _column_place(column: Column) -> tuple[bool, bool, bool, str]:
    return column.superseded, column.absent, column.simulated, column.title


def _joined(first: list[str], second: list[str]) -> list[str]:
    return list(dict.fromkeys(first + second))
