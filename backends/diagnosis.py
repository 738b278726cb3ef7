"""From error text to findings. One table labels failed cases and explains logs. Nothing here imports torch."""

import re
import string
from collections.abc import Callable, Iterable
from functools import cache
from typing import BinaryIO

from backends import signature
from backends.cuda import signatures as cuda
from backends.hpu import signatures as hpu
from backends.npu import signatures as npu
from backends.spec import Finding

#: Most specific first: a vendor's own wording, then what any device may say.
TABLE = {row.id: row for row in (*hpu.SIGNATURES, *npu.SIGNATURES, *cuda.SIGNATURES, *signature.SIGNATURES)}

#: After these a device cannot be trusted.
FAULTS = {
    *("cuda-access-lost", "cuda-gpu-lost", "cuda-memory-errors", "cuda-firmware-fault", "out-of-device-memory"),
    *("hpu-firmware-silent", "hpu-runtime-terminated", "npu-core-fault"),
}
Mask = Callable[[str], str]

BLOCK = 2**20
#: Each block is searched with the end of the one before, which is longer than any clue.
OVERLAP = 4096

END_OF_LITERAL = re.compile(r"\\\w|.[?*{]|[(\[|+]|(?<!\\)\.")
COLOUR = re.compile(rb"\x1b\[[0-9;?]*[A-Za-z]")
# Every clue is ASCII. Dropping the rest disposes of stray bytes, and keeps evidence safe to print.
STRAY = bytes(set(range(256)) - set(string.printable.encode()))
NO_BREAK_SPACE = "\xa0".encode()
SPACING = bytes.maketrans(b"\t\r\v\f", b" \n\n\n")
# Without digits, hex ids and punctuation, a megabyte of log has few distinct lines and fewer distinct words.
VARYING = bytes(set(range(256)) - set(b" \nghijklmnopqrstuvwxyz"))


def finding(id: str, evidence: str = "") -> Finding:
    """The diagnosis with this id."""
    return TABLE[id].finding(evidence)


def diagnose(text: str) -> list[Finding]:
    """Every known error in a text, most specific first."""
    return scan([text.encode(errors="ignore")])


def diagnose_stream(stream: BinaryIO, mask: Mask = str) -> list[Finding]:
    """The same for a log of any size, in bounded memory. `mask` sees the evidence before that is cut to size."""
    return scan(iter(lambda: stream.read(BLOCK), b""), mask)


def scan(blocks: Iterable[bytes], mask: Mask = str) -> list[Finding]:
    evidence: dict[str, str] = {}
    tail = b""
    for block in blocks:
        raw = tail + block
        tail = raw[-OVERLAP:]
        text = COLOUR.sub(b"", raw).replace(NO_BREAK_SPACE, b" ").translate(SPACING, STRAY)
        lower = text.lower()
        words = vocabulary(lower)
        for id, clue, opening in clues():
            if id in evidence or not all(word in words for word in opening):
                continue
            if match := compiled(clue).search(lower):
                evidence[id] = excerpt(text, *match.span(), mask)
    rows = [row for row in TABLE.values() if row.id in evidence]
    if any(row.severity == "error" and not row.symptom for row in rows):
        rows = [row for row in rows if not row.symptom]
    return [row.finding(evidence[row.id]) for row in sorted(rows, key=lambda row: row.severity != "error")]


def vocabulary(lower: bytes) -> bytes:
    """A text's distinct words. Ruling clues out on these is many times quicker than searching the text for each."""
    lines = set(lower.translate(None, VARYING).split(b"\n"))
    return b" ".join(set(b" ".join(lines).split()))


@cache
def clues() -> list[tuple[str, str, list[bytes]]]:
    """Each clue, with the words of its literal opening."""
    return [
        (row.id, clue, vocabulary(END_OF_LITERAL.split(clue)[0].encode()).split())
        for row in TABLE.values()
        for clue in row.clues
    ]


@cache
def compiled(clue: str) -> re.Pattern[bytes]:
    return re.compile(clue.replace(" ", r"\s{0,40}").encode())


def excerpt(text: bytes, start: int, end: int, mask: Mask) -> str:
    """A match with as much of its line as helps."""
    before = text[max(0, start - OVERLAP) : start].rpartition(b"\n")[2].decode()
    after = text[end : end + OVERLAP].partition(b"\n")[0].decode()
    match = text[start:end].decode()
    line = mask(before + match + after)
    # Masking moves the match, and may even hide a part of it.
    at = line.find(match) if match in line else len(mask(before))
    shown = line[max(0, at - 100) : at + len(match) + 120]
    if at >= 100:
        shown = "... " + line[at - 100 : at].partition(" ")[2] + shown[100:]
    return " ".join(shown.split())
