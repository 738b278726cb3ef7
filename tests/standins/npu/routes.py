"""Routes through the adapter, on whichever chip the stand-in shows. test_npu.py runs this file inside it."""

import os

import pytest
import torch

from backends.cpu import CpuBackend
from backends.npu import NpuBackend
from backends.npu.kernels.common import NZ
from tests.adapters import expected
from tests.standins.local import acquired

SOC, TOOLKIT = os.environ["NPU_STAND_IN_SOC"], os.environ["NPU_STAND_IN_TOOLKIT"]
A2, IS_310P = SOC == "Ascend910B3", SOC == "Ascend310P3"
INFER, FUSION, ATB = "npu_fused_infer_attention_score", "npu_fusion_attention", "_npu_paged_attention"
SCATTER = "npu_scatter_pa_kv_cache"
#: Before CANN 8.5 infer takes packed calls only in bfloat16, and scatter takes no padding.
IS_OLD = TOOLKIT.startswith(("8.2", "8.3"))
PACKED, PAGED = (FUSION, ATB) if IS_OLD else (INFER, INFER)
not_310p = pytest.mark.skipif(IS_310P, reason="it has other kernels, and declines most of these forms")
F16, F32 = torch.float16, torch.float32


@pytest.fixture(scope="module")
def npu():
    backend = acquired(NpuBackend, 1)
    torch.manual_seed(0)
    return backend


@pytest.fixture
def check(npu):
    def check(method, tensors, wanted, kernel, **options):
        vars(npu).pop("kernels_run", None)
        options = {name: npu.to_device(x) if torch.is_tensor(x) else x for name, x in options.items()}
        tensors = [npu.to_device(t) for t in tensors]
        got = getattr(npu, method)(*tensors, **options)
        if method == "write_kv_cache":
            _, _, k_cache, v_cache, _ = tensors
            got = torch.stack([k_cache, v_cache])
        torch.testing.assert_close(npu.to_host(got).double(), wanted.double(), atol=1e-2, rtol=1e-2)
        assert kernel in npu.kernels_run or not A2

    return check


@not_310p
@pytest.mark.parametrize(
    ("dtype", "queries", "options", "kernel"),
    [
        (F16, 4, {}, INFER),
        (F16, 4, {"causal": True}, INFER),
        (F16, 1, {"causal": True}, INFER),
        (F16, 4, {"causal": True, "window": 3}, INFER),
        (F16, 1, {"causal": True, "window": 3}, FUSION),
        (F32, 4, {"causal": True, "window": 3}, FUSION),
        (F16, 4, {"causal": True, "mask": (torch.arange(9) % 3 != 1)[None]}, FUSION),
        (F16, 4, {"mask": (torch.arange(36) % 5 != 1).view(4, 1, 9)}, FUSION),
    ],
)
def test_dense(check, dtype, queries, options, kernel):
    q, (k, v) = torch.randn(2, 4, queries, 32).to(dtype), torch.randn(2, 2, 2, 9, 32).to(dtype)
    check("attention", (q, k, v), expected.dense(q, k, v, 0.3, **options), kernel, scale=0.3, **options)


@not_310p
@pytest.mark.parametrize("window", [None, 2])
@pytest.mark.parametrize(("size", "repeats", "kernel"), [(128, 1, PACKED), (80, 1, PACKED), (8, 350, FUSION)])
def test_packed(check, size, repeats, kernel, window):
    lengths = torch.tensor([[0, *[2, 0, 3] * repeats], [0, *[5, 0, 3] * repeats]])
    totals = lengths.cumsum(1).int()
    q, (k, v) = torch.randn(totals[0, -1], 4, size).half(), torch.randn(2, totals[1, -1], 2, size).half()
    wanted = expected.packed(q, k, v, *totals, 0.1, True, window)
    check("varlen_attention", (q, k, v, *totals), wanted, kernel, scale=0.1, causal=True, window=window)


@not_310p
def test_a_sequence_with_too_few_keys_stays_out_of_packed_kernels(check):
    q, (k, v), totals = torch.randn(5, 4, 128).half(), torch.randn(2, 2, 2, 128).half(), torch.tensor([[0, 5], [0, 2]])
    wanted = expected.packed(q, k, v, *totals, 0.1, True, None)
    check("varlen_attention", (q, k, v, *totals.int()), wanted, "gather, one call per length", scale=0.1, causal=True)


@not_310p
@pytest.mark.parametrize(
    ("dtype", "size", "window", "kernel"),
    [
        (F16, 128, None, PAGED),
        (F16, 128, 5, INFER),
        (F16, 80, None, PAGED),
        (F16, 512, None, ATB),
        (F32, 64, None, FUSION),
    ],
)
def test_paged(check, dtype, size, window, kernel):
    q, caches = torch.randn(3, 4, size).to(dtype), torch.randn(2, 6, 16, 2, size).to(dtype)
    table, lengths = torch.randperm(6).int().view(3, 2), torch.tensor([19, 1, 32], dtype=torch.int32)
    wanted = expected.paged(q, *caches, table, lengths, 0.1, window)
    check("paged_attention", (q, *caches, table, lengths), wanted, kernel, scale=0.1, window=window)


@pytest.mark.parametrize(
    ("dtype", "slot", "kernel"),
    [
        (F16, 3, SCATTER),
        (F16, -1, "_npu_reshape_and_cache" if IS_OLD else SCATTER),
        (F32, -1, "index_put_" if IS_OLD else SCATTER),
    ],
)
def test_cache_write(check, dtype, slot, kernel):
    new, caches, slots = torch.randn(2, 3, 2, 8).to(dtype), torch.randn(2, 2, 16, 2, 8).to(dtype), [17, slot, 0]
    wanted = caches.clone()
    CpuBackend().write_kv_cache(*new, *wanted, torch.tensor(slots))
    check("write_kv_cache", (*new, *caches, torch.tensor(slots)), wanted, kernel)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("half", "kernel"), [(16, "npu_mrope"), (10, "index_select, mul, cat")])
def test_rope(check, half, kernel, interleaved):
    angles = torch.randn(9, half)
    tensors = torch.randn(3, 2, 64).half(), torch.tensor([8, 0, 3]), angles.cos().half(), angles.sin().half()
    check("rope", tensors, CpuBackend().rope(*tensors, interleaved=interleaved), kernel, interleaved=interleaved)


@pytest.mark.parametrize("shape", [(40,), (2, 3, 64)])
def test_swiglu_and_norm(check, shape):
    x, weight = torch.randn(shape).half(), torch.randn(shape[-1]).half()
    check("swiglu", [x], CpuBackend().swiglu(x), "npu_swiglu")
    check("rms_norm", (x, weight), CpuBackend().rms_norm(x, weight, eps=0.5), "npu_rms_norm", eps=0.5)


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (1, 24), (5, 24)])
def test_int8_matmul(check, npu, monkeypatch, rows, columns):
    a, b = torch.randint(-9, 9, (5, 32)).char(), torch.randint(-9, 9, (32, 24)).char()
    scales = torch.rand(rows, 1), torch.rand(1, columns)
    wanted = a.float() @ b.float() * scales[0] * scales[1]
    formats, kernel = [], npu.ops.npu_quant_matmul

    def noted(a, b, *args, **options):
        formats.append(npu.ops.get_npu_format(b))
        return kernel(a, b, *args, **options)

    monkeypatch.setattr(npu.ops, "npu_quant_matmul", noted)
    check("scaled_matmul", (a, b, *scales), wanted, "npu_quant_matmul", out_dtype=F16)
    assert formats == [NZ]


def test_the_allocator_has_the_engines_segments(npu):
    held = npu.reserve(1 << 22)
    assert {segment["is_expandable"] for segment in torch.npu.memory_snapshot()} == {True}
    del held
    npu.release_cache()


@not_310p
def test_the_wheels_own_checks_come_first(npu):
    x, positions = npu.to_device(torch.ones(1, 64)), npu.to_device(torch.zeros(1).long())
    with pytest.raises(RuntimeError, match=r"rotary_mode only support half or interleave\s+\[ERROR\]"):
        npu.ops.npu_mrope(positions, x, x, x, 64, rotary_mode="interleaved")


def test_the_card_is_read_back_through_the_visible_list(npu):
    assert [card.id for card in npu.cards()] == ["1", "3"]
    assert npu.held() == "3"
    assert ("bfloat16" in npu.traits().dtypes) != IS_310P


def test_a_fallback_to_the_host_is_a_limit_or_is_noticed(npu, capfd):
    x = npu.to_device(torch.ones(4))
    if os.environ.get("TORCH_NPU_FALLBACK_CPU_DISABLE") == "1":
        with pytest.raises(RuntimeError) as error:
            torch.special.bessel_j0(x)
        assert npu.documented_limit(error.value).startswith("aten::special_bessel_j0.out has no NPU kernel")
    else:
        torch.special.bessel_j0(x)
        assert npu.host_fallbacks(capfd.readouterr().err) == ["aten::special_bessel_j0.out"]
