"""One rank's bursts, and the process that watches the cards meanwhile."""

import math
import time
from typing import Any

import torch
from torch import Tensor

from backends.spec import Card, Reading
from conformance.power.ramp import DECODE_TOKENS, Step
from conformance.programs.kernels import fetch

#: Results that differ from their pattern and are sent to be judged, in one step.
SUSPECTS = 4


class Layer:
    """A weight, and tokens that repeat a few rows: the reference of those then judges every element of a result."""

    def __init__(self, backend: Any, rows: Tensor, weight: Tensor) -> None:
        self.rows, self.weight = backend.to_device(rows), backend.to_device(weight)


def bursts(backend: Any, layer: Layer, step: Step, seconds: float) -> list[Tensor]:
    """Gives the first rows of each kind of result, and rows from the end of any phase that differ from those."""
    raw, period = backend.raw, len(layer.rows)
    inputs = [layer.rows.repeat(step.tokens // period, 1), layer.rows[:DECODE_TOKENS]]
    patterns: dict[int, Tensor] = {}
    results: list[Tensor] = []
    signal = backend.to_device(torch.zeros(1024))
    phases = 2 * math.ceil(seconds * step.hertz) or 1

    def meet() -> None:
        if step.cards > 1:
            backend.all_reduce(signal)

    # A first call may compile for seconds, which must not use up the step.
    for x in reversed(inputs):
        backend.linear(x, layer.weight)
    meet()
    start = time.monotonic()
    for phase in range(phases):
        kind, end = phase % 2, start + (phase + 1) * (0.5 / step.hertz if step.hertz else seconds)
        out = None
        while out is None or time.monotonic() < end:
            out = raw.linear(inputs[kind], layer.weight)
            raw.synchronize()
        blocks = out.view(-1, period, out.shape[-1])
        if kind not in patterns:
            patterns[kind] = blocks[0].clone()
            results.append(fetch(backend, patterns[kind]))
        if len(results) < 2 + SUSPECTS and bool((differs := (blocks != patterns[kind]).flatten(1).any(1)).any()):
            results.append(fetch(backend, blocks[int(fetch(backend, differs).nonzero()[0])]))
        # As in tensor parallelism, a collective is what keeps the cards in step.
        meet()
    return results


def sample(backend: Any, cards: list[Card]) -> list[Reading]:
    return [backend.telemetry(card) for card in cards]
