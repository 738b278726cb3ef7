"""Calls of `swiglu`."""

import math

import torch
from torch import Tensor

from conformance.ops.declaration import Call, check_recipe
from conformance.oracle.draw import Draw
from conformance.oracle.grids import FP16, Tokens, every_value, leading


def call(x: Tensor) -> Call:
    return Call("swiglu", {"x": x})


def typical(draw: Draw, dtype: torch.dtype, tokens: Tokens = 8, width: int = 128, std: float = 2.0) -> Call:
    return call(draw.normal((*leading(tokens), 2 * width), dtype, std))


def sweep(draw: Draw, dtype: torch.dtype, half: str, limit: float) -> Call:
    """Every value up to `limit` in one half, against small, middling and large values in the other."""
    check_recipe(half, "gate", "up")
    values = every_value(dtype, limit).float()
    values = torch.cat([values, values[: -len(values) % 256]]).view(-1, 256).repeat(3, 1)
    sizes = torch.tensor([0.01, 4.0, 1e4]).repeat_interleave(len(values) // 3)[:, None]
    other = draw.signed(values.shape, torch.float32, 0.25, 1.0) * sizes
    # The result has to fit. A very negative gate makes it small even where gate * up would overflow float16.
    room = (3e4 if dtype == FP16 else 1e37) / values.abs().clamp(min=1.0)
    fitting = other.clamp(-room, room)
    gate = values if half == "gate" else other
    other = torch.where(gate < -40, other, fitting) if dtype == FP16 else fitting
    return call(torch.cat([values, other] if half == "gate" else [other, values], 1).to(dtype))


def with_nan(draw: Draw, dtype: torch.dtype) -> Call:
    x = typical(draw, dtype, 5, 192)["x"]
    x[1, 0] = x[2, 191] = x[3, 192] = x[4, 383] = math.nan
    return call(x)
