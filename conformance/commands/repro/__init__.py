"""`conformance repro`."""

import argparse
import os
import re
import shlex
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from conformance.cli import Parser
from conformance.harness.options import Options, declare
from reports import store, text
from reports.outcome import Exit, UsageError, users_paths
from reports.record import FAILURES, Case


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN_DIR")
    parser.add_argument("case", metavar="CASE", help="the id of a failing or degraded kernel case")
    parser.add_argument("--backend", metavar="B", help="where the case went wrong on several (default: the first)")
    parser.add_argument("--out", type=Path, metavar="DIR", help="a new or empty folder (default: under RUN_DIR/repro/)")


def failing_row(run: Path, case_id: str, backend: str | None) -> Case:
    rows = [row for row in store.load(run).cases if row.id == case_id and backend in (None, row.backend)]
    if not rows:
        raise UsageError(f"{run} has no case {case_id!r} on {backend or 'any backend'}")
    for row in rows:
        if row.status in FAILURES or row.status == "degraded":
            return row
    raise UsageError(f"{case_id} is {rows[0].status} in {run}, so there is nothing to reproduce")


def options_of(case: Case) -> Options:
    """The command that repeats a case has all that made it: backend, card, seed, depth and model."""
    from conformance.models import source

    parser = Parser(prog="the case's repeat command")
    declare(parser.add_argument)
    words = shlex.split(case.repeat)[2:]  # After `conformance run`.
    options = Options.parse(parser.parse_args(words))
    return replace(options, targets=source.load_all(options.model, options.tp, options.expert_parallel))


def main(args: argparse.Namespace) -> Exit:
    from conformance.harness.directory import refuse_used
    from conformance.harness.runtime import HOST_ENVIRONMENT, for_keeps
    from conformance.harness.supervisor import Supervisor

    case = failing_row(args.run, args.case, args.backend)
    name = re.sub(r"[^\w=.]+", "-", f"{case.backend}-{case.id}")[:200]
    out = args.out or args.run / "repro" / name
    refuse_used(out)
    options = options_of(case)
    ambient = dict(os.environ)
    with closing(Supervisor()) as supervisor, users_paths():
        os.environ.update(HOST_ENVIRONMENT)
        with for_keeps():
            from conformance.commands.repro.session import reproduce

        shows, message = reproduce(supervisor.scratch, options, out, ambient)
    print(text.plain(message))
    return Exit.OK if shows else Exit.INCOMPLETE
