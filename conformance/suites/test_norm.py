"""RMSNorm over the last axis, with eps inside the root: alone, after a sum, and with a gate."""

from typing import Any

import torch

import markers
from conformance.harness.catalogue import cases, rule
from conformance.harness.device import Device
from conformance.ops.judge import judge, judge_speed
from conformance.ops.norm import inputs
from conformance.oracle.draw import Draw
from conformance.oracle.grids import BF16, FLOATS, FP16, FP32, NARROW, edges, grid, pairwise
from conformance.oracle.sizes import HIDDEN, TOKENS

MODEL_WIDTHS = [12, 13, 96, 576, 896, 3420, 3584, 5120, 7168, 12288]
#: Heads and latents, then Gemma 3, Nemotron, gpt-oss and Gemma 4.
NEWER_WIDTHS = [128, 256, 512, 1536, 1152, 2688, 2880, 5376]
WEIGHTS = ["same", "float32"]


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
@cases(grid(dtype=NARROW, weight="float32", recipe="spikes", width=[13, 128, 2880]))
@cases(grid(dtype=FLOATS, offset=1.0, recipe=["normal", "near-eps"]))
@cases(grid(dtype=NARROW, offset=[1.0, -0.5], weight=WEIGHTS))
@cases(grid(dtype=BF16, offset=1.0, recipe="spikes", width=[13, *NEWER_WIDTHS, HIDDEN]))
@cases(grid(dtype=BF16, offset=1.0, weight="float32", tokens=65537, width=8))
@cases(grid(dtype=BF16, offset=1.0, tokens=(513, 8), width=256))
@cases(grid(dtype=BF16, offset=1.0, tokens=257, width=5376))
@cases(grid(dtype=BF16, weight="float32", tokens=[1, 129], width=8192))
@cases(grid(dtype=BF16, recipe="spikes", width=NEWER_WIDTHS))
@cases(grid(dtype=BF16, tokens=TOKENS + 1, width=HIDDEN), markers.memory(40 * markers.GiB), depth="full")
def test_values(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge(device, inputs.typical(draw, dtype, **shape))


@rule("range.serving", "rms_norm")
@cases(grid(dtype=[FP16, BF16, FP32], width=[128, 8192]), smoke=1)
@cases(grid(dtype=NARROW, width=128, offset=[0.0, 1.0], weight="float32"))
@cases(grid(dtype=NARROW, width=128, offset=1.0))
def test_range(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge(device, inputs.typical(draw, dtype, "large", 6, **shape), "range.serving")


@rule("range.float32", "rms_norm")
@cases(grid(dtype=FLOATS), reach="hardening")
def test_extremes(device: Device, draw: Draw, dtype: torch.dtype) -> None:
    judge(device, inputs.typical(draw, dtype, "extreme"), "range.float32")


@rule("precision.bound", "rms_norm")
@cases(grid(dtype=BF16, tokens=[32, 512], width=4096))
def test_speed(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge_speed(device, inputs.typical(draw, dtype, **shape))


@rule("layout.aligned", "rms_norm")
@cases(grid(dtype=BF16, layout=["offset", "rows"], argument="all"))
def test_float32_weight_view(device: Device, draw: Draw, dtype: torch.dtype, argument: str, layout: str) -> None:
    judge(device, inputs.typical(draw, dtype, weight="float32").viewing(argument, layout), "layout.aligned")


@rule("precision.bound", "add_rms_norm")
@cases(grid(dtype=FLOATS, recipe=["normal", "shifted", "dominant", "cancelling"]), smoke=1)
@cases(grid(dtype=NARROW, offset=[0.0, 1.0], weight=WEIGHTS, recipe=["spikes", "near-eps"], eps=1e-6))
@cases(grid(dtype=BF16, recipe="near-eps", offset=-0.5, eps=1e-2))
@cases(grid(dtype=BF16, recipe="spikes", width=[1, 13, 65, 896, 1025, 2880, 3420, 4097, 7168, 8200, HIDDEN]))
@cases(grid(dtype=[FP16, FP32], recipe="spikes", width=[13, 2880]))
@cases(grid(dtype=BF16, recipe=["constant", "shifted"], offset=1.0, tokens=[1, (2, 2)], width=HIDDEN))
@cases(grid(dtype=BF16, tokens=65537, width=8))
@cases(grid(dtype=BF16, tokens=257, width=7168))
@cases(grid(dtype=BF16, offset=1.0, weight="float32", tokens=1025, width=1152))
@cases(grid(dtype=BF16, tokens=TOKENS + 1, width=HIDDEN), markers.memory(56 * markers.GiB), depth="full")
def test_add(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge(device, inputs.added(draw, dtype, **shape))


@rule("range.serving", "add_rms_norm")
@cases(grid(dtype=FLOATS, width=[128, 8192]))
@cases(grid(dtype=NARROW, width=128, offset=1.0))
def test_add_range(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge(device, inputs.added(draw, dtype, "large", tokens=6, **shape), "range.serving")


@rule("range.float32", "add_rms_norm")
@cases(grid(dtype=FLOATS), reach="hardening")
def test_add_extremes(device: Device, draw: Draw, dtype: torch.dtype) -> None:
    judge(device, inputs.added(draw, dtype, "extreme"), "range.float32")


ORDERS = [False, True]
GATED = pairwise(
    dtype=FLOATS, gate_first=ORDERS, group=[None, 40, 160], weight=WEIGHTS, recipe=["normal", "spikes", "shifted"]
)
#: Mamba-2's widths and groups in Nemotron-H, whole and as one rank's share, and Granite's one group.
MAMBA = [{"width": 4096, "group": 512}, {"width": 1920, "group": 960}, {"width": 1024, "group": 1024}]
MAMBA += [{"width": HIDDEN, "group": 2048}, {"width": 8192}]


@rule("precision.bound", "gated_rms_norm")
@cases(grid(dtype=BF16, gate_first=ORDERS, group=[None, 64], recipe=["normal", "shifted", "near-eps"]), smoke=1)
@cases(GATED)
@cases(grid(dtype=BF16, gate_first=ORDERS, group=[None, 64], weight="float32", recipe="near-eps", eps=1e-6))
@cases(grid(dtype=BF16, gate_first=ORDERS, recipe="spikes", width=[1, 13, 96, 128, 1025]))
@cases(grid(dtype=BF16, gate_first=ORDERS, recipe=["spikes", "constant"], tokens=3, width=HIDDEN))
@cases(grid(dtype=BF16, gate_first=ORDERS, tokens=[1, (5, 4)], width=24, group=[None, 3]))
@cases({"dtype": BF16, "gate_first": True, "recipe": "spikes", "tokens": 9} | sizes for sizes in MAMBA)
@cases(grid(dtype=BF16, tokens=65537, width=8))
@cases(grid(dtype=BF16, gate_first=True, tokens=1025, width=512, group=8))
@cases(grid(dtype=BF16, tokens=(257, 32), width=128))
@cases(grid(dtype=BF16, gate_first=True, tokens=257, width=5120, group=640))
def test_gated(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge(device, inputs.gated(draw, dtype, **shape))


@rule("range.serving", "gated_rms_norm")
@cases(grid(dtype=FLOATS, gate_first=ORDERS, group=[None, 128]))
def test_gated_range(device: Device, draw: Draw, dtype: torch.dtype, **options: Any) -> None:
    judge(device, inputs.gated(draw, dtype, "large", 6, 512, **options), "range.serving")


@rule("range.float32", "gated_rms_norm")
@cases(grid(dtype=NARROW, gate_first=ORDERS), reach="hardening")
def test_gated_extremes(device: Device, draw: Draw, dtype: torch.dtype, gate_first: bool) -> None:
    judge(device, inputs.gated(draw, dtype, "extreme", gate_first=gate_first), "range.float32")
