"""Hugging Face transformers' own recurrent functions, judged as kernels against the references."""

import pytest
import torch

from conformance.ops.judge import check_outputs
from conformance.ops.recurrent import inputs
from conformance.oracle.draw import Draw
from conformance.oracle.grids import FP32
from conformance.oracle.rules import Observations

pytestmark = pytest.mark.heavy("weights")


def assert_agrees(call, out, state):
    """For one sequence, as a batch of one. In float32 the SHOULD limit is the tightest."""
    observed, states = Observations(), call["states"].index_copy(0, call["slots"].long(), state)
    check_outputs(observed, call, {"out": out[0], "states": states}, "precision.bound")
    assert observed.shortfalls == []


def first_state(call):
    return call["states"][call["slots"].long()]


@pytest.mark.parametrize("length", [1, 2, 70])
def test_the_convolution(length):
    from transformers.models.qwen3_next.modeling_qwen3_next import causal_conv1d_update

    call = inputs.conv(Draw(0, ""), FP32, bias=True, lengths=(length,))
    state = first_state(call).mT
    out = causal_conv1d_update(call["x"].T[None], state, call["weight"], call["bias"], "silu")
    assert_agrees(call, out.mT, state.mT)


@pytest.mark.parametrize("form", ["stepwise", "chunked", "per channel"])
def test_the_delta_rule(form):
    from transformers.models.kimi_linear import modeling_kimi_linear as kimi
    from transformers.models.qwen3_next import modeling_qwen3_next as qwen

    function, decay = {
        "stepwise": (qwen.torch_recurrent_gated_delta_rule, "head"),
        "chunked": (qwen.torch_chunk_gated_delta_rule, "head"),
        "per channel": (kimi.recurrent_kimi_delta_attention, "channel"),
    }[form]
    call = inputs.delta(Draw(0, ""), FP32, value=48, decay=decay, lengths=(150,))
    q, k = (call[name].repeat_interleave(2, 1)[None] for name in "qk")
    v, g, beta = (call[name][None] for name in ("v", "g", "beta"))
    # Its state has the keys first.
    out, state = function(q, k, v, g, beta, initial_state=first_state(call).mT, output_final_state=True)
    assert_agrees(call, out, state.mT)


def test_the_mamba_scan():
    from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan

    call = inputs.ssm(Draw(0, ""), FP32, value=48, skip=True, lengths=(150,))
    x, dt, B, C = (call[name][None] for name in ("x", "dt", "B", "C"))
    with torch.no_grad():
        out, state = mamba2_chunk_scan(
            x, dt, call["A"], B, C, 64, call["D"], initial_states=first_state(call), return_final_states=True
        )
    assert_agrees(call, out, state)
