"""What `multinomial` draws: each class by its probability, and never one that has none."""

import math

import numpy as np
import torch
from torch import Tensor

from conformance.harness.catalogue import cases, rule
from conformance.harness.device import Device
from conformance.ops.declaration import check_recipe
from conformance.ops.generator import programs
from conformance.ops.generator.checks import Stream, check_that, sampler_for
from conformance.ops.judge import REPEATS
from conformance.ops.sampling.inputs import tile_ends
from conformance.ops.sampling.reference import SLACK
from conformance.oracle import statistics
from conformance.oracle.draw import Draw
from conformance.oracle.grids import FP32, grid
from conformance.oracle.sizes import VOCABULARY
from conformance.oracle.statistics import Array


def probabilities(draw: Draw, recipe: str, classes: int, rows: int, varied: bool) -> tuple[Tensor, int]:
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
    first = tile_ends(rows, classes)[:, None]
    chosen = torch.cat([first, draw.integers((rows, live - 1), classes)], 1)
    probs = torch.zeros(rows, classes).scatter_(1, chosen, 1.0)
    return probs.div_(probs.sum(1, keepdim=True))


def check_picks(device: Device, probs: Tensor, picks: Tensor) -> None:
    """The picks of one or more calls, end to end, are classes that can come."""
    outside = picks[(picks < 0) | (picks >= probs.shape[1])].tolist()
    message = f"{len(outside)} picks are no class of {probs.shape[1]}: {outside[:5]}"
    device.check("random.zero-class", not outside, message)
    rows = torch.arange(len(picks)) % max(1, len(probs))
    dead = picks[probs[rows, picks] == 0].tolist()
    device.check("random.zero-class", not dead, f"{len(dead)} of {len(picks)} picks have probability 0: {dead[:5]}")


def check_counts(device: Device, counts: Array, chances: Array) -> None:
    """Each class by itself, ranges of classes, and classes modulo 4."""
    classes = len(chances)
    check_that(device, "random.distribution", statistics.odd_class(counts, chances))

    edges = np.unique(np.linspace(1, classes - 1, 65).astype(int))
    below, chance_below = counts.cumsum()[edges - 1], chances.cumsum()[edges - 1]
    found = statistics.odd_interval(edges, below, int(counts.sum()), chance_below - SLACK, chance_below + SLACK)
    check_that(device, "random.distribution", found)

    # Narrow floats reach only every few classes of a large vocabulary.
    residues = np.arange(classes) % 4
    found = statistics.odd_class(np.bincount(residues, counts), np.bincount(residues, chances))
    check_that(device, "random.distribution", found)


@rule("random.distribution", "multinomial")
@cases(grid(recipe="skewed", classes=7), smoke=1)
@cases(grid(recipe="skewed", classes=[2, 33, 129, 1025]))
@cases(grid(recipe="rare", classes=16))
@cases(grid(recipe=["long-tail", "flat"], classes=[32000, VOCABULARY]))
@cases(grid(recipe="skewed", classes=33, stream="default"))
@cases(grid(recipe="skewed", classes=33, layout=["rows", "steps", "expanded"]))
@cases(grid(recipe="skewed", classes=33, layout=["columns", "transposed"]), reach="hardening")
def test_multinomial(
    device: Device, draw: Draw, recipe: str, classes: int, stream: str = "own", layout: str | None = None
) -> None:
    elements = 1 << 21  # Rows times classes, over all calls.
    if classes > 2000:
        elements = 1 << 24
    elif layout or classes == 7:
        elements = 1 << 18
    rows = min(elements, 1 << 21) // classes
    probs, kinds = probabilities(draw, recipe, classes, rows, varied=layout != "expanded")
    generator = Stream(device, sampler_for("multinomial"), draw.seed(), stream == "default").generator
    picks = device.run(programs.choose, generator, probs, layout, math.ceil(elements / probs.numel()))
    check_picks(device, probs, picks)
    for kind in range(kinds):
        own = picks.view(-1, len(probs))[:, kind::kinds].flatten()
        check_counts(device, torch.bincount(own, minlength=classes).numpy(), probs[kind].double().numpy())


@rule("random.zero-class", "multinomial")
@cases(grid(classes=129, rows=[512, 0]), smoke=1)
@cases(grid(classes=[1, 2, 1000, 50257, VOCABULARY], rows=54))
@cases(grid(classes=4, rows=131072))
@cases(grid(classes=64, rows=8, calls=REPEATS, live=3))
@cases(grid(classes=VOCABULARY, rows=8, calls=56, live=20))
def test_zero_classes(device: Device, draw: Draw, classes: int, rows: int, calls: int = 1, live: int = 1) -> None:
    """As after top-k. Noise that is 0 once in 2^24 draws picks a dead class, so the last case makes over 10^8."""
    probs = truncated(draw, classes, rows, live)
    generator = Stream(device, sampler_for("multinomial"), draw.seed()).generator
    check_picks(device, probs, device.run(programs.choose, generator, probs, None, calls))
