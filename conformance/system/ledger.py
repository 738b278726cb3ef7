"""The step in flight, on disk before it starts, so that the next run or `doctor` can name what took the host down.

An entry goes when its step ends, however that happens, unless the host has restarted meanwhile. So an entry from
another boot is a step that the host did not survive.

Ctrl-C, a kill and an orderly shutdown leave no such record. A hard reset during a step does. So does a kill of the
whole container, if the host restarts before the next run or `doctor`.
"""

import contextlib
import fcntl
import os
import signal
import subprocess
import sys
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import psutil

from backends.diagnosis import finding
from backends.sim import card as sim
from backends.spec import Finding
from conformance.harness.runtime import python_command
from reports import store
from reports.outcome import UsageError
from reports.text import line

BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
ENTRY_LIMIT = 1 << 20


class Entry(msgspec.Struct):
    device_type: str
    simulated: bool
    boot: str
    started: str
    step: str


def directory() -> Path:
    # Not a home folder, which other users cannot read and other hosts may share.
    return Path(os.environ.get("CONFORMANCE_STATE_DIR") or "/var/tmp/accel-conformance").absolute()


def is_volatile() -> bool:
    """Whether the ledger's folder is in memory, where a power loss would take it along."""
    place = directory().resolve()
    mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    nearest = next((mounts[path] for path in (place, *place.parents) if path in mounts), "")
    return nearest in ("tmpfs", "ramfs")


def boot(device_type: str) -> str:
    host = BOOT_ID.read_text().strip() if BOOT_ID.exists() else f"{psutil.boot_time():.0f}"
    return f"{host} {sim.boot()}" if device_type == "sim" else host


def read(path: Path) -> Entry | None:
    """Anyone may write to the folder, so what is no entry is passed over."""
    try:
        return store.decode(store.read(path, ENTRY_LIMIT), Entry, path)
    except (OSError, UsageError):
        return None


def settle(path: Path) -> None:
    """Drop an entry whose host has stayed up."""
    if (entry := read(path)) and entry.boot == boot(entry.device_type):
        path.unlink(missing_ok=True)
        store.sync_folder(path.parent)


def drop_if_abandoned(path: Path) -> None:
    """A kill that took the guard too, such as a container's, leaves an entry that a restart would make a trip."""
    lock_path = path.with_suffix(".lock")
    with contextlib.suppress(OSError), lock_path.open("rb") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)  # Raises while the step's process lives.
        settle(path)
        lock_path.unlink()


def findings(device_type: str | None = None) -> list[Finding]:
    """One for each step that the host went down in, on any kind of device or on this one."""
    found = []
    for path in sorted(directory().glob("power-*.json")):
        entry = read(path)
        if entry is None or device_type not in (None, entry.device_type):
            continue
        if entry.boot == boot(entry.device_type):
            drop_if_abandoned(path)
            continue
        host = "simulated host" if entry.simulated else "host"
        evidence = f"the {host} went down in the power step of {entry.started} on {entry.device_type}: {entry.step}"
        trip = finding("power-supply-trip", line(evidence, 1000))
        found.append(replace(trip, next_step=f"{trip.next_step} Once that is dealt with, delete {path}."))
    return found


@dataclass
class Ledger:
    path: Path
    device_type: str
    simulated: bool

    @contextlib.contextmanager
    def step(self, description: str) -> Iterator[None]:
        entry = Entry(self.device_type, self.simulated, boot(self.device_type), store.now(), description)
        store.write(self.path, msgspec.json.encode(entry), sync=True)
        try:
            yield
        finally:
            settle(self.path)


@contextlib.contextmanager
def opened(device_type: str, simulated: bool) -> Iterator[Ledger]:
    """A ledger, with a guard: a process that outlives any kill of this one just long enough to drop the entry."""
    folder = directory()
    if not folder.is_dir():
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o1777)
        store.sync_folder(folder.parent)
    path = folder / f"power-{uuid.uuid4().hex}.json"
    with path.with_suffix(".lock").open("xb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        command = python_command(__name__, str(path))
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as guard:
            assert guard.stdout
            if not guard.stdout.readline():
                raise OSError("the ledger's guard did not start")
            yield Ledger(path, device_type, simulated)


def main() -> None:
    """The guard. An orderly shutdown signals every process, and is no power loss either."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    path = Path(sys.argv[1])
    with contextlib.suppress(BrokenPipeError):
        os.write(1, b"\n")
    sys.stdin.buffer.read()
    settle(path)
    path.with_suffix(".lock").unlink(missing_ok=True)
