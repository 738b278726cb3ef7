"""Recipes for attention's q, k and v, in packed layout. Each makes some kind of mistake count.

With plain random inputs, outputs shrink as sequences grow, until dropping a key hides in the rounding.

- `owned` exposes one key that is lost, leaked or misplaced. Each key has one output channel, and each query favours
  one stretch of four keys per channel. At 32k keys in bfloat16, losing any one of 99.9% of them breaks the MUST bound.
- `regions` exposes a split of a long context that is merged with the wrong weight. Each output channel belongs to one
  run of keys, and every run has weight.
- `offset` and `peaked` expose a softmax in 16 bits, and soft caps. Their scores reach about 40.
- `rising`, `falling` and `creeping` expose mistakes in the running maximum and in rescaling. Their scores change
  steadily.
- `flat`, `sink` and `positive` expose narrow accumulators, and skipped light terms. They make long sums of one sign,
  `sink` behind one large term.
- `high`, `low`, `wide` and `loud` expose overflow, and a maximum that starts at a finite value. They lie at the edges
  of the range rule.

Beside any recipe, sinks weigh about as much as all the keys of the longest sequence, which exposes one that is lost,
scaled or counted in every split. Where hidden keys are loud they score 28,224, which exposes a finite mask value.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from conformance.oracle.draw import Draw
from conformance.oracle.grids import FP16, FP32
from conformance.oracle.tensors import bits

#: As a query's channel times a key's, a score of 28,224: just inside what the contract lets a hidden key have.
LOUD = 168.0
#: Likewise a score of 97,344: just inside the 10^5 that `range.serving` covers.
EDGE = 312.0


def places(lengths: Tensor) -> Tensor:
    """For sequences end to end, each token's place in its own."""
    starts = lengths.cumsum(0) - lengths
    return torch.arange(int(lengths.sum())) - starts.repeat_interleave(lengths)


def scattered(shape: tuple[int, ...], channels: Tensor, values: Tensor) -> Tensor:
    """Zeros, but for these values in these channels of each row."""
    out = torch.zeros(shape, dtype=values.dtype)
    # As integers, since torch would take a 16-bit float through a float32 copy of the whole.
    bits(out).scatter_(-1, channels, bits(values))
    return out


@dataclass(frozen=True)
class Batch:
    dtype: torch.dtype
    queries: Tensor  #: Per sequence.
    keys: Tensor
    heads: int
    kv_heads: int
    head: int
    value: int | None = None  #: v's head size, where it differs.

    @cached_property
    def q_shape(self) -> tuple[int, int, int]:
        return int(self.queries.sum()), self.heads, self.head

    @cached_property
    def kv_shape(self) -> tuple[int, int, int]:
        return int(self.keys.sum()), self.kv_heads, self.head

    @property
    def value_size(self) -> int:
        return self.value or self.head

    @cached_property
    def v_shape(self) -> tuple[int, int, int]:
        return *self.kv_shape[:2], self.value_size

    @cached_property
    def position(self) -> Tensor:
        """Each key's place in its sequence."""
        return places(self.keys)

    @cached_property
    def length(self) -> Tensor:
        """The length of each key's sequence."""
        return self.keys.repeat_interleave(self.keys)


#: q, k, v and the scale.
Values = tuple[Tensor, Tensor, Tensor, float]


def normal(draw: Draw, batch: Batch, std: float = 1.0) -> Values:
    q, k = draw.normal(batch.q_shape, batch.dtype, std), draw.normal(batch.kv_shape, batch.dtype, std)
    return q, k, draw.normal(batch.v_shape, batch.dtype), batch.head**-0.5


def peaked(draw: Draw, batch: Batch) -> Values:
    """Scores spread to about 40, where keeping them in 16 bits shows, and so does any cap."""
    return normal(draw, batch, 3.0)


def sparse_queries(draw: Draw, batch: Batch, reserved: int) -> Tensor:
    """Few channels each, past the first `reserved`: the fewer the terms of a score, the tighter its bound."""
    free = batch.head - reserved
    first = draw.integers((*batch.q_shape[:2], 1), free)
    channels = reserved + (first + torch.tensor([0, 3, 6, 9])) % free
    return scattered(batch.q_shape, channels, draw.signed(channels.shape, batch.dtype, 0.5, 1.25))


def owning_values(draw: Draw, batch: Batch, run: int = 1) -> Tensor:
    """Each key has one channel, so that an output channel tells the weight of the few keys that own it.

    Those share a sign, so that they do not cancel and the bound stays relative to the output. So many neighbouring
    keys as `run` have the same channel.
    """
    head_shift = 5 * torch.arange(batch.kv_heads)[:, None]
    channel = (batch.position[:, None, None] // run + head_shift) % batch.value_size
    values = draw.uniform(channel.shape, FP32, 1.0, 2.0) * draw.signs([batch.value_size])[channel]
    return scattered(batch.v_shape, channel, values.to(batch.dtype))


def binary(numbers: Tensor, digits: int) -> Tensor:
    """The digits of each number, along a new last axis."""
    return (numbers[..., None] >> torch.arange(digits)) & 1


def owned(draw: Draw, batch: Batch) -> Values:
    """Each query favours one stretch of four keys per channel, so that every key counts at any length."""
    stretch = 4 * batch.value_size
    stretches = ((batch.keys + stretch - 1) // stretch).clamp(min=1)
    digits = (int(stretches.max()) - 1).bit_length() if len(stretches) else 0
    q = sparse_queries(draw, batch, reserved=2 * digits)
    # A long sequence may have one query for each stretch. Calmer scores keep each key's share of its channel large.
    k = draw.normal(batch.kv_shape, batch.dtype, 0.4 if digits else 1.0)
    if digits:
        rows = places(batch.queries)[:, None] * batch.heads + torch.arange(batch.heads)
        choices = stretches.repeat_interleave(batch.queries)[:, None]
        # From the last stretch down, and one further on with each round, so that every head meets every stretch.
        favoured = binary((-1 - rows - rows // choices) % choices, digits)
        own = binary(batch.position[:, None] // stretch, digits)
        # Each digit in which a key's stretch differs from the favoured one takes 24 off their product.
        q[..., : 2 * digits] = -24 * torch.cat([1 - favoured, favoured], -1)
        k[..., : 2 * digits] = torch.cat([own, 1 - own], -1)
    return q, k, owning_values(draw, batch), 0.35


def regions(draw: Draw, batch: Batch) -> Values:
    """Each channel tells the weight of one run of keys, and all runs count: so a split that is merged wrongly shows."""
    run = math.ceil(int(batch.keys.max()) / batch.value_size)
    q = sparse_queries(draw, batch, reserved=1)
    k = draw.normal(batch.kv_shape, batch.dtype, 0.3)
    q[..., 0] = draw.signed(batch.q_shape[:2], batch.dtype, 1.0, 2.0)
    level_of_run = draw.uniform([batch.value_size], batch.dtype, -1.5, 1.5)
    k[..., 0] = level_of_run[batch.position // run, None]
    return q, k, owning_values(draw, batch, run), 0.35


def shifted(draw: Draw, batch: Batch, query: float, key: Tensor | float, low: float = 1.0, high: float = 2.0) -> Values:
    """Scores of `query * key` plus noise, and values of one sign per channel, whose sums do not cancel."""
    q = sparse_queries(draw, batch, reserved=1)
    k = draw.normal(batch.kv_shape, batch.dtype, 0.5)
    q[..., 0], k[..., 0] = query, key
    v = draw.uniform(batch.v_shape, batch.dtype, low, high)
    v *= draw.signs([batch.value_size]).to(batch.dtype)
    return q, k, v, 1.0


def offset(draw: Draw, batch: Batch, query: float, key: float) -> Values:
    """Scores around `query * key`, and values that tell each key's weight."""
    q, k, _, scale = shifted(draw, batch, query, key)
    return q, k, owning_values(draw, batch), scale


def ramp(draw: Draw, batch: Batch, span: float) -> Values:
    """Scores that climb or fall steadily, so that a running maximum changes with every tile, or never."""
    share = batch.position / batch.length
    q, k, _, scale = shifted(draw, batch, span, share[:, None])
    return q, k, draw.signed(batch.v_shape, batch.dtype), scale


def dominant(draw: Draw, batch: Batch, size: float, value: float) -> Values:
    """Scores over the whole of plus and minus `size` squared, with one key far above the rest."""
    key = draw.uniform(batch.kv_shape[:2], FP32, -1.0, 0.5) * size
    key[batch.position == batch.length * 2 // 3] = size
    q, k, _, scale = shifted(draw, batch, size, key)
    return q, k, draw.signed(batch.v_shape, batch.dtype, value / 2, value), scale


def flat(draw: Draw, batch: Batch) -> Values:
    """Equal scores, so that the sums grow until a narrow accumulator stops taking terms."""
    q, k, v, scale = shifted(draw, batch, 0.0, 0.0)
    return q * 0, k, v, scale


def heavy_first_key(draw: Draw, batch: Batch) -> Values:
    """A first key with half the weight and no value, and a long tail of keys too light to matter one by one."""
    is_first = (batch.position == 0)[:, None]
    # About the natural logarithm of the length, but the same bits on every host.
    lead = batch.length.float().log2().ceil()[:, None] * 0.75
    q, k, v, scale = shifted(draw, batch, 1.0, is_first * lead)
    return q, k, v * ~is_first[..., None], scale


def lopsided(draw: Draw, batch: Batch, factor: float) -> Values:
    """Ordinary scores from a q that is `factor` times larger, and a k as much smaller."""
    q = sparse_queries(draw, batch, reserved=0)
    k = draw.signed(batch.kv_shape, batch.dtype, 0.5, 1.2)
    return q * factor, k / factor, owning_values(draw, batch), 0.5


def tiny(draw: Draw, batch: Batch) -> Values:
    size = 2.0**-16 if batch.dtype == FP16 else 2.0**-80
    return shifted(draw, batch, 0.0, 0.0, size, 2 * size)


def extreme(draw: Draw, batch: Batch) -> Values:
    if batch.dtype == FP16:
        return dominant(draw, batch, size=6e4, value=6e4)
    return dominant(draw, batch, size=1e15, value=1e30)


RECIPES: dict[str, Callable[[Draw, Batch], Values]] = {
    "normal": normal,
    "owned": owned,
    "regions": regions,
    "peaked": peaked,
    "positive": partial(shifted, query=0.0, key=0.0),
    "offset": partial(offset, query=8.0, key=5.0),
    "sunken": partial(offset, query=16.0, key=-16.0),
    "rising": partial(ramp, span=200.0),
    "falling": partial(ramp, span=-200.0),
    "creeping": partial(ramp, span=6.0),
    "flat": flat,
    "sink": heavy_first_key,  # The word is in released ids. It has nothing to do with attention sinks.
    "tiny": tiny,
    "high": partial(shifted, query=EDGE, key=EDGE),
    "low": partial(shifted, query=EDGE, key=-EDGE),
    "wide": partial(dominant, size=EDGE, value=2.0),
    "loud": partial(shifted, query=0.0, key=0.0, low=5e3, high=9.9e3),
    "loud-q": partial(lopsided, factor=2.0**12),
    "loud-k": partial(lopsided, factor=2.0**-12),
    "extreme-q": partial(lopsided, factor=2.0**50),
    "extreme-k": partial(lopsided, factor=2.0**-50),
    "extreme": extreme,
}
