"""`conformance verify`: check a sign-off bundle and derive its verdict again."""

import argparse
from datetime import datetime, timezone
from pathlib import Path

from reports import bulk
from reports.outcome import Exit, UsageError
from reports.signoff import bundle, sheet
from reports.signoff.verdict import RULES


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", type=Path, metavar="DIR", help="what `conformance signoff` wrote")
    parser.add_argument("--digest", metavar="SHA256", help="the bundle digest that `signoff` printed")


@bulk.uncollected()
def main(args: argparse.Namespace) -> Exit:
    verdict = bundle.verify(args.bundle)
    digest = bundle.digest(args.bundle)
    if args.digest is not None and args.digest.strip().lower() != digest:
        raise UsageError(f"{args.bundle} is not the bundle that was signed: its digest is {digest}")
    if verdict.rules == RULES:
        print(f"Every file is intact, and the verdict of {verdict.options.date} follows from the records.")
    else:
        print(f"Every file is intact. The stored verdict of {verdict.options.date} was not derived again.")
        print(f"An earlier release wrote it, by rules {verdict.rules} where this one has {RULES}: check the digest.")
    print(f"Bundle digest {digest}")
    for number, use in enumerate(verdict.waivers, 1):
        if use.excused and use.waiver.expires < datetime.now(timezone.utc).date():
            print(f"The verdict relies on waiver {number}, which has since expired.")
    print(f"{verdict.verdict.upper()}: {sheet.headline(verdict)}")
    return verdict.exit_status()
