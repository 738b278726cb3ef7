"""No GPU: the suite's own calls and bounds on each route through the CUDA adapter, over the stand-in's kernels."""

import pytest
import torch
from torch.torch_version import TorchVersion

from backends import Unsupported
from backends.cuda import CudaBackend, CudaCudnnBackend, CudaEfficientBackend, CudaFlashBackend
from benchmarks.direct import Direct
from conformance.ops.attention import features
from conformance.ops.attention import inputs as attention
from conformance.ops.formats import inputs as formats
from conformance.ops.judge import judge
from conformance.ops.matmul import inputs as matmul
from conformance.ops.moe import inputs as moe
from conformance.ops.norm import inputs as norm
from conformance.oracle.draw import Draw
from conformance.oracle.grids import BF16, E4M3, FP16, FP32
from tests.adapters import cuda_stand_in

pytestmark = [cuda_stand_in.NEEDS_SCHEMAS, pytest.mark.usefixtures("gpu")]

FLASH, EFFICIENT, SINKS = "_flash_attention_forward", "_efficient_attention_forward", "sigmoid, mul"
PACKED, PAGED, GATHER = f"{FLASH} (packed)", f"{FLASH} (paged)", "gather, one call per length"
FRONT_END = "scaled_dot_product_attention ({}_attention)".format
BLOCKS, INT4, GROUPED = "scaled_mm (1x128, 128x128)", "_weight_int4pack_mm", "sort, _grouped_mm, sum"
UNFUSED, PLAIN_BLOCKS, PLAIN_INT4 = "float32 matmul and softmax", "float32 matmul, mul", "dequantize, float32 matmul"
COPY, ROW_WISE = "copy to an aligned address", "_scaled_mm (row-wise)"
PLAIN_EXPERTS = "sort, float32 matmul per expert, index_add"
#: The second sequence has no key, and the third fewer keys than queries.
KEYLESS = {"queries": [4, 3, 9], "keys": [6, 0, 5], "causal": True, "lse": True}
CHUNKS = {"queries": [2, 1, 5], "block": 256}


def build(sample, dtype=BF16, **shape):
    return sample(Draw(0, "cuda"), dtype, **shape)


def serve(call, adapter=CudaBackend):
    """Judge a call. Gives the kernels that ran, and the SHOULDs that they broke."""
    device = Direct(adapter)
    device.backend.raw.device = torch.device("cpu")
    device.backend.raw.synchronize = torch.cpu.synchronize
    judge(device, call)
    return set(device.backend.kernels), [shortfall.rule for shortfall in device.observed.shortfalls]


@pytest.mark.parametrize(
    ("sample", "shape", "kernels"),
    [
        (attention.dense, {}, {FRONT_END("flash")}),
        (attention.dense, {"batch": 0}, {"scaled_dot_product_attention (math)"}),
        (attention.dense, {"sinks": True, "queries": 5}, {FLASH, SINKS}),
        (attention.dense, {"sinks": True, "window": 9}, {FLASH, SINKS}),
        (attention.dense, {"sinks": True, "mask": "bqk", "batch": 2, "keys": 37}, {EFFICIENT, SINKS}),
        (attention.dense, {"sinks": True, "dtype": FP32, "queries": 5}, {EFFICIENT, SINKS}),
        (attention.dense, {"sinks": True, "head": 20}, {UNFUSED}),
        (attention.dense, {"sinks": True, "softcap": 1.5}, {UNFUSED}),
        (attention.dense, {"value": 64, "causal": True}, {FRONT_END("efficient")}),
        (attention.dense, {"value": 64, "causal": True, "queries": 5}, {EFFICIENT}),
        (attention.packed, KEYLESS, {PACKED}),
        (attention.packed, KEYLESS | {"sinks": True}, {PACKED, SINKS}),
        (attention.packed, KEYLESS | {"value": 64}, {GATHER, EFFICIENT}),
        (attention.packed, KEYLESS | {"value": 64, "sinks": True, "window": 3}, {GATHER, EFFICIENT, SINKS}),
        (attention.packed, KEYLESS | {"softcap": 1.5, "sinks": True}, {GATHER, UNFUSED}),
        (attention.packed, {"queries": [1, 0, 1], "lse": True}, {PACKED}),
        (attention.paged, CHUNKS | {"window": 40}, {PAGED}),
        (attention.paged, {"block": 256, "stale": "loud", "keys": [300, 0, 1]}, {PAGED}),
        (attention.paged, CHUNKS | {"queries": [1, 0, 1]}, {PAGED}),
        (attention.paged, CHUNKS | {"sinks": True}, {GATHER, FLASH, SINKS}),
        (attention.paged, CHUNKS | {"softcap": 1.5}, {GATHER, UNFUSED}),
        (attention.paged, CHUNKS | {"cache": E4M3}, {GATHER, FLASH, FRONT_END("flash")}),
        (norm.typical, {}, {"rms_norm"}),
        (norm.typical, {"offset": 1.0}, {"mean, rsqrt, mul"}),
        (norm.typical, {"weight": "float32"}, {"mean, rsqrt, mul"}),
        (norm.added, {}, {"add, rms_norm"}),
        (norm.added, {"offset": 1.0}, {"add, mean, rsqrt, mul"}),
        (matmul.scaled, {"dtype": E4M3, "block": 128, "m": 3, "k": 400, "n": 336, "recipe": "positive"}, {BLOCKS}),
        (matmul.scaled, {"dtype": E4M3, "block": 128, "k": 128, "n": 128, "out": FP16, "order": "rows"}, {BLOCKS}),
        (matmul.scaled, {"dtype": E4M3, "out": FP16}, {ROW_WISE}),
        (matmul.scaled, {"dtype": E4M3, "out": FP32}, {"_scaled_mm, mul"}),
        (matmul.scaled, {"dtype": E4M3, "block": 32}, {PLAIN_BLOCKS}),
        (matmul.scaled, {"dtype": torch.int8, "block": 128, "k": 256}, {PLAIN_BLOCKS}),
        (formats.linear, {"m": (2, 5), "recipe": "normal"}, {INT4}),
        (formats.linear, {"scheme": "int4-zeros", "k": 96, "group": 32, "recipe": "owned"}, {INT4}),
        (formats.linear, {"dtype": FP16}, {PLAIN_INT4}),
        (formats.linear, {"n": 100}, {PLAIN_INT4}),
        (formats.linear, {"m": 0}, {PLAIN_INT4}),
        (formats.linear, {"k": 512, "group": 512}, {PLAIN_INT4}),
        (formats.linear, {"scheme": "nvfp4"}, {PLAIN_INT4}),
        (moe.experts, {"gate": "gpt-oss", "bias": "both", "routing": "remote", "padding": 3}, {GROUPED}),
        (moe.experts, {"gate": "relu2", "experts": 16, "routing": "few"}, {GROUPED}),
        (moe.experts, {"gate": "gelu", "weight_input": True, "dtype": FP16}, {GROUPED}),
        (moe.experts, {"routing": "all-remote"}, {GROUPED}),
        (moe.experts, {"width": 20, "gate": "gpt-oss", "bias": "both", "weight_input": True}, {PLAIN_EXPERTS}),
        (moe.experts, {"experts": 1024, "hidden": 8, "width": 8}, {PLAIN_EXPERTS}),
        (moe.experts, {"scheme": "int4-zeros"}, {PLAIN_EXPERTS}),
    ],
    ids=lambda value: getattr(value, "__name__", None),
)
def test_a_call_reaches_its_kernel_and_passes(sample, shape, kernels):
    assert serve(build(sample, **shape)) == (kernels, [])


@pytest.mark.parametrize(
    ("sample", "layout", "kernel"),
    [
        (moe.experts, "transposed", GROUPED),
        (moe.experts, "rows", GROUPED),
        (moe.experts, "unaligned", PLAIN_EXPERTS),
        (moe.experts, "columns", PLAIN_EXPERTS),
        (formats.linear, "transposed", INT4),
        (formats.linear, "unaligned", INT4),
    ],
)
def test_views(sample, layout, kernel):
    assert serve(build(sample).viewing("all", layout)) == ({kernel}, [])


@pytest.mark.parametrize("layout", ["unaligned", "unaligned-rows"])
@pytest.mark.parametrize(
    ("sample", "shape", "argument", "kernels"),
    [
        (attention.dense, {}, "k", {COPY, FRONT_END("flash")}),
        (attention.dense, {"dtype": FP32, "sinks": True}, "all", {COPY, EFFICIENT, SINKS}),
        (attention.packed, {}, "all", {COPY, PACKED}),
        (attention.paged, {"block": 256}, "q", {COPY, PAGED}),
        (attention.paged, {"block": 256}, "v_cache", {GATHER, FRONT_END("flash")}),
        (matmul.scaled, {"dtype": E4M3}, "all", {ROW_WISE}),
        (matmul.scaled, {"dtype": E4M3, "scales": "tensor"}, "all", {"_scaled_mm"}),
        (matmul.scaled, {"dtype": E4M3, "block": 128, "k": 128, "n": 128}, "a", {BLOCKS}),
    ],
)
def test_no_kernel_gets_an_address_that_it_faults_on(sample, shape, argument, kernels, layout):
    assert serve(build(sample, **shape).viewing(argument, layout)) == (kernels, [])


@pytest.mark.parametrize("layout", ["offset", "rows", "steps", "permuted", "lone-axes"])
def test_the_paged_kernel_gets_an_aligned_view_as_it_lies(layout):
    call = build(attention.paged, block=256, heads=(4, 1))
    assert serve(call.viewing("k_cache", layout).viewing("q", layout)) == ({PAGED}, [])


@pytest.mark.parametrize(("shape", "kernel"), [({}, FRONT_END("efficient")), ({"causal": True}, EFFICIENT)])
def test_the_efficient_kernel_gets_a_stride_for_a_lone_query(shape, kernel):
    assert serve(build(attention.dense, FP32, queries=1, **shape).viewing("all", "lone-axes")) == ({kernel}, [])


@pytest.mark.parametrize("shape", [{"queries": 1, "causal": True}, {"queries": 3}, {"queries": 3, "causal": True}])
def test_cudnn_serves_a_lone_key(shape):
    assert serve(build(attention.dense, keys=1, **shape), CudaCudnnBackend) == ({FRONT_END("cudnn")}, [])


def test_padded_tokens_beside_chunks_stay_off_the_paged_kernel():
    kernels, _ = serve(features.padded(build(attention.paged, **CHUNKS), 4, width=8))
    assert GATHER in kernels
    assert PAGED not in kernels


def test_int4_zeros_lose_precision_in_the_kernels_16_bit_offset():
    call = build(formats.linear, scheme="int4-zeros", recipe="normal", m=64)
    kernels, shortfalls = serve(call)
    assert (kernels, set(shortfalls)) == ({INT4}, {call.expected().should})


BLOCK_CALL = matmul.scaled, {"dtype": E4M3, "block": 128, "k": 256}


@pytest.mark.parametrize(
    ("release", "toolkit", "capability", "sample", "shape", "kernels"),
    [
        ("2.9.1", "12.9", (9, 0), *BLOCK_CALL, {PLAIN_BLOCKS}),
        ("2.10.0", "12.8", (9, 0), *BLOCK_CALL, {PLAIN_BLOCKS}),
        ("2.10.0", "13.0", (10, 0), *BLOCK_CALL, {PLAIN_BLOCKS}),
        ("2.10.0", "12.8", (9, 0), matmul.scaled, {"dtype": E4M3, "out": FP16}, {"_scaled_mm, mul"}),
        ("2.11.0", "13.0", (8, 9), matmul.scaled, {"dtype": E4M3}, {ROW_WISE}),
        ("2.4.1", "12.4", (9, 0), formats.linear, {}, {PLAIN_INT4}),
        ("2.7.1", "11.8", (9, 0), formats.linear, {}, {PLAIN_INT4}),
        ("2.10.0", "12.8", (7, 5), formats.linear, {}, {PLAIN_INT4}),
        ("2.9.1", "12.8", (9, 0), moe.experts, {}, {PLAIN_EXPERTS}),
        ("2.8.0", "12.8", (9, 0), norm.added, {}, {"add, mean, rsqrt, mul"}),
        ("2.6.0", "12.4", (9, 0), attention.packed, KEYLESS, {GATHER, FLASH}),
    ],
)
def test_another_stack_takes_the_form_that_it_has(release, toolkit, capability, sample, shape, kernels):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "__version__", TorchVersion(release))
        patch.setattr(torch.version, "cuda", toolkit)
        patch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        assert serve(build(sample, **shape)) == (kernels, [])


@pytest.mark.parametrize(
    ("adapter", "sample", "shape", "reason"),
    [
        (CudaFlashBackend, attention.packed, {"softcap": 1.5}, "no soft cap"),
        (CudaEfficientBackend, attention.paged, {"softcap": 1.5}, "no soft cap"),
        (CudaFlashBackend, attention.dense, {"sinks": True, "mask": "bqk"}, "log-sum-exp"),
        (CudaCudnnBackend, attention.packed, {"lse": True}, "log-sum-exp"),
        (CudaCudnnBackend, attention.dense, {"batch": 0}, "empty batch"),
        (CudaFlashBackend, attention.dense, {"value": 64}, r"^No\.$"),
    ],
)
def test_a_forced_kernel_declines_what_it_lacks(adapter, sample, shape, reason):
    with pytest.raises(Unsupported, match=reason):
        serve(build(sample, **shape), adapter)


def test_block_scales_meet_torchs_own_checks(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch, "_scaled_mm_v2", torch.ops.aten._scaled_mm_v2)
        call = build(matmul.scaled, E4M3, block=128, m=5, k=400, n=336)
        backend = CudaBackend()
        out = backend.scaled_matmul(*(t.to("meta") for t in call.args.values()), **call.kwargs)
    assert (out.shape, list(backend.kernels_run)) == ((5, 336), [BLOCKS])
