"""The `sim` and `sim-exclusive` backends."""

import os
import weakref
from dataclasses import replace

from torch import Tensor

from backends.cpu import CpuBackend
from backends.sim.card import Holding
from backends.sim.config import IDS, Machine
from backends.spec import Card, Memory, Traits

NAME = "simulated card"


class SimBackend(CpuBackend):
    """Cards that several processes can share, as CUDA's are."""

    device_type = "sim"
    visibility_variable = "SIM_VISIBLE_DEVICES"
    simulated = True
    is_host = False
    exclusive = False
    release_seconds = 2.0

    @classmethod
    def traces(cls) -> list[str]:
        return ["the simulator is configured with cards"] if Machine.read().cards else []

    def cards(self) -> list[Card]:
        fitted = IDS[: Machine.read().cards]
        visible = os.environ.get("SIM_VISIBLE_DEVICES", ",".join(fitted)).split(",")
        return [Card(index, card_id, NAME) for index, card_id in enumerate(i for i in visible if i in fitted)]

    def stack(self) -> dict[str, str]:
        return {"driver": "simulated", "mode": "exclusive" if self.exclusive else "shared"}

    def acquire(self, index: int) -> None:
        cards = self.cards()
        if not 0 <= index < len(cards):
            raise RuntimeError(f"sim: invalid device index {index}: {len(cards)} cards are visible")
        self.holding = Holding(cards[index].id, Machine.read().memory << 20, self.exclusive)

    def held(self) -> str:
        return self.holding.id

    def traits(self) -> Traits:
        traits = super().traits()
        return replace(traits, capabilities=traits.capabilities ^ {"shared", "exclusive"}) if self.exclusive else traits

    def memory(self) -> Memory:
        return Memory(self.holding.own, self.holding.total - self.holding.used(), self.holding.total)

    def to_device(self, t: Tensor) -> Tensor:
        self.holding.book(t.nbytes)
        copy = super().to_device(t)
        weakref.finalize(copy.untyped_storage(), self.holding.book, -t.nbytes)
        return copy


class ExclusiveSimBackend(SimBackend):
    """Cards that belong to one process at a time, as Gaudi's do."""

    exclusive = True
