"""The `xla` adapter's generators, with no torch-xla behind them."""

from types import SimpleNamespace

import pytest
import torch

from backends.xla import XlaBackend, XlaGenerator


def test_a_draw_that_raises_leaves_the_default_stream_as_it_was():
    stream, backend = XlaGenerator(state=1), XlaBackend()
    backend.model = SimpleNamespace(get_rng_state=stream.get_state, set_rng_state=stream.set_state)
    with pytest.raises(RuntimeError, match="from"):
        backend.uniform_(torch.empty(2), 1.0, 0.0, generator=XlaGenerator(state=2))
    assert stream.state == 1
