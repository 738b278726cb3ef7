"""What is settled before any case runs: what the controller tells its workers, and what they collect."""

import pickle
from dataclasses import dataclass
from pathlib import Path

import msgspec

from conformance.harness.options import Options
from conformance.harness.survey import Installation
from reports.bulk import cores
from reports.record import Case, Stack

FILE = "context.pickle"
#: More workers than this on the host itself cost more in start-up and memory than they save.
HOST_WORKERS = 4


@dataclass
class RunContext:
    options: Options
    installations: list[Installation]
    scratch: Path
    stack: Stack
    directory: Path | None = None  #: None when pytest only collects.
    workers: int = 1

    @property
    def useful_workers(self) -> int:
        """One per card; the host's cases are split."""
        cards, on_host = set(), 1
        for installation in self.installations:
            if installation.is_host:
                on_host = min(cores(), HOST_WORKERS)
            else:
                cards |= {(installation.device_type, card.id) for card in installation.cards}
        return max(len(cards), on_host)

    @property
    def threads(self) -> int:
        return max(1, min(8, cores() // self.workers))

    def save(self) -> None:
        (self.scratch / FILE).write_bytes(pickle.dumps(self))

    @staticmethod
    def load(scratch: str) -> "RunContext":
        context: RunContext = pickle.loads(Path(scratch, FILE).read_bytes())
        return context


class Plan(msgspec.Struct):
    """What a worker collected. The controller collects nothing, so that it need not import torch."""

    pid: int
    torch: str
    catalogue: list[str]
    mode_catalogues: dict[str, list[str]]
    lanes: list[str]  #: For each pytest item, the queue that one worker serves; empty where any worker will do.
    rows: dict[str, list[Case]]  #: By pytest node id.

    def all_rows(self) -> list[Case]:
        return [row for rows in self.rows.values() for row in rows]
