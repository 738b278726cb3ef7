"""Each route of the adapter gives the right values on the stand-in, and names the kernel that ran."""

from unittest import mock

import pytest
import torch
from torch.torch_version import TorchVersion

from backends import Unsupported
from backends.cpu import CpuBackend
from backends.rocm.kernels import attention
from tests.adapters import expected
from tests.standins.rocm import kernels
from tests.standins.rocm.card import Amd, chip

pytestmark = pytest.mark.usefixtures("amd")
FLASH, EFFICIENT = "_flash_attention_forward", "_efficient_attention_forward"
PACKED = f"{FLASH} (packed)"
MASK = (torch.arange(9) % 3 != 1)[None]
WINDOW = {"causal": True, "window": 3}
FNUZ, E4M3, BF16 = torch.float8_e4m3fnuz, torch.float8_e4m3fn, torch.bfloat16


def front_end(kernel):
    return f"scaled_dot_product_attention ({kernel})"


def release(version):
    return mock.patch.object(torch, "__version__", TorchVersion(version))


def close(got, wanted):
    torch.testing.assert_close(got, wanted, atol=2e-3, rtol=2e-3, check_dtype=False)


def dense_route(queries, options, head=16, dtype=torch.float16):
    q, (k, v) = torch.randn(2, 4, queries, head).to(dtype), torch.randn(2, 2, 2, 9, head).to(dtype)
    backend = Amd()
    close(backend.attention(q, k, v, scale=0.1, **options), expected.dense(q, k, v, 0.1, **options))
    (kernel,) = backend.kernels_run
    return kernel


@pytest.mark.parametrize(
    ("queries", "options", "kernel"),
    [
        (9, {"causal": True}, front_end("flash_attention")),
        (9, WINDOW, FLASH),
        (4, {"causal": True}, EFFICIENT),
        (12, {"causal": True}, EFFICIENT),
        (4, WINDOW, EFFICIENT),
        (1, WINDOW, EFFICIENT),
        (4, {"mask": MASK, "causal": True}, EFFICIENT),
    ],
)
def test_dense_attention(queries, options, kernel):
    assert dense_route(queries, options) == kernel


@pytest.mark.parametrize("options", [{"causal": True}, WINDOW])
def test_other_conventions_get_only_a_mask_through_the_front_end(options):
    with release("2.7.1"):
        assert dense_route(4, options) == front_end("efficient_attention")
    with mock.patch.object(attention, "prefers_ck", return_value=True):
        assert dense_route(4, options) == front_end("efficient_attention")


@pytest.mark.parametrize(
    ("target", "head", "kernel"), [("gfx942", 512, FLASH), ("gfx1100", 512, "math"), ("gfx1030", 16, "math")]
)
def test_the_cards_limits_come_from_torchs_chooser(target, head, kernel):
    with chip(target):
        assert kernel in dense_route(9, WINDOW, head)


def test_an_unaligned_view_is_copied_before_the_kernel_sees_it():
    q = torch.randn(1, 2, 9, 17).half()[..., 1:]
    with pytest.raises(AssertionError, match="unaligned"):
        kernels.front_end(q, q, q, scale=0.3)
    close(Amd().attention(q, q, q, scale=0.3), expected.dense(q, q, q, 0.3))


def test_a_batch_beyond_the_grid_takes_several_calls(monkeypatch):
    for module in (attention, kernels):
        monkeypatch.setattr(module, "MOST_SEQUENCES", 2)
    q, mask = torch.randn(5, 2, 3, 16).half(), torch.rand(5, 1, 3, 3) < 0.6
    got, wanted = (backend.attend(q, q, q, 0.3, False, None, mask, lse=True) for backend in (Amd(), CpuBackend()))
    close(got, wanted)


@pytest.mark.parametrize("version", ["2.8.0", "2.10.0", "2.13.0"])
@pytest.mark.parametrize(
    ("key_totals", "options", "is_packed"),
    [
        ([0, 2, 2, 7], WINDOW, True),
        ([0, 8, 8, 13], {}, True),
        ([0, 8, 8, 13], {"causal": True}, False),
        ([0, 0, 8, 13], {}, False),
        ([0, 1, 1, 3], WINDOW, False),
    ],
)
@pytest.mark.parametrize("sinks", [None, torch.tensor([0.5, -1.0, 2.0, 0.0])])
def test_packed_attention_and_its_log_sum_exp(version, key_totals, options, is_packed, sinks):
    q, (k, v) = torch.randn(7, 4, 16).half(), torch.randn(2, key_totals[-1], 2, 16).half()
    call = q, k, v, *torch.tensor([[0, 2, 2, 7], key_totals], dtype=torch.int32)
    options, backend = options | {"scale": 0.3, "sinks": sinks, "lse": True}, Amd()
    with release(version):
        got = backend.varlen_attention(*call, **options)
    close(got, CpuBackend().varlen_attention(*call, **options))
    assert (PACKED in backend.kernels_run) == (is_packed and version == "2.13.0")


def product(dtype, scales=((5, 1), (1, 48)), out_dtype=BF16):
    a, b = (torch.randint(-4, 5, shape).to(dtype) for shape in ((5, 32), (32, 48)))
    (scale_a, scale_b), backend = map(torch.rand, scales), Amd()
    got = backend.scaled_matmul(a, b, scale_a, scale_b, out_dtype=out_dtype)
    torch.testing.assert_close(got, (a.float() @ b.float() * scale_a * scale_b).to(out_dtype))
    (kernel,) = backend.kernels_run
    return kernel


@pytest.mark.parametrize(("target", "dtype"), [("gfx942", FNUZ), ("gfx950", E4M3), ("gfx1201", E4M3)])
def test_fp8_matmul_takes_the_form_that_vllm_picks(target, dtype):
    with chip(target):
        assert product(dtype) == "_scaled_mm (row-wise)"
        assert product(dtype, [(1, 1), (1, 1)]) == "_scaled_mm"
        assert product(dtype, [(5, 1), (1, 1)]) == product(dtype, out_dtype=torch.float16) == "_scaled_mm, mul"
        with release("2.6.0"):
            assert product(dtype) == "_scaled_mm, mul"


@pytest.mark.parametrize(
    ("target", "dtype"), [("gfx942", E4M3), ("gfx950", FNUZ), ("gfx90a", FNUZ), ("gfx1030", torch.int8)]
)
def test_a_product_that_the_card_lacks_is_declined(target, dtype):
    with chip(target), pytest.raises(Unsupported, match=f"does not multiply .* on {target}"):
        product(dtype)


def test_int8_matmul_serves_a_decode_batch():
    assert product(torch.int8) == "_int_mm, mul"


@pytest.mark.parametrize(
    ("target", "width", "fused"), [("gfx90a", 32, True), ("gfx90a", 24, False), ("gfx1100", 32, False)]
)
def test_int4_needs_an_instinct_and_whole_tiles(target, width, fused):
    x = torch.randint(-2, 3, (3 * 64 + 2,)).to(BF16)[2:].view(3, 64)
    call = x, torch.randint(16, (width, 64), dtype=torch.uint8), torch.full((width, 2), 0.5, dtype=BF16)
    with chip(target):
        backend = Amd()
        got = backend.dequant_linear(*call, format="int4")
    assert torch.equal(got, CpuBackend().dequant_linear(*call, format="int4"))
    assert ("_weight_int4pack_mm" in backend.kernels_run) == fused


def test_a_graph_keeps_out_the_grouped_product_which_reads_on_the_host():
    x, w_in, w_out = (torch.randn(shape).to(BF16) / 4 for shape in ((3, 16), (2, 32, 16), (2, 16, 16)))
    call, backend = (x, w_in, w_out, torch.ones(3, 1), torch.tensor([[0], [1], [0]], dtype=torch.int32)), Amd()
    replay = backend.capture(lambda: backend.experts(*call))
    assert "sort, _grouped_mm, sum" not in backend.kernels_run
    call[-1].copy_(1 - call[-1])
    torch.testing.assert_close(replay(), backend.experts(*call), atol=0.01, rtol=0.02)
    assert "sort, _grouped_mm, sum" in backend.kernels_run


def test_only_a_missing_kernel_or_compiler_is_a_limit():
    assert "needs Triton" in Amd().documented_limit(RuntimeError("Cannot find a working triton installation."))
    assert Amd().documented_limit(RuntimeError("HIP error: invalid device function")) is None
