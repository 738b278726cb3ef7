"""A worker's place at the hardware: its leases, and the device process that lives across its cases."""

import math
import os
import pickle
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

from backends.spec import Card, Traits, Unsupported
from conformance.harness import server
from conformance.harness.device import Device
from conformance.harness.lease import Leases, lease_names
from conformance.harness.process import Process
from conformance.harness.runtime import reuse_memory
from conformance.harness.setbacks import Setbacks
from conformance.harness.survey import Site
from conformance.harness.verdict import DeviceFault, Verdict

T = TypeVar("T")
FIRST_TRY_SECONDS = 5.0


def acquire(backend: server.Watched, index: int) -> Traits:
    backend.acquire(index)
    traits: Traits = backend.traits()
    return traits


def patiently(site: Site, attempt: Callable[[], T], at_most: float = math.inf) -> T:
    """Try to acquire for as long as a card may take to come back from its last holder."""
    deadline = time.monotonic() + min(site.release_seconds, at_most)
    while time.monotonic() < deadline:
        try:
            return attempt()
        except DeviceFault as fault:
            if fault.status != "error":
                raise
            time.sleep(min(1.0, site.release_seconds / 10))
    return attempt()


class Bench:
    def __init__(self, scratch: Path, threads: int) -> None:
        self.scratch, self.threads = scratch, threads
        reuse_memory()
        self.leases, self.setbacks = Leases(), Setbacks()
        self._process: Process | None = None
        self._holding: tuple[str, int] | None = None
        self._traits: dict[tuple[str, int], Traits] = {}
        self._lost: dict[tuple[str, int], DeviceFault] = {}

    def open(self, site: Site, card: Card, cold: bool = False, pinned: bool = True) -> Process:
        """A new process that holds the card."""
        pin, index = site.pinned(card) if pinned else ({}, card.index)

        def attempt() -> Process:
            process = site.start(self.scratch, pin, cold)
            try:
                device = Device(process, Verdict(), site.acquire_seconds)
                device.run(server.build, site.name, self.threads)
                self._publish(site, card, device.run(acquire, index))
            except (DeviceFault, Unsupported) as fault:
                process.close()
                raise fault if isinstance(fault, DeviceFault) else DeviceFault("error", str(fault)) from None
            return process

        # Only a card that someone has just had, in any mode, is worth the whole wait.
        worked = self.leases.waited or self._traits_file(site, card).parent.exists()
        return patiently(site, attempt, math.inf if worked else FIRST_TRY_SECONDS)

    def open_or_lose(self, site: Site, card: Card, cold: bool = False) -> Process:
        """For a card that nobody holds. If it cannot be had, all its later cases end at once with that cause."""
        try:
            return self.open(site, card, cold)
        except DeviceFault as fault:
            self._lost[site.name, card.index] = fault
            self._raise_if_lost((site.name, card.index))
            raise

    def resident(self, site: Site, card: Card) -> Process:
        """The long-lived process on this card."""
        key = site.name, card.index
        self._raise_if_lost(key)
        if self._process is None or self._holding != key or self._process.wait(0):
            self.take(site, [card])
            self._process, self._holding = self.open_or_lose(site, card), key
        self._process.forget_output()
        return self._process

    def traits(self, site: Site, card: Card) -> Traits:
        self._raise_if_lost((site.name, card.index))
        if (site.name, card.index) not in self._traits:
            if not self._traits_file(site, card).exists():
                self.resident(site, card)
            self._traits[site.name, card.index] = pickle.loads(self._traits_file(site, card).read_bytes())
        return self._traits[site.name, card.index]

    def take(self, site: Site, cards: list[Card]) -> None:
        """Lease these cards, with no process of this worker on any."""
        self.retire()
        self.leases.take(lease_names(site, cards))

    def retire(self) -> None:
        if self._process:
            self._process.close()
        self._process = None

    def close(self) -> None:
        self.retire()
        self.leases.release()

    def _traits_file(self, site: Site, card: Card) -> Path:
        """Shared by the workers, so that none acquires a card only to ask what another has already learnt."""
        return self.scratch / quote(f"card-{site.device_type}-{card.id}", "") / quote(site.name, "")

    def _publish(self, site: Site, card: Card, traits: Traits) -> None:
        path = self._traits_file(site, card)
        path.parent.mkdir(exist_ok=True)
        draft = path.parent / f".{os.getpid()}"
        draft.write_bytes(pickle.dumps(traits))
        draft.replace(path)

    def _raise_if_lost(self, key: tuple[str, int]) -> None:
        if fault := self._lost.get(key):
            message = f"the card could not be acquired: {fault}"
            raise DeviceFault("error", message, op="acquire", signal=fault.signal, stderr=fault.stderr)
