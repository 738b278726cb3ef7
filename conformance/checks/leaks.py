"""Whether a killed process's memory returns, on a card whose free memory other programs may move at any time."""

import time

from backends.spec import Unsupported
from conformance.checks.budget import SLACK
from conformance.harness.device import Device
from conformance.harness.lab import Lab
from conformance.harness.verdict import Violation
from conformance.programs import lifecycle
from markers import MiB

#: A leak must show in this many rounds running, of at most `ROUNDS`, before it counts as one.
LEAKS, ROUNDS = 3, 8
LOST = 256 * MiB
#: The least time that a dead process's memory gets to come back.
RETURN_SECONDS = 2.0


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
