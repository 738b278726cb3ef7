"""The `conformance` command. A subcommand's module is imported only when it is the one asked for."""

import argparse
import importlib
import io
import os
import signal
import sys
import threading
from collections.abc import Sequence
from typing import Any, NoReturn

from conformance import name_clash, version

#: Each has a module in `conformance.commands` with `configure(parser)` and `main(args) -> Exit`.
COMMANDS = {
    "run": "test backends and write a run directory",
    "doctor": "check a machine, or explain an engine's log, without running the suites",
    "model": "say what a model needs and how large it is, without hardware",
    "report": "merge runs into a compatibility matrix",
    "signoff": "compare a candidate run with a baseline: approved, rejected or incomplete",
    "verify": "re-derive the verdict of a sign-off bundle and check its files",
    "repro": "shrink a failing kernel case into a folder for the vendor",
    "selftest": "score the suite against planted faults and correct variants",
}


class Once(argparse.Action):
    """Where argparse would drop all but the last value."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        given = vars(namespace).setdefault("given_once", {})
        if self.dest in given and given[self.dest] != value:
            raise argparse.ArgumentError(self, "can be given only once")
        given[self.dest] = value
        setattr(namespace, self.dest, value)


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.register("action", None, Once)

    def error(self, message: str) -> NoReturn:
        from reports.outcome import UsageError

        raise UsageError(message)


class Output(io.FileIO):
    """Output that cannot be written must not stop the work. A reader that leaves, as `head` does, is no fault."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            pass
        except OSError as error:
            Output.failure = error
        return len(data)


def prepare_process() -> None:
    if sys.stdout is sys.__stdout__:
        raw = Output(sys.stdout.fileno(), "w", closefd=False) if sys.stdout else Output(os.devnull, "w")
        encoding = getattr(sys.stdout, "encoding", None)
        # By the line even into a pipe, so that a CI log shows what a run is waiting for.
        sys.stdout = io.TextIOWrapper(io.BufferedWriter(raw), encoding, "backslashreplace", line_buffering=True)
    if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, signal.default_int_handler)


def dispatch(words: list[str]) -> int:
    parser = Parser(prog="conformance", description="Conformance suite for the accelerators that serve LLMs.")
    parser.add_argument("--version", action="version", version=version() if "--version" in words else "")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if words[:1] == [name]:
            module = importlib.import_module(f"conformance.commands.{name}")
            module.configure(subparser)
            subparser.set_defaults(main=module.main)
    args = parser.parse_args(words)
    return int(args.main(args))


def main(argv: Sequence[str] | None = None) -> int:
    """Only a command's verdict gives 1. Bad input gives 2, and a fault of the suite or the host 3."""
    if clash := name_clash():
        print(f"conformance: {clash}", file=sys.stderr)
        return 2
    from conformance.harness.errors import HostFault
    from reports import secrets, text
    from reports.outcome import Exit, UsageError

    prepare_process()
    try:
        status = dispatch(list(sys.argv[1:] if argv is None else argv))
        if status != Exit.OK or not Output.failure:
            return status
        status, message = Exit.INCOMPLETE, f"the output could not be written: {Output.failure}"
    except UsageError as error:
        status, message = Exit.USAGE, str(error)
    except (HostFault, OSError) as error:
        status, message = Exit.INCOMPLETE, str(error)
    except KeyboardInterrupt:
        status, message = Exit.INCOMPLETE, "interrupted"
    except Exception as error:
        import traceback

        place = traceback.extract_tb(error.__traceback__)[-1]
        status, message = Exit.INCOMPLETE, f"the suite itself failed, in {place.name}: {type(error).__name__}: {error}"
    print(f"conformance: {text.line(secrets.mask(message), 2000)}", file=sys.stderr)
    return status
