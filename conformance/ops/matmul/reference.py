"""Plain and quantized matrix products, and conversion between dtypes."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from conformance.oracle.rounding import FLUSH, U32, Expected, Part, chunks, coarse_roundoff, roundoff, underflow

#: fp8 units keep 14 bits while they sum a block of this many terms.
FP8_BLOCK, FP8_TRUNCATION = 128, 2.0**-13


def products(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, dtype: torch.dtype) -> Iterator[Part]:
    """`a @ b` times the scales, block by block."""
    (height, depth), width = a.shape, b.shape[1]
    u, tiny = roundoff(dtype), underflow(dtype)
    scale_a, scale_b = scale_a.double().expand(height, 1), scale_b.double().expand(1, width)

    def part(rows: slice, columns: slice, left: Tensor) -> Part:
        right, scale = b[:, columns].double(), scale_a[rows] * scale_b[:, columns]
        want = (left @ right).mul_(scale)
        terms = (left.abs() @ right.abs_()).mul_(scale.abs())
        # Adding zero is exact, so only a row's other terms count.
        count = left.count_nonzero(-1)[:, None].double()
        relative = u * (1 + u) + (count + 8) * U32
        if a.dtype.is_floating_point and a.dtype.itemsize == 1:
            relative += (count.clamp(max=FP8_BLOCK) + 1) * FP8_TRUNCATION
        bound = terms * relative + u * want.abs() + (count + 1) * tiny + FLUSH * left.abs().sum(-1, keepdim=True)
        # Each operand, with its scale, may be rounded before the product is.
        return Part((rows, columns), want, bound, lambda: (4.04 * coarse_roundoff(dtype) - 2 * u) * terms)

    # Blocks are larger here than elsewhere, because each is converted once per block of the other operand.
    for rows in chunks(height, max(depth // 32, min(width, 256))):
        left = a[rows].double()
        for columns in chunks(width, max(depth // 8, len(left))):
            yield part(rows, columns, left)


def linear(x: Tensor, weight: Tensor) -> Expected:
    count, one = math.prod(x.shape[:-1]), torch.ones(1, 1)
    parts = products(x.reshape(count, x.shape[-1]), weight.T, one, one, x.dtype)
    return Expected((*x.shape[:-1], len(weight)), x.dtype, (count, len(weight)), parts)


def scaled_matmul(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, *, out_dtype: torch.dtype) -> Expected:
    shape = a.shape[0], b.shape[1]
    return Expected(shape, out_dtype, shape, products(a, b, scale_a, scale_b, out_dtype))


def cast(t: Tensor, dtype: torch.dtype) -> Expected:
    """SHOULD is the nearest value, with a tie going either way. MUST is either neighbour."""
    flat, info = t.reshape(-1), torch.finfo(dtype)

    def part(where: slice) -> Part:
        want = flat[where].double()
        step = torch.exp2((torch.frexp(want.abs().clamp(min=info.smallest_normal)).exponent - 1).double()) * info.eps
        below = want.abs() % step
        flushed = torch.where(want.abs() < FLUSH, FLUSH, 0.0)
        nearest = torch.minimum(below, step - below)
        return Part((where,), want, nearest + flushed, lambda: torch.where(below > 0, step - 2 * nearest, 0.0))

    return Expected(tuple(t.shape), dtype, (len(flat),), map(part, chunks(len(flat), 1)))
