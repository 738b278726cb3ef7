"""`conformance signoff`: approve or reject a candidate run against a baseline."""

import argparse
from datetime import datetime, timezone
from pathlib import Path

from reports import bulk, store
from reports.outcome import Exit, UsageError
from reports.signoff import bundle, sheet
from reports.signoff.policy import SLOWDOWN, Options


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--baseline", required=True, type=Path, metavar="RUN_DIR", help="the run on the stack in use")
    add("--candidate", required=True, type=Path, metavar="RUN_DIR", help="the run on the stack to be approved")
    add("--waivers", type=Path, metavar="FILE", help="TOML: known faults to excuse for a while")
    add("--scope", type=Path, metavar="FILE", help="TOML: a narrower list of what the candidate must have run")
    add(
        "--slowdown",
        type=float,
        default=SLOWDOWN,
        metavar="PERCENT",
        help="report a slowdown beyond both this and the noise (default: %(default)g)",
    )
    add("--block-slowdowns", action="store_true", help="reject on such a slowdown")
    add("--out", required=True, type=Path, metavar="DIR", help="where to write the evidence bundle")


@bulk.uncollected()
def main(args: argparse.Namespace) -> Exit:
    if not 0 <= args.slowdown < float("inf"):
        raise UsageError(f"--slowdown takes a percentage of 0 or more, not {args.slowdown}")
    options = Options(datetime.now(timezone.utc).date(), args.slowdown, args.block_slowdowns)
    runs = store.load(args.baseline), store.load(args.candidate)
    verdict = bundle.create(*runs, args.waivers, args.scope, options, args.out)
    print(sheet.as_text(verdict))
    print(f"Evidence: {args.out / 'signoff.html'}, bundle digest {bundle.digest(args.out)}")
    return verdict.exit_status()
