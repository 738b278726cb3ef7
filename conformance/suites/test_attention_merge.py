"""The merge of two results of attention, as cascades, split contexts and latent prefill make it."""

import math
from typing import Any

import torch

from conformance.harness.catalogue import cases, rule
from conformance.harness.device import Device
from conformance.ops.attention import merge
from conformance.ops.attention.pages import STALE_VALUE
from conformance.ops.judge import judge
from conformance.oracle.draw import Draw
from conformance.oracle.grids import BF16, FLOATS, NARROW, grid
from conformance.oracle.sizes import TOKENS

GARBAGE = {"nan": math.nan, "inf": math.inf, "large": STALE_VALUE}


@rule("precision.bound", "merge_attention")
@cases(grid(dtype=FLOATS, recipe=["ordinary", "near-zero", "apart"], tokens=19), smoke=1)
@cases(grid(dtype=BF16, head=[32, 64, 72, 80, 96, 100, 192, 256, 512, 576], heads=3))
@cases(grid(dtype=BF16, heads=[1, 7, 16, 40, 128], tokens=[1, 33]))
@cases(grid(dtype=BF16, heads=128, head=512, tokens=9))
@cases(grid(dtype=BF16, heads=8, head=64, tokens=2049))
@cases(grid(dtype=BF16, heads=1, head=16, tokens=TOKENS))
def test_merge(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge(device, merge.typical(draw, dtype, **shape))


@rule("edges.hidden", "merge_attention")
@cases(grid(dtype=FLOATS, garbage=list(GARBAGE)), smoke=1)
@cases(grid(dtype=BF16, garbage="large", recipe="low"))
def test_merge_empty_parts(device: Device, draw: Draw, dtype: torch.dtype, garbage: str, **shape: Any) -> None:
    call = merge.with_empty_parts(merge.typical(draw, dtype, tokens=9, **shape), GARBAGE[garbage])
    judge(device, call, "edges.hidden")


@rule("range.serving", "merge_attention")
@cases(grid(dtype=NARROW, recipe=["high", "low", "wide"]))
def test_merge_range(device: Device, draw: Draw, dtype: torch.dtype, recipe: str) -> None:
    judge(device, merge.typical(draw, dtype, recipe, size=9.9e3), "range.serving")


@rule("range.float32", "merge_attention")
@cases(grid(dtype=FLOATS), reach="hardening")
def test_merge_extremes(device: Device, draw: Draw, dtype: torch.dtype) -> None:
    judge(device, merge.extreme(draw, dtype), "range.float32")
