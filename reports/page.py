"""Self-contained HTML pages. Their content security policy allows their own style and script, and no request.

On the page of the matrix:

- Address: Holds the filters and the open cell and case by name, so a link shows the same after a republish.
- Search: Every word must occur in a model, or in a case's id, op, dtype, cause or diagnosis id. It finds every case
  that ran, and causes that have since been mended.
- Stacks: The current ones, and an earlier one whose failing cases have not run since. A search adds those that have
  other matches.
- History: Of each case and of each cell, card by card across stacks: when the status changed, why, and which versions
  changed with it. Only a pass of the same case on the same card mends a failure.
- Error: Given over the SHOULD bound. The message of a failure gives it over the MUST bound.
"""

from base64 import b64encode
from collections.abc import Sequence
from functools import partial
from hashlib import sha256
from pathlib import Path

import msgspec
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from reports import explain, fold, models, tables
from reports.matrix import Column, Matrix
from reports.record import FAILURES
from reports.text import plain, plural

TEMPLATES = Path(__file__).with_name("templates")
SCRIPTS = ("dom.js", "ledger.js", "charts.js", "panel.js", "matrix.js")


def render(template: str, scripts: Sequence[str] = (), **values: object) -> str:
    environment = Environment(
        loader=FileSystemLoader(TEMPLATES),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: plain(value) if type(value) is str else value,
    )
    style = (TEMPLATES / "page.css").read_text("utf-8")
    code = "".join((TEMPLATES / script).read_text("utf-8") for script in scripts)
    policy = f"default-src 'none'; img-src data:; style-src {_allowing(style)}; script-src {_allowing(code)}"
    return environment.get_template(template).render(values, style=style, code=code, policy=policy)


def _allowing(text: str) -> str:
    """The source in a policy that allows this very text."""
    return f"'sha256-{b64encode(sha256(text.encode()).digest()).decode()}'"


def as_html(matrix: Matrix) -> str:
    # No `<` reaches the page, so no text can close the element that holds the data.
    data = msgspec.json.encode(matrix).decode().replace("<", "\\u003c")
    current = [column for column in matrix.columns if not column.superseded]
    failures = _failures(current)
    values = {
        "fails": bool(failures),
        "alarms": failures + _gaps(current) + _unrepeated(matrix),
        "loose": [answer for column in current for answer in tables.loose_answers(column)],
        "lines": fold.by_op(matrix),
        "line_of": partial(fold.line_of, matrix),
    }
    helpers = {"tables": tables, "models": models, "explain": explain, "plural": plural}
    return render("matrix.html", SCRIPTS, matrix=matrix, data=data, **values, **helpers)


def _failures(current: list[Column]) -> list[str]:
    """For the top of the page."""
    found = []
    counts = [_failure_count(column) for column in current]
    if any(counts):
        found.append(f"✗ {plural(sum(counts), 'failure')} on {_share(list(map(bool, counts)))}.")
    if any(blocked := [column.blocked for column in current]):
        found.append(f"✗ A model cannot run on {_share(blocked)}.")
    return found


def _failure_count(column: Column) -> int:
    return sum(count for status, count in column.counts().items() if status in FAILURES)


def _gaps(current: list[Column]) -> list[str]:
    lacking = [bool(column.gaps) or "not-run" in column.counts() for column in current]
    return [f"? Results are incomplete on {_share(lacking)}."] if any(lacking) else []


def _unrepeated(matrix: Matrix) -> list[str]:
    count = sum(column.unrepeated for column in matrix.columns)
    return [f"? {plural(count, 'case')} failed on an earlier stack and did not run since."] if count else []


def _share(affected: list[bool]) -> str:
    return "this stack" if len(affected) == 1 else f"{sum(affected)} of {len(affected)} current stacks"
