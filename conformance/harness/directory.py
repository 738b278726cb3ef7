"""The run directory. No run overwrites another."""

import re
import tempfile
import time
from pathlib import Path

from reports.journal import JOURNAL
from reports.outcome import UsageError, users_paths


def refuse_used(directory: Path | None) -> None:
    if directory and directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise UsageError(f"--out: {directory} is not an empty directory, and a run never overwrites: name a new one")


def claim_directory(directory: Path | None, backends: list[str]) -> Path:
    """A run directory that no other run has, even one that starts at the same moment."""
    refuse_used(directory)
    with users_paths():
        if directory is None:
            Path("results").mkdir(exist_ok=True)
            names = re.sub(r"[^\w-]+", "_", "-".join(backends))[:60]
            directory = Path(tempfile.mkdtemp(prefix=time.strftime(f"%Y%m%d-%H%M%S-{names}-"), dir="results"))
            directory.chmod(Path("results").stat().st_mode & 0o777)
        directory.mkdir(parents=True, exist_ok=True)
        (directory / JOURNAL).touch(exist_ok=False)
        (directory / "allure-results").mkdir()
    return directory.resolve()
