"""RMSNorm over the last axis, with eps inside the root."""

from typing import Any

import torch

import markers
from conformance.harness.catalogue import cases, rule
from conformance.harness.device import Device
from conformance.ops.judge import judge, judge_speed
from conformance.ops.norm import inputs
from conformance.oracle.draw import Draw
from conformance.oracle.grids import BF16, FLOATS, FP16, FP32, edges, grid
from conformance.oracle.sizes import HIDDEN, TOKENS

MODEL_WIDTHS = [12, 13, 96, 576, 896, 3420, 3584, 5120, 7168, 12288]


@rule("precision.bound", "rms_norm")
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
    judge(device, inputs.typical(draw, dtype, **shape))


@rule("range.serving", "rms_norm")
@cases(grid(dtype=[FP16, BF16, FP32], width=[128, 8192]), smoke=1)
def test_range(device: Device, draw: Draw, dtype: torch.dtype, width: int) -> None:
    judge(device, inputs.typical(draw, dtype, "large", 6, width), "range.serving")


@rule("range.float32", "rms_norm")
@cases(grid(dtype=FLOATS), reach="hardening")
def test_extremes(device: Device, draw: Draw, dtype: torch.dtype) -> None:
    judge(device, inputs.typical(draw, dtype, "extreme"), "range.float32")


@rule("precision.bound", "rms_norm")
@cases(grid(dtype=BF16, tokens=[32, 512], width=4096))
def test_speed(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge_speed(device, inputs.typical(draw, dtype, **shape))
