"""No vendor's kernel gets an option, or a head size of v, that its adapter was not written for."""

import pytest
import torch

from backends.cuda.kernels import CudaKernels
from backends.hpu.kernels import HpuKernels
from backends.spec import Unsupported
from conformance.device.watched import Watched
from conformance.ops.attention import cache, inputs
from conformance.oracle.draw import Draw
from conformance.oracle.grids import BF16

SOFTMAX = [{"softcap": 50.0}, {"sinks": True}]
OPTIONS = {
    "attention": [*SOFTMAX, {"value": 64}],
    "varlen_attention": [*SOFTMAX, {"value": 64}, {"lse": True}],
    "paged_attention": [*SOFTMAX, {"queries": [2, 1, 5]}, {"cache": torch.int8}],
    "write_kv_cache": [{"cache": torch.int8}],
}
MAKERS = {
    "attention": lambda draw, **options: inputs.dense(draw, BF16, causal=True, **options),
    "varlen_attention": lambda draw, **options: inputs.packed(draw, BF16, causal=True, **options),
    "paged_attention": lambda draw, **options: inputs.paged(draw, BF16, **options),
    "write_kv_cache": lambda draw, **options: cache.sample(draw, BF16, **options),
}


@pytest.mark.parametrize("kernels", [CudaKernels, HpuKernels])
@pytest.mark.parametrize(("op", "options"), [(op, options) for op in OPTIONS for options in OPTIONS[op]], ids=str)
def test_the_adapter_declines(kernels, op, options):
    call, raw, backend = MAKERS[op](Draw(0, ""), **options), kernels(), Watched()
    backend.watch(raw)
    with pytest.raises(Unsupported, match="does not take"):
        getattr(backend, op)(*call.args.values(), **call.kwargs)
