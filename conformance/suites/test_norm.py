"""RMSNorm over the last axis, with eps inside the root."""

from typing import Any

import torch

import markers
from conformance.checks.kernel import judge, judge_bias, judge_history, judge_layout, judge_speed
from conformance.harness.catalogue import cases, rule
from conformance.harness.device import Device
from conformance.inputs import norm
from conformance.inputs.draw import Draw
from conformance.inputs.grids import BF16, FLOATS, FP16, FP32, HIDDEN, NARROW, TOKENS, edges, grid

MODEL_WIDTHS = [12, 13, 96, 576, 896, 3420, 3584, 5120, 7168, 12288]


@rule("precision.bound", "rms_norm", also=["precision.float32"])
@cases(grid(dtype=FLOATS, recipe=["normal", "spikes", "shifted"], width=[320, 64]), smoke=3)
@cases(grid(dtype=FLOATS, recipe="near-eps", eps=[1e-5, 1e-6, 1e-2]), smoke=1)
@cases(grid(dtype=FLOATS, recipe=["constant", "shifted"], tokens=16, width=HIDDEN))
@cases(grid(dtype=FLOATS, tokens=[(), (2, 5), (2, 3, 5)]))
@cases(grid(dtype=BF16, recipe="spikes", width=edges(HIDDEN, extra=MODEL_WIDTHS)))
@cases(grid(dtype=[FP16, FP32], recipe="spikes", width=[1, 7, 65, 1025, 3420, 8192, HIDDEN]))
@cases(grid(dtype=BF16, tokens=edges(TOKENS, both_sides_to=4096), width=64))
@cases(grid(dtype=[FP16, FP32], tokens=[1, 2049, 65537], width=64))
@cases(grid(dtype=BF16, tokens=1025, width=HIDDEN))
@cases(grid(dtype=BF16, tokens=TOKENS + 1, width=HIDDEN), markers.memory(40 * markers.GiB), depth="full")
def test_values(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge(device, norm.typical(draw, dtype, **shape))


@rule("range.serving", "rms_norm")
@cases(grid(dtype=[FP16, BF16, FP32], width=[128, 8192]), smoke=1)
def test_range(device: Device, draw: Draw, dtype: torch.dtype, width: int) -> None:
    judge(device, norm.typical(draw, dtype, "large", 6, width), "range.serving")


@rule("range.float32", "rms_norm")
@cases(grid(dtype=FLOATS))
def test_extremes(device: Device, draw: Draw, dtype: torch.dtype) -> None:
    judge(device, norm.typical(draw, dtype, "extreme"), "range.float32")


@rule("range.nan", "rms_norm")
@cases(grid(dtype=FLOATS))
def test_nan(device: Device, draw: Draw, dtype: torch.dtype) -> None:
    judge(device, norm.typical(draw, dtype, "nan"), "range.nan")


@rule("precision.bias", "rms_norm")
@cases(grid(dtype=NARROW))
def test_bias(device: Device, draw: Draw, dtype: torch.dtype) -> None:
    judge_bias(device, norm.typical(draw, dtype, tokens=512, width=256))


@rule("layout.aligned", "rms_norm")
@cases(
    grid(
        dtype=FLOATS, argument="x", layout=["rows", "offset", "columns", "steps", "transposed", "permuted", "expanded"]
    )
)
@cases(grid(dtype=FLOATS, argument="x", layout=["rows", "transposed"], tokens=8))
@cases(grid(dtype=FLOATS, argument="weight", layout=["offset", "steps"]))
def test_view(device: Device, draw: Draw, dtype: torch.dtype, argument: str, layout: str, tokens: Any = (3, 8)) -> None:
    judge_layout(device, norm.typical(draw, dtype, tokens=tokens, width=128), argument, layout)


@rule("layout.any", "rms_norm")
@cases(grid(dtype=FLOATS, layout=["unaligned", "unaligned-rows"]))
def test_unaligned(device: Device, draw: Draw, dtype: torch.dtype, layout: str) -> None:
    judge_layout(device, norm.typical(draw, dtype), "all", layout)


@rule("effects.history", "rms_norm", also=["effects.repeat"])
@cases(grid(dtype=FLOATS))
def test_history(device: Device, draw: Draw, dtype: torch.dtype) -> None:
    judge_history(device, *(norm.typical(draw, dtype, tokens=4, width=128, eps=eps) for eps in (1e-5, 0.25)))


@rule("edges.empty", "rms_norm")
@cases(grid(dtype=FLOATS, tokens=[0, (2, 0)]))
def test_empty(device: Device, draw: Draw, dtype: torch.dtype, tokens: Any) -> None:
    judge(device, norm.typical(draw, dtype, tokens=tokens), "edges.empty")


@rule("precision.bound", "rms_norm")
@cases(grid(dtype=BF16, tokens=[32, 512], width=4096))
def test_speed(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge_speed(device, norm.typical(draw, dtype, **shape))
