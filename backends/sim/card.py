"""One simulated card's owner and memory, kept in locked files so that they hold across processes and their deaths."""

import contextlib
import fcntl
import os
import uuid

from backends.locks import lock_directory, open_lock


class Holding:
    """This process's hold on a card."""

    def __init__(self, card_id: str, total: int, exclusive: bool) -> None:
        self.id, self.total, self.own = card_id, total, 0
        self.owner = open_lock(f"sim-{card_id}.card")
        try:
            fcntl.flock(self.owner, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RuntimeError(f"sim: card {card_id} is held by another process") from None
        # Locked before it has the name that others look for, since they remove the accounts that nobody locks.
        path = lock_directory() / f"sim-{card_id}.{uuid.uuid4().hex}.new"
        self.account = path.open("wb", buffering=0)
        fcntl.flock(self.account, fcntl.LOCK_EX)
        path.rename(path.with_suffix(".memory"))
        self.used()

    def used(self) -> int:
        """Bytes that all living processes hold on the card."""
        total = 0
        for path in lock_directory().glob(f"sim-{self.id}.*.memory"):
            with contextlib.suppress(FileNotFoundError), path.open("rb") as account:
                try:
                    fcntl.flock(account, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    total += int.from_bytes(account.read(8), "little")
                else:
                    path.unlink()
        return total

    def book(self, size: int) -> None:
        """Take this many bytes, or give them back if negative."""
        if size >= 1 << 20 and size > (free := self.total - self.used()):
            raise MemoryError(f"sim: out of memory on card {self.id}: {size} bytes asked for, {free} free")
        self.own += size
        os.pwrite(self.account.fileno(), self.own.to_bytes(8, "little"), 0)
