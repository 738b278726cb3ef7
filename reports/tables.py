"""The matrix as Markdown and CSV.

The Markdown has the tables, each model's reasons, and one example of each cause. In the CSV, text that a spreadsheet
would take for a formula gets a leading `'`.
"""

import csv
import io

from reports import explain, fold, models
from reports.matrix import Answer, Cell, Column, Matrix
from reports.record import STACK_KEYS, STATUSES, ModelAnswer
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


def loose_answers(column: Column) -> list[str]:
    """Answers in words that could not be put in a model's row."""
    return [] if any(column.models) else [text for text in column.answers if not models.from_text(text)]


def as_markdown(matrix: Matrix) -> str:
    dates = sorted({run.started[:10] for run in matrix.runs})
    span = dates[0] if len(dates) == 1 else f"{dates[0]} to {dates[-1]}"
    names = [column.title for column in matrix.columns]
    if len(names) > 1:
        names = [f"{name} (stack {number})" for number, name in enumerate(names, 1)]
    parts = [
        "# Compatibility matrix\n",
        f"From {plural(len(matrix.runs), 'run')}, {span}.\n",
        *_model_tables(matrix, names),
        _stack_table(matrix, names),
        *_op_tables(matrix, names),
    ]
    for name, column in zip(names, matrix.columns, strict=True):
        parts += _reasons(name, column) + _causes(name, column)
    return "\n".join(parts)


def _model_tables(matrix: Matrix, names: list[str]) -> list[str]:
    if not matrix.models:
        return []
    labels = [[model.name, model.scope] for model in matrix.models]
    cells = [[_answer(column.models[index]) for column in matrix.columns] for index in range(len(labels))]
    return _tables(["Model", "Tried with"], labels, names, cells)


def _stack_table(matrix: Matrix, names: list[str]) -> str:
    rows = []
    for name, column in zip(names, matrix.columns, strict=True):
        notes = " ".join(caveats(column) + loose_answers(column))
        rows.append([name, column.stack, column.date, column.tally(), notes])
    return markdown_table(["Card", "Stack", "Last run", "Results", "Notes"], rows)


def _op_tables(matrix: Matrix, names: list[str]) -> list[str]:
    lines = fold.by_op(matrix)
    labels = [[line.area, line.op, ", ".join(line.dtypes)] for line in lines]
    cells = [list(map(_cell, line.cells, matrix.columns)) for line in lines]
    return _tables(["Area", "Op", "Dtypes"], labels, names, cells)


def _tables(head: list[str], labels: list[list[str]], names: list[str], cells: list[list[str]]) -> list[str]:
    tables = []
    for start in range(0, len(names), COLUMNS_PER_TABLE):
        chunk = slice(start, start + COLUMNS_PER_TABLE)
        rows = [label + row[chunk] for label, row in zip(labels, cells, strict=True)]
        tables.append(markdown_table(head + names[chunk], rows))
    return tables


def _answer(given: Answer | None) -> str:
    if given is None:
        return "not tried"
    return f"{MARKS[models.VERDICTS[given.answer.verdict].like]} {models.words(given.answer)}"


def _reasons(name: str, column: Column) -> list[str]:
    answers = [given.answer for given in column.models if given and given.answer.reasons]
    rows = [[answer.model, models.words(answer), "; ".join(answer.reasons)] for answer in answers]
    return [f"## Models on {markdown(name)}\n", markdown_table(["Model", "Answer", "Why"], rows)] if rows else []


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


def _cell(cell: fold.Folded, column: Column) -> str:
    if not cell.counts:
        return f"{MARKS['not-run']} not run" if cell.dtypes else "not in this mode"
    text = f"{MARKS[cell.status]} {explain.tally(cell.counts, cell.origins)}"
    if cell.exceptions:
        text += f"; {cell.exceptions}"
    return text if cell.date == column.date else f"{text} ({cell.date})"


def as_csv(matrix: Matrix) -> str:
    """One line per cell: first those of the models, whose area is `models`."""
    out = io.StringIO()
    writer = csv.writer(out)
    names = ["area", "op", "dtype", "backend", "card", *STACK_KEYS, "simulated", "status", "date"]
    writer.writerow([*names, *STATUSES, "error_over_bound", "cause", "reach", *explain.ORIGINS])
    rows = [[spreadsheet(text) for text in (row.area, row.op, row.dtype)] for row in matrix.rows]
    for column in matrix.columns:
        for given in filter(None, column.models):
            model = ["models", spreadsheet(given.answer.model), spreadsheet(given.answer.scope)]
            fields = _answer_fields(given.answer, matrix.runs[given.run].started[:10])
            writer.writerow([*model, *_stack(column), *fields])
    for column in matrix.columns:
        stack = _stack(column)
        for index, (row, cell) in enumerate(zip(rows, column.cells, strict=True)):
            if index not in column.outside:
                writer.writerow([*row, *stack, *_fields(cell or Cell())])
    return out.getvalue()


def _stack(column: Column) -> list[str]:
    stack = [column.backend, column.card, *(column.versions.get(key, "") for key in STACK_KEYS)]
    return [*map(spreadsheet, stack), str(column.simulated).lower()]


def _answer_fields(answer: ModelAnswer, date: str) -> list[str]:
    cause = spreadsheet("; ".join([models.words(answer), *answer.reasons]))
    counts, origins = [""] * len(STATUSES), [""] * len(explain.ORIGINS)
    ratio = reach = ""
    return [answer.verdict, date, *counts, ratio, cause, reach, *origins]


def _fields(cell: Cell) -> list[object]:
    cause = reach = ""
    if cell.cases and cell.status != "passed":
        worst = cell.cases[0].case
        cause, reach = spreadsheet(explain.cause(worst)), worst.reach
    counts = [cell.counts.get(status, 0) for status in STATUSES]
    origins = [cell.origins.get(origin, 0) for origin in explain.ORIGINS]
    return [cell.status, cell.date, *counts, cell.ratio, cause, reach, *origins]
