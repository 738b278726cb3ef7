"""The files of a run directory, and of a merged report."""

from pathlib import Path

import msgspec

from reports import allure, junit, page, store, tables
from reports.matrix import Matrix
from reports.merge import build
from reports.record import Run


def write_run(run: Run, directory: Path) -> None:
    """The record first, so that nothing that goes wrong with a view can lose it."""
    store.save(run, directory)
    store.write(directory / "junit.xml", junit.render(run))
    write_matrix(build([run]), directory)
    allure.complete(run, directory / allure.RESULTS)


def write_matrix(matrix: Matrix, directory: Path) -> None:
    store.write(directory / "matrix.md", tables.as_markdown(matrix))
    store.write(directory / "matrix.csv", tables.as_csv(matrix))
    store.write(directory / "matrix.json", msgspec.json.encode(matrix) + b"\n")
    store.write(directory / "matrix.html", page.as_html(matrix))
