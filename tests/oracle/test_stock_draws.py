"""torch's own fills with torch's own generator, which no specimen can replace."""

import pytest
import torch

from backends.cpu import CpuBackend
from benchmarks.direct import Direct
from conformance.ops.generator.programs import stock_draws
from conformance.oracle.rules import Violation


@pytest.mark.parametrize("fill", ["uniform_", "exponential_"])
def test_a_stock_fill_that_writes_nothing_does_not_pass_for_a_replay(monkeypatch, fill):
    device = Direct(CpuBackend)
    first, again = device.run(stock_draws, [1, 1], torch.float32)
    assert torch.equal(first, again)

    monkeypatch.setattr(torch.Tensor, fill, lambda t, *args, generator: t)
    with pytest.raises(Violation, match=f"torch's {fill} left some elements unwritten") as caught:
        device.run(stock_draws, [1, 1], torch.float32)
    assert caught.value.rule == "random.stock"
