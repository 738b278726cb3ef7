"""Faults and correct variants of `quantize`, and of products with block scales."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from conformance.faults import Deserves, Replacement, add, bfloat, fault, stored_as, through, truncated
from conformance.ops.faults import EXCEPTIONS, row_offset_wraps_at_32_bits, with_options
from conformance.ops.matmul.faults import Formula, as_row_major
from conformance.oracle.grids import E4M3, FNUZ

# These two change only the codes, while int8 codes hold no NaN and a scale may carry it for them.
EXCEPTIONS["quantize", "swallows_nan"] = None
EXCEPTIONS["quantize", "nan_reaches_every_row"] = None


def largest_code(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).max if dtype.is_floating_point else 127.0


def nearest_code(quotient: Tensor, dtype: torch.dtype) -> Tensor:
    quotient = quotient.clamp(-largest_code(dtype), largest_code(dtype))
    return quotient if dtype.is_floating_point else quotient.round()


def toward_zero(quotient: Tensor, dtype: torch.dtype) -> Tensor:
    return truncated(quotient, dtype) if dtype.is_floating_point else quotient.trunc()


@dataclass(frozen=True)
class Steps:
    """A quantizing kernel in float32. A specimen replaces some of its steps."""

    magnitude: Formula = lambda groups: groups.abs().amax(-1, keepdim=True)
    largest: Callable[[torch.dtype], float] = largest_code
    scale: Formula = lambda magnitude, largest, stored: (magnitude / largest).clamp(min=1e-10)
    exponent: Formula = torch.ceil
    quotient: Formula = lambda groups, scale, stored: groups / scale
    code: Formula = nearest_code
    returned: Formula = lambda scales: scales


def quantize(name: str, kind: str, deserves: Deserves = "failed", **changes: Any) -> None:
    steps = Steps(**changes)

    def kernel(
        _: Replacement, x: Tensor, dtype: torch.dtype, *, group: int | None = None, power_of_two: bool = False
    ) -> tuple[Tensor, Tensor]:
        size, stored = group or x.shape[1], stored_as(x.dtype)
        groups = x.float().unflatten(1, (x.shape[1] // size, size))
        scale = steps.scale(steps.magnitude(groups), steps.largest(dtype), stored)
        if power_of_two:
            scale = torch.exp2(steps.exponent(torch.log2(scale)))
        codes = steps.code(steps.quotient(groups, scale, stored), dtype)
        return codes.to(dtype).flatten(1), steps.returned(scale[..., 0])

    add(name, kind, deserves, {"quantize": kernel})


def largest_is(changes: dict[torch.dtype, float]) -> Callable[[torch.dtype], float]:
    return lambda dtype: changes.get(dtype, largest_code(dtype))


def magnitude_of(change: Formula) -> Formula:
    return lambda groups: change(groups.abs()).amax(-1, keepdim=True)


def whole_vectors(t: Tensor) -> Tensor:
    whole = t.shape[-1] // 64 * 64
    return t[..., :whole] if whole else t


def scale_all_stored(magnitude: Tensor, largest: float, stored: Formula) -> Tensor:
    # Times 1,024 meanwhile, so that float16 keeps all its digits.
    reciprocal = stored(torch.tensor(1024 / largest)) / 1024
    return stored(magnitude * reciprocal).clamp(min=2.0**-15)


quantize("signed_maximum", "convention", magnitude=lambda groups: groups.amax(-1, keepdim=True).abs())
quantize("ragged_tail_left_out", "shape", magnitude=magnitude_of(whole_vectors))
quantize("first_32768", "shape", magnitude=magnitude_of(lambda t: t[..., :32768]))
quantize("nan_reaches_every_scale", "special", magnitude=magnitude_of(lambda t: t + 0 * t.sum()))
quantize("int8_ends_at_128", "convention", largest=largest_is({torch.int8: 128.0}))
quantize("e4m3_ends_at_240", "range", largest=largest_is({E4M3: 240.0}))
quantize("divides_zeros_by_zero", "special", scale=lambda magnitude, largest, _: magnitude / largest)
quantize("floor_too_high", "range", scale=lambda magnitude, largest, _: (magnitude / largest).clamp(min=1e-4))
quantize("eps_added", "precision", scale=lambda magnitude, largest, _: magnitude / largest + 1e-5)
quantize("magnitude_capped", "range", scale=lambda magnitude, largest, _: magnitude.clamp(1e-10, 1200) / largest)
quantize("nearest_power", "convention", exponent=torch.round)
quantize("truncates", "precision", code=toward_zero)
quantize("rounds_half_up_then_truncates", "precision", code=lambda q, d: toward_zero(q + 0.5 * (d == torch.int8), d))
quantize("subnormal_codes_flushed", "special", code=lambda q, d: nearest_code(F.hardshrink(q, 2.0**-6), d))
quantize("inverse_scales", "convention", returned=torch.reciprocal)
quantize("scales_column_major", "layout", returned=lambda scales: scales.T.reshape(scales.shape))
quantize("by_reciprocal", "exact", "passed", quotient=lambda groups, scale, _: groups * scale.reciprocal())
quantize(
    "scale_stored",
    "MUST only",
    "passed-or-degraded",
    largest=largest_is({FNUZ: 224.0}),
    scale=lambda magnitude, largest, stored: stored(magnitude / largest).clamp(min=2.0**-15),
)
quantize("nudged", "exact", "passed", scale=lambda magnitude, largest, _: (magnitude + 1e-8) / largest)
quantize(
    "all_stored",
    "MUST only",
    "passed-or-degraded",
    scale=scale_all_stored,
    quotient=lambda groups, scale, stored: stored(groups * stored(1 / scale)),
)
with_options("quantize", "power_of_two_dropped", lambda **_: {"power_of_two": False})
fault("quantize", "int32")(row_offset_wraps_at_32_bits)


@fault("quantize", "special", "degraded")
def nan_becomes_zero(plain: Replacement, x: Tensor, dtype: torch.dtype, **options: Any) -> Any:
    return plain(x.nan_to_num(), dtype, **options)


def blocks(name: str, kind: str, deserves: Deserves, formula: Formula, total: Formula = Tensor.float) -> None:
    """`formula(a, b, scale_a, scale_b, stored)` is one block of the depth in float32, with a scale for each column."""

    def kernel(plain: Replacement, a: Tensor, b: Tensor, sa: Tensor, sb: Tensor, **options: Any) -> Any:
        if "block" not in options:
            return plain(a, b, sa, sb, **options)
        size, dtype = options["block"], options["out_dtype"]
        column_scales = sb.repeat_interleave(size, 1)[:, : b.shape[1]]
        pieces = zip(a.float().split(size, 1), b.float().split(size), strict=True)
        out = torch.zeros(len(a), b.shape[1])
        for number, (left, right) in enumerate(pieces):
            out = total(out + formula(left, right, sa[:, number, None], column_scales[number], stored_as(dtype)))
        return out.to(dtype)

    add(name, kind, deserves, {"scaled_matmul": kernel})


def one_block(a: Tensor, b: Tensor, sa: Tensor, sb: Tensor, _: Formula) -> Tensor:
    return a @ b * (sa * sb)


def dequantized_block(a: Tensor, b: Tensor, sa: Tensor, sb: Tensor, stored: Formula) -> Tensor:
    return stored(a * stored(sa)) @ stored(b * stored(sb))


blocks("short_block_dropped", "shape", "failed", lambda a, b, sa, sb, _: a @ b * sa * sb * (len(b) % 32 == 0))
blocks("block_scale_divides", "convention", "failed", lambda a, b, sa, sb, _: a @ b * sa / sb)
blocks("block_sum_in_float16", "range", "failed", lambda a, b, sa, sb, _: through(a @ b, torch.float16) * sa * sb)
blocks("block_scales_in_bfloat16", "precision", "failed", lambda a, b, sa, sb, _: a @ b * bfloat(sa) * bfloat(sb))
blocks("blocks_summed_in_bfloat16", "precision", "failed", one_block, bfloat)
blocks("block_by_block", "exact", "passed", one_block)
blocks("dequantized", "MUST only", "passed-or-degraded", dequantized_block)


def block_scales(name: str, kind: str, change: Callable[..., tuple[Tensor, Tensor]]) -> None:
    """`change(scale_a, scale_b, short)` gives the scales that the kernel reads. `short`: N ends in a short block."""

    def kernel(plain: Replacement, a: Tensor, b: Tensor, sa: Tensor, sb: Tensor, **options: Any) -> Any:
        if "block" in options:
            sa, sb = change(sa, sb, b.shape[1] % options["block"])
        return plain(a, b, sa, sb, **options)

    add(name, kind, "failed", {"scaled_matmul": kernel})


def capped(t: Tensor, dim: int, count: int) -> Tensor:
    """Blocks past the first `count` get the scale of the last of those."""
    return t.index_select(dim, torch.arange(t.shape[dim]).clamp(max=max(0, count - 1)))


block_scales("row_major_scale_a", "layout", lambda sa, sb, _: (as_row_major(sa), sb))
block_scales("row_major_scale_b", "layout", lambda sa, sb, _: (sa, as_row_major(sb)))
block_scales("short_block_has_no_scale", "shape", lambda sa, sb, short: (sa, capped(sb, 1, sb.shape[1] - bool(short))))
block_scales("first_128_blocks_of_depth", "shape", lambda sa, sb, _: (capped(sa, 1, 128), sb))
block_scales("first_128_blocks_of_width", "shape", lambda sa, sb, _: (sa, capped(sb, 1, 128)))
block_scales("scales_of_first_65536_rows", "int32", lambda sa, sb, _: (capped(sa, 0, 65536), sb))
block_scales("scales_as_powers_of_two", "precision", lambda sa, sb, _: (sa, torch.exp2(sb.log2().ceil())))
