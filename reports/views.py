"""The files of a run directory, and of a merged report.

A row's origin is shown:

- in the terminal beside each area's passes, as in `1,155 passed (637 own, 518 inherited)`;
- in the matrix beside each cell's passes, which are `own`, `composed` and `inherited` in the CSV and `origins` in the
  JSON;
- in a sign-off as a list of the ops that passed by each origin.

Its reach is shown:

- in the terminal by the order: failures that break serving come before those of hardening cases;
- in the matrix in a case's details, and beside each cause;
- in a sign-off beside each change.

JUnit has both in each test's output or failure, and Allure has each as a tag and a parameter.
"""

from pathlib import Path

import msgspec

from reports import allure, bulk, junit, page, store, tables
from reports.matrix import Matrix
from reports.merge import build
from reports.record import Run


@bulk.uncollected()
def write_run(run: Run, directory: Path, *, parallel: bool = False) -> None:
    """The record first, so that nothing that goes wrong with a view can lose it."""
    store.save(run, directory)
    with allure.completing(run, directory / allure.RESULTS, parallel=parallel):
        store.write(directory / "junit.xml", junit.render(run))
        write_matrix(build([run]), directory)


def write_matrix(matrix: Matrix, directory: Path) -> None:
    store.write(directory / "matrix.md", tables.as_markdown(matrix))
    store.write(directory / "matrix.csv", tables.as_csv(matrix))
    store.write(directory / "matrix.json", msgspec.json.encode(matrix) + b"\n")
    store.write(directory / "matrix.html", page.as_html(matrix))
