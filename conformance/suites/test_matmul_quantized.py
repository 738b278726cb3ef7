"""`scaled_matmul` in int8 and fp8, and the `cast` that feeds it."""

import math
from typing import Any

import torch

import markers
from conformance.checks.kernel import judge, judge_bias, judge_history, judge_layout, judge_speed
from conformance.harness.catalogue import cases, rule
from conformance.harness.device import Device
from conformance.inputs import matmul
from conformance.inputs.draw import Draw
from conformance.inputs.grids import (
    BF16,
    E4M3,
    E5M2,
    FLOATS,
    FP16,
    FP32,
    HIDDEN,
    INTERMEDIATE,
    NARROW,
    TOKENS,
    VOCABULARY,
    edges,
    grid,
    pairwise,
)

INT8 = torch.int8
COMMON = [INT8, E4M3]
SCALES = ["row+column", "tensor", "row", "column"]
COMBINED = pairwise(
    dtype=[INT8, E4M3, E5M2],
    out=FLOATS,
    scales=SCALES,
    m=[1, 17, 64, 130],
    k=[16, 144, 1024],
    n=[16, 64, 208],
    order=["columns", "rows"],
    recipe=["normal", "positive"],
)
CASTS = [(a, b) for a in FLOATS for b in (*FLOATS, E4M3, E5M2) if a != b] + [
    (a, b) for a in (E4M3, E5M2) for b in FLOATS
]
FULL_E4M3 = markers.capability("e4m3-448")


@rule("precision.bound", "scaled_matmul", also=["precision.float32"])
@cases(grid(scales=SCALES, dtype=COMMON, out=[BF16], recipe="owned", m=64), smoke=2)
@cases(grid(dtype=[*COMMON, E5M2], out=FLOATS, recipe=["owned", "positive", "limits"], m=64))
@cases(grid(dtype=[E4M3, E5M2], out=[BF16], recipe="small"))
@cases(
    grid(
        dtype=COMMON,
        out=[BF16],
        recipe="owned",
        m=64,
        k=[2, 15, 17, 48, 127, 128, 129, 1040, 4160, HIDDEN, INTERMEDIATE],
    )
)
@cases(grid(dtype=COMMON, out=[BF16, FP32], recipe=["positive", "limits", "swamp"], k=INTERMEDIATE))
@cases(grid(dtype=COMMON, out=[BF16], recipe="positive", m=[*edges(257), 2049, TOKENS]))
@cases(grid(dtype=COMMON, out=[BF16], recipe="positive", n=[1, 15, 16, 65, 144, 272, 4160, INTERMEDIATE + 64]))
@cases(grid(dtype=COMMON, out=[BF16], recipe="positive", m=17, n=VOCABULARY))
@cases(COMBINED)
@cases(grid(dtype=E4M3, out=[BF16], recipe=["positive", "limits"], top=448), FULL_E4M3)
def test_scaled(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge(device, matmul.scaled(draw, dtype, **shape))


@rule("range.nan", "scaled_matmul")
@cases(grid(dtype=E4M3, out=[BF16]))
def test_scaled_nan(device: Device, draw: Draw, dtype: torch.dtype, out: torch.dtype) -> None:
    judge(device, matmul.scaled(draw, dtype, "nan", out), "range.nan")


@rule("precision.bias", "scaled_matmul")
@cases(grid(dtype=INT8, out=NARROW))
def test_scaled_bias(device: Device, draw: Draw, dtype: torch.dtype, out: torch.dtype) -> None:
    judge_bias(device, matmul.scaled(draw, dtype, "positive", out, m=256, n=256))


@rule("layout.aligned", "scaled_matmul")
@cases(grid(dtype=COMMON, out=[BF16], argument=["a", "b"], layout=["rows", "offset", "columns", "steps", "transposed"]))
@cases(grid(dtype=COMMON, out=[BF16], argument=["scale_a", "scale_b"], layout=["rows", "columns"]))
def test_scaled_view(
    device: Device, draw: Draw, dtype: torch.dtype, out: torch.dtype, argument: str, layout: str
) -> None:
    judge_layout(
        device, matmul.scaled(draw, dtype, "owned", out, m=64, k=4096 if len(argument) > 1 else 64), argument, layout
    )


@rule("layout.any", "scaled_matmul")
@cases(grid(dtype=COMMON, out=[BF16], argument=["a", "b"]))
def test_scaled_unaligned(device: Device, draw: Draw, dtype: torch.dtype, out: torch.dtype, argument: str) -> None:
    judge_layout(device, matmul.scaled(draw, dtype, out=out), argument, "unaligned")


@rule("layout.any", "scaled_matmul")
@cases(grid(dtype=COMMON, out=[BF16]))
def test_scaled_one_term(device: Device, draw: Draw, dtype: torch.dtype, out: torch.dtype) -> None:
    """No model has a depth of 1, so no MUST covers it; but a row of a transposed weight has strides that mislead."""
    judge(device, matmul.scaled(draw, dtype, out=out, k=1), "layout.any")


@rule("effects.history", "scaled_matmul", also=["effects.repeat"])
@cases(grid(dtype=COMMON, out=[BF16]))
def test_scaled_history(device: Device, draw: Draw, dtype: torch.dtype, out: torch.dtype) -> None:
    judge_history(device, matmul.scaled(draw, dtype, out=out), matmul.scaled(draw, dtype, out=out))


@rule("edges.empty", "scaled_matmul")
@cases(grid(dtype=COMMON, out=[BF16], scales=SCALES[:2]))
def test_scaled_empty(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge(device, matmul.scaled(draw, dtype, m=0, **shape), "edges.empty")


@rule("precision.bound", "scaled_matmul")
@cases(grid(dtype=COMMON, out=[BF16], m=32, k=4096, n=1024))
def test_speed_scaled(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge_speed(device, matmul.scaled(draw, dtype, **shape))


@rule("precision.bound", "cast", also=["precision.float32"])
@cases(grid(dtype=BF16, to=E4M3), smoke=1)
@cases({"dtype": a, "to": b} for a, b in CASTS)
@cases([*grid(dtype=[BF16, FP32], to=E4M3, top=448), *grid(dtype=E4M3, to=BF16, top=448)], FULL_E4M3)
def test_cast(device: Device, dtype: torch.dtype, to: torch.dtype, top: float | None = None) -> None:
    judge(device, matmul.every_conversion(dtype, to, top))


@rule("precision.bound", "cast", also=["edges.empty"])
@cases(grid(dtype=BF16, to=[E4M3, FP32], shape=[(), (0, 64), (1,), (3, 5, 7), (1025, 4097)]))
def test_cast_shape(device: Device, draw: Draw, dtype: torch.dtype, to: torch.dtype, shape: tuple[int, ...]) -> None:
    judge(device, matmul.conversion(draw.normal(shape, dtype), to))


@rule("range.nan", "cast")
@cases(grid(dtype=[BF16], to=[FP16, FP32, E4M3]))
@cases(grid(dtype=[FP32], to=NARROW))
def test_cast_nan(device: Device, draw: Draw, dtype: torch.dtype, to: torch.dtype) -> None:
    t = draw.normal([64], dtype)
    t[::5] = math.nan
    judge(device, matmul.conversion(t, to), "range.nan")


@rule("layout.aligned", "cast", also=["layout.any"])
@cases(grid(dtype=BF16, to=[E4M3, FP32], layout=["rows", "columns", "transposed", "expanded", "offset", "unaligned"]))
def test_cast_view(device: Device, draw: Draw, dtype: torch.dtype, to: torch.dtype, layout: str) -> None:
    judge_layout(device, matmul.conversion(draw.normal([24, 64], dtype), to), "t", layout)


@rule("effects.history", "cast")
@cases(grid(dtype=BF16, to=[E4M3, FP32]))
def test_cast_history(device: Device, draw: Draw, dtype: torch.dtype, to: torch.dtype) -> None:
    judge_history(device, *(matmul.conversion(draw.normal([4, 64], dtype), to) for _ in range(2)))
