"""The shape of `matrix.json`: models, and op and dtype, against card and stack."""

from collections import Counter

from msgspec import Struct

from reports import explain, models
from reports.outcome import Exit
from reports.record import FAILURES, Case, ModelAnswer, Origin, Status


class Row(Struct, frozen=True):
    area: str
    op: str
    dtype: str


class Source(Struct):
    """One of the merged runs."""

    id: str
    started: str
    host: str
    revision: str
    depth: str
    seed: int


class Entry(Struct):
    case: Case
    run: int  #: Index into `Matrix.runs`.
    count: int = 0  #: Cards that passed this case, or that have this very result for it.
    cards: list[str] = []  #: The first few of them; `case` is the first one's, which has the largest error.


class Cell(Struct):
    status: Status = "not-run"
    date: str = ""  #: Of the oldest result in the cell.
    counts: dict[Status, int] = {}
    ratio: float | None = None  #: The largest error over bound.
    histogram: dict[int, int] = {}  #: Results by index into `Matrix.edges`.
    cases: list[Entry] = []  #: The worst ones.
    origins: dict[Origin, int] = {}  #: The passes, by whose kernel gave them.


class Model(Struct, frozen=True, order=True):
    name: str
    scope: str


class Answer(Struct):
    """The worst of the newest answers of a column's cards. Its list of cases is left out."""

    answer: ModelAnswer
    run: int  #: Index into `Matrix.runs`.


class Column(Struct):
    backend: str
    card: str
    versions: dict[str, str]
    simulated: bool
    history: int  #: Index into `Matrix.histories`.
    superseded: bool  #: Every card that ran this stack has since run another.
    date: str
    required: int = 0  #: Cases in a default run.
    covered: int = 0  #: Those of them that have a result here.
    gaps: list[str] = []  #: Why the newest run on some card is incomplete.
    answers: list[str] = []
    blockers: list[str] = []  #: Why the column does not conform even if no case failed, besides its `models`.
    cells: list[Cell | None] = []  #: By row; null where nothing was selected.
    key: str = ""  #: The same for this card model and stack in every matrix.
    models: list[Answer | None] = []  #: By `Matrix.models`; null where nobody asked.
    outside: list[int] = []  #: The rows of which its mode runs no case.
    unrepeated: int = 0  #: If it is superseded: the cases that failed here, and have run on no later stack.
    results: dict[Status, int] = {}  #: The cases that have each status on some card, as indices into `Ledger.sets`.

    @property
    def title(self) -> str:
        title = f"{self.backend} {self.card}".rstrip()
        return f"{title} (simulated)" if self.simulated else title

    @property
    def stack(self) -> str:
        return ", ".join(f"{name} {version}" for name, version in self.versions.items())

    @property
    def absent(self) -> bool:
        return all(cell.status == "skipped" for cell in self.cells if cell) and any(self.cells)

    @property
    def blocked(self) -> bool:
        return bool(self.blockers) or any(models.stops(given.answer) for given in self.models if given)

    def counts(self) -> Counter[Status]:
        return sum((Counter(cell.counts) for cell in self.cells if cell), Counter())

    def origins(self) -> Counter[Origin]:
        return sum((Counter(cell.origins) for cell in self.cells if cell), Counter())

    def tally(self) -> str:
        return explain.tally(self.counts(), self.origins())


class Finding(Struct):
    """Cases that did not pass, for one reason."""

    status: Status
    cause: str
    diagnosis: str
    cases: int  #: Index into `Ledger.sets`.


class Visit(Struct):
    """One run on one card, as indices into the ledger. A case that ran and is in no finding passed."""

    card: int
    ran: int
    catalogue: int
    findings: list[int]


class Ledger(Struct):
    cases: list[tuple[int, str]]  #: The row and id of every case.
    cards: list[str]
    sets: list[list[tuple[int, int]]]  #: Each is some half-open ranges of `cases`.
    findings: list[Finding]


class Night(Struct):
    run: int
    column: int
    rows: list[tuple[Status, float | None] | None]  #: Each row's status and largest error, in this run alone.
    visits: list[Visit]


class Matrix(Struct):
    format: int
    edges: list[float]
    runs: list[Source]  #: Newest first, as are the nights of a history.
    rows: list[Row]
    columns: list[Column]
    histories: list[list[Night]]  #: One per backend and card model, across its stacks.
    models: list[Model]
    ledger: Ledger

    def exit_status(self) -> Exit:
        statuses = {cell.status for column in self.columns for cell in column.cells if cell}
        if statuses & FAILURES or any(column.blocked for column in self.columns):
            return Exit.FAILED
        complete = statuses and "not-run" not in statuses and not any(column.gaps for column in self.columns)
        return Exit.OK if complete else Exit.INCOMPLETE
