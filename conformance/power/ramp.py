"""The ramp's steps, and the budget that stops it."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from backends.spec import Reading

#: Tokens in a prefill: from a matmul that memory limits to one that saturates any card.
LOADS = (256, 1024, 8192)
DECODE_TOKENS = 8
#: Taken for the limit of a card that reports none.
ASSUMED_LIMIT = 1000.0


@dataclass(frozen=True)
class Step:
    cards: int
    tokens: int
    hertz: float  #: Bursts a second, each half prefill and half decode; 0 is one step from idle to steady prefill.

    def __str__(self) -> str:
        pattern = f"in bursts at {self.hertz:g} Hz" if self.hertz else "held steady"
        return f"{self.cards} card{'s' * (self.cards > 1)}, prefills of {self.tokens} tokens {pattern}"


def group_sizes(cards: int) -> list[int]:
    return sorted({1 << power for power in range(cards.bit_length())} | {cards})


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
        return sum(
            self.peaks.get(step.tokens, reading.limit_watts or ASSUMED_LIMIT) if index in active else reading.watts or 0
            for index, reading in enumerate(self.idle)
        )

    def learn(self, step: Step, active: list[int], samples: list[list[Reading]]) -> None:
        seen = (sample[index].watts or 0.0 for sample in samples for index in active)
        self.peaks[step.tokens] = max(self.peaks.get(step.tokens, 0.0), *seen)
