"""A simulated card's owner, memory and load, kept in locked files so that they hold across processes and deaths."""

import contextlib
import fcntl
import os
import struct
import time
import uuid
from typing import NamedTuple

from backends.locks import lock_directory, open_lock
from backends.spec import MiB

IDLE_WATTS, LIMIT_WATTS = 60.0, 350.0
#: The sensor shows a load for this long after it ends.
SENSOR_SECONDS = 1.0
ACCOUNT = struct.Struct("qdd")
#: Each user has a simulated machine of their own, since none may read or remove another's files.
PREFIX = f"sim{os.getuid()}"


class Account(NamedTuple):
    """What one living process has on a card."""

    memory: int = 0
    load: float = 0.0  #: From 0 to 1.
    loaded_at: float = 0.0


def accounts(card_id: str) -> list[Account]:
    """Reading them also clears away those of the dead, which starts the card's reset."""
    found = []
    for path in lock_directory().glob(f"{PREFIX}-{card_id}.*.memory"):
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                found.append(Account(*ACCOUNT.unpack(file.read().ljust(ACCOUNT.size, b"\0"))))
            else:
                stamp(f"{PREFIX}-{card_id}.released")
                path.unlink()
    return found


def stamp(name: str) -> None:
    """Note the time under this name. By way of a new file, so that nobody reads half of it."""
    path = lock_directory() / f"{name}.{uuid.uuid4().hex}"
    path.write_text(repr(time.time()))
    path.replace(path.with_name(name))


def stamped(name: str) -> float:
    try:
        return float((lock_directory() / name).read_text())
    except (FileNotFoundError, ValueError):
        return 0.0


def used(card_id: str) -> int:
    return sum(account.memory for account in accounts(card_id))


def watts(card_id: str) -> float:
    recent = (account.load for account in accounts(card_id) if time.time() - account.loaded_at < SENSOR_SECONDS)
    return IDLE_WATTS + (LIMIT_WATTS - IDLE_WATTS) * min(1.0, sum(recent))


def boot() -> float:
    """Changes whenever the simulated host loses power."""
    return stamped(f"{PREFIX}.boot")


def lose_power() -> None:
    stamp(f"{PREFIX}.boot")


class Holding:
    """This process's hold on a card."""

    def __init__(self, card_id: str, total: int, exclusive: bool, delay: float) -> None:
        self.id, self.total, self.account = card_id, total, Account()
        self.owner = open_lock(f"{PREFIX}-{card_id}.card")
        try:
            fcntl.flock(self.owner, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RuntimeError(f"sim: card {card_id} is held by another process") from None
        if not accounts(card_id):
            reset_ends = stamped(f"{PREFIX}-{card_id}.released") + delay
            time.sleep(min(delay, max(0.0, reset_ends - time.time())))
        # Locked before it has the name that others look for, since they remove the accounts that nobody locks.
        path = lock_directory() / f"{PREFIX}-{card_id}.{uuid.uuid4().hex}.new"
        self.file = path.open("wb", buffering=0)
        fcntl.flock(self.file, fcntl.LOCK_EX)
        path.rename(path.with_suffix(".memory"))

    def book(self, size: int) -> None:
        """Take this many bytes, or give them back if negative."""
        if size >= MiB and size > (free := self.total - used(self.id)):
            raise MemoryError(f"sim: out of memory on card {self.id}: {size} bytes asked for, {free} free")
        self._publish(self.account._replace(memory=self.account.memory + size))

    def work(self, load: float) -> None:
        self._publish(self.account._replace(load=load, loaded_at=time.time()))

    def _publish(self, account: Account) -> None:
        self.account = account
        os.pwrite(self.file.fileno(), ACCOUNT.pack(*account), 0)
