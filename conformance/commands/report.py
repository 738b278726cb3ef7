"""`conformance report`: merge runs into a matrix, or rebuild the directory of one."""

import argparse
from pathlib import Path

from reports import allure, bulk, store, terminal, views
from reports.merge import merge
from reports.outcome import Exit, UsageError, exit_status, users_paths
from reports.record import Run
from reports.tables import caveats
from reports.text import line, plural


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN_DIR", help="a run directory, finished or not")
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="where to write the matrix")


@users_paths()
@bulk.uncollected()
def main(args: argparse.Namespace) -> Exit:
    run = store.load(args.runs[0]) if len(args.runs) == 1 else None
    if _holds_another_run(args.out, run, args.runs[0]):
        raise UsageError(f"{args.out} holds another run, which would be overwritten: choose a different --out")
    return _rebuild(run, args.out) if run else _merge(args.runs, args.out)


def _rebuild(run: Run, out: Path) -> Exit:
    views.write_run(run, out, parallel=True)
    print(f"{terminal.summary(run)}\nMatrix: {out / 'matrix.html'}")
    return exit_status(run)


def _merge(runs: list[Path], out: Path) -> Exit:
    merged = merge(runs, parallel=True)
    views.write_matrix(merged, out)
    if merged.models:
        print(terminal.models_of(merged), end="\n\n")
    for number, column in enumerate(merged.columns, 1):
        notes = " ".join(caveats(column))
        print(line(f"Card {number}: {column.title} [{column.stack}]: {column.tally()}. {notes}", 2000))
    print(f"Matrix of {plural(len(merged.runs), 'run')}: {out / 'matrix.html'}")
    return merged.exit_status()


def _holds_another_run(out: Path, run: Run | None, source: Path) -> bool:
    if not store.holds_run(out):
        return run is not None and (out / allure.RESULTS).exists()
    # A run that is still going differs from what was read a moment ago.
    return run is None or not (out.samefile(source) or store.load(out) == run)
