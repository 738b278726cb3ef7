"""Calls of `rms_norm`, `add_rms_norm` and `gated_rms_norm`.

The recipe `spikes` has one dominant element per row, at each tile boundary. It exposes a tail left out of the norm.
"""

import math
from typing import Any

import torch

from conformance.ops.declaration import Call, switched_on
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
            places = torch.tensor([width - 1, 0, *reversed(edges(width - 1))])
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


def gains(draw: Draw, dtype: torch.dtype, weight: str, width: int, large: bool = False) -> torch.Tensor:
    """`weight` is a name and no dtype, because a card that serves only in 16 bits still takes a float32 weight."""
    low, high = (1e3, 5e3) if large else (0.25, 2.0)
    return draw.signed([width], {"same": dtype, "float32": FP32}[weight], low, high)


def typical(
    draw: Draw,
    dtype: torch.dtype,
    recipe: str = "normal",
    tokens: Tokens = 35,
    width: int = 320,
    eps: float = 1e-5,
    offset: float = 0.0,
    weight: str = "same",
) -> Call:
    gain = gains(draw, dtype, weight, width, large=recipe == "large")
    x = rows(draw, recipe, dtype, (*leading(tokens), width), eps)
    return Call("rms_norm", {"x": x, "weight": gain}, {"eps": eps} | switched_on(offset=offset))


def added(draw: Draw, dtype: torch.dtype, recipe: str = "normal", **shape: Any) -> Call:
    """Both terms follow the recipe. Or the residual is `dominant`, as in late layers, or `cancelling`."""
    base = "normal" if recipe in ("dominant", "cancelling") else recipe
    alone = typical(draw, dtype, base, **shape)
    x = alone["x"]
    residual = rows(draw, base, dtype, tuple(x.shape), alone["eps"])
    if recipe == "dominant":
        residual = residual * 32
    elif recipe == "cancelling":
        residual = residual / 32 - x
    elif recipe == "extreme":
        x, residual = x / 2, residual / 2  # The sum has to fit.
    return Call("add_rms_norm", {"x": x, "residual": residual, "weight": alone["weight"]}, alone.kwargs)


def gated(
    draw: Draw,
    dtype: torch.dtype,
    recipe: str = "normal",
    tokens: Tokens = 35,
    width: int = 320,
    eps: float = 1e-5,
    gate_first: bool = False,
    group: int | None = None,
    weight: str = "same",
) -> Call:
    """Each group is a row of the recipe, so that neighbouring groups differ as rows do."""
    shape = *leading(tokens), width
    size = group or width
    x = rows(draw, recipe, dtype, (math.prod(shape) // size, size), eps)
    if recipe == "spikes":
        # No spike is shut out.
        gate = draw.uniform(x.shape, dtype, 1.0, 3.0)
    elif recipe == "large":
        # Where the product is the norm's input, it has to fit.
        top = 2.0 if gate_first and dtype == FP16 else 1e4
        sizes = torch.tensor([top, 60.0, 200.0])[torch.arange(len(x)) % 3, None]
        gate = (draw.signed(x.shape, FP32, 0.5, 0.99) * sizes).to(dtype)
    else:
        gate = draw.normal(x.shape, dtype, 2.0)
    args = {"x": x.view(shape), "gate": gate.view(shape), "weight": gains(draw, dtype, weight, width)}
    return Call("gated_rms_norm", args, {"eps": eps} | switched_on(gate_first=gate_first, group=group))
