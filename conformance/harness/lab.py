"""The `lab` that a test gets when it needs whole cards: it starts its own processes, and all end with the case."""

import select
import time
import uuid
from collections.abc import Sequence
from typing import Any

from backends.spec import CAPABILITIES, Card, Traits, Unsupported
from conformance.harness import server
from conformance.harness.bench import Bench, acquire, patiently
from conformance.harness.device import Device, Program
from conformance.harness.process import Process
from conformance.harness.survey import Site
from conformance.harness.verdict import DeviceFault, Verdict


def rank_environments(backend: server.Watched, cards: list[Card]) -> list[dict[str, str]]:
    return [backend.rank_environment(cards, rank) for rank in range(len(cards))]


def join(backend: server.Watched, rank: int, world: int, store: str, seconds: float) -> None:
    backend.join(rank, world, store, seconds)


def together(
    devices: Sequence[Device], program: Program, each: Sequence[Sequence[Any]], allowance: float | None = None
) -> list[Any]:
    """Run a program in every rank, each with its own arguments, and give the results in rank order."""
    for device, args in zip(devices, each, strict=True):
        device.submit(program, *args, allowance=allowance)
    return gather(devices, allowance)


def gather(devices: Sequence[Device], allowance: float | None = None) -> list[Any]:
    """The first rank to go wrong ends them all, since its peers would only wait for it and then take the blame."""
    waiting = {device.process.wire.connection: device for device in devices}
    results = {}
    try:
        while waiting:
            start = time.monotonic()
            seconds = min(device.seconds_left for device in waiting.values()) if allowance is None else allowance
            ready = select.select(list(waiting), [], [], max(0.0, seconds))[0] or list(waiting)
            for device in waiting.values() if allowance is None else ():
                device.seconds_left -= time.monotonic() - start
            device = waiting.pop(ready[0])
            results[device] = device.result()
    except Exception as ending:
        try:
            if isinstance(ending, DeviceFault) and ending.status == "error":
                # A peer's death reaches the others as a mere error, and sometimes first.
                for device in waiting.values():
                    if device.process.wait(0.05):
                        device.result()
        finally:
            for device in devices:
                device.process.kill()
        raise
    return [results[device] for device in devices]


class Lab:
    def __init__(self, bench: Bench, site: Site, cards: list[Card], verdict: Verdict, seconds: float) -> None:
        self.bench, self.site, self.verdict, self.seconds = bench, site, verdict, seconds
        self.check = verdict.check
        #: The leased cards: one, or under the `devices` marker all those of the run.
        self.cards, self.card = cards, cards[0]
        self.traits: Traits = bench.traits(site, self.card)
        self.devices: list[Device] = []
        bench.take(site, cards)

    def open(self, card: Card | None = None, *, cold: bool = False, pinned: bool = True) -> Device:
        """A new process that holds a card, which unless `pinned` it picks by index.

        `cold` rules out a fork, which shares its start with others and runs no exit handlers.
        """
        if pinned and not self.devices:
            return self._adopt(self.bench.open_or_lose(self.site, card or self.card, cold), True)
        return self._adopt(self.bench.open(self.site, card or self.card, cold, pinned), True)

    def spawn(self, variables: dict[str, str] | None = None) -> Device:
        """A new process with the backend loaded, and no card yet."""
        return self.spawn_all([variables or {}])[0]

    def spawn_all(self, environments: Sequence[dict[str, str]]) -> list[Device]:
        devices = [self._adopt(self.site.start(self.bench.scratch, variables), False) for variables in environments]
        threads = max(1, self.bench.threads // len(devices))
        for device in devices:
            device.submit(server.build, self.site.name, threads, allowance=self.site.acquire_seconds)
        for device in devices:
            device.result()
        return devices

    def open_all(self, places: Sequence[tuple[dict[str, str], int]]) -> list[Device]:
        """New processes, each with its variables and card index, that all acquire at the same moment."""

        def attempt() -> list[Device]:
            devices = self.spawn_all([variables for variables, _ in places])
            try:
                for device, (_, index) in zip(devices, places, strict=True):
                    device.submit(acquire, index, allowance=self.site.acquire_seconds)
                for device in devices:
                    device.result()
                    device.holds_card = True
            except DeviceFault:
                for device in devices:
                    device.process.kill()
                raise
            return devices

        return patiently(self.site, attempt)

    def open_group(self, world: int, *, seconds: float | None = None, loose: bool = False) -> list[Device]:
        """The ranks of a new group, on `group_cards(world)`. For use under `markers.devices(1)`, with `together`.

        A collective gives up on a peer after `seconds`. A `loose` group of one is no group, and joins nothing.
        """
        cards = self.group_cards(world)
        # The result is recorded for every leased card, so it has to say which took part.
        self.verdict.notes["cards"] = ",".join(str(card.index) for card in cards)
        if loose and world == 1:
            return [self.open(cards[0])]
        if "collectives" not in self.traits.capabilities:
            raise Unsupported(f"on {self.traits.name} {CAPABILITIES['collectives']}")
        devices = self.open_all(self.places(cards))
        store = str(self.bench.scratch / f"group-{uuid.uuid4().hex}")
        each = [(rank, world, store, seconds or self.seconds) for rank in range(world)]
        together(devices, join, each, self.site.acquire_seconds)
        return devices

    def places(self, cards: list[Card]) -> list[tuple[dict[str, str], int]]:
        """For one process on each of these cards, as ranks of one engine: its variables, and its card's index."""
        if self.site.is_host:
            return [({}, card.index) for card in cards]
        asked = self.spawn()
        environments = asked.run(rank_environments, cards)
        asked.process.kill()
        return [(variables, rank if variables else cards[rank].index) for rank, variables in enumerate(environments)]

    def group_cards(self, world: int) -> list[Card]:
        """Each rank's card. The host carries any number of ranks."""
        if self.site.is_host:
            return [self.card] * world
        if world > len(self.cards):
            raise Unsupported(
                f"needs {world} cards and this run has {len(self.cards)}: widen --devices, or use a larger machine"
            )
        # Where ids are numbers, neighbours in that order are the subsets that vendors support.
        return sorted(self.cards, key=lambda card: int(card.id) if card.id.isdecimal() else 0)[:world]

    def close(self) -> None:
        for device in self.devices:
            device.process.close()

    def _adopt(self, process: Process, holds_card: bool) -> Device:
        self.devices.append(Device(process, self.verdict, self.seconds, holds_card))
        return self.devices[-1]
