"""Which timing cases got slower by more than both a threshold and the noise."""

from collections.abc import Sequence
from itertools import combinations
from math import exp, log
from statistics import median

from msgspec import Struct

#: Fewer samples say too little of their own spread.
SAMPLES = 3
#: Standard deviations of the disagreement between cases that still count as noise.
SIGMAS = 4


class Slowdown(Struct):
    before: float  #: Seconds per call.
    after: float
    noise: float  #: As a factor.

    def __str__(self) -> str:
        change = f"{self.before * 1e3:.3g} ms to {self.after * 1e3:.3g} ms"
        return f"{change}: {self.after / self.before - 1:.0%} slower, with noise of {self.noise - 1:.0%}"


def usable(timings: Sequence[float]) -> bool:
    return len(timings) >= SAMPLES and min(timings) > 0


def slowdowns(pairs: Sequence[tuple[Sequence[float], Sequence[float]]], percent: float) -> list[Slowdown | None]:
    """For each pair of a card's baseline and candidate timings, the slowdown if there is one.

    Interference only ever adds time, so the fastest call stands for the case. Noise is measured twice: within a run,
    as how far the typical call lies above the fastest, and between the runs, as how much the cases disagree about
    the change.
    """
    drift = exp(SIGMAS * _scatter([log(min(new) / min(old)) for old, new in pairs]))
    found: list[Slowdown | None] = []
    for old, new in pairs:
        noise = median(old) / min(old) * median(new) / min(new) * drift
        slower = min(new) / min(old) > max(1 + percent / 100, noise)
        found.append(Slowdown(min(old), min(new), noise) if slower else None)
    return found


def _scatter(changes: list[float]) -> float:
    """Rousseeuw and Croux's Qn: a standard deviation that a real slowdown of some of the cases does not inflate."""
    if len(changes) < 5:
        return 0.0
    distances = sorted(abs(a - b) for a, b in combinations(changes[:500], 2))
    return 2.22 * distances[len(distances) // 4]
