"""Ops over rows, whose offsets pass 2^31 elements in a long batch. Here a few rows lie that far apart."""

from typing import Any

import torch

import markers
from conformance.device import far_apart
from conformance.harness.catalogue import cases, rule
from conformance.harness.device import Device
from conformance.ops.declaration import declared
from conformance.ops.judge import judge
from conformance.oracle.draw import Draw
from conformance.oracle.grids import BF16, grid

OPS = ["swiglu", "geglu", "relu2", "rms_norm", "add_rms_norm", "gated_rms_norm", "rope"]
ROOM = markers.reserves(far_apart.ROWS * far_apart.STRIDE * BF16.itemsize)


@rule("layout.aligned")
@cases(grid(dtype=BF16, op=OPS), ROOM, reach="hardening")
@cases(grid(dtype=BF16, to=torch.int8, op="quantize"), ROOM, reach="hardening")
def test_far_apart(device: Device, draw: Draw, op: str, **row: Any) -> None:
    call = declared()[op].sample(draw, tokens=far_apart.ROWS, **row)
    judge(device, call, "layout.aligned", far_apart.exercise)
