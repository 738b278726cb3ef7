"""`experts`, in 16 bits and in every quantized format."""

from typing import Any

import torch

import markers
from conformance.device import far_apart
from conformance.harness.catalogue import Row, cases, rule
from conformance.harness.device import Device
from conformance.ops.formats.inputs import EIGHT_BIT_SCHEMES, SCHEMES
from conformance.ops.judge import judge, judge_speed
from conformance.ops.moe import inputs
from conformance.oracle.draw import Draw
from conformance.oracle.grids import BF16, FLOATS, FNUZ, FP32, NARROW, grid, pairwise
from conformance.oracle.sizes import TOKENS
from conformance.suites.schemes import quantized

#: One scheme of each format.
QUANTIZED = ["int8", "fp8-blocks", "int4-zeros", "mxfp4", "nvfp4"]
FORMATS = ["float", *QUANTIZED]
GPT_OSS = {"gate": "gpt-oss", "bias": "both"}
COMBINED = pairwise(
    scheme=["float", *SCHEMES],
    gate=["silu", "gelu", "relu2", "limit", "gpt-oss"],
    dtype=NARROW,
    bias=["none", "both"],
    weight_input=[False, True],
    routing=["even", "remote"],
    tokens=[1, 19],
    hidden=[128, 256],
)
#: Whole, or one rank's share of the width. Two experts stand for the model's many.
MODELS: list[Row] = [
    {"hidden": 2048, "width": 768},  # Qwen3 30B
    {"hidden": 4096, "width": 176},  # GLM-4.5 Air over 8 ranks
    {"hidden": 2688, "width": 232, "gate": "relu2"},  # Nemotron 3 Nano over 8
    {"hidden": 2880, "width": 360} | GPT_OSS,  # gpt-oss over 8
    {"hidden": 2880, "width": 1440, "scheme": "mxfp4"} | GPT_OSS,  # gpt-oss over 2
    {"hidden": 7168, "width": 256, "scheme": "fp8-blocks"},  # DeepSeek V3 over 8
    {"hidden": 7168, "width": 256, "scheme": "int4", "group": 32},  # Kimi K2 over 8
    {"hidden": 4096, "width": 192, "scheme": "int8"},  # Qwen3 235B over 8
    {"hidden": 2688, "width": 464, "scheme": "nvfp4", "gate": "relu2"},  # Nemotron 3 Nano over 4
]
DEEPSEEK_V3: Row = {"hidden": 7168, "width": 2048, "scheme": "fp8-blocks"}
WHOLE_MODELS: list[Row] = [
    DEEPSEEK_V3,
    {"hidden": 7168, "width": 3072, "scheme": "mxfp4", "gate": "limit"},  # DeepSeek V4
    {"hidden": 4096, "width": 14336},  # Mixtral
    {"hidden": 5120, "width": 8192, "weight_input": True},  # Llama 4
]
#: The results of the first product have over 2^31 elements.
LONG_AND_WIDE = {"dtype": BF16, "tokens": 32771, "experts": 64, "top_k": 8, "hidden": 128, "width": 4608}
#: So have the copies of the tokens, one for each of their experts.
LONG_AND_COPIED = {"dtype": BF16, "tokens": 32771, "experts": 64, "top_k": 16, "hidden": 4096, "width": 32}
LARGE = markers.memory(2 * markers.GiB)


@rule("precision.bound", "experts")
@cases(grid(dtype=FLOATS, gate=list(inputs.GATES), tokens=33), smoke=1)
@cases(grid(dtype=FLOATS, bias=["in", "out"], routing="remote", tokens=33))
@cases(grid(dtype=FLOATS, gate=["silu", "gelu"], terms=1, top_k=1, tokens=64))
@cases(grid(dtype=BF16, weight_input=True, bias=["none", "both"], tokens=33))
@quantized(grid(dtype=BF16, scheme=SCHEMES, tokens=64, hidden=256, width=256), smoke=1)
@quantized(grid(dtype=BF16, scheme=EIGHT_BIT_SCHEMES, recipe="codes", top_k=1, tokens=32))
@quantized(grid(dtype=BF16, scheme="fp8", recipe="codes", top_k=1, tokens=32, top=448), markers.capability("e4m3-448"))
@quantized(grid(dtype=BF16, scheme=["int4", "int4-zeros"], group=[32, 64, 256], hidden=256, width=256))
@quantized(grid(dtype=BF16, scheme=["int8-blocks", "fp8-blocks"], hidden=320, width=192, tokens=32))
@cases(grid(dtype=BF16, scheme=["fp8", "fp8-blocks"], recipe=["owned", "codes"], fp8=FNUZ, hidden=256))
@quantized(grid(dtype=BF16, scheme=SCHEMES, recipe="uneven", hidden=384, width=256, terms=3))
@quantized(grid(dtype=BF16, scheme=["float", *SCHEMES], recipe="positive", tokens=2))
@quantized(grid(dtype=BF16, scheme=FORMATS, tokens=1, hidden=1024))
@quantized(grid(dtype=BF16, scheme=["int4", "mxfp4", "nvfp4"], group=32, hidden=[96, 320], width=160))
@quantized(COMBINED)
@quantized(grid(dtype=BF16, scheme=SCHEMES, recipe="alone", experts=8, top_k=4, hidden=256, tokens=16))
def test_experts(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge(device, inputs.experts(draw, dtype, **shape))


@rule("precision.bound", "experts")
@cases(grid(dtype=BF16, routing="same", tokens=[1, 2, 15, 16, 17, 32, 33, 64, 65, 128, 129, 257, 1025], width=32))
@cases(grid(dtype=BF16, experts=[1, 8], top_k=1) + grid(dtype=BF16, experts=8, top_k=[3, 4, 6, 8]))
@cases(grid(dtype=BF16, experts=32, top_k=[10, 16, 22], width=32, routing=["even", "remote"]))
@cases(grid(dtype=BF16, experts=[60, 129, 257], tokens=130, top_k=4, hidden=64, width=32))
@cases(grid(dtype=BF16, experts=896, top_k=16, tokens=[1, 251], hidden=64, width=32))
@cases(grid(dtype=BF16, experts=512, top_k=10, tokens=4099, hidden=64, width=32, routing="few"))
@cases(grid(dtype=BF16, experts=256, top_k=8, tokens=8195, hidden=32, width=32, routing="remote"))
@cases(grid(dtype=BF16, tokens=TOKENS, hidden=32, width=16))
@cases(grid(dtype=BF16, tokens=32771, hidden=32, width=32, weight_input=True))
@cases(grid(dtype=BF16, tokens=32771, hidden=32, width=32, routing="remote", **GPT_OSS))
@quantized(grid(dtype=BF16, scheme=FORMATS, routing="all-remote", bias="both"))
@quantized(grid(dtype=BF16, scheme=QUANTIZED, tokens=2051, routing="same", top_k=1))
@quantized(grid(dtype=BF16, scheme=QUANTIZED, experts=288, top_k=8, tokens=4))
def test_experts_routing(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge(device, inputs.experts(draw, dtype, **shape))


@rule("precision.bound", "experts")
@cases(grid(dtype=BF16, tokens=64, hidden=[8, 24, 72, 100, 136, 264], width=32))
@cases(grid(dtype=BF16, tokens=32, width=[1, 8, 24, 72, 100, 136, 264, 520]))
@cases(grid(dtype=BF16, experts=1, top_k=1, tokens=251, hidden=7168, width=32, terms=29))
@cases(grid(dtype=BF16, experts=1, top_k=1, tokens=56, hidden=256, width=14336, terms=1))
@cases(grid(dtype=NARROW, recipe="swamp", experts=1, top_k=1, tokens=2, hidden=16384, width=8))
@cases(grid(dtype=NARROW, recipe="swamp", experts=1, top_k=1, tokens=2, hidden=8, width=16384))
@quantized({"dtype": BF16, "experts": 2} | model for model in MODELS)
@quantized(grid(dtype=BF16, experts=1, top_k=1, **DEEPSEEK_V3))
@quantized(({"dtype": BF16, "experts": 2} | model for model in WHOLE_MODELS), LARGE, depth="full")
@quantized([LONG_AND_WIDE, LONG_AND_WIDE | {"scheme": "fp8-blocks"}], markers.reserves(8 * markers.GiB), depth="full")
@cases([LONG_AND_COPIED], LARGE, markers.reserves(9 * markers.GiB), depth="full")
def test_experts_sizes(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge(device, inputs.experts(draw, dtype, **shape))


@rule("precision.bound", "experts")
@cases(grid(dtype=BF16, hidden=2048, width=640), markers.reserves(7 * markers.GiB))
@quantized(grid(dtype=BF16, scheme=["fp8-blocks", "mxfp4"], hidden=2048, width=1280), markers.reserves(7 * markers.GiB))
def test_experts_past_32_bits(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    """Two of 896 experts are live. `w_in` has over 2^31 elements; with codes it has over 2^32, and `w_out` 2^31."""
    judge(device, inputs.among(inputs.experts(draw, dtype, experts=2, tokens=4, **shape), 896))


@rule("precision.bound", "experts")
@quantized(grid(dtype=BF16, scheme=["int4-zeros", "mxfp4", "nvfp4"]), markers.reserves(9400 * markers.MiB), modes=())
def test_packed_experts_past_32_bits(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    """`w_in` has over 2^32 bytes even with two codes in each."""
    call = inputs.experts(draw, dtype, experts=2, tokens=4, hidden=2048, width=2432, **shape)
    judge(device, inputs.among(call, 896), program=far_apart.exercise_overlaid)


@rule("range.serving", "experts")
@cases(grid(dtype=FLOATS, recipe="large", gate=["silu", "gelu", "relu2", "gpt-oss"]))
@quantized(grid(dtype=NARROW, recipe="large", scheme=QUANTIZED))
def test_experts_range(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge(device, inputs.experts(draw, dtype, **shape), "range.serving")


@rule("range.serving", "experts")
@quantized(grid(dtype=BF16, scheme=["int8", "fp8", "fp8-blocks"]))
def test_dead_expert(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    """Checkpoints have experts whose weights have all decayed to nearly nothing, and so have their scales."""
    call = inputs.experts(draw, dtype, **shape)
    call["s_in"][0] *= 2.0**-70
    judge(device, call, "range.serving")


@rule("range.float32", "experts")
@cases(grid(dtype=[BF16, FP32], recipe="extreme"))
def test_experts_extremes(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge(device, inputs.experts(draw, dtype, **shape), "range.float32")


@rule("edges.nan-row", "experts")
@quantized(grid(dtype=BF16, scheme=FORMATS, tokens=24, padding=7, routing="remote"))
def test_experts_padded(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge(device, inputs.experts(draw, dtype, **shape), "edges.nan-row")


@rule("precision.bound", "experts")
@cases(grid(dtype=BF16, tokens=16, experts=8, hidden=512, width=256))
def test_speed_experts(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge_speed(device, inputs.experts(draw, dtype, **shape))
