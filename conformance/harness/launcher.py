"""The `launcher` that a test gets when it needs whole cards: it starts its own processes, and all end with the case."""

import uuid
from collections.abc import Sequence

from backends.spec import CAPABILITIES, Card, Traits, Unsupported
from conformance.device import server
from conformance.device.server import acquire, join, rank_environments
from conformance.harness.device import Device
from conformance.harness.errors import DeviceFault
from conformance.harness.holder import CardHolder, patiently
from conformance.harness.lockstep import together
from conformance.harness.process import Process
from conformance.harness.survey import Installation
from conformance.oracle.rules import Observations


class Launcher:
    def __init__(
        self, holder: CardHolder, installation: Installation, cards: list[Card], observed: Observations, seconds: float
    ) -> None:
        self.holder, self.installation, self.observed, self.seconds = holder, installation, observed, seconds
        self.check, self.scratch = observed.check, holder.scratch
        #: The leased cards: one, or under the `devices` marker all those of the run.
        self.cards, self.card = cards, cards[0]
        self.traits: Traits = holder.traits(installation, self.card)
        self.devices: list[Device] = []
        holder.take(installation, cards)

    def open(self, card: Card | None = None, *, cold: bool = False, pinned: bool = True) -> Device:
        """A new process that holds a card, which unless `pinned` it picks by index.

        `cold` rules out a fork, which shares its start with others and runs no exit handlers.
        """
        if pinned and not self.devices:
            process = self.holder.open_or_lose(self.installation, card or self.card, cold)
        else:
            process = self.holder.open(self.installation, card or self.card, cold, pinned)
        return self._adopt(process, holds_card=True)

    def spawn(self, variables: dict[str, str] | None = None) -> Device:
        """A new process with the backend loaded, and no card yet."""
        return self.spawn_all([variables or {}])[0]

    def spawn_bare(self, variables: dict[str, str]) -> Device:
        """A new interpreter that has loaded nothing, for a program that brings its own way to the card."""
        process = Process(self.scratch, self.installation.environment | variables, plugins=True)
        return self._adopt(process, holds_card=False)

    def spawn_all(self, environments: Sequence[dict[str, str]]) -> list[Device]:
        processes = (self.installation.start(self.scratch, variables) for variables in environments)
        devices = [self._adopt(process, holds_card=False) for process in processes]
        threads = max(1, self.holder.threads // len(devices))
        for device in devices:
            device.submit(server.build, self.installation.name, threads, allowance=self.installation.acquire_seconds)
        for device in devices:
            device.result()
        return devices

    def open_all(self, places: Sequence[tuple[dict[str, str], int]]) -> list[Device]:
        """New processes, each with its variables and card index, that all acquire at the same moment."""

        def attempt() -> list[Device]:
            devices = self.spawn_all([variables for variables, _ in places])
            try:
                for device, (_, index) in zip(devices, places, strict=True):
                    device.submit(acquire, index, allowance=self.installation.acquire_seconds)
                for device in devices:
                    device.result()
                    device.holds_card = True
            except DeviceFault:
                for device in devices:
                    device.process.kill()
                raise
            return devices

        return patiently(self.installation, attempt)

    def open_group(self, world: int, *, seconds: float | None = None, loose: bool = False) -> list[Device]:
        """The ranks of a new group, on `group_cards(world)`. For use under `markers.devices(1)`, with `together`.

        A collective gives up on a peer after `seconds`. A `loose` group of one is no group, and joins nothing.
        """
        cards = self.group_cards(world)
        # The result is recorded for every leased card, so it has to say which took part.
        self.observed.notes["cards"] = ",".join(str(card.index) for card in cards)
        if loose and world == 1:
            return [self.open(cards[0])]
        if "collectives" not in self.traits.capabilities:
            raise Unsupported(f"on {self.traits.name} {CAPABILITIES['collectives']}")
        devices = self.open_all(self.places(cards))
        store = str(self.scratch / f"group-{uuid.uuid4().hex}")
        each = [(rank, world, store, seconds or self.seconds) for rank in range(world)]
        together(devices, join, each, self.installation.acquire_seconds)
        return devices

    def places(self, cards: list[Card]) -> list[tuple[dict[str, str], int]]:
        """For one process on each of these cards, as ranks of one engine: its variables, and its card's index."""
        if self.installation.is_host:
            return [({}, card.index) for card in cards]
        asked = self.spawn()
        environments = asked.run(rank_environments, cards)
        asked.process.kill()
        places = []
        for rank, variables in enumerate(environments):
            # Under the variables the cards are numbered by rank.
            places.append((variables, rank if variables else cards[rank].index))
        return places

    def group_cards(self, world: int) -> list[Card]:
        """Each rank's card. The host carries any number of ranks."""
        if self.installation.is_host:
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
        self.devices.append(Device(process, self.observed, self.seconds, holds_card))
        return self.devices[-1]
