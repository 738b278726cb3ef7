"""The suite's own cases, in the test's process and in any mode."""

from functools import cache

import pytest

from benchmarks.direct import Direct
from conformance.harness.catalogue import catalogue
from conformance.harness.options import Options
from conformance.oracle.draw import Draw

#: The core calls of a decode step. Their routes do not depend on the size, so the product is a small one.
CORE = [
    "swiglu/core_swiglu/dtype=bfloat16,tokens=1",
    "norm/core_norm/dtype=bfloat16,tokens=1",
    "rope/core_rope/dtype=bfloat16,heads=8",
    "matmul/steps/dtype=bfloat16,op=linear",
    "attention/core_decode/dtype=bfloat16,block=128",
    "attention/core_cache_write/dtype=bfloat16,block=128",
]
PAGED_STEPS = "attention/steps/dtype=bfloat16,op=paged_attention"
DECODER = "model/decoder/dtype=bfloat16"


@cache
def every_case():
    return catalogue(Options())


def smoke_steps():
    """One case of several decode steps for each op."""
    return [spec.id for spec in every_case() if "steps/" in spec.id and spec.depth == "smoke"]


def acquired(adapter, index=0):
    """An instance of this class of adapter that holds a card."""
    backend = adapter()
    backend.load()
    backend.acquire(index)
    return backend


def in_mode(adapter, mode):
    device = Direct(adapter)
    device.backend.mode = mode
    return device


def run(adapter, pattern, mode="eager"):
    """Judge the first case that matches, and give the device that it ran on."""
    options, device = Options(case=[pattern]), in_mode(adapter, mode)
    spec = next(spec for spec in every_case() if spec.is_selected(options))
    assert spec.runs_in(mode)
    if spec.dtype and spec.dtype not in device.backend.raw.traits().dtypes:
        pytest.skip(f"this chip has no {spec.dtype}")
    spec.test(device=device, draw=Draw(0, spec.id), **spec.arguments)
    return device
