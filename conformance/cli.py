"""The `conformance` command. A subcommand's module is imported only when it is the one asked for."""

import argparse
import importlib
import io
import sys
from collections.abc import Sequence
from typing import NoReturn

from reports.outcome import Exit, UsageError

#: Each has a module in `conformance.commands` with `configure(parser)` and `main(args) -> Exit`.
COMMANDS = {
    "run": "test backends and write a run directory",
    "doctor": "check a machine, or explain an engine's log, without running the suites",
    "report": "merge runs into a compatibility matrix",
    "signoff": "compare a candidate run with a baseline: approved, rejected or incomplete",
    "verify": "re-derive the verdict of a sign-off bundle and check its files",
    "repro": "shrink a failing kernel case into a folder for the vendor",
    "selftest": "score the suite against planted faults and correct variants",
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # By the line even into a pipe, so that a CI log shows what a run is waiting for.
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    words = list(sys.argv[1:] if argv is None else argv)
    parser = Parser(prog="conformance", description="Conformance suite for the accelerators that serve LLMs.")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if words[:1] == [name]:
            module = importlib.import_module(f"conformance.commands.{name}")
            module.configure(subparser)
            subparser.set_defaults(main=module.main)
    try:
        args = parser.parse_args(words)
        return int(args.main(args))
    except (UsageError, OSError) as error:
        print(f"conformance: {error}", file=sys.stderr)
        return Exit.USAGE
    except KeyboardInterrupt:
        print("conformance: interrupted", file=sys.stderr)
        return Exit.INCOMPLETE
