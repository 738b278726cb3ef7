"""Writing the files of a run directory, and those of a merged report."""

from pathlib import Path

import msgspec

from reports import abstract, allure, bulk, junit, page, store, tables
from reports.matrix import Matrix
from reports.merge import build
from reports.record import Run


@bulk.uncollected()
def write_run(run: Run, directory: Path, *, parallel: bool = False) -> None:
    """The record first, so that no fault in a view can lose it. `parallel` allows other processes, as in `merge`."""
    record = store.save(run, directory)
    with allure.completing(run, directory / allure.RESULTS, parallel=parallel):
        store.write(directory / "junit.xml", junit.render(run))
        write_matrix(build([run]), directory)
        abstract.write(run, record, directory)


def write_matrix(matrix: Matrix, directory: Path) -> None:
    store.write(directory / "matrix.md", tables.as_markdown(matrix))
    store.write(directory / "matrix.csv", tables.as_csv(matrix))
    store.write(directory / "matrix.json", msgspec.json.encode(matrix) + b"\n")
    store.write(directory / "matrix.html", page.as_html(matrix))
