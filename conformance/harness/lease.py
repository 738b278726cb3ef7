"""Leases on cards, so that workers and runs on one host take turns."""

import fcntl
import time
from collections.abc import Sequence
from io import FileIO

from backends.locks import open_lock
from backends.spec import Card
from conformance.harness.survey import Site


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
        #: Another holder had a card until a moment ago.
        self.waited = False

    def take(self, names: Sequence[str]) -> None:
        """Hold exactly these. Waiting with empty hands, and in order, rules out deadlock."""
        if list(self.held) != list(names):
            self.release()
            for name in names:
                self.held[name] = open_lock(name)
                start = time.monotonic()
                fcntl.flock(self.held[name], fcntl.LOCK_EX)
                self.waited |= time.monotonic() - start > 0.05

    def release(self) -> None:
        while self.held:
            self.held.popitem()[1].close()
