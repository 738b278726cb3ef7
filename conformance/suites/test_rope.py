"""Rotary position embedding: halves or neighbouring pairs, over all channels or the first few."""

from typing import Any

import torch

import markers
from conformance.checks.kernel import judge, judge_bias, judge_history, judge_layout, judge_speed
from conformance.harness.catalogue import cases, rule
from conformance.harness.device import Device
from conformance.inputs import rope
from conformance.inputs.draw import Draw
from conformance.inputs.grids import BF16, FLOATS, NARROW, POSITIONS, TOKENS, edges, grid, pairwise

STYLES = [False, True]
COMBINED = pairwise(
    dtype=FLOATS,
    interleaved=STYLES,
    tokens=[1, 5, 130],
    heads=[1, 7, 32],
    head=[96, 128, 256],
    rotary=[None, 24, 32, 64, 96],
)


@rule("precision.bound", "rope", also=["precision.float32"])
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
    judge(device, rope.typical(draw, dtype, **shape))


@rule("range.serving", "rope")
@cases(grid(dtype=FLOATS, interleaved=STYLES))
def test_range(device: Device, draw: Draw, dtype: torch.dtype, interleaved: bool) -> None:
    judge(device, rope.typical(draw, dtype, "large", interleaved=interleaved), "range.serving")


@rule("range.float32", "rope")
@cases(grid(dtype=FLOATS))
def test_extremes(device: Device, draw: Draw, dtype: torch.dtype) -> None:
    judge(device, rope.typical(draw, dtype, "extreme"), "range.float32")


@rule("range.nan", "rope")
@cases(grid(dtype=FLOATS))
def test_nan(device: Device, draw: Draw, dtype: torch.dtype) -> None:
    judge(device, rope.typical(draw, dtype, "nan"), "range.nan")


@rule("precision.bias", "rope")
@cases(grid(dtype=NARROW, interleaved=STYLES))
def test_bias(device: Device, draw: Draw, dtype: torch.dtype, interleaved: bool) -> None:
    judge_bias(device, rope.typical(draw, dtype, tokens=256, interleaved=interleaved))


@rule("layout.aligned", "rope")
@cases(
    grid(
        dtype=FLOATS, argument="x", layout=["rows", "offset", "columns", "steps", "permuted", "transposed", "expanded"]
    )
)
@cases(grid(dtype=BF16, argument=["cos", "sin"], layout=["rows", "offset", "columns", "transposed"]))
@cases(grid(dtype=BF16, argument="positions", layout=["steps", "offset", "expanded"]))
@cases(grid(dtype=BF16, argument="all", layout=["rows", "steps"], interleaved=True, rotary=64))
def test_view(device: Device, draw: Draw, dtype: torch.dtype, argument: str, layout: str, **shape: Any) -> None:
    judge_layout(device, rope.typical(draw, dtype, **shape), argument, layout)


@rule("layout.any", "rope")
@cases(grid(dtype=FLOATS, layout=["unaligned", "unaligned-rows"]))
def test_unaligned(device: Device, draw: Draw, dtype: torch.dtype, layout: str) -> None:
    judge_layout(device, rope.typical(draw, dtype), "all", layout)


@rule("effects.history", "rope", also=["effects.repeat"])
@cases(grid(dtype=FLOATS))
def test_history(device: Device, draw: Draw, dtype: torch.dtype) -> None:
    judge_history(device, *(rope.typical(draw, dtype, tokens=4, positions=64) for _ in range(2)))


@rule("edges.empty", "rope")
@cases(grid(dtype=FLOATS, interleaved=STYLES))
def test_empty(device: Device, draw: Draw, dtype: torch.dtype, interleaved: bool) -> None:
    judge(device, rope.typical(draw, dtype, tokens=0, interleaved=interleaved), "edges.empty")


@rule("precision.bound", "rope")
@cases(grid(dtype=BF16, tokens=[32, 512], heads=32, positions=8192))
def test_speed(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge_speed(device, rope.typical(draw, dtype, **shape))
