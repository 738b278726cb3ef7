"""The references of routing, experts and MXFP4, against transformers' own modules."""

import importlib

import pytest
import torch

from conformance.ops.formats import inputs as formats
from conformance.ops.moe import DEEPSEEK, inputs
from conformance.oracle.draw import Draw
from conformance.oracle.grids import BF16, FP32

pytestmark = pytest.mark.heavy("weights")
HIDDEN, WIDTH, EXPERTS = 64, 32, 4


def module(family, name, config, **parameters):
    from transformers import AutoConfig

    source = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    built = getattr(source, name)(AutoConfig.for_model(family, hidden_size=HIDDEN, **config)).requires_grad_(False)
    for parameter, value in parameters.items():
        built.state_dict()[parameter].copy_(value)
    return built


@pytest.mark.parametrize(
    ("family", "name", "config", "options"),
    [
        ("qwen3_moe", "Qwen3MoeTopKRouter", {"num_experts": HIDDEN, "norm_topk_prob": False}, {}),
        ("gpt_oss", "GptOssTopKRouter", {"num_local_experts": HIDDEN}, {"renormalize": True}),
        ("deepseek_v3", "DeepseekV3TopkRouter", {"n_routed_experts": HIDDEN}, DEEPSEEK),
    ],
)
def test_route(family, name, config, options):
    call = inputs.route(Draw(0, family), FP32, experts=HIDDEN, top_k=4, **options)
    bias = {"e_score_correction_bias": call["bias"]} if "bias" in options else {}
    router = module(family, name, config | {"num_experts_per_tok": 4}, weight=torch.eye(HIDDEN), **bias)
    _, weights, ids = router(call["logits"])
    blank = torch.zeros_like(call["logits"])
    ours = blank.scatter(1, call.answers()["ids"].long(), call.expected().values().float())
    torch.testing.assert_close(blank.scatter(1, ids, weights), ours)


def sample(**options):
    return inputs.experts(Draw(0, "experts"), FP32, experts=EXPERTS, hidden=HIDDEN, width=WIDTH, **options)


def assert_agrees(experts, call):
    theirs = experts(call["x"], call["ids"].long(), call["weights"])
    torch.testing.assert_close(theirs, call.expected().values().float(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("gate", "hidden_act"), [("silu", "silu"), ("gelu", "gelu_pytorch_tanh")])
def test_gated_experts(gate, hidden_act):
    call, config = sample(gate=gate), {"num_experts": EXPERTS, "moe_intermediate_size": WIDTH, "hidden_act": hidden_act}
    experts = module("qwen3_moe", "Qwen3MoeExperts", config, gate_up_proj=call["w_in"], down_proj=call["w_out"])
    assert_agrees(experts, call)


def test_ungated_experts():
    call, config = sample(gate="relu2"), {"n_routed_experts": EXPERTS, "moe_intermediate_size": WIDTH}
    assert_agrees(module("nemotron_h", "NemotronHExperts", config, up_proj=call["w_in"], down_proj=call["w_out"]), call)


def test_clamped_experts_with_biases():
    call = sample(gate="gpt-oss", bias="both")
    alternating = torch.arange(2 * WIDTH).view(2, WIDTH).T.flatten()
    parameters = {
        "gate_up_proj": call["w_in"][:, alternating].mT,
        "gate_up_proj_bias": call["b_in"][:, alternating],
        "down_proj": call["w_out"].mT,
        "down_proj_bias": call["b_out"],
    }
    config = {"num_local_experts": EXPERTS, "intermediate_size": WIDTH}
    assert_agrees(module("gpt_oss", "GptOssExperts", config, **parameters), call)


def test_mxfp4():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    call = formats.linear(Draw(0, "mxfp4"), BF16, "mxfp4", "normal")
    packed = (call["codes"][:, ::2] | call["codes"][:, 1::2] << 4).unflatten(1, (-1, 16))
    weight = convert_moe_packed_tensors(packed[None], call["scales"][None])[0]
    torch.testing.assert_close(call["x"].double() @ weight.double(), call.expected().values())
