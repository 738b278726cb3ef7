"""The references and the config reader against Hugging Face transformers.

`nox -s test-weights` downloads HuggingFaceTB/SmolLM2-135M-Instruct. The float64 decoder, which is made of the same
references that judge each kernel, must give the logits and greedy tokens of transformers. The model's real activations,
with their outliers, must raise no alarm on correct kernels. Small random Mistral, Qwen2, Qwen3 and Phi-3 models check
windows, biases, per-head norms and partial rotation.
"""

import json
from dataclasses import replace

import pytest
import torch

from backends.cpu import CpuBackend
from benchmarks.direct import Direct
from conformance.models import parts, source
from conformance.models.config import parse
from conformance.models.decoder import reference
from conformance.models.decoder.inputs import Shape, schedule
from conformance.models.decoder.judge import judge_decoder
from conformance.models.decoder.programs import upload
from conformance.models.families import FAMILIES, SIZES
from conformance.oracle.draw import Draw
from tests.model import kernels

pytestmark = pytest.mark.heavy("weights")

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["What is the capital of France?", "Write a Python function that adds two numbers.\n\n    # 1 + 1 = 2"]


@pytest.fixture(scope="module")
def transformers():
    import transformers

    return transformers


@pytest.fixture(scope="module")
def smol(transformers):
    return transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32, attn_implementation="eager")


@pytest.fixture(scope="module")
def prompts(transformers):
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    texts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False) for chat in chats]
    return [torch.tensor(tokenizer(text).input_ids) for text in texts]


def shape_of(model, dtype, theta):
    (attention,), (mlp,), rope = model.each(parts.Attention), model.each(parts.Activation), model.each(parts.Rope)[0]
    sizes = model.layers, model.hidden, mlp.width, model.vocabulary, attention.heads, attention.head, rope.rotary
    qk_norm = any(norm.heads for norm in model.each(parts.Norm))
    return Shape(dtype, *sizes, attention.window, qk_norm, model.qkv_bias, model.eps, theta)


def weights_of(network, dtype):
    state = {name.removeprefix("model."): t.to(dtype) for name, t in network.state_dict().items()}
    weights = {"embedding": "embed_tokens.weight", "final_norm": "norm.weight", "lm_head": "lm_head.weight"}
    weights = {ours: state[theirs] for ours, theirs in weights.items()}
    parts = {
        "input_norm": ["input_layernorm.weight"],
        "post_attention_norm": ["post_attention_layernorm.weight"],
        "qkv_proj": [f"self_attn.{name}_proj.weight" for name in ("q", "k", "v", "qkv")],
        "qkv_bias": [f"self_attn.{name}_proj.bias" for name in "qkv"],
        "gate_up_proj": [f"mlp.{name}_proj.weight" for name in ("gate", "up", "gate_up")],
        "down_proj": ["mlp.down_proj.weight"],
        **{name: [f"self_attn.{name}.weight"] for name in ("o_proj", "q_norm", "k_norm")},
    }
    for layer in range(network.config.num_hidden_layers):
        for ours, theirs in parts.items():
            if found := [state[key] for name in theirs if (key := f"layers.{layer}.{name}") in state]:
                weights[f"{layer}.{ours}"] = torch.cat(found)
    return weights


@pytest.fixture(scope="module")
def shape(smol):
    return shape_of(source.load(NAME), torch.float32, smol.config.rope_parameters["rope_theta"])


def test_logits_and_greedy_tokens(smol, shape, prompts):
    """Each greedy token is the reference's top one after those before it, so by induction it generates the same."""
    with torch.no_grad():
        texts = [smol.generate(prompt[None], do_sample=False, max_new_tokens=24)[0] for prompt in prompts]
        theirs = torch.cat([smol(text[None]).logits[0] for text in texts])
    ours = reference.logits(shape, weights_of(smol, torch.float32), texts)
    print(f"largest difference {float((ours - theirs).abs().max()):.2g} in logits up to {float(ours.abs().max()):.3g}")
    # transformers computes in float32, over 30 layers; a wrong convention moves logits by whole units.
    assert (ours - theirs).abs().max() < 1e-3
    for prompt, text, logits in zip(prompts, texts, ours.split([len(text) for text in texts]), strict=True):
        assert len(text) > len(prompt) + 5
        assert logits[len(prompt) - 1 : -1].argmax(1).tolist() == text[len(prompt) :].tolist()


@pytest.mark.parametrize(
    ("backend", "dtype", "allowed"),
    [
        (CpuBackend, torch.bfloat16, set()),
        (CpuBackend, torch.float32, set()),
        (kernels.RoundsOnce, torch.float16, set()),
        (kernels.Truncates, torch.bfloat16, {"precision.float32"}),
        (kernels.RoundsEverything, torch.bfloat16, {"precision.float32"}),
    ],
)
def test_real_activations_raise_no_alarm(smol, shape, prompts, backend, dtype, allowed):
    device, draw = Direct(backend), Draw(0, NAME)
    job = schedule(draw, replace(shape, dtype=dtype), prompts)
    judge_decoder([device], draw, job, [device.keep(upload, weights_of(smol, dtype))])
    print(device.observed.notes, device.observed.ratio)
    assert {shortfall.rule for shortfall in device.observed.shortfalls} <= allowed


def test_the_activations_have_outliers(smol, prompts):
    with torch.no_grad():
        states = torch.stack(smol(prompts[0][None], output_hidden_states=True).hidden_states).abs()
    assert states.max() > 1000 * states.median()


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        ("mistral", {"sliding_window": 7, "head_dim": 48}),
        ("qwen2", {}),
        ("qwen3", {}),
        ("phi3", {"partial_rotary_factor": 0.75, "pad_token_id": 0}),
    ],
)
def test_other_families_with_random_weights(transformers, kind, more):
    sizes = dict(zip(SIZES, (128, 96, 2, 4, 100), strict=True))
    config = transformers.AutoConfig.for_model(kind, num_key_value_heads=2, **sizes, **more)
    torch.manual_seed(0)
    network, tokens = transformers.AutoModelForCausalLM.from_config(config).eval(), torch.randint(100, [40])
    with torch.no_grad():
        for parameter in network.parameters():
            parameter.normal_(0, 0.1 if parameter.dim() > 1 else 1)
        theirs = network(tokens[None]).logits[0]
    shape = shape_of(
        parse(kind, json.loads(config.to_json_string())), torch.float32, config.rope_parameters["rope_theta"]
    )
    assert (reference.logits(shape, weights_of(network, torch.float32), [tokens]) - theirs).abs().max() < 1e-4


@pytest.mark.parametrize("kind", [kind for kind, family in FAMILIES.items() if family.sizes])
def test_left_out_fields_get_the_defaults_of_transformers(transformers, kind):
    full = json.loads(transformers.AutoConfig.for_model(kind).get_text_config().to_json_string(use_diff=False))
    assert parse("m", {"text_config": {"model_type": kind}}) == parse("m", {"text_config": full | {"model_type": kind}})
