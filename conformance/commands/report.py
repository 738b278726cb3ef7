"""`conformance report`: merge runs into a matrix, or rebuild the directory of one."""

import argparse
from pathlib import Path

from reports import allure, explain, store, terminal, views
from reports.merge import merge
from reports.outcome import Exit, UsageError, exit_status
from reports.tables import caveats
from reports.text import line, plural


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN_DIR", help="a run directory, finished or not")
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="where to write the matrix")


def main(args: argparse.Namespace) -> Exit:
    run = store.load(args.runs[0]) if len(args.runs) == 1 else None
    taken = store.load(args.out) != run if store.holds_run(args.out) else run and (args.out / allure.RESULTS).exists()
    if taken:
        raise UsageError(f"{args.out} holds another run, which would be overwritten: choose a different --out")
    if run:
        views.write_run(run, args.out)
        print(f"{terminal.summary(run)}\nMatrix: {args.out / 'matrix.html'}")
        return exit_status(run)
    merged = merge(args.runs)
    views.write_matrix(merged, args.out)
    for column in merged.columns:
        print(line(f"{column.title} [{column.stack}]: {explain.tally(column.counts())}. {' '.join(caveats(column))}"))
    print(f"Matrix of {plural(len(merged.runs), 'run')}: {args.out / 'matrix.html'}")
    return merged.exit_status()
