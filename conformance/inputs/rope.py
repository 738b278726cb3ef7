"""Calls of `rope`."""

import math

import torch

from conformance.inputs.call import Call
from conformance.inputs.draw import LEVELS, Draw, table
from conformance.inputs.grids import FP16, edges
from conformance.reference import rope as reference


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
) -> Call:
    """The tables hold random angles, as if scaled in some new way: a kernel must read them, and at the right row."""
    half = (rotary or head) // 2
    angle = draw.integers([min(positions * half, 262_139)], LEVELS)
    rounds = positions * half // len(angle) + 1
    cos, sin = (
        table("cosine", dtype)[(angle + turn) % LEVELS].repeat(rounds)[: positions * half]
        for turn in (0, 3 * LEVELS // 4)
    )
    at = draw.integers([tokens], positions)
    # The far end first, then both sides of each power of two, where a narrow integer or float gives out.
    special = torch.tensor([positions - 1, 0, *edges(positions - 1)[::-1]])[: tokens * 3 // 4 + 1][:tokens]
    at[draw.permutation(tokens)[: len(special)]] = special
    shape = tokens, heads, head
    largest = {"large": 9.9e3, "extreme": 4.5e4 if dtype == FP16 else 1e38}.get(recipe)
    x = draw.signed(shape, dtype, largest / 2, largest) if largest else draw.normal(shape, dtype)
    if recipe == "nan":
        x[1, 0, 0] = x[2, -1, -1] = math.nan
    args = {"x": x, "positions": at, "cos": cos.view(positions, half), "sin": sin.view(positions, half)}
    return Call("rope", reference.rope, args, {"interleaved": True} if interleaved else {})
