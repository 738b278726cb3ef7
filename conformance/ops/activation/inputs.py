"""Calls of `swiglu`, `geglu` and `relu2`."""

import math
from typing import Any

import torch
from torch import Tensor

from conformance.ops.declaration import Call, check_recipe, switched_on
from conformance.oracle.draw import Draw
from conformance.oracle.grids import FP16, Tokens, every_value, leading


def call(x: Tensor, op: str = "swiglu", **options: Any) -> Call:
    return Call(op, {"x": x}, switched_on(**options))


def typical(
    draw: Draw, dtype: torch.dtype, tokens: Tokens = 8, width: int = 128, std: float = 2.0, **options: Any
) -> Call:
    # A third of the values then lie beyond a limit.
    std = options.get("limit") or std
    return call(draw.normal((*leading(tokens), 2 * width), dtype, std), **options)


def with_other_scalars(draw: Draw, dtype: torch.dtype, **shape: Any) -> Call:
    usual = typical(draw, dtype, **shape)
    return usual.given(**{name: value / 2 for name, value in usual.kwargs.items() if isinstance(value, float)})


def geglu(draw: Draw, dtype: torch.dtype, **shape: Any) -> Call:
    return typical(draw, dtype, op="geglu", **shape)


def relu2(draw: Draw, dtype: torch.dtype, tokens: Tokens = 8, width: int = 128) -> Call:
    return call(draw.normal((*leading(tokens), width), dtype, 2.0), "relu2")


def relu2_sweep(dtype: torch.dtype, top: float) -> Call:
    """Every value up to `top` whose result fits."""
    values = every_value(dtype, top)
    values = values[values < math.sqrt(torch.finfo(dtype).max)]
    return call(in_rows(values), "relu2")


def in_rows(values: Tensor) -> Tensor:
    """Of 256. The first values fill up the last row."""
    missing = -len(values) % 256
    return torch.cat([values, values[:missing]]).view(-1, 256)


def sweep(draw: Draw, dtype: torch.dtype, half: str, top: float, **options: Any) -> Call:
    """Every value up to `top` in one half, against small, middling and large values in the other."""
    check_recipe(half, "gate", "up")
    values = in_rows(every_value(dtype, top).float()).repeat(3, 1)
    sizes = torch.tensor([0.01, 4.0, 1e4]).repeat_interleave(len(values) // 3)[:, None]
    other = draw.signed(values.shape, torch.float32, 0.25, 1.0) * sizes
    # The result has to fit.
    room = (3e4 if dtype == FP16 else 1e37) / values.abs().clamp(min=1.0)
    fitting = other.clamp(-room, room)
    if dtype == FP16:
        # A very negative gate makes it small even where gate * up would overflow.
        is_shut = (values if half == "gate" else other) < -40
        fitting = torch.where(is_shut, other, fitting)
    gate, up = (values, fitting) if half == "gate" else (fitting, values)
    x = torch.stack([gate, up], -1).flatten(1) if options.get("interleaved") else torch.cat([gate, up], -1)
    return call(x.to(dtype), **options)


def with_nan(draw: Draw, dtype: torch.dtype) -> Call:
    """At each end of either half."""
    x = typical(draw, dtype, tokens=5, width=192)["x"]
    x[1, 0] = x[2, 191] = x[3, 192] = x[4, 383] = math.nan
    return call(x)
