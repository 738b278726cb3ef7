"""A lab machine's night: doctor, the suites, sign-off against the promoted baseline, and the matrix.

`ci/nightly` runs it with a Python that has the suite. docs/lab.md describes the state directory.
"""

import argparse
import fcntl
import os
import re
import shutil
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timezone
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT, Popen

from conformance.cli import Parser
from conformance.harness.runtime import DIE_WITH_PARENT
from reports import store, views
from reports.merge import merge
from reports.outcome import Exit, UsageError, exit_status, gaps, users_paths
from reports.signoff import bundle
from reports.text import line, markdown

CONFORMANCE = [sys.executable, "-m", "conformance"]
#: A directory, because every user can lock one and a pod can mount one.
LOCK = Path("/tmp/accel-conformance-nightly")
NIGHT = re.compile(r"\d{4}-\d\d-\d\dT\d{6}\.\d{3}Z")
#: Worst first.
WORDS = {Exit.USAGE: "could not run", Exit.FAILED: "rejected", Exit.INCOMPLETE: "incomplete", Exit.OK: "approved"}


@contextmanager
def locked(path: Path, wait: float) -> Iterator[None]:
    """Hold the host. The kernel releases the lock however this process ends."""
    path.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_RDONLY)
    deadline = time.monotonic() + wait
    try:
        while True:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    raise TimeoutError(f"another night still holds {path} after {wait:g} s") from None
                time.sleep(0.2)
        yield
    finally:
        os.close(descriptor)


class Steps:
    """Runs commands and passes a stop signal on, so that a night that is cut short still reports what it has."""

    def __init__(self) -> None:
        self.child: Popen[bytes] | None = None
        self.stopped = False
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self.stop)

    def stop(self, *_: object) -> None:
        self.stopped = True
        if self.child:
            self.child.terminate()

    def run(self, *words: str | Path, log: Path) -> Exit:
        """Run one `conformance` command, with its output on ours and in the log."""
        command = [*CONFORMANCE, *words]
        # Killed, this script loses the host's lock, so the run must not go on without it.
        environment = os.environ | {DIE_WITH_PARENT: "1"}
        with (
            log.open("ab", buffering=0) as file,
            Popen(command, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT, env=environment) as child,
        ):
            self.child = child
            assert child.stdout
            while chunk := os.read(child.stdout.fileno(), 1 << 16):
                file.write(chunk)
                sys.stdout.buffer.write(chunk)
                sys.stdout.flush()
        return Exit(child.returncode) if child.returncode in WORDS else Exit.INCOMPLETE


def nights(state: Path) -> list[Path]:
    """Oldest first."""
    return sorted(path for path in (state / "nights").glob("*") if NIGHT.fullmatch(path.name))


def prune(oldest_first: list[Path], keep: int) -> None:
    """Nights that never started a run are counted apart, so that they push out no results."""
    ran = [night for night in oldest_first if store.holds_run(night / "run")]
    never_ran = [night for night in oldest_first if night not in ran]
    for night in ran[:-keep] + never_ran[:-keep]:
        shutil.rmtree(night)


def point(link: Path, target: Path) -> None:
    """Move a link in one step."""
    fresh = link.with_name(f".{link.name}.{os.getpid()}")
    fresh.symlink_to(target.relative_to(link.parent))
    fresh.replace(link)


def readable(run: Path) -> bool:
    try:
        store.load(run)
    except UsageError as error:
        print(f"nightly: left out: {error}", file=sys.stderr)
        return False
    return True


def examine(args: argparse.Namespace, night: Path) -> dict[str, Exit]:
    """The steps that count towards the night's status."""
    steps = Steps()
    run, baseline = night / "run", args.state / "baseline"
    found = {}
    # A sick host still runs the suites: the failing cases are the evidence.
    for name in args.backend:
        if not steps.stopped:
            found[f"doctor {name}"] = steps.run("doctor", f"--backend={name}", log=night / "doctor.log")
    status = Exit.INCOMPLETE
    if not steps.stopped:
        backends = [f"--backend={name}" for name in args.backend]
        words: list[str | Path] = [*backends, "--all-modes", "--require", "--out", run, *args.rest]
        status = steps.run("run", *words, log=night / "run.log")
    # Python too exits with 1 when it cannot start or crashes, so a step's verdict counts only if its files bear it out.
    if not readable(run):
        return found | {"run": Exit.USAGE if status == Exit.USAGE else Exit.INCOMPLETE}
    record = store.load(run)
    if status == Exit.FAILED and exit_status(record) != Exit.FAILED:
        status = Exit.INCOMPLETE
    if not (run / store.RESULTS).exists():
        views.write_run(record, run)
    if not (baseline.is_symlink() or baseline.exists()):
        print(f"nightly: no baseline to sign off against; to make this night one: promote --state {args.state}")
        return found | {"run": status, "sign-off, which has no baseline yet": Exit.INCOMPLETE}
    # From here the sign-off speaks for the run, since a waiver may excuse its failures.
    return found | {"sign-off": sign_off(args, steps, night)}


def sign_off(args: argparse.Namespace, steps: Steps, night: Path) -> Exit:
    baseline, out = (args.state / "baseline").resolve(), night / "signoff"
    words: list[str | Path] = ["--baseline", baseline, "--candidate", night / "run", "--out", out]
    for name in ("waivers", "scope"):
        if (path := args.state / f"{name}.toml").exists():
            words.append(f"--{name}={path}")
    if args.block_slowdowns:
        words.append("--block-slowdowns")
    if args.slowdown is not None:
        words.append(f"--slowdown={args.slowdown}")
    status = steps.run("signoff", *words, log=night / "signoff.log")
    if status == Exit.FAILED and not (out / bundle.SUMS).exists():
        return Exit.INCOMPLETE
    return status


def write_matrix(state: Path) -> None:
    """Of the baseline and all the nights that are kept."""
    folders = [state / "baseline", *(night / "run" for night in nights(state))]
    if runs := [run for run in folders if store.holds_run(run) and readable(run)]:
        views.write_matrix(merge(runs), state / "matrix")


def export(night: Path, matrix_folder: Path, out: Path) -> None:
    if (out / "summary.md").exists():
        # An earlier night's approval must not stand beside this one's summary.
        for name in ("run", "signoff"):
            shutil.rmtree(out / name, ignore_errors=True)
            (out / f"{name}.log").unlink(missing_ok=True)
    shutil.copytree(night, out, dirs_exist_ok=True, ignore=shutil.ignore_patterns("allure-results"))
    if matrix_folder.exists():
        shutil.copytree(matrix_folder, out / "matrix", dirs_exist_ok=True)


def summary(night: Path, status: Exit, found: dict[str, Exit]) -> str:
    lines = [f"# Night of {night.name}: {WORDS[status]}\n"]
    lines += [f"- {markdown(step)}: exit status {int(code)}" for step, code in found.items()]
    pages = [night / "signoff/signoff.md", night / "run/matrix.md"]
    return "\n\n".join(["\n".join(lines), *(page.read_text("utf-8") for page in pages if page.exists())])


def run_night(args: argparse.Namespace) -> Exit:
    if args.keep < 1:
        raise UsageError("--keep must be at least 1")
    kept = args.state / "latest", args.state / "nights"
    if args.export and any(args.export.resolve().is_relative_to(path.resolve()) for path in kept):
        raise UsageError(f"--export: {args.export} is part of the history: name another folder")
    with locked(args.lock, args.wait):
        night = args.state / "nights" / stamp()
        night.mkdir(parents=True)
        point(args.state / "latest", night)
        found = examine(args, night)
        # Tonight counts as the newest even if the clock has been set back.
        earlier = [path for path in nights(args.state) if path != night]
        prune([*earlier, night], args.keep)
        write_matrix(args.state)
        status = min(found.values(), key=list(WORDS).index)
        store.write(night / "summary.md", summary(night, status, found))
        if args.export:
            export(night, args.state / "matrix", args.export)
    print(f"nightly: {WORDS[status]}: {night / 'summary.md'}")
    return status


def find_night(state: Path, named: Path | None) -> Path:
    """A night may be named by its folder, by its name alone or by its run. Any other run directory stays as it is."""
    source = named or state / "latest"
    if not source.exists():
        source = state / "nights" / source.name
    if source.name == "run" and NIGHT.fullmatch(source.resolve().parent.name):
        return source.parent
    return source


def promote(args: argparse.Namespace) -> Exit:
    source = find_night(args.state, args.night)
    is_night = (source / "run").is_dir()
    run = store.load(source / "run" if is_night else source)
    if missing := gaps(run):
        raise UsageError(line(f"{source} cannot be a baseline: {'; '.join(missing)}", 2000))
    signed = (source / "signoff").is_dir()
    verdict = bundle.verify(source / "signoff").exit_status() if signed else exit_status(run)
    if not args.force:
        if verdict == Exit.FAILED:
            fault = "was rejected" if signed else "has failures"
            raise UsageError(f"{source} {fault}: waive them, or promote with --force")
        if verdict == Exit.INCOMPLETE:
            raise UsageError(f"the sign-off of {source} is incomplete: read it, then promote with --force")
        if is_night and not signed and (args.state / "baseline").is_symlink():
            raise UsageError(f"{source} has no sign-off, so it may be worse than the baseline: promote with --force")
    # A copy, so that it outlives the bounded history; earlier baselines stay beside it.
    target = args.state / "baselines" / stamp()
    store.save(run, target)
    point(args.state / "baseline", target)
    print(line(f"nightly: the baseline is now the run {run.id} of {run.started}"))
    return Exit.OK


def stamp() -> str:
    now = datetime.now(timezone.utc)
    return f"{now:%Y-%m-%dT%H%M%S}.{now.microsecond // 1000:03}Z"


def parser() -> Parser:
    top = Parser(prog="nightly.py", description=__doc__)
    commands = top.add_subparsers(metavar="COMMAND", required=True)
    night = commands.add_parser("run", help="run one night")
    baseline = commands.add_parser("promote", help="make a night, or any run directory, the baseline")
    for command, action in ((night, run_night), (baseline, promote)):
        command.set_defaults(main=action)
        command.add_argument("--state", required=True, type=Path, metavar="DIR", help="the lab's state directory")
    add = night.add_argument
    add("--backend", action="append", required=True, metavar="B", help="a backend that must be present; repeatable")
    keep = "nights of history; those that never started a run are counted apart (default: %(default)s)"
    add("--keep", type=int, default=30, metavar="N", help=keep)
    lock = "admits one night at a time on the host, whatever the user or state directory (default: %(default)s)"
    add("--lock", type=Path, default=LOCK, metavar="DIR", help=lock)
    wait = "for the lock, before giving up with exit status 3 (default: %(default)s)"
    add("--wait", type=float, default=3600, metavar="SECONDS", help=wait)
    add("--slowdown", type=float, metavar="PERCENT", help="as for `conformance signoff`")
    add("--block-slowdowns", action="store_true", help="as for `conformance signoff`")
    add("--export", type=Path, metavar="DIR", help="also copy the night and the matrix here, over any earlier export")
    add("rest", nargs="*", metavar="-- ARGS", help="passed to `conformance run`")
    baseline.add_argument("night", nargs="?", type=Path, metavar="NIGHT", help="default: the latest")
    baseline.add_argument("--force", action="store_true", help="despite failures, or no approved sign-off")
    return top


def main(argv: Sequence[str] | None = None) -> Exit:
    try:
        args = parser().parse_args(argv)
        with users_paths():
            return Exit(args.main(args))
    except UsageError as error:
        print(f"nightly: {error}", file=sys.stderr)
        return Exit.USAGE
    except (Exception, KeyboardInterrupt) as error:  # Left to Python it would exit with 1, which means rejected.
        print(line(f"nightly: {type(error).__name__}: {error}", 1000), file=sys.stderr)
        return Exit.INCOMPLETE


if __name__ == "__main__":
    sys.exit(main())
