"""SwiGLU: silu of the first half times the second."""

import torch

import markers
from conformance.checks.kernel import judge, judge_bias, judge_history, judge_layout, judge_speed
from conformance.harness.catalogue import cases, rule
from conformance.harness.device import Device
from conformance.inputs import swiglu
from conformance.inputs.draw import Draw
from conformance.inputs.grids import BF16, FLOATS, FP16, FP32, INTERMEDIATE, NARROW, TOKENS, edges, grid

MODEL_WIDTHS = [12, 13, 20, 192, 1376, 3420, 4864, 11008, 13824, 14336, 18944, 28672]


@rule("precision.bound", "swiglu", also=["precision.float32", "form.result", "effects.memory", "device.no-fallback"])
@cases(grid(dtype=FLOATS, tokens=[83, (2, 5), (2, 3, 5), ()], width=320), smoke=1)
@cases(grid(dtype=[FP16, FP32], tokens=83, width=13), smoke=2)
@cases(grid(dtype=BF16, tokens=edges(TOKENS, both_sides_to=4096), width=64))
@cases(grid(dtype=BF16, tokens=3, width=edges(INTERMEDIATE, extra=MODEL_WIDTHS)))
@cases(grid(dtype=[FP16, FP32], tokens=[1, 129, 2049, 65537], width=64))
@cases(grid(dtype=[FP16, FP32], tokens=3, width=[1, 7, 12, 65, 1025, 3420, 14336, INTERMEDIATE]))
@cases(grid(dtype=BF16, tokens=1201, width=14336))
@cases(grid(dtype=BF16, tokens=75001, width=14336), markers.memory(13 * markers.GiB), depth="full")
def test_values(device: Device, draw: Draw, dtype: torch.dtype, tokens: int | tuple[int, ...], width: int) -> None:
    judge(device, swiglu.typical(draw, dtype, tokens, width))


@rule("range.serving", "swiglu")
@cases(grid(dtype=FLOATS, half=["gate", "up"]), smoke=1)
def test_every_value(device: Device, draw: Draw, dtype: torch.dtype, half: str) -> None:
    judge(device, swiglu.sweep(draw, dtype, half, 1e4), "range.serving")


@rule("range.float32", "swiglu")
@cases(grid(dtype=FLOATS, half=["gate", "up"]))
def test_extremes(device: Device, draw: Draw, dtype: torch.dtype, half: str) -> None:
    judge(device, swiglu.sweep(draw, dtype, half, 1e37), "range.float32")


@rule("range.nan", "swiglu")
@cases(grid(dtype=FLOATS))
def test_nan(device: Device, draw: Draw, dtype: torch.dtype) -> None:
    judge(device, swiglu.with_nan(draw, dtype), "range.nan")


@rule("precision.bias", "swiglu")
@cases(grid(dtype=NARROW), smoke=1)
def test_bias(device: Device, draw: Draw, dtype: torch.dtype) -> None:
    judge_bias(device, swiglu.typical(draw, dtype, 256, 256, std=1.0))


@rule("layout.aligned", "swiglu")
@cases(grid(dtype=FLOATS, layout=["rows", "offset", "columns", "steps", "transposed", "permuted", "expanded"]), smoke=1)
@cases(grid(dtype=FLOATS, layout=["rows", "transposed"], rank=2))
def test_view(device: Device, draw: Draw, dtype: torch.dtype, layout: str, rank: int = 3) -> None:
    judge_layout(device, swiglu.typical(draw, dtype, (3, 8)[3 - rank :], 128), "x", layout)


@rule("layout.any", "swiglu")
@cases(grid(dtype=FLOATS, layout=["unaligned", "unaligned-rows"]))
def test_unaligned(device: Device, draw: Draw, dtype: torch.dtype, layout: str) -> None:
    judge_layout(device, swiglu.typical(draw, dtype, 8, 128), "x", layout)


@rule("effects.history", "swiglu", also=["effects.repeat"])
@cases(grid(dtype=FLOATS), smoke=1)
def test_history(device: Device, draw: Draw, dtype: torch.dtype) -> None:
    judge_history(device, swiglu.typical(draw, dtype, 4, 128), swiglu.typical(draw, dtype, 4, 128))


@rule("edges.empty", "swiglu")
@cases(grid(dtype=FLOATS, tokens=[0, (2, 0)]), smoke=1)
def test_empty(device: Device, draw: Draw, dtype: torch.dtype, tokens: int | tuple[int, ...]) -> None:
    judge(device, swiglu.typical(draw, dtype, tokens, 64), "edges.empty")


@rule("precision.bound", "swiglu")
@cases(grid(dtype=BF16, tokens=[32, 256], width=14336))
def test_speed(device: Device, draw: Draw, dtype: torch.dtype, tokens: int, width: int) -> None:
    judge_speed(device, swiglu.typical(draw, dtype, tokens, width))
