"""Activations: SwiGLU, plain and clamped, GeGLU and relu²."""

from typing import Any

import torch

import markers
from conformance.harness.catalogue import cases, rule
from conformance.harness.device import Device
from conformance.ops.activation import inputs
from conformance.ops.judge import judge, judge_speed
from conformance.oracle.draw import Draw
from conformance.oracle.grids import BF16, FLOATS, FP16, FP32, NARROW, Tokens, edges, grid, pairwise
from conformance.oracle.sizes import INTERMEDIATE, TOKENS

MODEL_WIDTHS = [12, 13, 20, 192, 1376, 3420, 4864, 11008, 13824, 14336, 18944, 28672]
#: Of experts and of one rank's share: Qwen3, GLM, Nemotron, gpt-oss, Gemma and the image encoder of Qwen2.5-VL.
SHARD_WIDTHS = [96, 176, 360, 855, 1408, 1710, 1856, 2880, 21504]
GPT_OSS: dict[str, Any] = {"limit": 7.0, "alpha": 1.702, "beta": 1.0, "interleaved": True}
MINIMAX: dict[str, Any] = {"limit": 7.0, "alpha": 1.702, "beta": 1.0}
DEEPSEEK: dict[str, Any] = {"limit": 10.0}
COMBINED = pairwise(
    dtype=FLOATS, limit=[None, 7.0, 2.5], alpha=[None, 1.702], beta=[None, 1.0, -0.5], interleaved=[False, True]
)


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


@rule("precision.bound", "swiglu")
@cases(grid(dtype=FLOATS, tokens=83, width=360, **GPT_OSS), smoke=1)
@cases(grid(dtype=BF16, limit=[None, 7.0], alpha=[None, 1.702], beta=[None, 1.0], interleaved=[False, True]))
@cases(COMBINED)
@cases(grid(dtype=BF16, tokens=[1, (2, 2)], width=[13, 2880, INTERMEDIATE], **GPT_OSS))
@cases(grid(dtype=BF16, tokens=3, width=[12, 855, 3072, INTERMEDIATE], **DEEPSEEK))
@cases(grid(dtype=BF16, tokens=65537, width=8, **GPT_OSS))
@cases(grid(dtype=BF16, tokens=513, width=2880, **GPT_OSS))
@cases(grid(dtype=BF16, tokens=257, width=6144, **DEEPSEEK))
@cases(grid(dtype=BF16, tokens=4097, width=192, **MINIMAX))
@cases(grid(dtype=BF16, tokens=35, width=SHARD_WIDTHS[:-1]))
def test_options(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge(device, inputs.typical(draw, dtype, **shape))


@rule("range.serving", "swiglu")
@cases(grid(dtype=NARROW, half=["gate", "up"], **GPT_OSS))
@cases(grid(dtype=BF16, half=["gate", "up"], **DEEPSEEK))
@cases(grid(dtype=BF16, half="gate", alpha=1.702, beta=1.0))
def test_every_value_clamped(device: Device, draw: Draw, dtype: torch.dtype, half: str, **options: Any) -> None:
    judge(device, inputs.sweep(draw, dtype, half, 1e4, **options), "range.serving")


@rule("precision.bound", "geglu")
@cases(grid(dtype=FLOATS, tanh=[True, False], tokens=83, width=320), smoke=1)
@cases(grid(dtype=BF16, tanh=[True, False], tokens=[1, (2, 2)], width=[13, INTERMEDIATE]))
@cases(grid(dtype=BF16, tanh=True, tokens=3, width=[1, 12, 65, 1025, 4097, *SHARD_WIDTHS]))
@cases(grid(dtype=BF16, tanh=True, tokens=65537, width=8))
@cases(grid(dtype=BF16, tanh=True, tokens=257, width=5376))
@cases(grid(dtype=BF16, tanh=True, tokens=50001, width=21504), markers.memory(13 * markers.GiB), depth="full")
def test_geglu(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge(device, inputs.geglu(draw, dtype, **shape))


@rule("range.serving", "geglu")
@cases(grid(dtype=FLOATS, tanh=[True, False], half="gate"))
@cases(grid(dtype=NARROW, tanh=True, half="up"))
def test_geglu_every_value(device: Device, draw: Draw, dtype: torch.dtype, half: str, tanh: bool) -> None:
    judge(device, inputs.sweep(draw, dtype, half, 1e4, op="geglu", tanh=tanh), "range.serving")


@rule("range.float32", "geglu")
@cases(grid(dtype=NARROW, tanh=[True, False]), reach="hardening")
def test_geglu_extremes(device: Device, draw: Draw, dtype: torch.dtype, tanh: bool) -> None:
    """The gate's cube stays finite in float32."""
    judge(device, inputs.sweep(draw, dtype, "gate", 1e12, op="geglu", tanh=tanh), "range.float32")


@rule("precision.bound", "relu2")
@cases(grid(dtype=FLOATS, tokens=[83, (2, 5)], width=320), smoke=1)
@cases(grid(dtype=BF16, tokens=[1, 35], width=[1, 13, 232, 1025, 1856]))
@cases(grid(dtype=BF16, tokens=3, width=[21504, INTERMEDIATE]))
@cases(grid(dtype=BF16, tokens=TOKENS + 1, width=8))
@cases(grid(dtype=BF16, tokens=513, width=5376))
@cases(grid(dtype=BF16, tokens=100001, width=21504), markers.memory(17 * markers.GiB), depth="full")
def test_relu2(device: Device, draw: Draw, dtype: torch.dtype, tokens: Tokens, width: int) -> None:
    judge(device, inputs.relu2(draw, dtype, tokens, width))


@rule("range.serving", "relu2")
@cases(grid(dtype=FLOATS))
def test_relu2_every_value(device: Device, dtype: torch.dtype) -> None:
    judge(device, inputs.relu2_sweep(dtype, 1e4), "range.serving")


@rule("range.float32", "relu2")
@cases(grid(dtype=FLOATS), reach="hardening")
def test_relu2_extremes(device: Device, dtype: torch.dtype) -> None:
    judge(device, inputs.relu2_sweep(dtype, 1e37), "range.float32")
