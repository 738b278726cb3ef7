"""The matrix as Markdown and CSV."""

import csv
import io

from reports import explain
from reports.matrix import Cell, Column, Matrix
from reports.record import STACK_KEYS, STATUSES
from reports.text import markdown, markdown_table, plural, spreadsheet

#: A shape for each status, so that none depends on colour.
MARKS = {"passed": "✓", "degraded": "▲", "unsupported": "⊘", "skipped": "○", "not-run": "?"}
MARKS |= dict.fromkeys(("failed", "error", "crashed", "timeout"), "✗")
COLUMNS_PER_TABLE = 6
CAUSES_PER_COLUMN = 20


def caveats(column: Column) -> list[str]:
    """What a reader must know before relying on a column."""
    found = ["Simulated: no evidence about hardware."] if column.simulated else []
    if column.absent:
        found.append("Hardware absent: nothing certified.")
    elif column.covered < column.required:
        found.append(f"Partial: {column.covered:,} of {column.required:,} default cases.")
    return found + [f"Incomplete: {gap}." for gap in column.gaps]


def as_markdown(matrix: Matrix) -> str:
    dates = sorted({run.started[:10] for run in matrix.runs})
    span = dates[0] if len(dates) == 1 else f"{dates[0]} to {dates[-1]}"
    parts = ["# Compatibility matrix\n", f"From {plural(len(matrix.runs), 'run')}, {span}.\n"]
    numbered = [
        (f"{column.title} (stack {number})" if len(matrix.columns) > 1 else column.title, column)
        for number, column in enumerate(matrix.columns, 1)
    ]
    stacks = [
        [name, column.stack, column.date, explain.tally(column.counts()), " ".join(caveats(column) + column.answers)]
        for name, column in numbered
    ]
    parts.append(markdown_table(["Card", "Stack", "Last run", "Results", "Notes"], stacks))
    for start in range(0, len(numbered), COLUMNS_PER_TABLE):
        chunk = dict(numbered[start : start + COLUMNS_PER_TABLE])
        rows = [
            [row.area, row.op, row.dtype, *(_cell(column.cells[index], column) for column in chunk.values())]
            for index, row in enumerate(matrix.rows)
        ]
        parts.append(markdown_table(["Area", "Op", "Dtype", *chunk], rows))
    for name, column in numbered:
        cases = [entry.case for cell in column.cells if cell for entry in cell.cases if entry.case.status != "passed"]
        firsts = sorted((group[0] for group in explain.by_cause(cases)), key=lambda c: explain.ORDER.index(c.status))
        if firsts:
            rows = [[case.status, explain.cause(case), case.id, case.repeat] for case in firsts[:CAUSES_PER_COLUMN]]
            parts += [
                f"## Causes on {markdown(name)}\n",
                markdown_table(["Status", "Cause", "Example", "Repeat"], rows),
            ]
        if len(firsts) > CAUSES_PER_COLUMN:
            parts.append(f"And {len(firsts) - CAUSES_PER_COLUMN} more: see matrix.html.\n")
    return "\n".join(parts)


def _cell(cell: Cell | None, column: Column) -> str:
    if cell is None:
        return f"{MARKS['not-run']} not run"
    return f"{MARKS[cell.status]} {explain.tally(cell.counts)}" + (
        f" ({cell.date})" if cell.date != column.date else ""
    )


def as_csv(matrix: Matrix) -> str:
    """One line per cell."""
    out = io.StringIO()
    writer = csv.writer(out)
    names = ["area", "op", "dtype", "backend", "card", *STACK_KEYS, "simulated", "status", "date"]
    writer.writerow([*names, *STATUSES, "error_over_bound", "cause"])
    rows = [[spreadsheet(text) for text in (row.area, row.op, row.dtype)] for row in matrix.rows]
    for column in matrix.columns:
        stack = [column.backend, column.card, *(column.versions.get(key, "") for key in STACK_KEYS)]
        stack = [*map(spreadsheet, stack), str(column.simulated).lower()]
        for row, found in zip(rows, column.cells, strict=True):
            cell = found or Cell()
            cause = explain.cause(cell.cases[0].case) if cell.cases and cell.status != "passed" else ""
            counts = [cell.counts.get(status, 0) for status in STATUSES]
            writer.writerow([*row, *stack, cell.status, cell.date, *counts, cell.ratio, spreadsheet(cause)])
    return out.getvalue()
