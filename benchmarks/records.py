"""Inputs of any size for the commands that read runs and logs."""

import itertools
from pathlib import Path

from msgspec.structs import replace

from reports import abstract, store
from reports.record import CardInfo, Run


def on_cards(run: Run, count: int) -> Run:
    """A single-card run as if each of `count` cards had given its results."""
    devices = [str(index) for index in range(count)]
    cards = [CardInfo(device, device, "card") for device in devices]
    backends = {name: replace(info, cards=cards) for name, info in run.stack.backends.items()}
    cases = [replace(case, device=device) for device in devices for case in run.cases]
    return replace(run, stack=replace(run.stack, backends=backends), cases=cases)


def write_copies(run: Run, folder: Path, count: int) -> list[Path]:
    nights = [folder / str(number) for number in range(count)]
    for night in nights:
        copy = replace(run, id=f"{run.id}-{night.name}")
        abstract.write(copy, store.save(copy, night), night)
    return nights


def write_log(path: Path, megabytes: float) -> Path:
    """An engine's log whose last line is a known error."""
    lines = (
        f"INFO 01-02 10:{n % 60:02}:07 [loggers.py:111] request {n * 7919} done in {n % 977} ms\n"
        for n in itertools.count()
    )
    with path.open("w") as file:
        file.writelines(itertools.islice(lines, int(megabytes * 15000)))
        file.write("RuntimeError: synStatus=26 [Generic failure] Device acquire failed.\n")
    return path
