"""What the controller settles before any case runs, and hands to every worker."""

import os
import pickle
from dataclasses import dataclass
from pathlib import Path

import msgspec

from conformance.harness.options import Options
from conformance.harness.survey import Site
from reports.record import Case, Stack

FILE = "setting.pickle"
#: More workers than this on the host itself cost more in start-up and memory than they save.
HOST_WORKERS = 4


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass
class Setting:
    options: Options
    sites: list[Site]
    scratch: Path
    stack: Stack
    directory: Path | None = None  #: None when pytest only collects.
    workers: int = 1
    sealed: bool = False  #: Started by `conformance run`, which loads none of the user's pytest plugins.

    @property
    def useful_workers(self) -> int:
        """One per card; the host's cases are split."""
        cards = {(site.device_type, card.id) for site in self.sites if not site.is_host for card in site.cards}
        return max(len(cards), min(cores(), HOST_WORKERS) if any(site.is_host for site in self.sites) else 1)

    @property
    def threads(self) -> int:
        return max(1, min(8, cores() // self.workers))

    def save(self) -> None:
        (self.scratch / FILE).write_bytes(pickle.dumps(self))

    @staticmethod
    def load(scratch: str) -> "Setting":
        setting: Setting = pickle.loads(Path(scratch, FILE).read_bytes())
        return setting


class Plan(msgspec.Struct):
    """What a worker collected. The controller collects nothing, so that it need not import torch."""

    pid: int
    torch: str
    catalogue: list[str]
    lanes: list[str]  #: For each pytest item, the queue that one worker serves; empty where any worker will do.
    rows: dict[str, list[Case]]  #: By pytest node id.
