"""Files that processes on one host lock to take turns. The kernel frees a lock when its holder dies."""

import contextlib
import os
from io import FileIO
from pathlib import Path
from urllib.parse import quote


def lock_directory() -> Path:
    # Not TMPDIR, which differs between users and jobs that share the same cards.
    directory = Path(os.environ.get("CONFORMANCE_LEASE_DIR") or "/tmp/accel-conformance-leases")
    with contextlib.suppress(FileExistsError):
        directory.mkdir(parents=True)
        directory.chmod(0o777)
    return directory


def open_lock(name: str) -> FileIO:
    """A file to `flock`. Reading is enough for that, so another user's file serves too."""
    mask = os.umask(0o022)
    try:
        return FileIO(os.open(lock_directory() / quote(name, ""), os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o644))
    finally:
        os.umask(mask)
