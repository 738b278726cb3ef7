"""`conformance selftest`: the real cases against each specimen, and the score.

What counts:

- A specimen meets the cases of the methods that it replaces, and the decoders that call one. A fault that they miss
  also meets the rest of its area. Only a case that the plain backend passes counts.
- A fault that breaks a MUST is caught only by `failed`. One that breaks a SHOULD is caught by `degraded` too.
- An error or a crash is a catch only if the fault raised it on purpose.
- A fault stops at its first catch. It meets the case that caught it last, which `--remember` notes, and then the
  bfloat16 cases, with each test taking its turn.
- A variant must pass all its cases. One marked as meeting only the MUSTs, such as a softmax in bfloat16, may be
  `degraded`.

A specimen that was not tried is listed as `NOT TRIED` with the reason, and is in no count. If it needs `--depth full`,
the exit status is unchanged, or 3 if no other specimen was chosen. If the host has no memory for its case, the exit
status is 3, unless another specimen gives 1. Its case is the one that caught it last. If that runs and nothing catches
the fault, the fault is missed.
"""

import argparse
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor, as_completed
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

from conformance.commands.selftest.score import Result, status, summary
from conformance.harness.options import whole_number
from conformance.harness.runtime import HOST_ENVIRONMENT, die_with_parent, for_keeps
from reports.outcome import Exit, UsageError
from reports.record import DEFAULT_AREAS, Depth

#: No specimen can get into an engine.
AREAS = tuple(area for area in DEFAULT_AREAS if area != "engine")
#: For each fault, the case that caught it. Trying that first only saves time: it has to catch the fault again.
CATCHES = Path(__file__).with_name("catches.tsv")
MOST_WORKERS = 8
DOTS_IN_A_LINE = 100


@cache
def earlier_catches() -> dict[str, str]:
    return dict(line.split("\t") for line in CATCHES.read_text().splitlines())


def remember(results: list[Result]) -> None:
    """Bring the catches up to date, less those of specimens that are gone."""
    from conformance.faults import specimens

    catches = earlier_catches() | {result.name: result.caught_by for result in results if result.caught_by}
    names = sorted(catches.keys() & specimens().keys())
    CATCHES.write_text("".join(f"{name}\t{catches[name]}\n" for name in names))


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--area", action="append", choices=AREAS, help="only this area's specimens; repeatable")
    parser.add_argument("--only", action="append", metavar="NAME", help="only specimens that match this pattern")
    parser.add_argument(
        "--depth", choices=("standard", "full"), default="standard", help="full: also the faults that need gigabytes"
    )
    parser.add_argument("--seed", type=whole_number(0), default=0, metavar="N", help="seed of all inputs (default: 0)")
    parser.add_argument("--remember", action="store_true", help="in a checkout: note each catch, to try it first")
    parser.add_argument("-v", "--verbose", action="store_true", help="name each specimen and the case that caught it")


def work(scratch: Path, seed: int, depth: Depth, specimen: str) -> Result:
    from conformance.commands.selftest.examiner import examiner

    return examiner(scratch, seed, depth).examine(specimen)


def main(args: argparse.Namespace) -> Exit:
    from conformance.harness.supervisor import PRELOADED, Supervisor
    from reports.bulk import cores

    with tempfile.TemporaryDirectory() as leases:
        # Simulated cards of its own, so that it neither waits for a run nor disturbs one.
        os.environ.update(HOST_ENVIRONMENT, CONFORMANCE_LEASE_DIR=leases, CONFORMANCE_SIM="cards=2")
        supervisor = Supervisor([*PRELOADED, "conformance.faults:specimens"])
        pool = ProcessPoolExecutor(min(cores(), MOST_WORKERS), multiprocessing.get_context("spawn"), die_with_parent)
        try:
            return examine_all(args, lambda name: pool.submit(work, supervisor.scratch, args.seed, args.depth, name))
        finally:
            supervisor.close()
            pool.shutdown(cancel_futures=True)


def choose(areas: list[str] | None, patterns: list[str] | None) -> list[str]:
    """The names of the specimens to try, in order."""
    with for_keeps():
        from conformance.faults import specimens

    chosen = [specimen for specimen in specimens().values() if specimen.area in (areas or AREAS)]
    if patterns:
        chosen = [specimen for specimen in chosen if any(fnmatchcase(specimen.name, pattern) for pattern in patterns)]
    if not chosen:
        raise UsageError("no specimen matches --area and --only")
    # Variants run all their cases, so they go first and the faults fill the gaps.
    chosen.sort(key=lambda specimen: specimen.is_fault)
    return [specimen.name for specimen in chosen]


def examine_all(args: argparse.Namespace, submit: Callable[[str], Future[Result]]) -> Exit:
    names = choose(args.area, args.only)
    print(f"trying {len(names)} specimens", flush=True)
    results = []
    for job in as_completed([submit(name) for name in names]):
        result = job.result()
        results.append(result)
        if args.verbose:
            print(f"{result.seconds:5.1f} s {result.cases:5} cases  {result.name}  {result.caught_by}", flush=True)
        elif not result.not_tried:
            print("." if result.right else "F", end="" if len(results) % DOTS_IN_A_LINE else "\n", flush=True)
    print(f"\n\n{summary(results)}")
    if args.remember:
        remember(results)
    return status(results)
