"""The `lab` that a test gets when it needs whole cards: it starts its own processes, and all end with the case."""

from collections.abc import Sequence

from backends.spec import Card, Traits
from conformance.harness import server
from conformance.harness.bench import Bench, acquire, patiently
from conformance.harness.device import Device
from conformance.harness.process import Process
from conformance.harness.survey import Site
from conformance.harness.verdict import DeviceFault, Verdict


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
        """A new process that holds a card. `cold` rules out a fork; unless `pinned` it picks the card by index."""
        return self._adopt(self.bench.open(self.site, card or self.card, cold, pinned), True)

    def spawn(self, variables: dict[str, str] | None = None) -> Device:
        """A new process with the backend loaded, and no card yet."""
        return self.spawn_all([variables or {}])[0]

    def spawn_all(self, environments: Sequence[dict[str, str]]) -> list[Device]:
        devices = [self._adopt(self.site.start(self.bench.scratch, variables), False) for variables in environments]
        for device in devices:
            device.submit(server.build, self.site.name, self.bench.threads, allowance=self.site.acquire_seconds)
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

    def pinned(self, card: Card) -> tuple[dict[str, str], int]:
        """The variables for a process that is to hold this card, and the index that it has under them."""
        pin = self.site.pins[card.index]
        return pin, 0 if pin else card.index

    def close(self) -> None:
        for device in self.devices:
            device.process.close()

    def _adopt(self, process: Process, holds_card: bool) -> Device:
        self.devices.append(Device(process, self.verdict, self.seconds, holds_card))
        return self.devices[-1]
