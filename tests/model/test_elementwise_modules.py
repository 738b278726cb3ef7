"""The references of the activations, norms and mrope against the modules of transformers, in float32."""

from types import SimpleNamespace

import pytest
import torch

from conformance.ops import activation, norm, rope
from conformance.oracle.draw import Draw
from conformance.oracle.grids import FP32

pytestmark = pytest.mark.heavy("weights")


@pytest.fixture
def draw():
    return Draw(0, "modules")


def assert_agrees(call, got):
    torch.testing.assert_close(got.double(), call.expected().values(), rtol=1e-4, atol=1e-4)


def with_weight(module, call):
    module.weight.data = call["weight"]
    return module


def test_gpt_oss_swiglu(draw):
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

    call = activation.inputs.typical(draw, FP32, limit=7.0, alpha=1.702, beta=1.0, interleaved=True)
    assert_agrees(call, GptOssExperts._apply_gate(SimpleNamespace(limit=7.0, alpha=1.702), call["x"]))


@pytest.mark.parametrize(("name", "tanh"), [("gelu", False), ("gelu_pytorch_tanh", True)])
def test_geglu(draw, name, tanh):
    from transformers.activations import ACT2FN

    call = activation.inputs.geglu(draw, FP32, tanh=tanh)
    gate, up = call["x"].chunk(2, -1)
    assert_agrees(call, ACT2FN[name](gate) * up)


def test_relu2(draw):
    from transformers.activations import ACT2FN

    call = activation.inputs.relu2(draw, FP32)
    assert_agrees(call, ACT2FN["relu2"](call["x"]))


def test_gemma_norm_alone_and_after_a_sum(draw):
    from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm

    call = norm.inputs.typical(draw, FP32, "near-eps", offset=1.0)
    assert_agrees(call, with_weight(Gemma3RMSNorm(320, 1e-5), call)(call["x"]))
    call = norm.inputs.added(draw, FP32, "near-eps", offset=1.0)
    assert_agrees(call, with_weight(Gemma3RMSNorm(320, 1e-5), call)(call["x"] + call["residual"]))


def test_qwen_gates_last(draw):
    from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRMSNormGated

    call = norm.inputs.gated(draw, FP32, "near-eps")
    assert_agrees(call, with_weight(Qwen3NextRMSNormGated(320, eps=1e-5), call)(call["x"], call["gate"]))


def test_mamba_gates_first_in_groups(draw):
    from transformers.models.zamba2.modeling_zamba2 import Zamba2RMSNormGated

    call = norm.inputs.gated(draw, FP32, "near-eps", gate_first=True, group=64)
    assert_agrees(call, with_weight(Zamba2RMSNormGated(320, 64, eps=1e-5), call)(call["x"], call["gate"]))


@pytest.mark.parametrize(("sections", "take_turns"), [((16, 24, 24), False), ((24, 20, 20), True)])
def test_mrope(draw, sections, take_turns):
    from transformers import Qwen2_5_VLTextConfig, Qwen3VLTextConfig
    from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VLRotaryEmbedding
    from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLTextRotaryEmbedding, apply_rotary_pos_emb

    parameters = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": list(sections)}
    if take_turns:
        module = Qwen3VLTextRotaryEmbedding(Qwen3VLTextConfig(rope_parameters=parameters))
    else:
        module = Qwen2_5_VLRotaryEmbedding(Qwen2_5_VLTextConfig(rope_parameters=parameters))
    call = rope.inputs.typical(draw, FP32, sections=sections, sections_interleaved=take_turns)
    angles = torch.arange(512)[:, None] * module.inv_freq
    x = call["x"].transpose(0, 1)[None]
    turned, _ = apply_rotary_pos_emb(x, x, *module(x, call["positions"][:, None]))
    assert_agrees(call.given(cos=angles.cos(), sin=angles.sin()), turned[0].transpose(0, 1))
