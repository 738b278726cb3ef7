"""From error text to findings. One table labels failed cases and explains logs. Nothing here imports torch."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import BinaryIO

from backends.cuda import signatures as cuda
from backends.cuda import xid
from backends.hpu import faults
from backends.hpu import signatures as hpu
from backends.logs import (
    binaries,
    collectives,
    engines,
    host,
    installs,
    kernels,
    memory,
    network,
    platforms,
    running,
    toolchain,
    xpu,
)
from backends.logs.search import Search
from backends.logs.text import BLOCK, Hit, Mask, spaced
from backends.npu import hccl, operators
from backends.npu import signatures as npu
from backends.rocm import signatures as rocm
from backends.signature import Detail, Signature
from backends.spec import Finding

#: Most specific first: a vendor's own wording, then what any device may say, and last what follows from anything.
KINDS = {
    "Gaudi": (*hpu.SIGNATURES, *faults.SIGNATURES),
    "Ascend": (*npu.SIGNATURES, *operators.SIGNATURES, *hccl.SIGNATURES, *operators.WRAPPERS),
    "AMD": rocm.SIGNATURES,
    "NVIDIA": (platforms.CUDA_ELSEWHERE, *xid.SIGNATURES, *cuda.SIGNATURES),
    "Intel GPU": xpu.SIGNATURES,
    "Memory": memory.SIGNATURES,
    "Compilers": toolchain.SIGNATURES,
    "Kernels and graphs": (*kernels.SIGNATURES, *running.SIGNATURES),
    "Platforms": platforms.SIGNATURES,
    "Models and settings": engines.SIGNATURES,
    "Installation": (*binaries.SIGNATURES, *installs.SIGNATURES),
    "Host": host.SIGNATURES,
    "Ranks and network": (*network.SIGNATURES, *collectives.SIGNATURES),
    "Any other": (engines.ADVICE,),
}
TABLE = {row.id: row for rows in KINDS.values() for row in rows}
FOR_CASES = [row for row in TABLE.values() if not row.logs_only]
#: After these a device cannot be trusted.
FAULTS = {row.id for row in FOR_CASES if row.fault}

#: The most characters that one name from a log may bring into the advice.
LONGEST_NAME = 160


@dataclass(frozen=True)
class Explanation:
    """What a log shows."""

    findings: list[Finding]
    #: The first real error, where no finding gives its cause.
    first_error: str | None


def finding(id: str, evidence: str = "") -> Finding:
    """The diagnosis with this id."""
    return TABLE[id].finding(evidence)


def diagnose(text: str) -> list[Finding]:
    """The known errors in what a device process said, the cause first. No fault of the device is left out."""
    search = Search(FOR_CASES, [text.encode(errors="ignore")])
    rows = reported(search)
    rows += [row for row in FOR_CASES if row.fault and row.id in search.errors and row not in rows]
    return [advised(row, search, str) for row in rows]


def explain_stream(stream: BinaryIO, mask: Mask = str) -> Explanation:
    """Explain a log of any size, in bounded memory. `mask` sees the log's text before that is cut to size."""
    return explain(iter(lambda: stream.read(BLOCK), b""), mask)


def explain(chunks: Iterable[bytes], mask: Mask = str) -> Explanation:
    search = Search(list(TABLE.values()), chunks)
    rows = reported(search)
    causes = [search.errors[row.id] for row in rows if is_cause(row)]
    first = search.first
    if not (first or causes):
        first = search.fallback
    if first and not all(map(first.is_earlier_than, causes)):
        first = None
    return Explanation([advised(row, search, mask) for row in rows], first.shown(mask) if first else None)


def is_cause(row: Signature) -> bool:
    return row.severity == "error" and not row.symptom


def reported(search: Search) -> list[Signature]:
    """The causes in the order of the log, or else the one symptom that says most; then the warnings."""
    rows: list[Signature] = []
    for row in search.rows:
        if holds(row, search) and not any(reads_the_same_words(row, earlier, search) for earlier in rows):
            rows.append(row)
    outranked = {id for row in rows for id in row.instead_of}
    rows = [row for row in rows if row.id not in outranked]
    causes = sorted(filter(is_cause, rows), key=lambda row: search.errors[row.id].start)
    causes = [row for row in causes if row is causes[0] or not row.first_only]
    symptoms = [row for row in rows if row.symptom]
    return [*(causes or symptoms[:1]), *(row for row in rows if row.severity == "warning")]


def holds(row: Signature, search: Search) -> bool:
    hit = search.errors.get(row.id)
    if hit is None or not all(clue in search.context for clue in row.needs):
        return False
    if not (row.first_only and search.first):
        return True
    # A cause may stand on a later line of the first error's own message. A symptom there is its aftermath.
    return search.first.hit.start >= hit.line_start if row.symptom else not search.first.is_earlier_than(hit)


def reads_the_same_words(row: Signature, earlier: Signature, search: Search) -> bool:
    """A symptom's words may hold a cause. Otherwise the earlier row is the more specific."""
    one, other = search.errors[row.id], search.errors[earlier.id]
    return is_cause(earlier) and one.start < other.end and other.start < one.end


def advised(row: Signature, search: Search, mask: Mask) -> Finding:
    """A row's finding, with the log's own numbers and names at the head of its advice."""
    hit = search.errors[row.id]
    places = [(detail, search.context.get(detail.clue) if detail.anywhere else hit) for detail in row.details]
    sentences = [sentence(detail, place, mask) for detail, place in places if place]
    advice = " ".join(dict.fromkeys(filter(None, [*sentences, row.next_step])))
    return replace(row.finding(hit.excerpt(mask)), next_step=advice)


def sentence(detail: Detail, hit: Hit, mask: Mask) -> str:
    match = re.search(spaced(detail.clue), hit.passage(mask), re.IGNORECASE)
    if match is None:
        return ""
    names = [" ".join(name.split())[:LONGEST_NAME] for name in match.groups("")]
    return detail.sentence.format(*names) if isinstance(detail.sentence, str) else detail.sentence(*names)
