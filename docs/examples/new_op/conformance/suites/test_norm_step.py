from typing import Any

from conformance.harness.catalogue import cases, rule
from conformance.harness.device import Device
from conformance.ops import running
from conformance.ops.judge import judge
from conformance.oracle.draw import Draw
from conformance.oracle.grids import BF16, FLOATS, grid


@rule("precision.bound", "step")
@cases(grid(dtype=FLOATS, tokens=[1, 33]), smoke=1)
@cases(grid(dtype=BF16, tokens=65537, width=8))
def test_step(device: Device, draw: Draw, **row: Any) -> None:
    judge(device, running.sample(draw, **row))


@rule("range.float32", "step")
@cases(grid(dtype=BF16), reach="hardening")
def test_step_extremes(device: Device, draw: Draw, **row: Any) -> None:
    judge(device, running.sample(draw, size=1e30, **row), "range.float32")
