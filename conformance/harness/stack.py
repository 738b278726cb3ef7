"""What a run's record says of the suite, the host and the backends under test."""

import hashlib
import platform
from pathlib import Path

from conformance import version
from conformance.harness.survey import Installation
from reports.record import BackendInfo, CardInfo, Stack

ROOT = Path(__file__).resolve().parents[2]


def revision() -> str:
    """A digest of the suite's source, which is the same in a checkout and a wheel and notices uncommitted edits."""
    digest = hashlib.sha256()
    sources = sorted([*ROOT.glob("conformance/**/*.py"), *ROOT.glob("backends/**/*.py")])
    for path in [ROOT / "markers.py", *sources]:
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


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
