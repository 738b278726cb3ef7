"""`quantize`: activations to int8 or fp8, with a scale for each token or for each group of channels."""

from dataclasses import replace
from typing import Any

import torch

import markers
from conformance.harness.catalogue import cases, rule
from conformance.harness.device import Device
from conformance.ops.judge import judge
from conformance.ops.matmul import inputs, quantizing
from conformance.oracle.compare import check_close
from conformance.oracle.draw import Draw
from conformance.oracle.grids import BF16, E4M3, E5M2, FLOATS, FNUZ, NARROW, grid, pairwise
from conformance.oracle.sizes import HIDDEN, INTERMEDIATE
from conformance.oracle.tensors import dense

COMMON = [E4M3, torch.int8]
GROUPS = [None, 128]
EITHER = [False, True]
COMBINED = pairwise(
    dtype=FLOATS,
    to=COMMON,
    group=[None, 32, 64, 128],
    power_of_two=EITHER,
    recipe=["spikes", "shifted", "wide", "tiny"],
    tokens=[1, 35],
)


@rule("precision.bound", "quantize")
@cases(grid(dtype=BF16, to=COMMON, group=GROUPS, power_of_two=EITHER, recipe=["wide", "spikes", "tiny"]), smoke=1)
@cases(COMBINED)
@cases(grid(dtype=BF16, to=COMMON, recipe="spikes", width=[1, 13, 96, 855, 1025, 2880]))
@cases(grid(dtype=BF16, to=COMMON, recipe=["spikes", "normal"], tokens=3, width=INTERMEDIATE))
@cases(grid(dtype=BF16, to=COMMON, group=128, recipe="spikes", tokens=3, width=[128, 1408, INTERMEDIATE]))
@cases(grid(dtype=BF16, to=COMMON, tokens=65537, width=8))
@cases(grid(dtype=BF16, to=E4M3, group=32, tokens=65537, width=32))
@cases(grid(dtype=BF16, to=COMMON, group=[256, 512], recipe="spikes", width=1024))
@cases(grid(dtype=BF16, to=COMMON, group=GROUPS, power_of_two=True, recipe="dead"))
@cases(grid(dtype=BF16, to=COMMON, tokens=257, width=5120))
@cases(grid(dtype=BF16, to=E4M3, group=32, power_of_two=True, tokens=129, width=2112))
@cases(grid(dtype=BF16, to=E4M3, group=128, tokens=1025, width=1024))
@cases(grid(dtype=BF16, to=E5M2, group=GROUPS, recipe="wide"))
@cases(grid(dtype=BF16, to=FNUZ, group=GROUPS, power_of_two=EITHER, recipe=["wide", "tiny"]))
@cases(
    grid(dtype=BF16, to=E4M3, group=128, tokens=131073, width=HIDDEN), markers.memory(40 * markers.GiB), depth="full"
)
def test_quantize(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge(device, inputs.quantization(draw, dtype, **shape))


@rule("precision.bound", "quantize")
@cases(grid(dtype=BF16, to=E4M3, group=GROUPS, power_of_two=EITHER), markers.capability("e4m3-448"))
def test_quantize_to_448(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    """The other cases also accept the scales of a card whose e4m3 ends at 240."""
    call = inputs.quantization(draw, dtype, **shape)
    got = {name: dense(result) for name, result in judge(device, call).items()}
    expected = quantizing.as_expected(quantizing.scales_for(call, got, 448.0))
    check_close(device.observed, got["scales"], expected, "precision.bound", "in scales, for codes up to 448, ")


@rule("precision.bound", "quantize")
@cases(grid(dtype=NARROW, to=torch.int8, group=GROUPS))
def test_quantize_exact_scale(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    """Rounding the reciprocal of 127 leaves these scales within one roundoff, so the MUST needs no second one."""
    call = inputs.quantization(draw, dtype, recipe="exact-scale", **shape)
    got = {name: dense(result) for name, result in judge(device, call).items()}
    scales = replace(quantizing.scales_for(call, got, 127.0), coarse=lambda: torch.zeros(()))
    check_close(device.observed, got["scales"], quantizing.as_expected(scales), "precision.bound", "in scales, ")


@rule("range.serving", "quantize")
@cases(grid(dtype=NARROW, to=COMMON, group=GROUPS))
@cases(grid(dtype=NARROW, to=E4M3, group=128, power_of_two=True))
def test_quantize_range(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge(device, inputs.quantization(draw, dtype, recipe="large", **shape), "range.serving")


@rule("range.float32", "quantize")
@cases(grid(dtype=BF16, to=COMMON, power_of_two=EITHER), reach="hardening")
def test_quantize_extremes(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge(device, inputs.quantization(draw, dtype, recipe="extreme", **shape), "range.float32")
