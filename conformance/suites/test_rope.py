"""Rotary position embedding: halves or neighbouring pairs, over all channels or the first few."""

from typing import Any

import torch

import markers
from conformance.harness.catalogue import cases, rule
from conformance.harness.device import Device
from conformance.ops.judge import judge, judge_speed
from conformance.ops.rope import inputs
from conformance.oracle.draw import Draw
from conformance.oracle.grids import BF16, FLOATS, edges, grid, pairwise
from conformance.oracle.sizes import POSITIONS, TOKENS

STYLES = [False, True]
COMBINED = pairwise(
    dtype=FLOATS,
    interleaved=STYLES,
    tokens=[1, 5, 130],
    heads=[1, 7, 32],
    head=[96, 128, 256],
    rotary=[None, 24, 32, 64, 96],
)


@rule("precision.bound", "rope")
@cases(grid(dtype=FLOATS, interleaved=STYLES, rotary=[None, 96]), smoke=4)
@cases(grid(dtype=BF16, interleaved=STYLES, head=[32, 40, 48, 64, 72, 80, 96, 100, 112, 160, 192, 256]))
@cases(grid(dtype=BF16, interleaved=STYLES, head=80, rotary=[2, 16, 20, 32, 40]))
@cases(grid(dtype=BF16, heads=[1, 3, 8, 9, 17, 33, 40, 65, 71, 128]))
@cases(grid(dtype=BF16, tokens=edges(TOKENS, both_sides_to=2048), heads=1))
@cases(grid(dtype=FLOATS, interleaved=STYLES, tokens=100, positions=POSITIONS))
@cases(grid(dtype=BF16, interleaved=True, tokens=8193, heads=1))
@cases(COMBINED)
@cases(grid(dtype=BF16, tokens=TOKENS, heads=129), markers.memory(30 * markers.GiB), depth="full")
def test_values(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge(device, inputs.typical(draw, dtype, **shape))


@rule("range.serving", "rope")
@cases(grid(dtype=FLOATS, interleaved=STYLES))
def test_range(device: Device, draw: Draw, dtype: torch.dtype, interleaved: bool) -> None:
    judge(device, inputs.typical(draw, dtype, "large", interleaved=interleaved), "range.serving")


@rule("range.float32", "rope")
@cases(grid(dtype=FLOATS), reach="hardening")
def test_extremes(device: Device, draw: Draw, dtype: torch.dtype) -> None:
    judge(device, inputs.typical(draw, dtype, "extreme"), "range.float32")


@rule("precision.bound", "rope")
@cases(grid(dtype=BF16, tokens=[32, 512], heads=32, positions=8192))
def test_speed(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge_speed(device, inputs.typical(draw, dtype, **shape))
