"""An engine's memory budget, as two servers on one card each work it out."""

from collections.abc import Callable

from backends.diagnosis import finding
from backends.spec import Memory
from conformance.checks.health import check_computes
from conformance.harness.device import Device
from conformance.harness.lab import Lab
from conformance.harness.server import Handle
from conformance.inputs.draw import Draw
from conformance.programs import lifecycle
from markers import MiB

#: One instance's share, beyond what a process needs to start at all. Every block is too large for malloc to keep.
BUDGET, WEIGHTS, SWING = 112 * MiB, 48 * MiB, 48 * MiB
#: Allocators round, and a process has small needs of its own.
SLACK = 16 * MiB


class Instance:
    """A server sizing its KV cache: read the memory, load weights, profile, read again, and take what is left."""

    def __init__(self, lab: Lab, device: Device, draw: Draw, name: str) -> None:
        self.lab, self.device, self.draw, self.name = lab, device, draw, name
        check_computes(lab, device, draw, "sharing.compute", name)
        self.idle = self.read().own

    def read(self) -> Memory:
        reading: Memory = self.device.run(lifecycle.memory)
        return reading

    def allocate(self, size: int) -> Handle:
        return self.device.keep(lifecycle.allocate, size)

    def start(self, meanwhile: Callable[[], object] = lambda: None) -> dict[str, int]:
        """Gives the cache that each way of accounting finds room for."""
        before = self.read()
        self.allocate(WEIGHTS)
        meanwhile()
        check_computes(self.lab, self.device, self.draw, "sharing.compute", self.name)
        after = self.read()
        cache = BUDGET - self.check_own(after, WEIGHTS)
        self.allocate(cache)
        self.check_own(self.read(), WEIGHTS + cache)
        return {
            "own memory": cache,
            "whole-device accounting": BUDGET - (after.total - after.free),
            "whole-device accounting from a baseline": BUDGET - (before.free - after.free),
        }

    def check_own(self, reading: Memory, held: int) -> int:
        own = reading.own - self.idle
        message = (
            f"{self.name} holds {held >> 20} MiB, but the device charges it {own >> 20} MiB: "
            f"that leaves {(BUDGET - own) >> 20} MiB of its {BUDGET >> 20} MiB, not {(BUDGET - held) >> 20}"
        )
        blame = finding("memory-charged-to-neighbour") if own > held else None
        self.lab.check("sharing.memory", abs(own - held) < SLACK, message, blame)
        return int(own)
