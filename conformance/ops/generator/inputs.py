"""Rows of probabilities for `multinomial`."""

import torch
from torch import Tensor

from conformance.ops.declaration import check_recipe
from conformance.oracle.draw import Draw
from conformance.oracle.grids import FP32, edges


def batch(draw: Draw, recipe: str, classes: int, rows: int, varied: bool) -> tuple[Tensor, int]:
    """Rows of a few kinds in turn, and how many kinds, so that one row's probabilities cannot serve for all."""
    check_recipe(recipe, "flat", "skewed", "rare", "long-tail")
    kinds = 2 if varied and recipe == "skewed" else 1
    weights = draw.uniform((kinds, classes), FP32, 0.2, 1.0).double() ** 3
    if recipe == "skewed" and classes > 2:
        weights[0, 0] = weights[-1, -1] = weights[:, classes // 2] = 0
    elif recipe == "rare":
        weights[:, 1::2] = weights.sum() / 2000
    elif recipe == "long-tail":
        # A narrow running sum stops growing after the first class.
        weights[:, 0] = weights.sum() * 0.4
    probs = (weights / weights.sum(1, keepdim=True)).float()
    return probs.repeat(rows // kinds, 1), kinds


def truncated(draw: Draw, classes: int, rows: int, live: int) -> Tensor:
    """Rows in which only `live` classes can come: one on either side of a power of two, and others anywhere."""
    places = torch.tensor([classes - 1, 0, *edges(classes - 1)[::-1]]).clamp(max=classes - 1)
    chosen = torch.cat([places[torch.arange(rows) % len(places), None], draw.integers((rows, live - 1), classes)], 1)
    probs = torch.zeros(rows, classes).scatter_(1, chosen, 1.0)
    return probs.div_(probs.sum(1, keepdim=True))
