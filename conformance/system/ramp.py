"""The ramp's steps, the budget that stops it, and the load that each rank makes.

The ramp takes 1, 2, 4 and so on up to all cards. On each it runs prefills of 256, 1,024 and 8,192 tokens through an
8,192-wide matmul: first steady, then in bursts that alternate with 8-token decodes, kept in step by all-reduce.

Each depth adds a ramp, with bursts at these rates:

- `smoke`: 10 Hz. Seconds a step: 0.2.
- `standard`: 1, 10 and 50 Hz. Seconds a step: 2.
- `full`: 0.2, 0.5, 2, 5, 20 and 100 Hz. Seconds a step: 10.
"""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from backends.spec import Card, Reading
from conformance.device.placing import fetch
from conformance.device.watched import Watched
from reports.text import plural

#: Tokens in a prefill: from a matmul that memory limits to one that saturates any card.
LOADS = (256, 1024, 8192)
DECODE_TOKENS = 8
#: Taken for the limit of a card that reports none.
ASSUMED_LIMIT = 1000.0
#: Results that differ from their pattern and are sent to be judged, in one step.
SUSPECTS = 4


@dataclass(frozen=True)
class Step:
    cards: int
    tokens: int
    hertz: float  #: Bursts a second, each half prefill and half decode; 0 is one step from idle to steady prefill.

    def __str__(self) -> str:
        pattern = f"in bursts at {self.hertz:g} Hz" if self.hertz else "held steady"
        return f"{plural(self.cards, 'card')}, prefills of {self.tokens} tokens {pattern}"


def group_sizes(cards: int) -> list[int]:
    powers_of_two = {1 << power for power in range(cards.bit_length())}
    return sorted(powers_of_two | {cards})


def steps(cards: int, frequencies: tuple[float, ...]) -> Iterator[Step]:
    """Each load is first held steady, so that a sensor that averages has shown its draw before any burst."""
    return (Step(cards, tokens, hertz) for tokens in LOADS for hertz in (0, *frequencies))


def draw_of(sample: list[Reading]) -> float:
    return sum(reading.watts or 0.0 for reading in sample)


@dataclass
class Budget:
    """What a step would draw over all the host's cards, known before it starts."""

    watts: float
    idle: list[Reading]
    #: By tokens, the most that any card has drawn under that load.
    peaks: dict[int, float] = field(default_factory=dict)

    def forecast(self, step: Step, active: list[int]) -> float:
        """A load that has not been measured yet may take a card to its limit."""
        draws = [reading.watts or 0 for reading in self.idle]
        for index in active:
            draws[index] = self.peaks.get(step.tokens, self.idle[index].limit_watts or ASSUMED_LIMIT)
        return sum(draws)

    def learn(self, step: Step, active: list[int], samples: list[list[Reading]]) -> None:
        seen = (sample[index].watts or 0.0 for sample in samples for index in active)
        self.peaks[step.tokens] = max(self.peaks.get(step.tokens, 0.0), *seen)


def bursts(backend: Watched, layer: list[Tensor], step: Step, seconds: float) -> list[Tensor]:
    """Tokens repeat the layer's few rows, so the reference of those judges every element of a result.

    Gives the first rows of each kind of result, and rows from the end of any phase that differ from those.
    """
    rows, weight = layer
    raw, period = backend.raw, len(rows)
    inputs = [rows.repeat(step.tokens // period, 1), rows]  # A prefill, and a decode step.
    patterns: dict[int, Tensor] = {}
    results: list[Tensor] = []
    signal = backend.to_device(torch.zeros(1024))
    phases, phase_seconds = 1, seconds
    if step.hertz:
        phases, phase_seconds = 2 * math.ceil(seconds * step.hertz), 0.5 / step.hertz

    def meet() -> None:
        if step.cards > 1:
            backend.all_reduce(signal)

    # A first call may compile for seconds, which must not use up the step.
    for x in reversed(inputs):
        backend.linear(x, weight)
    meet()
    start = time.monotonic()
    for phase in range(phases):
        kind = phase % len(inputs)
        end = start + (phase + 1) * phase_seconds
        out = None
        while out is None or time.monotonic() < end:
            out = raw.linear(inputs[kind], weight)
            raw.synchronize()
        blocks = out.view(-1, period, out.shape[-1])
        if kind not in patterns:
            patterns[kind] = blocks[0].clone()
            results.append(fetch(backend, patterns[kind]))
        if len(results) < len(inputs) + SUSPECTS:
            differs = (blocks != patterns[kind]).flatten(1).any(1)
            if differs.any():
                first = int(fetch(backend, differs).nonzero()[0])
                results.append(fetch(backend, blocks[first]))
        # As in tensor parallelism, a collective is what keeps the cards in step.
        meet()
    return results


def sample(backend: Watched, cards: list[Card]) -> list[Reading]:
    return [backend.telemetry(card) for card in cards]
