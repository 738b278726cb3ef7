"""The shape of `matrix.json`: op and dtype against card and stack."""

from collections import Counter

from msgspec import Struct

from reports.outcome import Exit
from reports.record import FAILURES, Case, Origin, Status


class Row(Struct):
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
    count: int = 0  #: Cards that have this status for this case.
    cards: list[str] = []  #: The first few of them; `case` is the first one's.


class Cell(Struct):
    status: Status = "not-run"
    date: str = ""  #: Of the oldest result in the cell.
    counts: dict[Status, int] = {}
    ratio: float | None = None  #: The largest error over bound.
    histogram: dict[int, int] = {}  #: Results by index into `Matrix.edges`.
    cases: list[Entry] = []  #: The worst ones.
    origins: dict[Origin, int] = {}  #: The passes, by whose kernel gave them.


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
    blockers: list[str] = []  #: Why the column does not conform even if no case failed.
    cells: list[Cell | None] = []  #: By row; null where nothing was selected.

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

    def counts(self) -> Counter[Status]:
        return sum((Counter(cell.counts) for cell in self.cells if cell), Counter())

    def origins(self) -> Counter[Origin]:
        return sum((Counter(cell.origins) for cell in self.cells if cell), Counter())


class Night(Struct):
    run: int
    column: int
    rows: list[tuple[Status, float | None] | None]  #: Each row's status and largest error over bound.


class Matrix(Struct):
    format: int
    edges: list[float]
    runs: list[Source]  #: Newest first, as are the nights of a history.
    rows: list[Row]
    columns: list[Column]
    histories: list[list[Night]]  #: One per backend and card model, across its stacks.

    def exit_status(self) -> Exit:
        statuses = {cell.status for column in self.columns for cell in column.cells if cell}
        if statuses & FAILURES or any(column.blockers for column in self.columns):
            return Exit.FAILED
        complete = statuses and "not-run" not in statuses and not any(column.gaps for column in self.columns)
        return Exit.OK if complete else Exit.INCOMPLETE
