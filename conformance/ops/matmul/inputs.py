"""Calls of `linear`, `scaled_matmul`, `quantize` and `cast`.

In the recipe `owned` each column of the depth feeds one output, which exposes one lost term at any depth.
"""

import math

import torch
from torch import Tensor

from conformance.ops.declaration import Call, check_recipe, switched_on
from conformance.ops.norm.inputs import rows
from conformance.oracle.draw import Draw
from conformance.oracle.grids import BF16, E4M3, E5M2, FNUZ, FP16, FP32, Tokens, every_value, leading
from conformance.oracle.tensors import INTEGERS, bits

#: Gaudi 2 has no e4m3 value above this, so only the cases that say so use one.
E4M3_COMMON = 240.0
LARGEST = {torch.int8: 127.0, E4M3: E4M3_COMMON, E5M2: 57344.0, FNUZ: 240.0}
#: NaN in both e4m3 and e5m2.
FP8_NAN = 0x7F


def operands(draw: Draw, recipe: str, dtype: torch.dtype, m: int, k: int, n: int, top: float) -> tuple[Tensor, Tensor]:
    """`[m,k]` and `[n,k]`, with magnitudes up to `top`."""
    check_recipe(recipe, "normal", "owned", "positive", "swamp", "limits", "cancelling")
    shapes = (m, k), (n, k)
    if recipe == "normal" and dtype == torch.int8:
        return draw.raw(shapes[0], dtype), draw.raw(shapes[1], dtype)
    if recipe == "normal":
        return draw.normal(shapes[0], dtype, top / 4.5), draw.normal(shapes[1], dtype, top / 4.5)
    if recipe == "owned":
        # At any depth an output then has a handful of terms. These are set as bits, since torch cannot index fp8.
        column = torch.arange(k)
        a, b = (torch.zeros(shape, dtype=INTEGERS[dtype.itemsize]) for shape in shapes)
        a[column % m, column] = bits(draw.signed([k], dtype, top / 2, top))
        b[(column // m + column) % n, column] = bits(draw.signed([k], dtype, top / 2, top))
        return a.view(dtype), b.view(dtype)
    a, b = (draw.uniform(shape, FP32, top / 4, top) for shape in shapes)
    if recipe == "swamp":
        # One large term, then many that a narrow accumulator drops, though together they are larger.
        a[:, 1:] /= 128
        b[:, 1:] /= 64
        a[:, 0] = b[:, 0] = top
    elif recipe == "limits":
        a, b = torch.full_like(a, top), torch.full_like(b, top)
        a[::2] = b[::3] = -128 if dtype == torch.int8 else -top
    elif recipe == "cancelling":
        # Partial sums pass float16's range before the second half brings them back.
        a[:, k // 2 :], b[:, k // 2 :] = -a[:, : k // 2], b[:, : k // 2]
        a[:, -1] = 0
    if recipe in ("positive", "swamp"):
        b *= draw.signs([n, 1])
    return a.to(dtype), b.to(dtype)


def linear(draw: Draw, dtype: torch.dtype, recipe: str = "normal", m: Tokens = 16, k: int = 64, n: int = 64) -> Call:
    base = {"large": "normal", "extreme": "normal", "nan": "normal", "tiny": "positive"}.get(recipe, recipe)
    top = 64.0 if recipe == "cancelling" else 1.0
    x, weight = operands(draw, base, dtype, math.prod(leading(m)), k, n, top)
    if recipe == "large":
        x = x * 9.9e3
    elif recipe == "extreme" and dtype == FP16:
        x, weight = x * 6e4, weight / 16
    elif recipe == "extreme":
        x, weight = x * 1e18, weight * 1e18
    elif recipe == "tiny" and dtype == FP16:
        x, weight = x * 2.0**-15, weight * 64
    elif recipe == "tiny":
        x, weight = x * 2.0**-40, weight * 2.0**-40
    elif recipe == "nan":
        x[1, 0] = weight[2, -1] = math.nan
    return Call("linear", {"x": x.view(*leading(m), k), "weight": weight})


def scaled(
    draw: Draw,
    dtype: torch.dtype,
    recipe: str = "normal",
    out: torch.dtype = BF16,
    m: int = 32,
    k: int = 64,
    n: int = 64,
    scales: str = "row+column",
    top: float | None = None,
    order: str = "columns",
    block: int | None = None,
) -> Call:
    """`scales` names what each operand has one scale for. Engines keep `b` as a transposed weight: `order` columns."""
    check_recipe(scales, "tensor", "row", "column", "row+column")
    check_recipe(order, "columns", "rows")
    top = top or LARGEST[dtype]
    base = {"small": "positive", "nan": "normal"}.get(recipe, recipe)
    a, b = operands(draw, base, dtype, m, k, n, top)
    # Unscaled sums overflow float16 by far; scaled ones fit it.
    unit = 1 / (top * k**0.25)
    if recipe == "small":  # The codes of a are subnormal.
        a = (a.float() * torch.finfo(dtype).smallest_normal / top).to(dtype)
        unit = 4.0 / top**0.5
    elif recipe == "nan":
        bits(a)[1, 0] = FP8_NAN

    if block:
        shape_a = m, math.ceil(k / block)
        shape_b = math.ceil(k / block), math.ceil(n / block)
    else:
        shape_a = (m if "row" in scales else 1), 1
        shape_b = 1, (n if "column" in scales else 1)
    scale_a = draw.uniform(shape_a, FP32, unit, 4 * unit)
    scale_b = draw.uniform(shape_b, FP32, unit / 2, 2 * unit)

    layouts = {}
    if order == "columns":
        layouts["b"] = "transposed"
        if block:
            layouts["scale_b"] = "transposed"
    args = {"a": a, "b": b.T, "scale_a": scale_a, "scale_b": scale_b}
    return Call("scaled_matmul", args, {"out_dtype": out} | switched_on(block=block), layouts)


def quantization(
    draw: Draw,
    dtype: torch.dtype,
    to: torch.dtype,
    recipe: str = "normal",
    tokens: int = 35,
    width: int = 256,
    group: int | None = None,
    power_of_two: bool = False,
) -> Call:
    """Each group is a row of a norm's recipe, with either sign. Those named here are for quantizing alone."""
    size = group or width
    count = tokens * width // size
    base = "normal" if recipe in ("wide", "tiny", "dead", "exact-scale") else recipe
    x = rows(draw, base, dtype, (count, size), eps=0.0).float() * draw.signs([count, 1])
    if recipe == "wide":
        # Down to the subnormal codes.
        x *= 2.0 ** (4 - torch.arange(size) % 19)
    elif recipe == "tiny":
        # On both sides of any floor, and zeros.
        x *= 2.0 ** -(torch.arange(count)[:, None] % 35)
        x[::6] = 0
    elif recipe == "dead":
        # As a dead expert leaves them: so small that their scale is subnormal, unless it is floored.
        x[::2] *= 2.0**-122
    elif recipe == "exact-scale":
        # The largest magnitude is the largest code times a power of two, so no way of rounding moves the scale.
        x = x / x.abs().amax(-1, keepdim=True) * LARGEST[to] * 2.0 ** -(torch.arange(count)[:, None] % 8)
    args = {"x": x.to(dtype).view(tokens, width), "dtype": to}
    return Call("quantize", args, switched_on(group=group, power_of_two=power_of_two))


def conversion(
    draw: Draw, dtype: torch.dtype, to: torch.dtype, shape: tuple[int, ...] = (24, 64), std: float = 1.0
) -> Call:
    return Call("cast", {"t": draw.normal(shape, dtype, std), "dtype": to})


def every_conversion(dtype: torch.dtype, to: torch.dtype, top: float | None = None) -> Call:
    """Every value that the target can hold; from float32, also each tie of the target and its neighbours."""
    limit = top or min(LARGEST.get(t, torch.finfo(t).max) for t in (dtype, to))
    values = every_value(dtype, limit)
    if dtype == FP32:
        steps = every_value(to, limit).double().sort().values
        ties = ((steps[1:] + steps[:-1]) / 2).float()
        values = torch.cat([values, ties, ties.nextafter(steps[1:].float()), ties.nextafter(steps[:-1].float())])
    return Call("cast", {"t": values, "dtype": to})
