"""Memory on a shared card: each server's budget, and whether a killed process's memory returns."""

import time
from collections.abc import Callable

from backends.diagnosis import finding
from backends.spec import Memory, MiB, Unsupported
from conformance.device.server import Handle
from conformance.harness.device import Device
from conformance.harness.launcher import Launcher
from conformance.oracle.draw import Draw
from conformance.oracle.rules import Violation
from conformance.system import programs
from conformance.system.health import check_computes

#: One instance's share, beyond what a process needs to start at all. Every block is too large for malloc to keep.
BUDGET, WEIGHTS, SWING = 112 * MiB, 48 * MiB, 48 * MiB
#: Allocators round, and a process has small needs of its own.
SLACK = 16 * MiB


class Instance:
    """A server sizing its KV cache: read the memory, load weights, profile, read again, and take what is left."""

    def __init__(self, launcher: Launcher, device: Device, draw: Draw, name: str) -> None:
        self.launcher, self.device, self.draw, self.name = launcher, device, draw, name
        check_computes(launcher, device, draw, "sharing.compute", name)
        self.idle = self.read().own

    def read(self) -> Memory:
        return self.device.run(programs.memory)

    def allocate(self, size: int) -> Handle:
        return self.device.keep(programs.allocate, size)

    def start(self, meanwhile: Callable[[], object] = lambda: None) -> dict[str, int]:
        """Gives the cache that each way of accounting finds room for."""
        before = self.read()
        self.allocate(WEIGHTS)
        meanwhile()
        check_computes(self.launcher, self.device, self.draw, "sharing.compute", self.name)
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
        self.launcher.check("sharing.memory", abs(own - held) < SLACK, message, blame)
        return int(own)


#: A leak must show in this many rounds running, of at most `ROUNDS`, before it counts as one.
LEAKS, ROUNDS = 3, 8
LOST = 256 * MiB
#: The least time that a dead process's memory gets to come back.
RETURN_SECONDS = 2.0


def free(watcher: Device) -> int:
    return watcher.run(programs.memory).free


def kill_a_holder(launcher: Launcher, watcher: Device, seconds: float) -> int | None:
    """How much stays lost. None where the readings did not follow the victim, or did not come to rest."""
    start, victim = free(watcher), launcher.open()
    high = free(watcher)
    victim.keep(programs.allocate, LOST)
    low = free(watcher)
    victim.process.kill()
    deadline, missing = time.monotonic() + seconds, [start - free(watcher)]
    while missing[-1] > LOST / 4 and time.monotonic() < deadline:
        time.sleep(0.05)
        missing.append(start - free(watcher))
    taken, late = high - low, missing[len(missing) // 2 :]
    if missing[-1] <= LOST / 4:
        return 0 if taken > LOST * 3 / 4 else None
    at_rest = max(late) - min(late) < SLACK
    return missing[-1] if at_rest and abs(taken - LOST) < SLACK else None


def judge_return(launcher: Launcher, watcher: Device) -> None:
    """A leak loses the same amount round after round, which a busy neighbour does not imitate."""
    seconds = max(RETURN_SECONDS, launcher.installation.release_seconds)
    leaks: list[int] = []
    for _ in range(ROUNDS):
        lost = kill_a_holder(launcher, watcher, seconds)
        if lost == 0:
            return
        if lost is None:
            leaks = []
            continue
        leaks = [known for known in leaks if abs(known - lost) < SLACK] + [lost]
        if len(leaks) == LEAKS:
            when = f"{seconds:g} s after a holder of {LOST >> 20} MiB was killed"
            raise Violation("sharing.return", f"{when}, {lost >> 20} MiB were not back, and so {LEAKS} times running")
    raise Unsupported("the card's free memory does not follow what its processes take: stop the other programs on it")
