"""Faults and correct variants of the matrix products and of `cast`."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from backends.spec import Unsupported
from conformance.faults import Deserves, Replacement, add, bfloat, fault, through, to_bits, truncated, variant
from conformance.ops.faults import EXCEPTIONS, needs_multiples_of_8
from conformance.oracle.grids import E4M3, E5M2

Formula = Callable[..., Tensor]

fault("linear", "shape", "raises")(needs_multiples_of_8)
# A cast has elements, not rows.
EXCEPTIONS["cast", "row_index_wraps_at_16_bits"] = None


def in_tiles(a: Tensor, b: Tensor, tile: int, part: Formula = Tensor.float, total: Formula = Tensor.float) -> Tensor:
    """`a @ b` by tiles of the depth. `part` rounds each tile's product, and `total` each running sum."""
    out = torch.zeros(*a.shape[:-1], b.shape[1])
    for left, right in zip(a.split(tile, -1), b.split(tile), strict=True):
        out = total(out + part(left @ right))
    return out


def linear(name: str, kind: str, deserves: Deserves, formula: Formula) -> None:
    """`formula(a, b, stored)` is `a @ b` in float32, where `stored` rounds to the input's dtype."""

    def kernel(_: Replacement, x: Tensor, weight: Tensor) -> Tensor:
        return formula(x.float(), weight.float().T, lambda t: through(t, x.dtype)).to(x.dtype)

    add(name, kind, deserves, {"linear": kernel})


def whole_tiles(a: Tensor, b: Tensor, tile: int) -> Tensor:
    """`a @ b` without a ragged last tile, unless that is the only one."""
    depth = len(b) // tile * tile or len(b)
    return a[..., :depth] @ b[:depth]


def flushed(t: Tensor, dtype: torch.dtype) -> Tensor:
    """float32 with zero for what would be subnormal in `dtype`."""
    return t.float() * (t.float().abs() >= torch.finfo(dtype).smallest_normal)


def as_row_major(t: Tensor) -> Tensor:
    """What a kernel reads of a matrix if it takes the rows to be contiguous."""
    return t.as_strided(t.shape, (t.shape[1], 1))


def split_with_11_bit_parts(a: Tensor, b: Tensor, _: Formula) -> Tensor:
    quarter = math.ceil(len(b) / 4)
    return in_tiles(to_bits(a, 11), to_bits(b, 11), quarter, part=lambda t: to_bits(t, 11))


#: By name, the kind and formula of each fault that `dequant_linear` has too.
OF_ANY_PRODUCT: dict[str, tuple[str, Formula]] = {
    "summed_in_storage": ("precision", lambda a, b, stored: in_tiles(a, b, 64, total=stored)),
    "split_remainder_dropped": ("shape", lambda a, b, _: whole_tiles(a, b, 4096)),
    "first_32768_terms": ("int32", lambda a, b, _: a[..., :32768] @ b[:32768]),
    "columns_wrap_at_17_bits": ("int32", lambda a, b, _: (a @ b)[..., torch.arange(b.shape[1]) % 131072]),
    "flushes_float16_subnormals": ("special", lambda a, b, _: flushed(a, torch.float16) @ b),
}
for name, (kind, formula) in OF_ANY_PRODUCT.items():
    linear(name, kind, "failed", formula)
linear("partial_sums_overflow", "range", "failed", lambda a, b, stored: in_tiles(a, b, 512, part=stored))
linear("ragged_depth_dropped", "shape", "failed", lambda a, b, _: whole_tiles(a, b, 32))
linear("square_weight_transposed", "layout", "failed", lambda a, b, _: a @ (b.T if b.shape[0] == b.shape[1] else b))
linear("tf32", "precision", "degraded", lambda a, b, _: to_bits(a, 11) @ to_bits(b, 11))
linear("in_float32", "exact", "passed", lambda a, b, _: a @ b)
linear("tiled_backwards", "exact", "passed", lambda a, b, _: in_tiles(a.flip(-1), b.flip(0), 256))
linear("split_with_11_bit_parts", "MUST only", "passed-or-degraded", split_with_11_bit_parts)


def scaled(name: str, kind: str, deserves: Deserves, formula: Formula, dtypes: Any = (torch.int8, E4M3)) -> None:
    """`formula(a, b, scale_a, scale_b)` in float32, for operands of these dtypes."""

    def kernel(plain: Replacement, a: Tensor, b: Tensor, *scales: Tensor, out_dtype: torch.dtype) -> Any:
        if a.dtype not in dtypes:
            return plain(a, b, *scales, out_dtype=out_dtype)
        return formula(a.float(), b.float(), *scales).to(out_dtype)

    add(name, kind, deserves, {"scaled_matmul": kernel})


def keep_14_bits(t: Tensor) -> Tensor:
    return to_bits(t, 14, truncate=True)


def hopper(a: Tensor, b: Tensor) -> Tensor:
    """Truncating sums of 32 terms, moved to float32 after every 128."""
    blocks = zip(a.split(128, -1), b.split(128), strict=True)
    return sum((in_tiles(left, right, 32, keep_14_bits, keep_14_bits) for left, right in blocks), torch.zeros(()))


def swapped(a: Tensor, b: Tensor, sa: Tensor, sb: Tensor) -> Tensor:
    return a @ b * (sa.T * sb.T if sa.numel() == sb.numel() else sa * sb)


def saturating_at_24_bits(a: Tensor, b: Tensor, sa: Tensor, sb: Tensor) -> Tensor:
    return (a @ b).clamp(-(2**23), 2**23) * sa * sb


def summed_in_14_bits(a: Tensor, b: Tensor, sa: Tensor, sb: Tensor) -> Tensor:
    return in_tiles(a, b, 32, total=keep_14_bits) * sa * sb


INT8, FP8 = [torch.int8], [E4M3, E5M2]
scaled("scales_swapped_when_square", "convention", "failed", swapped)
scaled("second_scale_dropped", "dropped", "failed", lambda a, b, sa, sb: a @ b * sa * (sb if sb.numel() > 1 else 1))
scaled("first_row_scale_for_all", "dropped", "failed", lambda a, b, sa, sb: a @ b * sa[:1] * sb)
scaled("scales_in_bfloat16", "precision", "failed", lambda a, b, sa, sb: a @ b * bfloat(sa) * bfloat(sb))
scaled("unscaled_sum_in_float16", "range", "failed", lambda a, b, sa, sb: through(a @ b, torch.float16) * sa * sb)
scaled("minus_128_clamped", "special", "failed", lambda a, b, sa, sb: a.clamp(min=-127) @ b * sa * sb, INT8)
scaled("sum_saturates_at_24_bits", "range", "failed", saturating_at_24_bits, INT8)
scaled("ragged_depth_dropped", "shape", "failed", lambda a, b, sa, sb: whole_tiles(a, b, 128) * sa * sb)
scaled("fast_accumulation", "precision", "failed", summed_in_14_bits, FP8)
scaled("e4m3_ends_at_240", "range", "failed", lambda a, b, sa, sb: a.clamp(-240, 240) @ b * sa * sb, [E4M3])
scaled("fp8_subnormals_flushed", "special", "failed", lambda a, b, sa, sb: flushed(a, E4M3) @ b * sa * sb, [E4M3])
scaled("scales_first", "exact", "passed", lambda a, b, sa, sb: (a * sa) @ (b * sb))
scaled("hopper", "exact", "passed", lambda a, b, sa, sb: hopper(a, b) * (sa * sb), FP8)


@fault("scaled_matmul", "layout")
def assumes_rows_of_b(plain: Replacement, a: Tensor, b: Tensor, *scales: Tensor, out_dtype: torch.dtype) -> Any:
    return plain(a, as_row_major(b), *scales, out_dtype=out_dtype)


@variant("scaled_matmul", only_must=True)
def like_gaudi_2(plain: Replacement, a: Tensor, b: Tensor, sa: Tensor, sb: Tensor, *, out_dtype: torch.dtype) -> Any:
    """No e4m3 above 240, and int8 weights dequantized to the output's dtype."""
    if a.dtype == E4M3 and (a.float().abs() > 240).any():
        raise Unsupported("e4m3 ends at 240")
    if a.dtype != torch.int8 or out_dtype != torch.bfloat16:
        return plain(a, b, sa, sb, out_dtype=out_dtype)
    return (bfloat(a * sa) @ bfloat(b * sb)).to(out_dtype)


def cast(name: str, kind: str, deserves: Deserves, formula: Formula) -> None:
    """`formula(t, dtype)` changes the float32 values before they are rounded to nearest."""
    add(name, kind, deserves, {"cast": lambda _, t, dtype: formula(t.float(), dtype).to(dtype, copy=True)})


cast("truncates", "precision", "degraded", truncated)
cast("rounds_twice", "precision", "degraded", lambda t, dtype: bfloat(t) if dtype.itemsize == 1 else t)
cast("through_bfloat16", "precision", "failed", lambda t, dtype: bfloat(t))
cast("e4m3_ends_at_240", "range", "failed", lambda t, dtype: t.clamp(-240, 240) if dtype == E4M3 else t)
cast("e4m3_with_other_bias", "dtype", "failed", lambda t, dtype: t / 2 if dtype == E4M3 else t)
cast("flushes_subnormals", "special", "failed", flushed)
cast("saturating", "exact", "passed", lambda t, dtype: t.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max))
