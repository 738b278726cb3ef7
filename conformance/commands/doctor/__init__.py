"""`conformance doctor`. This process never imports torch."""

import argparse
import json
import os
import sys
import textwrap
from dataclasses import asdict
from io import BufferedReader
from pathlib import Path
from typing import cast

from backends import registry
from backends.diagnosis import KINDS, Explanation, explain_stream
from backends.spec import Finding
from reports import secrets
from reports.outcome import Exit, UsageError
from reports.text import line, plural

COMPRESSED = (".gz", ".tgz", ".bz2", ".xz", ".zst", ".zip", ".7z")
#: The first bytes of those formats, for a log that is piped in or has another name.
COMPRESSED_STARTS = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"PK\x03\x04", b"7z\xbc\xaf")
WIDTH = 100
#: By each examined backend's name, its versions.
Checked = dict[str, dict[str, str]]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", metavar="B", help="check this backend (default: each vendor that has a trace)")
    parser.add_argument(
        "--log",
        metavar="FILE",
        help="explain this log instead of checking the machine, whatever --backend names; - is stdin",
    )
    parser.add_argument("--list", action="store_true", help="list the errors that a log is searched for")
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")


def main(args: argparse.Namespace) -> Exit:
    if args.list and (args.backend is not None or args.log is not None):
        raise UsageError("--list checks nothing, so it takes neither --backend nor --log")
    if args.list:
        print(table_as_json() if args.json else table_as_text())
        return Exit.OK
    try:
        if args.backend is not None:
            registry.locate(args.backend)  # A misspelt name is refused beside --log too.
        findings = report_machine(args) if args.log is None else report_log(args)
    except registry.UnknownBackend as error:
        raise UsageError(str(error)) from error
    if any(finding.severity == "error" for finding in findings):
        return Exit.FAILED
    absent = any(finding.id == "hardware-absent" for finding in findings)
    return Exit.INCOMPLETE if absent and os.environ.get("CI") else Exit.OK


def report_machine(args: argparse.Namespace) -> list[Finding]:
    findings, checked = check_machine(args.backend)
    if args.json:
        print_json(findings, checked=checked)
        return findings
    heading = [line(f"{name}: {describe(facts)}", 1000) for name, facts in checked.items()]
    if args.backend is None and list(checked) == ["cpu"]:
        heading.append("There is no trace of NVIDIA, AMD, Gaudi or Ascend hardware.")
    print_blocks("\n".join(heading), *map(render, findings), tally(findings) or "No problem found.")
    return findings


def report_log(args: argparse.Namespace) -> list[Finding]:
    explanation = read_log(args.log)
    findings, first = explanation.findings, explanation.first_error
    if args.json:
        print_json(findings, checked={}, first_error=first)
        return findings
    known = any(finding.severity == "error" for finding in findings)
    verdict = "" if known else "No known error is in this log."
    first_error = f"The first error in the log is:\n{wrapped('', first)}" if first else ""
    print_blocks(*map(render, findings), tally(findings), verdict, first_error)
    return findings


def print_json(findings: list[Finding], **more: object) -> None:
    print(json.dumps({"findings": [asdict(finding) for finding in findings], **more}, indent=2))


def print_blocks(*blocks: str) -> None:
    print("\n\n".join(filter(None, blocks)))


def read_log(name: str) -> Explanation:
    if name == "-" and sys.stdin is None:
        raise UsageError("cannot read the log: standard input is closed")
    if name.lower().endswith(COMPRESSED):
        raise compressed(name)
    try:
        if name == "-":
            return read_text(cast(BufferedReader, sys.stdin.buffer), "the log on standard input")
        with Path(name).open("rb") as stream:
            return read_text(stream, name)
    except OSError as error:
        raise UsageError(f"cannot read the log {name!r}: {error.strerror}") from error


def read_text(stream: BufferedReader, name: str) -> Explanation:
    # No clue matches compressed bytes, so such a log would pass for a healthy one.
    if stream.peek().startswith(COMPRESSED_STARTS):
        raise compressed(name)
    return explain_stream(stream, secrets.mask)


def compressed(name: str) -> UsageError:
    return UsageError(f"{line(name)} is compressed: unpack it, or pipe its text into `conformance doctor --log -`")


def table_as_text() -> str:
    blocks = []
    for kind, rows in KINDS.items():
        blocks.append(f"{kind}\n{'-' * len(kind)}")
        blocks += [render(row.finding(), " (symptom)" if row.symptom else "") for row in rows]
    return "\n\n".join(blocks)


def table_as_json() -> str:
    listed = []
    for kind, rows in KINDS.items():
        listed += [asdict(row.finding()) | {"kind": kind, "symptom": row.symptom} for row in rows]
    return json.dumps({"findings": listed}, indent=2)


def check_machine(backend: str | None) -> tuple[list[Finding], Checked]:
    """The findings come with errors first."""
    from conformance.commands.doctor.examine import examine, present_vendors
    from conformance.system import ledger

    # Whichever backend is asked for: all of them share the host's supplies.
    findings = ledger.findings()
    checked: Checked = {}
    names = [backend] if backend else present_vendors()
    for name in names or ["cpu"]:
        result = examine(name)
        checked[name] = result.versions
        findings += result.findings
        if result.absent:
            cause = f"There is no trace of {name} hardware, its driver or its torch plugin, so nothing was checked."
            step = "Run this on the machine, and in the container, that is meant to have the cards."
            findings.append(Finding("hardware-absent", cause, step, severity="warning"))
        elif result.simulated:
            checked[name] |= {"hardware": "simulated"}
    return sorted(dict.fromkeys(findings), key=lambda finding: finding.severity != "error"), checked


def describe(facts: dict[str, str]) -> str:
    return ", ".join(f"{key} {value}" for key, value in facts.items()) or "no version is known"


def render(finding: Finding, remark: str = "") -> str:
    parts = {"cause:": finding.cause, "seen:": finding.evidence, "next:": finding.next_step}
    rows = [wrapped(f"{label:7}", text) for label, text in parts.items() if text]
    return "\n".join([line(f"{finding.severity}: {finding.id}{remark}"), *rows])


def wrapped(label: str, text: str) -> str:
    indent = " " * (2 + len(label))
    return textwrap.fill(
        f"  {label}{line(text, 1500)}", WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def tally(findings: list[Finding]) -> str:
    counts = {kind: sum(finding.severity == kind for finding in findings) for kind in ("error", "warning")}
    return ", ".join(plural(count, kind) for kind, count in counts.items() if count)
