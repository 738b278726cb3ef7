"""Rotary position embedding.

The bound, with T the sum of the sizes of an output's two products:

    SHOULD   (u + 2ε) T + u |y| + 3t
    MUST     the same plus 3 (c - u) T

Channels that pass through must be exact.

docs/bounds.md defines u, c, t and ε.
"""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from conformance.ops.declaration import Indices, Op, Values
from conformance.ops.rope import inputs
from conformance.oracle.rounding import FLUSH, U32, Expected, Part, chunks, coarse_roundoff, roundoff, underflow


def axis_of_each_frequency(sections: Sequence[int], take_turns: bool) -> Tensor:
    """0 for time, 1 for height and 2 for width."""
    if not take_turns:
        return torch.arange(3).repeat_interleave(torch.tensor(sections))
    axes = torch.zeros(sum(sections), dtype=torch.int64)
    for axis in (1, 2):
        axes[axis : 3 * sections[axis] : 3] = axis
    return axes


def rope(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    sections: Sequence[int] | None = None,
    sections_interleaved: bool = False,
) -> Expected:
    half = cos.shape[1]
    first, second = slice(half), slice(half, 2 * half)
    if interleaved:
        first, second = slice(0, 2 * half, 2), slice(1, 2 * half, 2)
    u, tiny = roundoff(x.dtype), underflow(x.dtype)

    def look_up(table: Tensor, where: slice) -> Tensor:
        rows = table[positions[..., where].contiguous()]
        if sections is not None:
            # From `[3,T,half]`, each frequency takes one of the three.
            axis = axis_of_each_frequency(sections, sections_interleaved)
            rows = rows[axis, :, torch.arange(half)].T
        return rows[:, None].double()

    def part(where: slice) -> Part:
        want = x[where].double()
        a, b = want[..., first], want[..., second]
        cosine, sine = look_up(cos, where), look_up(sin, where)
        products = [(first, a * cosine, b * -sine), (second, b * cosine, a * sine)]
        # Channels that pass through have no terms, and so must be exact.
        terms = torch.zeros_like(want)
        for channels, left, right in products:
            want[..., channels] = left + right
            terms[..., channels] = left.abs() + right.abs()
        # Two products and their sum, each rounded once.
        bound = terms * (u * (1 + u) + 2 * U32) + FLUSH
        bound[..., : 2 * half] += u * want[..., : 2 * half].abs() + 3 * tiny + 2 * FLUSH
        return Part((where,), want, bound, lambda: 3 * (coarse_roundoff(x.dtype) - u) * terms)

    parts = map(part, chunks(len(x), math.prod(x.shape[1:])))
    return Expected(tuple(x.shape), x.dtype, tuple(x.shape), parts)


def is_served(rotary: int | None = None, **_: object) -> bool:
    """No model rotates fewer than 16 channels."""
    return rotary is None or rotary >= 16


ROPE = Op(
    "rope",
    area="rope",
    arguments={
        "x": Values("T H d", served_as=["permuted"]),
        "positions": Indices("T", into="p"),
        "cos": Values("p r"),
        "sin": Values("p r"),
    },
    reference=rope,
    sample=inputs.typical,
    bias_sample=partial(inputs.typical, tokens=256),
    options={
        "sections": {"sections": (16, 24, 24)},
        "sections_interleaved": {"sections": (24, 20, 20), "sections_interleaved": True},
    },
    is_served=is_served,
    revision=1,
)
