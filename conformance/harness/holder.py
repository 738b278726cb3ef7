"""A worker's hold on the hardware: its leases, and the device process that lives across its cases."""

import math
import os
import pickle
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

from backends.spec import Card, Traits, Unsupported
from conformance.device import server
from conformance.harness.device import Device
from conformance.harness.errors import AdapterFault, DeviceFault
from conformance.harness.lease import Leases, lease_names
from conformance.harness.process import Process
from conformance.harness.runtime import reuse_memory
from conformance.harness.streaks import FailureStreaks
from conformance.harness.survey import Installation
from conformance.oracle.rules import Observations

T = TypeVar("T")
FIRST_TRY_SECONDS = 5.0


def patiently(installation: Installation, attempt: Callable[[], T], at_most: float = math.inf) -> T:
    """Try to acquire for as long as a card may take to come back from its last holder."""
    deadline = time.monotonic() + min(installation.release_seconds, at_most)
    while time.monotonic() < deadline:
        try:
            return attempt()
        except DeviceFault as fault:
            if fault.status != "error":
                raise
            time.sleep(min(1.0, installation.release_seconds / 10))
    return attempt()


class CardHolder:
    def __init__(self, scratch: Path, threads: int) -> None:
        self.scratch, self.threads = scratch, threads
        reuse_memory()
        self.leases, self.streaks = Leases(), FailureStreaks()
        #: By place and op, whether a new process serves an ordinary call.
        self.serves_sample: dict[tuple[str, str], bool] = {}
        self._process: Process | None = None
        self._holding: tuple[str, int] | None = None
        self._traits: dict[tuple[str, int], Traits] = {}
        self._lost: dict[tuple[str, int], DeviceFault | AdapterFault] = {}

    def open(self, installation: Installation, card: Card, cold: bool = False, pinned: bool = True) -> Process:
        """A new process that holds the card."""
        pin, index = installation.pinned(card) if pinned else ({}, card.index)
        traits_file = self._traits_file(installation, card)

        def attempt() -> Process:
            process = installation.start(self.scratch, pin, cold)
            try:
                device = Device(process, Observations(), installation.acquire_seconds)
                device.run(server.build, installation.name, self.threads)
                publish(traits_file, device.run(server.acquire, index))
            except Exception as fault:
                process.close()
                if isinstance(fault, Unsupported):
                    raise DeviceFault("error", str(fault)) from None
                raise
            return process

        # Only a card that someone has just had, in any mode, is worth the whole wait.
        just_used = self.leases.waited or traits_file.parent.exists()
        return patiently(installation, attempt, math.inf if just_used else FIRST_TRY_SECONDS)

    def open_or_lose(self, installation: Installation, card: Card, cold: bool = False) -> Process:
        """For a card that nobody holds. If it cannot be had, all its later cases end at once with that cause."""
        try:
            return self.open(installation, card, cold)
        except (DeviceFault, AdapterFault) as fault:
            self._lost[installation.name, card.index] = fault
            raise lost(fault) from None

    def resident(self, installation: Installation, card: Card) -> Process:
        """The long-lived process on this card."""
        key = installation.name, card.index
        if key in self._lost:
            raise lost(self._lost[key])
        if self._process is None or self._holding != key or self._process.wait(0):
            self.take(installation, [card])
            self._process, self._holding = self.open_or_lose(installation, card), key
        self._process.output.forget()
        return self._process

    def traits(self, installation: Installation, card: Card) -> Traits:
        key = installation.name, card.index
        if key in self._lost:
            raise lost(self._lost[key])
        if key not in self._traits:
            path = self._traits_file(installation, card)
            if not path.exists():
                self.resident(installation, card)
            self._traits[key] = pickle.loads(path.read_bytes())
        return self._traits[key]

    def take(self, installation: Installation, cards: list[Card]) -> None:
        """Lease these cards, with no process of this worker on any."""
        self.retire()
        self.leases.take(lease_names(installation, cards))

    def retire(self) -> None:
        if self._process:
            self._process.close()
        self._process = None

    def close(self) -> None:
        self.retire()
        self.leases.release()

    def _traits_file(self, installation: Installation, card: Card) -> Path:
        """Shared by the workers, so that none acquires a card only to ask what another has already learnt."""
        return self.scratch / quote(f"card-{installation.device_type}-{card.id}", "") / quote(installation.name, "")


def publish(path: Path, traits: Traits) -> None:
    path.parent.mkdir(exist_ok=True)
    draft = path.parent / f".{os.getpid()}"
    draft.write_bytes(pickle.dumps(traits))
    draft.replace(path)


def lost(fault: DeviceFault | AdapterFault) -> Exception:
    if isinstance(fault, AdapterFault):
        return AdapterFault(str(fault))
    message = f"the card could not be acquired: {fault}"
    return DeviceFault("error", message, op="acquire", signal=fault.signal, stderr=fault.stderr)
