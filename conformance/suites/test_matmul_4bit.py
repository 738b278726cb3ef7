"""`dequant_linear` in int4, MXFP4 and NVFP4."""

from typing import Any

import torch

import markers
from conformance.harness.catalogue import Row, rule
from conformance.harness.device import Device
from conformance.ops.formats import inputs
from conformance.ops.formats.inputs import FOUR_BIT_SCHEMES
from conformance.ops.judge import judge, judge_speed
from conformance.oracle.draw import Draw
from conformance.oracle.grids import BF16, NARROW, edges, grid, pairwise
from conformance.oracle.sizes import INTERMEDIATE, TOKENS, VOCABULARY
from conformance.suites.schemes import quantized

#: One scheme of each format.
FORMATS = ["int4-zeros", "mxfp4", "nvfp4"]
COMBINED = pairwise(
    scheme=FOUR_BIT_SCHEMES,
    dtype=NARROW,
    m=[1, 2, 17, 130],
    k=[128, 384, 1152],
    n=[16, 72, 320],
    recipe=["owned", "normal"],
)
#: Whole, or one rank's share.
MODELS: list[Row] = [
    {"scheme": "int4-zeros", "k": 4096, "n": 4096},  # Llama 3 8B
    {"scheme": "int4", "k": 3584, "n": 1152},  # Qwen2.5 7B over 4 ranks
    {"scheme": "mxfp4", "k": 2880, "n": 1280},  # gpt-oss over 4
    {"scheme": "nvfp4", "k": 1856, "n": 2688},  # Nemotron 3 Nano
]


@rule("precision.bound", "dequant_linear")
@quantized(grid(dtype=NARROW, recipe=["exact", "normal", "scales", "tiny"], scheme=FOUR_BIT_SCHEMES, m=64), smoke=1)
@quantized(grid(dtype=BF16, recipe="scales", scheme="nvfp4", top=448), markers.capability("e4m3-448"))
@quantized(grid(dtype=BF16, recipe="owned", scheme=["int4", "int4-zeros"], k=512, group=[32, 64, 256, 512]))
@quantized(grid(dtype=BF16, recipe="owned", scheme=FORMATS, k=[32, 96, 160, 1056], group=32))
@quantized(grid(dtype=BF16, recipe="owned", scheme="nvfp4", k=[16, 48, 464]))
@quantized(grid(dtype=BF16, recipe="owned", scheme=FORMATS, m=[1, 16], k=4224, n=128))
@quantized(grid(dtype=BF16, recipe="owned", scheme=FORMATS, k=INTERMEDIATE, n=32))
@quantized(grid(dtype=NARROW, recipe="positive", scheme=["int4", "mxfp4"], m=1, k=INTERMEDIATE, n=8))
@quantized(grid(dtype=BF16, m=[(2, 5), *edges(1025, both_sides_to=64)]))
@quantized(grid(dtype=BF16, scheme=FORMATS, m=2051, terms=2))
@quantized(grid(dtype=BF16, m=TOKENS, k=32, n=8, terms=1))
@quantized(grid(dtype=BF16, scheme=FORMATS, n=[1, 8, 24, 100, 136, 1032]))
@quantized(grid(dtype=BF16, m=2, k=32, n=VOCABULARY, terms=2))
@quantized(COMBINED)
@quantized({"dtype": BF16} | model for model in MODELS)
@quantized(grid(dtype=BF16, scheme=FORMATS, m=2, k=16384, n=131136), markers.memory(5 * markers.GiB), depth="full")
def test_dequant(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge(device, inputs.linear(draw, dtype, **shape))


@rule("range.serving", "dequant_linear")
@quantized(grid(dtype=NARROW, recipe="large", scheme=FOUR_BIT_SCHEMES))
def test_dequant_range(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge(device, inputs.linear(draw, dtype, **shape), "range.serving")


@rule("range.float32", "dequant_linear")
@quantized(grid(dtype=NARROW, recipe="extreme", scheme=["int4", "mxfp4"]))
def test_dequant_extremes(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge(device, inputs.linear(draw, dtype, **shape), "range.float32")


@rule("precision.bound", "dequant_linear")
@quantized(grid(dtype=BF16, m=8, k=2048, n=512))
def test_speed_dequant(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge_speed(device, inputs.linear(draw, dtype, **shape))
