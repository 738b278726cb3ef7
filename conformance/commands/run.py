"""`conformance run`: pytest on the suites, sealed off from the configuration of the directory it is called in."""

import argparse
import contextlib
import os
import signal
from collections.abc import Generator
from pathlib import Path

from conformance.harness.options import Options, declare, positive
from conformance.harness.runtime import DIE_WITH_PARENT, die_with_parent
from conformance.harness.supervisor import Supervisor
from reports.outcome import Exit, UsageError

PACKAGE = Path(__file__).resolve().parents[1]
#: pytest's own, which would cost each case time or write into the installed package, and add nothing to a run.
IDLE_PLUGINS = ("cacheprovider", "threadexception", "unraisableexception", "unittest", "doctest")
RAY_WAIT = 600.0


def configure(parser: argparse.ArgumentParser) -> None:
    declare(parser.add_argument)
    parser.add_argument("--ray", metavar="ADDRESS", help="run on every accelerator node of this Ray cluster")
    wait = f"with --ray: how long to wait for cards that are in use (default: {RAY_WAIT:g})"
    parser.add_argument("--ray-wait", type=positive, metavar="SECONDS", help=wait)
    parser.add_argument("pytest_args", nargs=argparse.REMAINDER, metavar="-- PYTEST_ARGS", help="for pytest: -k paged")


def main(args: argparse.Namespace) -> Exit:
    if args.pytest_args[:1] not in ([], ["--"]):
        raise UsageError(f"unrecognized argument {args.pytest_args[0]!r}: arguments for pytest go after --")
    options, extra = Options.parse(args), args.pytest_args[1:]
    options.check()
    refuse_own_options(extra)
    if args.ray_wait and args.ray is None:
        raise UsageError("--ray-wait applies only with --ray")
    if os.environ.pop(DIE_WITH_PARENT, None):
        die_with_parent(signal.SIGTERM)
    if args.ray is not None:
        from conformance.commands.cluster import head

        return head.run(args.ray, args.ray_wait or RAY_WAIT, options, extra)
    # First, so that it imports torch while this process imports pytest.
    with contextlib.closing(Supervisor()) as supervisor:
        return run_pytest(options, supervisor, extra)


def refuse_own_options(extra: list[str]) -> None:
    """pytest knows them too, and would take them without effect."""
    own = {"--case-timeout", "--ray", "--ray-wait"}
    declare(lambda flag, **_: own.add(flag))
    for word in extra:
        if (flag := word.partition("=")[0]) in own:
            raise UsageError(f"{flag} is an option of the suite and not of pytest: give it before the --")


def pytest_mistake(error: Exception) -> UsageError:
    """The line of pytest's message that names the cause."""
    lines = str(error).splitlines()
    cause = next((line for line in lines if "error: " in line), lines[0])
    return UsageError(f"pytest: {cause.rpartition('error: ')[2]}")


def run_pytest(options: Options, supervisor: Supervisor, extra: list[str]) -> Exit:
    import pytest

    from conformance.harness.plugin import PRESET, settle

    class Preset:
        @pytest.hookimpl(wrapper=True)
        def pytest_cmdline_parse(self) -> Generator[None, pytest.Config, pytest.Config]:
            try:
                config = yield
                # A wrong -k or -m shows on any list of tests. In the workers it would be a fault of the suite.
                config.hook.pytest_collection_modifyitems(session=None, config=config, items=[])
            except pytest.UsageError as error:
                raise pytest_mistake(error) from None
            # They may also have come from a file of arguments.
            refuse_own_options(Options.parse(config.option).words())
            config.stash[PRESET] = options, supervisor
            if not config.option.help:
                settle(config)
            return config

    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    os.environ.pop("PYTEST_ADDOPTS", None)
    words = [str(PACKAGE / "suites"), "-c", str(PACKAGE / "pytest.ini"), f"--confcutdir={PACKAGE}"]
    words += ["-n", "auto", "--tb=no", "--capture=no", "-pxdist.plugin", "-pallure_pytest.plugin"]
    words += [f"-pno:{name}" for name in IDLE_PLUGINS]
    status = pytest.main([*words, *extra], [Preset()])
    return Exit(status) if status <= Exit.INCOMPLETE else Exit.USAGE
