"""Weights in every format, inputs with few terms, and calls of `dequant_linear`.

A scheme is a format with its kind of scales.
"""

import math
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from conformance.ops.declaration import Call, check_recipe
from conformance.ops.formats.weight import BLOCK, EIGHT_BIT, INT4_ZERO, MXFP4_BIAS, Weight
from conformance.ops.matmul.inputs import E4M3_COMMON
from conformance.oracle.draw import Draw, quantiles
from conformance.oracle.grids import E4M3, FP16, FP32, Tokens, every_value, leading
from conformance.oracle.tensors import bits

EIGHT_BIT_SCHEMES = ["int8", "int8-blocks", "fp8", "fp8-blocks"]
FOUR_BIT_SCHEMES = ["int4", "int4-zeros", "mxfp4", "nvfp4"]
SCHEMES = [*EIGHT_BIT_SCHEMES, *FOUR_BIT_SCHEMES]
#: Below the end of e4m3 on every card.
FP8_TOP = 224.0
#: The size of a typical code's value.
TYPICAL = {"int8": 96.0, "fp8": 168.0, "int4": 5.0, "mxfp4": 3.0, "nvfp4": 3.0}


def with_dtypes(row: dict[str, Any]) -> dict[str, Any]:
    """A row of parameters that names the fp8 type which its scheme needs of a card."""
    if row.get("scheme") in ("fp8", "fp8-blocks", "nvfp4"):
        return row | {"fp8": row.get("fp8", E4M3)}
    return row


@lru_cache(maxsize=32)
def scale_table(format: str, dtype: torch.dtype, middle: float, is_short: bool) -> Tensor:
    """From half to twice `middle`. Short ones have four significant bits."""
    scales = middle * (0.5 + 1.5 * quantiles("uniform"))
    mantissa, exponent = torch.frexp(scales)
    if format == "mxfp4":
        return (exponent - 1 + MXFP4_BIAS).to(torch.uint8)
    if is_short:
        scales = torch.ldexp((mantissa * 16).round() / 16, exponent)
    return scales.to(dtype)


def any_of(draw: Draw, values: Tensor, shape: tuple[int, ...]) -> Tensor:
    return bits(values)[draw.integers(shape, len(values))].view(values.dtype)


def nibbles(draw: Draw, shape: tuple[int, ...]) -> Tensor:
    return draw.raw(shape, torch.uint8).bitwise_and_(15)


def weight(
    draw: Draw,
    dtype: torch.dtype,
    scheme: str,
    shape: tuple[int, int, int],
    size: float,
    group: int = 128,
    fp8: torch.dtype = E4M3,
    is_short: bool = True,
) -> Weight:
    """Dense, of both signs and about this size. `group` and `is_short` are for int4's scales."""
    check_recipe(scheme, "float", *SCHEMES)
    format, _, kind = scheme.partition("-")
    if format == "float":
        return Weight(draw.signed(shape, dtype, size * 2 / 3, size * 4 / 3))
    count, height, depth = shape
    unit = size / TYPICAL[format]

    def scales(rows: int, columns: int, dtype: torch.dtype, middle: float = unit, is_short: bool = False) -> Tensor:
        return draw.choose(scale_table(format, dtype, middle, is_short), (count, rows, columns))

    if format in EIGHT_BIT:
        codes_dtype, top = (torch.int8, 128.0) if format == "int8" else (fp8, FP8_TOP)
        codes = draw.signed(shape, codes_dtype, top / 2, top - 0.5)
        if kind == "blocks":
            return Weight(codes, format, scales(math.ceil(height / BLOCK), math.ceil(depth / BLOCK), FP32))
        return Weight(codes, format, scales(height, 1, FP32))
    codes = nibbles(draw, shape)
    if format == "mxfp4":
        return Weight(codes, format, scales(height, depth // 32, torch.uint8))
    if format == "nvfp4":
        overall = draw.uniform([count], FP32, 0.5, 1.5) * unit / 100
        return Weight(codes, format, scales(height, depth // 16, fp8, 100.0), global_scales=overall)
    groups = depth // math.gcd(group, depth)
    zeros = nibbles(draw, (count, height, groups)) if kind == "zeros" else None
    return Weight(codes, format, scales(height, groups, dtype, unit, is_short), zeros)


def with_every_code(draw: Draw, weight: Weight, top: float = E4M3_COMMON) -> Weight:
    """8-bit codes from their whole range, which for fp8 ends at `top`. 4-bit ones are so already."""
    shape, dtype = tuple(weight.codes.shape), weight.codes.dtype
    if weight.format == "fp8":
        return replace(weight, codes=any_of(draw, every_value(dtype, top), shape))
    if weight.format == "int8":
        return replace(weight, codes=draw.raw(shape, dtype))
    return weight


def positive(weight: Weight) -> Weight:
    """With no value below zero, so that no terms cancel."""
    if weight.format == "int4":
        # Every code is then 8 or more, and no zero is above that.
        zeros = None if weight.zeros is None else weight.zeros & 7
        return replace(weight, codes=weight.codes | 8, zeros=zeros)
    if weight.codes.dtype == torch.uint8:  # The fourth bit of e2m1 is its sign.
        return replace(weight, codes=weight.codes & 7)
    return replace(weight, codes=weight.codes.float().abs().to(weight.codes.dtype))


def keep_only(weight: Weight, keep: Tensor) -> None:
    """Make every value zero, in place, but where the `[N,K]` mask is True."""
    codes = bits(weight.codes)
    # In arithmetic, which is several times quicker than a masked fill.
    if weight.format != "int4":
        codes.mul_(keep.view(torch.int8))
        return
    zeros = torch.tensor(INT4_ZERO, dtype=torch.int8) if weight.zeros is None else bits(weight.zeros)[..., None]
    grouped = codes.unflatten(2, (-1, weight.group))
    grouped.sub_(zeros)
    codes.mul_(keep.view(torch.int8))
    grouped.add_(zeros)


def congruent(rows: Tensor, columns: Tensor, period: int) -> Tensor:
    """The mask of the pairs that are equal modulo `period`."""
    return (torch.arange(period)[:, None] == columns % period).index_select(0, rows % period)


def few_terms(draw: Draw, count: int, depth: int, stride: int, is_exact: bool) -> Tensor:
    """`[count,depth]` in float32: each row has every `stride`-th channel, and `stride` rows have them all.

    The first row has the last channel. Rows differ in size. Exact ones lose nothing by being quantized.
    """
    order = draw.permutation(stride)
    firsts = (order[torch.arange(count) % stride] - order[0] + depth - 1) % stride
    channels = firsts[:, None] + torch.arange(0, depth, stride)
    values = draw.signed(channels.shape, FP32, 1, 1 if is_exact else 2)
    row_sizes = 2.0 ** (draw.integers([count, 1], 4) - 1)
    padded = torch.zeros(count, channels.shape[1] * stride).scatter_(1, channels, values * row_sizes)
    return padded[:, :depth].contiguous()


def uneven(x: Tensor) -> Tensor:
    """Neighbouring groups of channels differ in size, and so in the scale that a quantizer gives them."""
    return x * 2.0 ** -(torch.arange(x.shape[1]) // BLOCK % 3)


def with_every_scale(draw: Draw, weight: Weight, octaves: int, top: float) -> Weight:
    """Scales from 2^-octaves to 2^octaves, or for nvfp4 all of e4m3 from 0 to `top`."""
    assert weight.scales is not None
    shape, dtype = tuple(weight.scales.shape), weight.scales.dtype
    if weight.format == "nvfp4":
        values = every_value(dtype, top).float().abs()
        return replace(weight, scales=any_of(draw, values.to(dtype), shape), global_scales=torch.tensor([1.3]))
    exponents = draw.integers(shape, 2 * octaves + 1) - octaves
    if weight.format == "mxfp4":
        return replace(weight, scales=(exponents + MXFP4_BIAS).to(dtype))
    return replace(weight, scales=torch.ldexp(draw.signed(shape, FP32, 0.5, 1), exponents).to(dtype))


def linear(
    draw: Draw,
    dtype: torch.dtype,
    scheme: str = "int4",
    recipe: str = "exact",
    m: Tokens = 16,
    k: int = 256,
    n: int = 64,
    group: int = 128,
    terms: int = 4,
    fp8: torch.dtype = E4M3,
    top: float = E4M3_COMMON,
) -> Call:
    """A row of x has `terms` nonzero channels, except in the recipes `owned` and `positive`."""
    check_recipe(recipe, "exact", "normal", "owned", "positive", "scales", "tiny", "large", "extreme")
    count = math.prod(leading(m))
    stride = {"owned": min(count, k), "positive": 1, "scales": k}.get(recipe, math.ceil(k / terms))
    x = few_terms(draw, count, k, stride, is_exact=recipe != "normal")
    size = {"positive": 4 / k**0.5, "tiny": 64.0, "large": 2.0**-4, "extreme": 2.0**-12}.get(recipe, 1.0)
    matrix = weight(draw, dtype, scheme, (1, n, k), size, group, fp8, is_short=recipe != "normal")
    if recipe == "normal":
        x = uneven(x)
    elif recipe == "owned":
        # Together the rows have every channel, and each output has few of a row's.
        share = min(n, math.ceil(k / stride / terms))
        keep_only(matrix, congruent(torch.arange(n), torch.arange(k) // stride, share))
    elif recipe == "positive":
        x, matrix = x.abs() / 16, positive(matrix)
    elif recipe == "scales":
        matrix = with_every_scale(draw, matrix, 10 if dtype == FP16 else 40, top)
    elif recipe == "tiny":
        x *= 2.0**-17
    elif recipe == "large":
        x *= 2.0**11
    elif recipe == "extreme":
        x *= 2.0**13 if dtype == FP16 else 2.0**100
    return linear_call(x.to(dtype).view(*leading(m), k), matrix)


def linear_call(x: Tensor, matrix: Weight) -> Call:
    assert matrix.scales is not None
    args = {"x": x, "codes": matrix.codes[0], "scales": matrix.scales[0]}
    kwargs: dict[str, Any] = {"format": matrix.format}
    if matrix.zeros is not None:
        kwargs["zeros"] = matrix.zeros[0]
    if matrix.global_scales is not None:
        kwargs["global_scale"] = float(matrix.global_scales)
    return Call("dequant_linear", args, kwargs)
