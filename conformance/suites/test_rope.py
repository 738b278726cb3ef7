"""Rotary position embedding: halves or neighbouring pairs, over all channels or the first few, and mrope."""

from typing import Any

import torch

import markers
from conformance.harness.catalogue import cases, rule
from conformance.harness.device import Device
from conformance.ops.judge import judge, judge_speed
from conformance.ops.rope import inputs
from conformance.oracle.draw import Draw
from conformance.oracle.grids import BF16, FLOATS, FP16, FP32, NARROW, edges, grid, pairwise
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
#: The mrope of Qwen2.5-VL, Qwen3-VL, Qwen3.5 and GLM-4V.
MROPE: list[dict[str, Any]] = [
    {"sections": (16, 24, 24)},
    {"sections": (24, 20, 20), "sections_interleaved": True},
    {"sections": (11, 11, 10), "sections_interleaved": True, "head": 256},
    {"sections": (8, 12, 12), "interleaved": True},
]
#: Height and width differ in these, so that neither count can stand for the other.
UNEVEN = [(22, 17, 9), (13, 3, 8), (8, 24, 0)]
MILLION = 1 << 20


def each_mrope(**axes: Any) -> list[dict[str, Any]]:
    return [row | model for row in grid(**axes) for model in MROPE]


@rule("precision.bound", "rope")
@cases(grid(dtype=FLOATS, interleaved=STYLES, rotary=[None, 96]), smoke=4)
@cases(grid(dtype=BF16, interleaved=STYLES, head=[32, 40, 48, 64, 72, 80, 96, 100, 112, 160, 192, 256]))
@cases(grid(dtype=BF16, interleaved=STYLES, head=80, rotary=[2, 16, 20, 32, 40]))
@cases(grid(dtype=BF16, heads=[1, 3, 8, 9, 17, 33, 40, 65, 71, 128]))
@cases(grid(dtype=BF16, tokens=edges(TOKENS, both_sides_to=2048), heads=1))
@cases(grid(dtype=FLOATS, interleaved=STYLES, tokens=100, positions=POSITIONS))
@cases(grid(dtype=BF16, interleaved=True, tokens=8193, heads=1))
@cases(COMBINED)
@cases(grid(dtype=BF16, interleaved=STYLES, heads=[1, 64], head=512, rotary=[None, 64], tokens=5))
@cases(grid(dtype=[FP16, FP32], head=512, rotary=[None, 128]))
@cases(grid(dtype=BF16, tokens=513, heads=40, head=64, positions=32768))
@cases(grid(dtype=BF16, interleaved=True, tokens=129, heads=128, head=64))
@cases(each_mrope(dtype=FLOATS), smoke=1)
@cases(each_mrope(dtype=BF16, tokens=1, heads=[1, 28]))
@cases(grid(dtype=BF16, sections=UNEVEN, sections_interleaved=STYLES, interleaved=STYLES), reach="hardening")
@cases(grid(dtype=BF16, sections=(16, 24, 24), tokens=257, heads=28))
@cases(grid(dtype=BF16, sections=(4, 2, 2), sections_interleaved=True, tokens=65537, heads=1, head=16))
@cases(grid(dtype=BF16, tokens=TOKENS, heads=129), markers.memory(30 * markers.GiB), depth="full")
def test_values(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge(device, inputs.typical(draw, dtype, **shape))


@rule("precision.bound", "rope")
@cases(grid(dtype=FLOATS, positions=MILLION, interleaved=STYLES, head=64), markers.reserves(256 * markers.MiB))
@cases(grid(dtype=BF16, positions=MILLION, head=[128, 512], rotary=[64, 128]), markers.reserves(256 * markers.MiB))
@cases(each_mrope(dtype=BF16, positions=MILLION), markers.reserves(256 * markers.MiB))
def test_far(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge(device, inputs.far(draw, dtype, **shape))


@rule("layout.any", "rope")
@cases(each_mrope(dtype=BF16))
def test_positions_from_a_buffer(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    """Engines cut mrope's positions from a buffer whose rows have an odd length."""
    call = inputs.typical(draw, dtype, tokens=36, **shape)
    judge(device, call.viewing("positions", "unaligned-rows"), "layout.any")


@rule("range.serving", "rope")
@cases(grid(dtype=FLOATS, interleaved=STYLES))
@cases(grid(dtype=NARROW, sections=(16, 24, 24)))
def test_range(device: Device, draw: Draw, dtype: torch.dtype, **options: Any) -> None:
    judge(device, inputs.typical(draw, dtype, "large", **options), "range.serving")


@rule("range.float32", "rope")
@cases(grid(dtype=FLOATS), reach="hardening")
def test_extremes(device: Device, draw: Draw, dtype: torch.dtype) -> None:
    judge(device, inputs.typical(draw, dtype, "extreme"), "range.float32")


@rule("precision.bound", "rope")
@cases(grid(dtype=BF16, tokens=[32, 512], heads=32, positions=8192))
def test_speed(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge_speed(device, inputs.typical(draw, dtype, **shape))
