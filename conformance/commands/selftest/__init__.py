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
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

from conformance.harness.options import whole_number
from reports.outcome import Exit, UsageError
from reports.record import DEFAULT_AREAS, Depth

#: No specimen can get into an engine.
AREAS = tuple(area for area in DEFAULT_AREAS if area != "engine")
#: For each fault, the case that caught it. Trying that first only saves time: it has to catch the fault again.
CATCHES = Path(__file__).with_name("catches.tsv")
TOO_DEEP = "it needs --depth full"


@cache
def earlier_catches() -> dict[str, str]:
    return dict(line.split("\t") for line in CATCHES.read_text().splitlines())


@dataclass
class Result:
    name: str
    area: str
    kind: str
    is_fault: bool
    report: str
    not_tried: str = ""  #: Why the case that would catch it did not run. It is then neither caught nor missed.
    cases: int = 0
    seconds: float = 0.0
    caught_by: str = ""
    in_bfloat16: bool = False
    #: For a variant, each false alarm. For a fault, each case that ended otherwise than the fault deserves.
    remarks: list[str] = field(default_factory=list)

    @property
    def title(self) -> str:
        return f"{self.report} {self.name}".lstrip()

    @property
    def right(self) -> bool:
        return bool(self.caught_by) if self.is_fault else self.cases > 0 and not self.remarks


def table(title: str, results: list[Result], key: Callable[[Result], str]) -> list[str]:
    groups = defaultdict(list)
    for result in results:
        groups[key(result)].append(result)
    lines = [f"{title:<13}{'faults caught':>15}{'in bfloat16':>13}{'variants accepted':>19}"]
    for name, group in [*sorted(groups.items()), ("all", results)]:
        faults, variants = ([r for r in group if r.is_fault == wanted] for wanted in (True, False))
        caught, accepted = (f"{sum(r.right for r in rs)}/{len(rs)}" if rs else "-" for rs in (faults, variants))
        lines.append(f"{name:<13}{caught:>15}{sum(r.in_bfloat16 for r in faults) if faults else '-':>13}{accepted:>19}")
    return [*lines, ""]


def summary(everything: list[Result]) -> str:
    results = [result for result in everything if not result.not_tried]
    own = [result for result in results if not result.report]
    reported = sorted((result for result in results if result.report), key=lambda result: result.report)
    lines = [*table("area", own, lambda r: r.area), *table("kind", own, lambda r: r.kind)] if own else []
    if reported:
        lines += table("public bugs", reported, lambda r: r.area)
        lines += [f"caught {result.title}" for result in reported if result.right]
    for result in (result for result in results if not result.right):
        lines.append(f"{'MISSED' if result.is_fault else 'FALSE ALARM'} {result.title}, after {result.cases} cases")
        lines += [f"    {remark}" for remark in result.remarks[:3]]
    if untried := [result for result in everything if result.not_tried]:
        lines += [f"NOT TRIED {result.title}: {result.not_tried}" for result in untried]
        lines.append(f"{len(untried)} of {len(everything)} specimens were not tried, and are in no count above")
    return "\n".join(lines).rstrip()


def status(results: list[Result]) -> Exit:
    if not all(result.right or result.not_tried for result in results):
        return Exit.FAILED
    # Leaving out the deep ones is what the default asks for. A lack of memory is not.
    asked_for = [result for result in results if result.not_tried != TOO_DEEP]
    return Exit.OK if asked_for and all(result.right for result in asked_for) else Exit.INCOMPLETE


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
    from conformance.harness.runtime import HOST_ENVIRONMENT, die_with_parent
    from conformance.harness.supervisor import PRELOADED, Supervisor
    from reports.bulk import cores

    with tempfile.TemporaryDirectory() as leases:
        # Simulated cards of its own, so that it neither waits for a run nor disturbs one.
        os.environ.update(HOST_ENVIRONMENT, CONFORMANCE_LEASE_DIR=leases, CONFORMANCE_SIM="cards=2")
        supervisor, workers = Supervisor([*PRELOADED, "conformance.faults:specimens"]), min(cores(), 8)
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), die_with_parent)
        settings = supervisor.scratch, args.seed, args.depth
        try:
            return examine_all(args, lambda specimen: pool.submit(work, *settings, specimen))
        finally:
            supervisor.close()
            pool.shutdown(cancel_futures=True)


def examine_all(args: argparse.Namespace, submit: Any) -> Exit:
    from conformance.faults import specimens

    chosen = [
        specimen
        for specimen in specimens().values()
        if specimen.area in (args.area or AREAS) and any(fnmatchcase(specimen.name, p) for p in args.only or "*")
    ]
    if not chosen:
        raise UsageError("no specimen matches --area and --only")
    print(f"trying {len(chosen)} specimens", flush=True)
    # Variants run all their cases, so they go first and the faults fill the gaps.
    chosen.sort(key=lambda specimen: specimen.is_fault)
    jobs = [submit(specimen.name) for specimen in chosen]
    results = []
    for job in as_completed(jobs):
        results.append(result := job.result())
        if args.verbose:
            print(f"{result.seconds:5.1f} s {result.cases:5} cases  {result.name}  {result.caught_by}", flush=True)
        elif not result.not_tried:
            print("." if result.right else "F", end="" if len(results) % 100 else "\n", flush=True)
    print(f"\n\n{summary(results)}")
    if args.remember:
        catches = earlier_catches() | {result.name: result.caught_by for result in results if result.caught_by}
        CATCHES.write_text(
            "".join(f"{name}\t{catches[name]}\n" for name in sorted(catches.keys() & specimens().keys()))
        )
    return status(results)
