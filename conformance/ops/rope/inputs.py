"""Calls of `rope`."""

import math
from typing import Any

import torch
from torch import Tensor

from conformance.ops.declaration import Call, check_recipe, switched_on
from conformance.oracle.draw import LEVELS, Draw, table
from conformance.oracle.grids import FP16, edges
from conformance.oracle.tensors import Sparse

#: Larger tables repeat at this prime, which no stride or index wrap divides.
PERIOD = 262_139


def tables(draw: Draw, dtype: torch.dtype, positions: int, half: int) -> list[Tensor]:
    """Of random angles, as if scaled in some new way: a kernel must read them, and at the right row."""
    size = positions * half
    angle = draw.integers([min(size, PERIOD)], LEVELS)
    cosine = table("cosine", dtype)
    # The sine is the cosine of a quarter turn earlier.
    periods = cosine[angle], cosine[(angle - LEVELS // 4) % LEVELS]
    repeats = math.ceil(size / PERIOD)
    return [period.repeat(repeats)[:size].view(positions, half) for period in periods]


def places(draw: Draw, tokens: int, positions: int) -> Tensor:
    at = draw.integers([tokens], positions)
    # The far end first, then both sides of each power of two, where a narrow integer or float gives out.
    special = torch.tensor([positions - 1, 0, *reversed(edges(positions - 1))])
    special = special[: min(tokens, tokens * 3 // 4 + 1)]  # The other tokens keep their random places.
    at[draw.permutation(tokens)[: len(special)]] = special
    return at


def typical(
    draw: Draw,
    dtype: torch.dtype,
    recipe: str = "normal",
    tokens: int = 37,
    heads: int = 2,
    head: int = 128,
    rotary: int | None = None,
    positions: int = 512,
    interleaved: bool = False,
    sections: tuple[int, int, int] | None = None,
    sections_interleaved: bool = False,
) -> Call:
    check_recipe(recipe, "normal", "large", "extreme", "nan")
    half = sum(sections) if sections else (rotary or head) // 2
    cos, sin = tables(draw, dtype, positions, half)
    at = places(draw, tokens, positions)
    if sections:
        at = torch.stack([at, places(draw, tokens, positions), places(draw, tokens, positions)])
        if tokens > 1:
            at[1:, ::4] = at[0, ::4]  # Text, which comes first, has one position on all three axes.
    shape = tokens, heads, head
    largest = {"large": 9.9e3, "extreme": 4.5e4 if dtype == FP16 else 1e38}.get(recipe)
    x = draw.signed(shape, dtype, largest / 2, largest) if largest else draw.normal(shape, dtype)
    if recipe == "nan":
        x[1, 0, 0] = x[2, -1, -1] = math.nan
    args = {"x": x, "positions": at, "cos": cos, "sin": sin}
    options = switched_on(interleaved=interleaved, sections=sections, sections_interleaved=sections_interleaved)
    return Call("rope", args, options)


def far(draw: Draw, dtype: torch.dtype, positions: int, tokens: int = 37, **shape: Any) -> Call:
    """With tables so long that only the rows in use are written."""
    call = typical(draw, dtype, tokens=tokens, **shape)
    at = places(draw, call["positions"].numel(), positions).view(call["positions"].shape)
    used = at.unique()
    cos, sin = (Sparse(positions, used, call[name][: len(used)], None) for name in ("cos", "sin"))
    return call.given(positions=at, cos=cos, sin=sin)
