"""Plain and quantized matrix products, quantizing, and conversion between dtypes.

The bound of a product, with n the nonzero terms of a row of a, and `T = |a| @ |b|` times the scales:

    SHOULD   (u + (n + 8) ε) T + u |y| + (n + 1) t
    MUST     the same plus (4c - 2u) T

Here u, c and t are those of the output's dtype. MUST lets each operand be rounded with its scale first, as dequantizing
to bfloat16 does. fp8 adds `(min(n, 128) + 1) 2^-13 T` to both: each term of a block may lose what lies below 14 bits.
With block scales, MUST also lets each operand's scale be rounded, which makes 6c of the 4c.

`cast` SHOULD give the nearest value and MUST give one of the two neighbours. A value that the target holds stays exact.

docs/bounds.md defines u, c, t and ε.
"""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from conformance.ops.declaration import Op, Values
from conformance.ops.matmul import inputs, quantizing
from conformance.oracle.grids import BF16, E4M3, E5M2, FP16, FP32, grid
from conformance.oracle.rounding import FLUSH, U32, Expected, Part, chunks, coarse_roundoff, roundoff, underflow
from conformance.oracle.sizes import is_model_width

#: fp8 units keep 14 bits while they sum a block of this many terms.
FP8_BLOCK, FP8_TRUNCATION = 128, 2.0**-13
#: Under MUST each operand, with its scale, may be rounded before the product is. So may a block's scale.
#: The fractions cover the products of those errors.
COARSE_ROUNDINGS, COARSE_ROUNDINGS_IN_BLOCKS = 4.04, 6.1


def products(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, dtype: torch.dtype, block: int | None = None
) -> Iterator[Part]:
    """`a @ b` with the scales, part by part."""
    (height, depth), width = a.shape, b.shape[1]
    u, tiny = roundoff(dtype), underflow(dtype)
    if block is None:
        scale_a, scale_b = scale_a.expand(height, 1), scale_b.expand(1, width)
        coarse_roundings = COARSE_ROUNDINGS
    else:
        scale_b = scale_b.repeat_interleave(block, 1)[:, :width]
        coarse_roundings = COARSE_ROUNDINGS_IN_BLOCKS
    coarse_relative = coarse_roundings * coarse_roundoff(dtype) - 2 * u
    is_fp8 = a.dtype.is_floating_point and a.dtype.itemsize == 1

    def dequantized(codes: Tensor, scales: Tensor) -> Tensor:
        """Both have the depth last."""
        if block is not None:
            scales = scales.repeat_interleave(block, 1)[:, :depth]
        return codes.to(torch.float64, copy=True).mul_(scales)

    # Parts are larger here than elsewhere, because each piece of b is converted once for each piece of a.
    for rows in chunks(height, max(depth // 32, min(width, 256))):
        left = dequantized(a[rows], scale_a[rows])
        left_size = left.abs()
        # Adding zero is exact, so only a row's other terms count.
        count = left_size.sign().sum(-1, keepdim=True)
        relative = u * (1 + u) + (count + 8) * U32
        if is_fp8:
            relative += (count.clamp(max=FP8_BLOCK) + 1) * FP8_TRUNCATION
        underflows = (count + 1) * tiny
        flushed = FLUSH * a[rows].to(torch.float64, copy=True).abs_().sum(-1, keepdim=True)

        for columns in chunks(width, max(depth // 8, len(left))):
            right = dequantized(b[:, columns].T, scale_b[:, columns].T).T
            want = left @ right
            terms = left_size @ right.abs_()
            bound = (terms * relative).add_(want.abs().mul_(u)).add_(underflows).add_(flushed)
            yield Part((rows, columns), want, bound, partial(torch.mul, terms, coarse_relative))


def linear(x: Tensor, weight: Tensor) -> Expected:
    count, one = math.prod(x.shape[:-1]), torch.ones(1, 1)
    parts = products(x.reshape(count, x.shape[-1]), weight.T, one, one, x.dtype)
    return Expected((*x.shape[:-1], len(weight)), x.dtype, (count, len(weight)), parts)


def scaled_matmul(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, *, out_dtype: torch.dtype, block: int | None = None
) -> Expected:
    shape = a.shape[0], b.shape[1]
    return Expected(shape, out_dtype, shape, products(a, b, scale_a, scale_b, out_dtype, block))


def cast(t: Tensor, dtype: torch.dtype) -> Expected:
    """SHOULD is the nearest value, with a tie going either way. MUST is either neighbour."""
    flat = t.reshape(-1)

    def part(where: slice) -> Part:
        want = flat[where].double()
        step = quantizing.spacing(want, dtype)
        below = want.abs() % step
        flushed = torch.where(want.abs() < FLUSH, FLUSH, 0.0)
        nearest = torch.minimum(below, step - below)

        def on_to_the_other_neighbour() -> Tensor:
            return torch.where(below > 0, step - 2 * nearest, 0.0)

        return Part((where,), want, nearest + flushed, on_to_the_other_neighbour)

    return Expected(tuple(t.shape), dtype, (len(flat),), map(part, chunks(len(flat), 1)))


def linear_is_served(k: int = 64, m: object = 1, **_: object) -> bool:
    """Any number of outputs occurs, in gates, routers and vocabularies."""
    return is_model_width(k) and m != ()


def scaled_is_served(dtype: torch.dtype, k: int = 64, n: int = 64, **_: object) -> bool:
    """No model has both operands in e5m2."""
    return dtype != E5M2 and is_model_width(k) and n % 8 == 0


def quantize_is_served(to: torch.dtype, width: int = 128, **_: object) -> bool:
    return to != E5M2 and is_model_width(width)


LINEAR = Op(
    "linear",
    area="matmul",
    arguments={"x": Values("... K", served_as=["permuted"]), "weight": Values("N K", served_as=["transposed"])},
    reference=linear,
    sample=inputs.linear,
    bias_sample=partial(inputs.linear, recipe="positive", m=256, n=256),
    is_served=linear_is_served,
    revision=1,
)
SCALED_MATMUL = Op(
    "scaled_matmul",
    area="matmul",
    arguments={
        "a": Values("M K"),
        "b": Values("K N", served_as=["transposed"]),
        "scale_a": Values("M 1", served_as=["transposed"]),
        "scale_b": Values("1 N", served_as=["transposed"]),
    },
    reference=scaled_matmul,
    sample=inputs.scaled,
    dtypes=grid(dtype=[torch.int8, E4M3], out=BF16),
    bias_sample=partial(inputs.scaled, recipe="positive", m=256, n=256),
    options={"block": {"dtype": E4M3, "block": 128, "k": 256, "n": 192}},
    uncut_with={"block": ["K", "N"]},
    is_served=scaled_is_served,
    revision=1,
)
QUANTIZE = Op(
    "quantize",
    area="matmul",
    arguments={"x": Values("T K")},
    outputs=["codes", "scales"],
    reference=quantizing.quantize,
    for_choice=quantizing.for_choice,
    sample=partial(inputs.quantization, tokens=8),
    dtypes=[*grid(dtype=BF16, to=[E4M3, torch.int8]), *grid(dtype=FP16, to=E4M3)],
    options={"group": {"group": 128}, "power_of_two": {"group": 128, "power_of_two": True}},
    uncut_with={"group": ["K"]},
    is_served=quantize_is_served,
    revision=1,
)
CAST = Op(
    "cast",
    area="matmul",
    arguments={"t": Values("... W", served_as=["transposed", "expanded"])},
    reference=cast,
    sample=inputs.conversion,
    dtypes=grid(dtype=BF16, to=[E4M3, FP32]),
    revision=1,
)
