"""Graphs and compiled code. test_suites.py runs this file inside the stand-in, in lazy mode."""

import pytest
import torch
from habana_frameworks.torch._stand_in import card

from backends import Unsupported
from backends.hpu import HpuBackend
from backends.hpu.kernels.decode import BY_BLOCK
from conformance.oracle.rules import Violation
from tests.standins import local
from tests.standins.hpu.compiled import traced_on_host

INT8 = "matmul/steps/dtype=int8,out=bfloat16,op=scaled_matmul"
ROUTES = {
    "attention/steps/dtype=bfloat16,sinks=true,op=paged_attention": BY_BLOCK,
    "attention/steps/dtype=bfloat16,cache=float8_e4m3fn,op=paged_attention": "cast_from_fp8",
    "attention/steps/dtype=bfloat16,cache=float8_e4m3fn,op=write_kv_cache": "cast_to_fp8_v2",
    "latent/steps/dtype=bfloat16,packed=true,op=latent_attention": BY_BLOCK,
    local.DECODER: BY_BLOCK,
}


class ReadsLengths(HpuBackend):
    def paged_attention(self, q, k_cache, v_cache, block_table, seq_lens, **options):
        return super().paged_attention(q, k_cache, v_cache, block_table, seq_lens.cpu().to(q.device), **options)


def acquired(adapter=HpuBackend):
    return local.acquired(adapter)


@pytest.fixture
def eager_mode(monkeypatch):
    monkeypatch.setattr(card, "LAZY", False)


@pytest.mark.parametrize("case", [case for case in local.CORE + local.smoke_steps() if case != INT8])
def test_each_op_replays_on_new_contents(case):
    device = local.run(acquired, case, "graph")
    # As in vLLM, every step of the decode is rounded to bfloat16.
    excused = {"precision.float32"} if BY_BLOCK in device.backend.kernels else set()
    assert {shortfall.rule for shortfall in device.observed.shortfalls} <= excused


@pytest.mark.parametrize(("case", "kernel"), ROUTES.items())
def test_a_graph_holds_the_kernel_on_the_record(case, kernel):
    assert kernel in local.run(acquired, case, "graph").backend.kernels


def test_lengths_that_were_read_on_the_host_are_caught():
    local.run(lambda: acquired(ReadsLengths), local.PAGED_STEPS)
    with pytest.raises(Violation):
        local.run(lambda: acquired(ReadsLengths), local.PAGED_STEPS, "graph")


@pytest.mark.parametrize(
    ("case", "kernel"),
    [
        ("attention/core_prefill/dtype=bfloat16", "FusedSDPA (softmax_mode=fp32)"),
        ("attention/core_decode/dtype=bfloat16,block=128", "float32 scores"),
    ],
)
def test_vllms_switch_selects_the_float32_softmax(monkeypatch, case, kernel):
    monkeypatch.setenv("VLLM_FP32_SOFTMAX", "true")
    assert kernel in local.run(acquired, case).backend.kernels


def test_lazy_mode_has_no_compiler():
    with pytest.raises(Unsupported, match="hpu-eager"):
        acquired().compile(torch.neg)


def test_eager_mode_has_no_graphs(eager_mode):
    with pytest.raises(Unsupported, match="hpu-lazy"):
        acquired().capture(print)


@pytest.mark.parametrize(
    ("case", "kernel"),
    [
        (local.DECODER, "FusedRMSNorm"),
        ("norm/core_norm/dtype=bfloat16,tokens=1", "FusedRMSNorm"),
        # No eager call reaches these two.
        ("moe/experts/dtype=bfloat16,gate=silu,tokens=33", "mixture_of_experts.fused_weights"),
        ("matmul/dequant/dtype=bfloat16,recipe=exact,scheme=int4,m=64", "convert_from_uint4"),
    ],
)
def test_compiled_code_needs_no_eager_fallback(eager_mode, case, kernel):
    assert kernel in local.run(traced_on_host, case, "compiled").backend.kernels


def test_an_op_that_would_run_eagerly_is_a_limit(eager_mode):
    backend = traced_on_host()
    with pytest.raises(RuntimeError) as error:
        backend.compile(lambda t, index: t[index])(torch.ones(3), torch.tensor([0, 2]))
    assert "would run part of the call eagerly: Node: index" in backend.documented_limit(error.value)
