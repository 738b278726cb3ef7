"""The journal: results on disk as they arrive, so that a killed run loses only the case in flight.

Each line is `{"run": ...}`, the whole record so far, or `{"case": ...}`, which replaces that case's row in it.
"""

import os
from pathlib import Path

import msgspec

from reports.record import Case, Run

JOURNAL = "journal.jsonl"


class Line(msgspec.Struct, omit_defaults=True):
    run: Run | None = None
    case: Case | None = None


def key(case: Case) -> tuple[str, str, str]:
    return case.backend, case.device, case.id


def append(directory: Path, line: Line) -> None:
    """All of the line or none: half of one would make every later line unreadable."""
    file = (directory / JOURNAL).open("ab")
    size = file.tell()
    try:
        with file:
            file.write(msgspec.json.encode(line) + b"\n")
    except OSError:
        os.truncate(directory / JOURNAL, size)
        raise


def replay(directory: Path) -> Run | None:
    """The record as far as the journal goes; None if it ends before its first line does."""
    run = None
    cases: dict[tuple[str, str, str], Case] = {}
    # What follows the last newline was cut off in mid-write.
    for text in (directory / JOURNAL).read_bytes().split(b"\n")[:-1]:
        line = msgspec.json.decode(text, type=Line)
        if line.run:
            run, cases = line.run, {key(case): case for case in line.run.cases}
        if line.case:
            cases[key(line.case)] = line.case
    if run:
        run.cases = list(cases.values())
    return run
