"""A stand-in for `hpu_backend`. It traces down to torch's ops, and runs those as they are.

torch cannot trace the stand-in's tensors, so here the bridge's ops take the CPU's.
"""

from functools import cache
from unittest.mock import patch

import torch
from habana_frameworks.torch._stand_in import card, kernels, support
from torch._dynamo.backends.common import aot_autograd

from backends.hpu import HpuBackend
from tests.standins.local import acquired

#: The results of the bridge's ops, as the compiler is told of them.
RESULTS = {
    "sdpa": lambda q, k, v, *_: q.new_empty(*q.shape[:3], v.shape[3]),
    "rms_norm": lambda x, gamma, _: (x.new_empty(x.shape, dtype=torch.result_type(x, gamma)), x.new_empty(0)),
    "rotary_pos_embedding": lambda x, *_: x.new_empty(x.shape),
    "cast_to_fp8_v2": lambda x, *rest: (x.new_empty(x.shape, dtype=rest[3]), x.new_empty(0)),
    "cast_from_fp8": lambda x, _, dtype: x.new_empty(x.shape, dtype=dtype),
    "fp8_gemm_v2": lambda a, _, b, flip, d, dtype, *rest: a.new_empty(a.shape[0], b.shape[1 - flip], dtype=dtype),
    "convert_from_uint4": lambda codes, scale, *_: scale.new_empty(codes.shape[0], 8 * codes.shape[1]),
    "block_softmax_adjustment": lambda maxes, sums, groups, batch, shape: maxes.new_empty(shape),
    "mixture_of_experts": lambda x, ids, weights, *_, **__: weights.new_empty(x.shape),
}


def check_nodes(graph):
    for node in graph.nodes:
        if isinstance(node.target, torch._ops.OpOverload):
            args = torch.fx.node.map_arg(node.args, lambda argument: argument.meta.get("val"))
            is_compiled = support.is_compiled(node.target.overloadpacket.__name__, args)
            assert is_compiled, f"Node: {node} requires fallback: True"
            is_leaf_view = node.target.is_view and any(user.op == "output" for user in node.users)
            assert not is_leaf_view, f"Eager fallback in nodes: {[node]}"


def hpu_backend(module, examples, options):
    def lower(module, examples):
        if not options.get("use_eager_fallback", True):
            check_nodes(module.graph)
        return patch.object(card.state, "compiling", True)(lambda *args: module(*args))

    trace = aot_autograd(fw_compiler=lower, inference_compiler=lower, keep_inference_input_mutations=True)
    return trace(module, examples)


@cache
def install():
    torch._dynamo.register_backend(hpu_backend)
    for op, kernel in kernels.KERNELS.items():
        if op.namespace == "hpu":
            kernels.library.impl(op, kernel, "CPU")
            kernels.library.impl(op, RESULTS[op.overloadpacket.__name__], "Meta")


def traced_on_host():
    backend = acquired(HpuBackend)
    backend.device = torch.device("cpu")
    install()
    return backend
