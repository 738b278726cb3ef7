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
    lines = [line.strip().strip("|") for line in text.splitlines() if "|" in line]
    return [[cell.strip() for cell in line.split("|")] for line in lines]


def number(word: str) -> float | None:
    """A missing value is printed as `-` or `NA`."""
    return float(word) if re.fullmatch(r"-?\d+(\.\d+)?", word) else None


def memory(cell: str) -> tuple[int, int] | tuple[None, None]:
    """Bytes in use and in all. The cell has a pair for each kind of memory, and HBM, where there is any, comes last."""
    for used, total in reversed(re.findall(r"(\d+) */ *(\d+)", cell)):
        if int(total):
            return int(used) * MiB, int(total) * MiB
    return None, None


def reading(sensors: str, usage: str) -> Reading:
    """From the last cell of a chip's first row, which starts with power and temperature, and that of its second."""
    values = map(number, sensors.split())
    watts = next(values, None)
    celsius = next(values, None)
    used, total = memory(usage)
    return Reading(watts=watts, celsius=celsius, memory_used=used, memory_total=total)


def chips(text: str) -> list[Chip]:
    """The device table of `npu-smi info`, where each chip takes two rows."""
    table = rows(text.partition("Process id")[0])
    found = []
    for first, second in pairwise(table):
        # Only a first row has a name after its id. The 950 gives the two a cell each.
        head = re.fullmatch(r"(\d+) +(.*[A-Za-z].*|\d{3,})", " ".join(first[:-2]))
        if head is None or len(second) != len(first):
            continue
        chip_id = re.match(r"\d+", second[0])
        chip = Chip(
            card=int(head[1]),
            chip=int(chip_id[0]) if chip_id else 0,
            name=head[2],
            health=first[-2],
            reading=reading(first[-1], second[-1]),
        )
        found.append(chip)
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
