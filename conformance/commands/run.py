"""`conformance run`: pytest on the suites, sealed off from the configuration of the directory it is called in."""

import argparse
import os
import signal
import sys
from collections.abc import Generator
from pathlib import Path

from conformance.harness.nursery import Nursery
from conformance.harness.options import Options, declare, positive
from conformance.harness.runtime import DIE_WITH_PARENT, die_with_parent
from reports.outcome import Exit, UsageError

PACKAGE = Path(__file__).resolve().parents[1]
#: pytest's own, which would cost each case time or write into the installed package, and add nothing to a run.
IDLE_PLUGINS = ("cacheprovider", "logging", "threadexception", "unraisableexception", "tmpdir", "unittest", "doctest")


def configure(parser: argparse.ArgumentParser) -> None:
    declare(parser.add_argument)
    parser.add_argument("--ray", metavar="ADDRESS", help="run on every accelerator node of this Ray cluster")
    wait = "with --ray: how long to wait for cards that are in use (default: 600)"
    parser.add_argument("--ray-wait", type=positive, default=600.0, metavar="SECONDS", help=wait)
    parser.add_argument("pytest_args", nargs=argparse.REMAINDER, metavar="-- PYTEST_ARGS", help="such as -- -k paged")


def main(args: argparse.Namespace) -> Exit:
    if args.pytest_args[:1] not in ([], ["--"]):
        raise UsageError(f"unrecognized argument {args.pytest_args[0]!r}: arguments for pytest go after --")
    options = Options.parse(args)
    if "power" in options.area and not options.power_budget:
        raise UsageError("the power area can switch the host off, so it also needs --power-budget WATTS")
    if options.power_budget and "power" not in options.area:
        raise UsageError("--power-budget applies only with --area power")
    if os.environ.pop(DIE_WITH_PARENT, None):
        die_with_parent(signal.SIGTERM)
    if args.ray is not None:
        from conformance.cluster import head

        return head.run(args.ray, args.ray_wait, options, args.pytest_args[1:])
    # First, so that it imports torch while this process imports pytest.
    nursery = Nursery()
    try:
        return run_pytest(options, nursery, args.pytest_args[1:])
    finally:
        nursery.close()


def run_pytest(options: Options, nursery: Nursery, extra: list[str]) -> Exit:
    import pytest
    from _pytest.mark.expression import Expression

    from conformance.harness.plugin import PRESET, settle
    from conformance.harness.verdict import HostFault

    class Preset:
        @pytest.hookimpl(wrapper=True)
        def pytest_cmdline_parse(self) -> Generator[None, pytest.Config, pytest.Config]:
            try:
                config = yield
            except pytest.UsageError as error:
                lines = str(error).splitlines()
                raise UsageError(
                    "pytest: " + next((s for s in lines if "error: " in s), lines[0]).split("error: ")[-1]
                ) from None
            for flag, text in (("-k", config.option.keyword), ("-m", config.option.markexpr)):
                # Left to pytest, this would fail in each worker, after the run directory is made.
                try:
                    Expression.compile(text)
                except Exception as error:
                    raise UsageError(f"pytest: wrong expression for {flag}: {error}") from None
            config.stash[PRESET] = options, nursery
            if not config.option.help:
                settle(config)
            return config

    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    os.environ.pop("PYTEST_ADDOPTS", None)
    words = [str(PACKAGE / "suites"), "-c", str(PACKAGE / "pytest.ini"), f"--confcutdir={PACKAGE}"]
    words += ["-n", "auto", "--tb=no", "--capture=no", "-pxdist.plugin", "-pallure_pytest.plugin"]
    words += [f"-pno:{name}" for name in IDLE_PLUGINS]
    try:
        status = pytest.main([*words, *extra], [Preset()])
    except HostFault as fault:
        print(f"conformance: {fault}", file=sys.stderr)
        return Exit.INCOMPLETE
    return Exit(status) if status <= Exit.INCOMPLETE else Exit.USAGE
