"""The matrix with one line for each op, however many dtypes it has."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from reports import explain
from reports.matrix import Column, Matrix
from reports.record import FAILURES, Origin, Status


@dataclass
class Folded:
    """One column's cells in several rows."""

    counts: Counter[Status] = field(default_factory=Counter)
    origins: Counter[Origin] = field(default_factory=Counter)
    date: str = ""  #: Of the oldest result.
    dtypes: dict[Status, list[str]] = field(default_factory=dict)  #: Each under its own status.

    @property
    def status(self) -> Status:
        return explain.worst(self.counts)

    @property
    def exceptions(self) -> str:
        """The dtypes that did not pass, unless all are alike."""
        if len(self.dtypes) < 2:
            return ""
        statuses = [status for status in explain.ORDER if status in self.dtypes and status != "passed"]
        return "; ".join(f"{status.replace('-', ' ')} in {', '.join(self.dtypes[status])}" for status in statuses)


@dataclass
class Line:
    area: str
    op: str
    dtypes: list[str]
    rows: list[int]  #: Indices into `Matrix.rows`.
    cells: list[Folded]  #: By column.
    fails: bool  #: On a stack that is still in use.


def by_op(matrix: Matrix) -> list[Line]:
    """The ops that fail come first."""
    rows_of = defaultdict(list)
    for index, row in enumerate(matrix.rows):
        rows_of[row.area, row.op].append(index)
    lines = [line_of(matrix, rows) for rows in rows_of.values()]
    return sorted(lines, key=lambda line: not line.fails)


def line_of(matrix: Matrix, rows: list[int]) -> Line:
    first = matrix.rows[rows[0]]
    dtypes = [matrix.rows[index].dtype for index in rows]
    cells = [_fold(column, dict(zip(rows, dtypes, strict=True))) for column in matrix.columns]
    current = [cell for cell, column in zip(cells, matrix.columns, strict=True) if not column.superseded]
    fails = any(status in FAILURES for cell in current for status in cell.counts)
    return Line(first.area, first.op, list(filter(None, dtypes)), rows, cells, fails)


def _fold(column: Column, dtypes: dict[int, str]) -> Folded:
    folded = Folded()
    for row, dtype in dtypes.items():
        if cell := column.cells[row]:
            folded.counts.update(cell.counts)
            folded.origins.update(cell.origins)
            folded.date = min(folded.date or cell.date, cell.date)
        if row not in column.outside:
            folded.dtypes.setdefault(cell.status if cell else "not-run", []).append(dtype or "other cases")
    return folded
