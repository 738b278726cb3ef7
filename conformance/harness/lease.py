"""Leases on cards and on the host's memory, so that workers and runs on one host take turns."""

import contextlib
import fcntl
import time
from collections.abc import Iterator, Sequence
from io import FileIO
from pathlib import Path

import psutil

from backends.locks import open_lock
from backends.spec import Card, Unsupported
from conformance.harness.survey import Site

#: The worker and the device process each hold host copies of what is on the card.
HOST_COPIES = 2
LARGE = 2 << 30


def lease_names(site: Site, cards: Sequence[Card]) -> list[str]:
    """By id, in one order for every run: indices differ with the visibility variables."""
    return [] if site.is_host else sorted(f"{site.device_type}-{card.id}.lease" for card in cards)


def is_leased(site: Site, card: Card) -> bool:
    for name in lease_names(site, [card]):
        with open_lock(name) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
    return False


class Leases:
    def __init__(self) -> None:
        self.held: dict[str, FileIO] = {}
        #: Another holder had one of these cards until they were taken.
        self.waited = False

    def take(self, names: Sequence[str]) -> None:
        """Hold exactly these. Waiting with empty hands, and in order, rules out deadlock."""
        if list(self.held) != list(names):
            self.release()
            self.waited = False
            for name in names:
                self.held[name] = open_lock(name)
                start = time.monotonic()
                fcntl.flock(self.held[name], fcntl.LOCK_EX)
                self.waited |= time.monotonic() - start > 0.05

    def release(self) -> None:
        while self.held:
            self.held.popitem()[1].close()


@contextlib.contextmanager
def host_memory(scratch: Path, on_card: int) -> Iterator[None]:
    """Large cases take turns across the workers, and are `unsupported` where the host has no room for one."""
    if on_card <= LARGE:
        yield
        return
    with (scratch / "large").open("w") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        if (needed := HOST_COPIES * on_card) > psutil.virtual_memory().available:
            raise Unsupported(f"needs {needed / 2**30:.0f} GiB of free host memory: use a larger host")
        yield
