"""SwiGLU: silu of the first half times the second."""

import torch

import markers
from conformance.harness.catalogue import cases, rule
from conformance.harness.device import Device
from conformance.ops.activation import inputs
from conformance.ops.judge import judge, judge_speed
from conformance.oracle.draw import Draw
from conformance.oracle.grids import BF16, FLOATS, FP16, FP32, Tokens, edges, grid
from conformance.oracle.sizes import INTERMEDIATE, TOKENS

MODEL_WIDTHS = [12, 13, 20, 192, 1376, 3420, 4864, 11008, 13824, 14336, 18944, 28672]


@rule("precision.bound", "swiglu")
@cases(grid(dtype=FLOATS, tokens=[83, (2, 5), (2, 3, 5), ()], width=320), smoke=1)
@cases(grid(dtype=[FP16, FP32], tokens=83, width=13), smoke=2)
@cases(grid(dtype=BF16, tokens=edges(TOKENS, both_sides_to=4096), width=64))
@cases(grid(dtype=BF16, tokens=3, width=edges(INTERMEDIATE, extra=MODEL_WIDTHS)))
@cases(grid(dtype=[FP16, FP32], tokens=[1, 129, 2049, 65537], width=64))
@cases(grid(dtype=[FP16, FP32], tokens=3, width=[1, 7, 12, 65, 1025, 3420, 14336, INTERMEDIATE]))
@cases(grid(dtype=BF16, tokens=1201, width=14336))
@cases(grid(dtype=BF16, tokens=75001, width=14336), markers.memory(13 * markers.GiB), depth="full")
def test_values(device: Device, draw: Draw, dtype: torch.dtype, tokens: Tokens, width: int) -> None:
    judge(device, inputs.typical(draw, dtype, tokens, width))


@rule("range.serving", "swiglu")
@cases(grid(dtype=FLOATS, half=["gate", "up"]), smoke=1)
def test_every_value(device: Device, draw: Draw, dtype: torch.dtype, half: str) -> None:
    judge(device, inputs.sweep(draw, dtype, half, 1e4), "range.serving")


@rule("range.float32", "swiglu")
@cases(grid(dtype=FLOATS, half=["gate", "up"]), reach="hardening")
def test_extremes(device: Device, draw: Draw, dtype: torch.dtype, half: str) -> None:
    judge(device, inputs.sweep(draw, dtype, half, 1e37), "range.float32")


@rule("precision.bound", "swiglu")
@cases(grid(dtype=BF16, tokens=[32, 256], width=14336))
def test_speed(device: Device, draw: Draw, dtype: torch.dtype, tokens: int, width: int) -> None:
    judge_speed(device, inputs.typical(draw, dtype, tokens, width))
