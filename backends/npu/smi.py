"""The tables that `npu-smi` prints. It has no machine-readable form, and its columns vary by chip and release."""

import re
from dataclasses import dataclass
from itertools import pairwise

from backends.spec import MiB, Reading


@dataclass(frozen=True)
class Chip:
    card: int
    chip: int
    name: str
    health: str
    reading: Reading


def rows(text: str) -> list[list[str]]:
    return [[cell.strip() for cell in line.strip().strip("|").split("|")] for line in text.splitlines() if "|" in line]


def number(word: str) -> float | None:
    """A missing value is printed as `-` or `NA`."""
    return float(word) if re.fullmatch(r"-?\d+(\.\d+)?", word) else None


def chips(text: str) -> list[Chip]:
    """The device table of `npu-smi info`, where each chip takes two rows."""
    table = rows(text.partition("Process id")[0])
    found = []
    for first, second in pairwise(table):
        # Only a first row has a name after its id. The 950 gives the two a cell each.
        head = re.fullmatch(r"(\d+) +(.*[A-Za-z].*|\d{3,})", " ".join(first[:-2]))
        if head is None or len(second) != len(first):
            continue
        power, celsius = [*first[-1].split(), "", ""][:2]
        # HBM, where there is any, is the last pair.
        pairs = [(int(used), int(total)) for used, total in re.findall(r"(\d+) */ *(\d+)", second[-1]) if int(total)]
        used, total = (size * MiB for size in pairs[-1]) if pairs else (None, None)
        reading = Reading(watts=number(power), celsius=number(celsius), memory_used=used, memory_total=total)
        chip = re.match(r"\d+", second[0])
        found.append(Chip(int(head[1]), int(chip[0]) if chip else 0, head[2], first[-2], reading))
    return found


def processes(text: str) -> list[tuple[str, int]]:
    """The process table of `npu-smi info`, as card and pid."""
    table = rows(text.partition("Process id")[2])
    return [(row[0].split()[0], int(row[1])) for row in table if len(row) > 2 and row[0] and row[1].isdecimal()]


def logical_ids(text: str) -> dict[tuple[int, int], int]:
    """`npu-smi info -m`: the logical id of each card and chip. Empty on the 950, which has no such column."""
    if "Chip Logic ID" not in text:
        return {}
    found = re.findall(r"^\s*(\d+)[ \t]+(\d+)[ \t]+(\d+)[ \t]", text, re.MULTILINE)
    return {(int(card), int(chip)): int(logical) for card, chip, logical in found}
