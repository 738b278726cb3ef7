"""What is settled before any case runs: the stack under test, the run directory, and the workers."""

import hashlib
import pickle
import platform
import re
import tempfile
import time
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import msgspec

from conformance.harness.options import Options
from conformance.harness.survey import Installation
from reports.bulk import cores
from reports.journal import JOURNAL
from reports.outcome import UsageError, users_paths
from reports.record import BackendInfo, CardInfo, Case, Stack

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


ROOT = Path(__file__).resolve().parents[2]


def revision() -> str:
    """A digest of the suite's source, which is the same in a checkout and a wheel and notices uncommitted edits."""
    digest = hashlib.sha256()
    for path in [ROOT / "markers.py", *sorted([*ROOT.glob("conformance/**/*.py"), *ROOT.glob("backends/**/*.py")])]:
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def version() -> str:
    try:
        return metadata.version("accel-conformance")
    except metadata.PackageNotFoundError:
        return "checkout"


def stack_of(installations: list[Installation]) -> Stack:
    return Stack(
        suite=version(),
        revision=revision(),
        python=platform.python_version(),
        os=f"{platform.system()} {platform.release()} {platform.machine()}",
        host=platform.node(),
        backends={
            installation.name: BackendInfo(
                installation.state,
                installation.reason,
                installation.simulated,
                [CardInfo(str(card.index), card.id, card.name) for card in installation.visible],
                installation.versions,
                installation.revision,
            )
            for installation in installations
        },
    )


def refuse_used(directory: Path | None) -> None:
    if directory and directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise UsageError(f"--out: {directory} is not an empty directory, and a run never overwrites: name a new one")


def claim_directory(directory: Path | None, installations: list[Installation]) -> Path:
    """A run directory that no other run has, even one that starts at the same moment."""
    refuse_used(directory)
    with users_paths():
        if directory is None:
            Path("results").mkdir(exist_ok=True)
            names = re.sub(r"[^\w-]+", "_", "-".join(installation.name for installation in installations))[:60]
            directory = Path(tempfile.mkdtemp(prefix=time.strftime(f"%Y%m%d-%H%M%S-{names}-"), dir="results"))
            directory.chmod(Path("results").stat().st_mode & 0o777)
        directory.mkdir(parents=True, exist_ok=True)
        (directory / JOURNAL).touch(exist_ok=False)
        (directory / "allure-results").mkdir()
    return directory.resolve()
