"""`linear`: x times a transposed weight."""

from typing import Any

import torch

import markers
from conformance.harness.catalogue import cases, rule
from conformance.harness.device import Device
from conformance.ops.judge import judge, judge_speed
from conformance.ops.matmul import inputs
from conformance.oracle.draw import Draw
from conformance.oracle.grids import BF16, FLOATS, FP16, FP32, edges, grid, pairwise
from conformance.oracle.sizes import HIDDEN, INTERMEDIATE, TOKENS, VOCABULARY

COMBINED = pairwise(
    dtype=FLOATS, m=[1, 2, 17, 64, 130], k=[16, 72, 257, 1024], n=[1, 16, 100, 256], recipe=["normal", "positive"]
)


@rule("precision.bound", "linear")
@cases(grid(dtype=FLOATS, recipe=["normal", "owned", "positive", "tiny"], m=64), smoke=2)
@cases(grid(dtype=FLOATS, m=[(), (2, 5), (2, 3, 5)]))
@cases(grid(dtype=BF16, recipe="owned", m=64, k=edges(INTERMEDIATE, both_sides_to=4096, extra=[3420, 14336, HIDDEN])))
@cases(grid(dtype=[FP16, FP32], recipe="owned", m=64, k=[1, 65, 1025, HIDDEN + 64]))
@cases(grid(dtype=FLOATS, recipe=["positive", "swamp"], m=[1, 16], k=[4096, INTERMEDIATE]))
@cases(grid(dtype=BF16, recipe="positive", m=edges(TOKENS, both_sides_to=1024)))
@cases(grid(dtype=BF16, recipe="positive", n=edges(VOCABULARY, both_sides_to=1024, extra=[50257])))
@cases(COMBINED)
@cases(grid(dtype=BF16, recipe="owned", m=8, k=8192, n=HIDDEN + 64), markers.memory(markers.GiB))
@cases(grid(dtype=BF16, recipe="positive", m=2, k=HIDDEN, n=131136), markers.memory(9 * markers.GiB), depth="full")
def test_linear(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge(device, inputs.linear(draw, dtype, **shape))


@rule("range.serving", "linear")
@cases(grid(dtype=FLOATS, recipe="large", k=64))
@cases(grid(dtype=FLOATS, recipe="cancelling", k=1024))
def test_linear_range(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge(device, inputs.linear(draw, dtype, **shape), "range.serving")


@rule("range.float32", "linear")
@cases(grid(dtype=FLOATS), reach="hardening")
def test_linear_extremes(device: Device, draw: Draw, dtype: torch.dtype) -> None:
    judge(device, inputs.linear(draw, dtype, "extreme"), "range.float32")


@rule("precision.bound", "linear")
@cases(grid(dtype=BF16, m=[1, 64], k=4096, n=1024))
def test_speed_linear(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge_speed(device, inputs.linear(draw, dtype, **shape))
