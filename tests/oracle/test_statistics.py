"""Each statistical test is silent on a good stream, and speaks on one that is slightly off."""

import numpy as np
import pytest
import torch

from conformance.oracle import statistics

COUNT = 1 << 18
EDGES = np.arange(1, 64) / 64


def stream(seed):
    return torch.from_numpy(np.random.default_rng(seed).random(COUNT, np.float32))


def findings(u):
    return {
        "interval": statistics.odd_interval(EDGES, np.searchsorted(np.sort(u), EDGES), COUNT, EDGES, EDGES),
        "class": statistics.odd_class(np.bincount((u * 16).long(), minlength=16), np.full(16, 1 / 16)),
        "correlation": statistics.correlation(u),
        "tuples": statistics.dependence(*u[: COUNT // 3 * 3].view(-1, 3).T, cells=8),
        "echoes": statistics.echoes(u.view(torch.int32).numpy()),
        "run": statistics.repeated_run(u.view(torch.int32).numpy(), 16),
    }


@pytest.mark.parametrize("seed", range(10))
def test_silent_on_a_good_stream(seed):
    assert not any(findings(stream(seed)).values())
    assert statistics.correlation(stream(seed), stream(seed + 1)) is None


SPOILERS = {
    "interval": lambda u: u.pow_(1.04),
    "class": lambda u: u[::50].div_(16),
    "correlation": lambda u: u[777::25].copy_(1 - u[:-777:25]),
    "tuples": lambda u: u[2::3].copy_((u[0:-2:3] + u[1:-1:3]) % 1),
    "echoes": lambda u: u[65::5000].copy_(u[1:-64:5000]),
    "run": lambda u: u[-16:].copy_(u[100:116]),
}


@pytest.mark.parametrize("name", SPOILERS)
def test_speaks_on_a_spoiled_one(name):
    u = stream(0)
    SPOILERS[name](u)
    assert findings(u)[name]
