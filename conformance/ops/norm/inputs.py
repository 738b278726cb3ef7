"""Calls of `rms_norm`."""

import math

import torch

from conformance.ops.declaration import Call
from conformance.oracle.draw import Draw
from conformance.oracle.grids import FP16, FP32, Tokens, edges, leading


def rows(draw: Draw, recipe: str, dtype: torch.dtype, shape: tuple[int, ...], eps: float) -> torch.Tensor:
    count, width = math.prod(shape[:-1]), shape[-1]
    x = draw.normal((count, width), FP32)
    row = torch.arange(count)
    match recipe:
        case "normal":
            # Neighbouring rows differ in size, so that one row's scale cannot pass for another's.
            x *= 0.5 + (row[:, None] % 7) / 2
        case "spikes":
            # One element outweighs its row, at each tile boundary in turn: leaving it out of the sum shows.
            places = torch.tensor([width - 1, 0, *edges(width - 1)[::-1]]).clamp(max=width - 1)
            x[row, places[row % len(places)]] = 4 * math.isqrt(width) + 4
        case "shifted":
            x = x / 4 + 3
        case "constant":
            x = draw.signed((count, 1), FP32).expand(count, width)
        case "near-eps":
            x *= math.sqrt(eps) * 2.0 ** (row[:, None] % 7 - 4)
            x[::5] = 0
        case "large":
            x = draw.signed((count, width), FP32, 0.5, 0.99) * torch.tensor([1e4, 300.0, 100.0])[row % 3, None]
        case "extreme":
            x = draw.signed((count, width), FP32, 0.5, 1.0) * (6e4 if dtype == FP16 else 1e17)
        case "nan":
            x[1, 0] = x[3, -1] = math.nan
        case _:
            raise KeyError(recipe)
    return x.to(dtype).reshape(shape)


def typical(
    draw: Draw,
    dtype: torch.dtype,
    recipe: str = "normal",
    tokens: Tokens = 35,
    width: int = 320,
    eps: float = 1e-5,
) -> Call:
    shape = *leading(tokens), width
    low, high = (1e3, 5e3) if recipe == "large" else (0.25, 2.0)
    weight = draw.signed([width], dtype, low, high)
    args = {"x": rows(draw, recipe, dtype, shape, eps), "weight": weight}
    return Call("rms_norm", args, {"eps": eps})
