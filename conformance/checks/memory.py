"""An engine's memory budget, and the card's free memory, which other programs may move at any time."""

import time
from collections.abc import Callable

from backends.diagnosis import finding
from backends.spec import Memory, Unsupported
from conformance.checks.health import check_computes
from conformance.harness.device import Device
from conformance.harness.lab import Lab
from conformance.harness.server import Handle
from conformance.harness.verdict import Violation
from conformance.inputs.draw import Draw
from conformance.programs import lifecycle
from markers import MiB

#: One instance's share, beyond what a process needs to start at all. Every block is too large for malloc to keep.
BUDGET, WEIGHTS, SWING = 112 * MiB, 48 * MiB, 48 * MiB
#: Allocators round, and a process has small needs of its own.
SLACK = 16 * MiB
#: A leak must show in this many rounds running, of at most `ROUNDS`, before it counts as one.
LEAKS, ROUNDS = 3, 8
LOST = 256 * MiB
#: The least time that a dead process's memory gets to come back.
RETURN_SECONDS = 2.0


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


def free(watcher: Device) -> int:
    return int(watcher.run(lifecycle.memory).free)


def kill_a_holder(lab: Lab, watcher: Device, seconds: float) -> int | None:
    """How much stays lost. None where the readings did not follow the victim, or did not come to rest."""
    start, victim = free(watcher), lab.open()
    high = free(watcher)
    victim.keep(lifecycle.allocate, LOST)
    low = free(watcher)
    victim.process.kill()
    deadline, missing = time.monotonic() + seconds, [start - free(watcher)]
    while missing[-1] > LOST / 4 and time.monotonic() < deadline:
        time.sleep(0.05)
        missing.append(start - free(watcher))
    late = missing[len(missing) // 2 :]
    if missing[-1] <= LOST / 4:
        return 0 if high - low > LOST * 3 / 4 else None
    return missing[-1] if abs(high - low - LOST) < SLACK and max(late) - min(late) < SLACK else None


def judge_return(lab: Lab, watcher: Device) -> None:
    """A leak loses the same amount round after round, which a busy neighbour does not imitate."""
    seconds = max(RETURN_SECONDS, lab.site.release_seconds)
    leaks: list[int] = []
    for _ in range(ROUNDS):
        lost = kill_a_holder(lab, watcher, seconds)
        if lost == 0:
            return
        leaks = [*(known for known in leaks if abs(known - lost) < SLACK), lost] if lost else []
        if len(leaks) == LEAKS:
            message = (
                f"{seconds:g} s after a holder of {LOST >> 20} MiB was killed, {leaks[-1] >> 20} MiB were not back"
            )
            raise Violation("sharing.return", f"{message}, and so {LEAKS} times running")
    raise Unsupported("the card's free memory does not follow what its processes take: stop the other programs on it")
