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
    found += [f"Blocked: {blocker}." for blocker in column.blockers]
    return found + [f"Incomplete: {gap}." for gap in column.gaps]


def as_markdown(matrix: Matrix) -> str:
    dates = sorted({run.started[:10] for run in matrix.runs})
    span = dates[0] if len(dates) == 1 else f"{dates[0]} to {dates[-1]}"
    parts = ["# Compatibility matrix\n", f"From {plural(len(matrix.runs), 'run')}, {span}.\n"]
    numbered = [(column.title, column) for column in matrix.columns]
    if len(numbered) > 1:
        numbered = [(f"{name} (stack {number})", column) for number, (name, column) in enumerate(numbered, 1)]
    stacks = []
    for name, column in numbered:
        results = explain.tally(column.counts(), column.origins())
        stacks.append([name, column.stack, column.date, results, " ".join(caveats(column) + column.answers)])
    parts.append(markdown_table(["Card", "Stack", "Last run", "Results", "Notes"], stacks))
    for start in range(0, len(numbered), COLUMNS_PER_TABLE):
        chunk = dict(numbered[start : start + COLUMNS_PER_TABLE])
        rows = [
            [row.area, row.op, row.dtype, *(_cell(column.cells[index], column) for column in chunk.values())]
            for index, row in enumerate(matrix.rows)
        ]
        parts.append(markdown_table(["Area", "Op", "Dtype", *chunk], rows))
    for name, column in numbered:
        parts += _causes(name, column)
    return "\n".join(parts)


def _causes(name: str, column: Column) -> list[str]:
    cases = [entry.case for cell in column.cells if cell for entry in cell.cases]
    examples = [group[0] for group in explain.by_cause(case for case in cases if case.status != "passed")]
    if not examples:
        return []
    examples.sort(key=lambda case: explain.ORDER.index(case.status))
    rows = [
        [case.status, explain.cause(case), case.id, case.repeat, case.reach, case.origin]
        for case in examples[:CAUSES_PER_COLUMN]
    ]
    head = ["Status", "Cause", "Example", "Repeat", "Reach", "Origin"]
    parts = [f"## Causes on {markdown(name)}\n", markdown_table(head, rows)]
    if len(examples) > CAUSES_PER_COLUMN:
        parts.append(f"And {len(examples) - CAUSES_PER_COLUMN} more: see matrix.html.\n")
    return parts


def _cell(cell: Cell | None, column: Column) -> str:
    if cell is None:
        return f"{MARKS['not-run']} not run"
    text = f"{MARKS[cell.status]} {explain.tally(cell.counts, cell.origins)}"
    return text if cell.date == column.date else f"{text} ({cell.date})"


def as_csv(matrix: Matrix) -> str:
    """One line per cell."""
    out = io.StringIO()
    writer = csv.writer(out)
    names = ["area", "op", "dtype", "backend", "card", *STACK_KEYS, "simulated", "status", "date"]
    writer.writerow([*names, *STATUSES, "error_over_bound", "cause", "reach", *explain.ORIGINS])
    rows = [[spreadsheet(text) for text in (row.area, row.op, row.dtype)] for row in matrix.rows]
    for column in matrix.columns:
        stack = [column.backend, column.card, *(column.versions.get(key, "") for key in STACK_KEYS)]
        stack = [*map(spreadsheet, stack), str(column.simulated).lower()]
        for row, cell in zip(rows, column.cells, strict=True):
            writer.writerow([*row, *stack, *_fields(cell or Cell())])
    return out.getvalue()


def _fields(cell: Cell) -> list[object]:
    cause = reach = ""
    if cell.cases and cell.status != "passed":
        worst = cell.cases[0].case
        cause, reach = spreadsheet(explain.cause(worst)), worst.reach
    counts = [cell.counts.get(status, 0) for status in STATUSES]
    origins = [cell.origins.get(origin, 0) for origin in explain.ORIGINS]
    return [cell.status, cell.date, *counts, cell.ratio, cause, reach, *origins]
