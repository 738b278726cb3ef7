"""The reference of `quantize`. Several scales are right, so the codes are judged for those that the kernel gave.

A scale s is measured from the nearest right one, and a code from `q = x / s` for the s given.

    scale    SHOULD   (u + 4ε) s + t                   MUST   1.9c for u
    code     SHOULD   half a step + (u + 4ε) |q|       MUST   3c for u

- The 0.9c is the rounded reciprocal of the largest code, which is worst for 240. Rows whose largest is 127 times a
  power of two need none of it in int8, so their MUST is the SHOULD. A divisor of 128 is then twice over in bfloat16.
- A code may saturate where a rounded scale takes q past the largest.
- A power of two is exact, and is the next above any scale that MUST admits.
- One call uses one largest code. `float8_e4m3fn` may end at 240, except in the cases that need the capability
  `e4m3-448`.
- A NaN SHOULD reach its scale or its own code, and the other codes of its group are not judged.

docs/bounds.md defines u, c, t and ε.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from conformance.ops.declaration import Call
from conformance.ops.matmul.inputs import E4M3_COMMON
from conformance.oracle.grids import E4M3, E5M2, FNUZ
from conformance.oracle.rounding import FLUSH, U32, Expected, Part, chunks, coarse_roundoff, roundoff, underflow
from conformance.oracle.rules import Observations

#: What a card or an engine may take for a dtype's largest code.
LARGEST_CODES = {torch.int8: [127.0], E4M3: [448.0, E4M3_COMMON], E5M2: [57344.0], FNUZ: [240.0, 224.0]}
#: The most that a kernel may raise a small scale to.
HIGHEST_FLOOR = 2.0**-15
#: In place of a floor, Gaudi's engine adds this to the largest magnitude.
NUDGE = 1e-8
#: Under MUST: the scale's own rounding, and that of the largest code's reciprocal, which is worst for 240.
SCALE_ROUNDINGS = 1.9
#: Under MUST: the scale, its reciprocal and the quotient, and the products of their errors.
CODE_ROUNDINGS = 3.03


def spacing(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The distance between the two neighbours that each value has in a dtype."""
    if not dtype.is_floating_point:
        return torch.ones_like(values)
    info = torch.finfo(dtype)
    exponent = torch.frexp(values.abs().clamp(min=info.smallest_normal)).exponent - 1
    return torch.exp2(exponent.double()) * info.eps


def in_groups(x: Tensor, group: int | None) -> Tensor:
    size = group or x.shape[1]
    return x.reshape(len(x), x.shape[1] // size, size)


def power_above(t: Tensor) -> Tensor:
    return torch.exp2(torch.log2(t).ceil())


def nearest_scales(groups: Tensor, largest: float, power_of_two: bool, given: Tensor) -> Part:
    """The right scales that lie nearest to the given ones."""
    u, tiny = roundoff(groups.dtype), underflow(groups.dtype)
    slack = SCALE_ROUNDINGS * coarse_roundoff(groups.dtype)
    low = groups.abs().amax(-1).double() / largest
    high = (low + NUDGE / largest).clamp(min=HIGHEST_FLOOR)
    given = given.double().nan_to_num(0.0, 0.0, 0.0).clamp(min=0)
    if power_of_two:
        least = power_above((low * (1 - slack) - tiny).clamp(min=FLUSH))
        most = power_above(high.maximum(low * (1 + slack) + tiny))
        # A floor may come last, and need be no power of two.
        is_floor = (given >= least) & (given <= HIGHEST_FLOOR)
        want = torch.where(is_floor, given, power_above(given).clamp(least, most))
        bound = torch.zeros_like(want)
        coarse = torch.zeros_like(want)
    else:
        want = given.clamp(low, high)
        bound = want * (u + 4 * U32) + tiny
        coarse = want * (slack - u)
    # Any finite scale stands for zeros.
    return Part((slice(None),), torch.where(low == 0, given, want), bound, lambda: coarse)


def codes_for(groups: Tensor, dtype: torch.dtype, largest: float, scales: Tensor) -> Expected:
    u, c = roundoff(groups.dtype), coarse_roundoff(groups.dtype)
    count, width = len(groups), math.prod(groups.shape[1:])

    def part(where: slice) -> Part:
        values = groups[where].double()
        want = (values / scales[where, :, None].double()).masked_fill_(values == 0, 0.0)
        size = want.abs()
        # The nearest code to a quotient that is rounded once, or the largest where a rounded scale passes it.
        bound = spacing(want, dtype) / 2 + (u + 4 * U32) * size + (size - largest).clamp(min=0)
        beside_nan = values.isnan().any(-1, keepdim=True)
        return Part((where,), want, bound, lambda: (CODE_ROUNDINGS * c - u) * size, unjudged=beside_nan)

    return Expected((count, width), dtype, tuple(groups.shape), map(part, chunks(count, width)))


def as_expected(scales: Part) -> Expected:
    shape = tuple(scales.want.shape)
    return Expected(shape, torch.float32, shape, [scales])


def quantize(
    x: Tensor, dtype: torch.dtype, *, group: int | None = None, power_of_two: bool = False
) -> tuple[Expected, Expected]:
    """With no floor, and the dtype's whole range."""
    groups, largest = in_groups(x, group), LARGEST_CODES[dtype][0]
    exact = groups.abs().amax(-1).double() / largest
    scales = nearest_scales(groups, largest, power_of_two, exact)
    return codes_for(groups, dtype, largest, scales.want), as_expected(scales)


def scales_for(call: Call, got: Mapping[str, Tensor], largest: float) -> Part:
    groups = in_groups(call["x"], call.kwargs.get("group"))
    scales = nearest_scales(groups, largest, call.kwargs.get("power_of_two", False), got["scales"])
    if scales.want.isnan().any():
        # A NaN may live on in its own code instead of the scale.
        lost = groups.isnan() & ~got["codes"].float().reshape(groups.shape).isnan()
        scales.unjudged = scales.want.isnan() & ~lost.any(-1)
    return scales


def for_choice(call: Call, got: Mapping[str, Tensor], _: Observations) -> tuple[Expected, Expected]:
    """For the largest code that explains the most scales."""
    dtype = call["dtype"]
    candidates = {largest: scales_for(call, got, largest) for largest in LARGEST_CODES[dtype]}

    def explained(largest: float) -> int:
        scales = candidates[largest]
        return int(((got["scales"] - scales.want).abs() <= scales.bound + scales.coarse()).sum())

    largest = max(candidates, key=explained)
    groups = in_groups(call["x"], call.kwargs.get("group"))
    return codes_for(groups, dtype, largest, got["scales"]), as_expected(candidates[largest])
