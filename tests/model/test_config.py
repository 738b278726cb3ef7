import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conformance.harness.catalogue import expand
from conformance.harness.options import Options
from conformance.models import parts
from conformance.models.config import parse
from conformance.models.plan import ops, plans
from conformance.models.presets import PRESETS
from conformance.models.source import load
from conformance.suites import test_model_rank as suite
from reports.outcome import UsageError
from tests.model.configs import GEMMA3, LLAMA, QWEN2, compressed, eight

MOE = PRESETS["qwen3-30b-a3b"]


def without(config, *names):
    return {name: value for name, value in config.items() if name not in names}


def rows(model, test):
    return [row for name, row in plans((model,))[0].values() if name == test]


@pytest.mark.parametrize(
    ("config", "tp", "test", "key", "values"),
    [
        (LLAMA, 4, "decode", "heads", {(8, 2)}),
        (LLAMA, 16, "decode", "heads", {(2, 1)}),
        (LLAMA, 4, "linear", "n", {1536, 4096, 7168, 32064}),
        (without(LLAMA, "num_key_value_heads"), 1, "decode", "heads", {(32, 32)}),
        (LLAMA | {"torch_dtype": "torch.Float16"}, 1, "norm", "dtype", {"float16"}),
        (LLAMA | {"model_type": "mistral"}, 1, "decode", "window", {4096}),
        (LLAMA | {"model_type": "mistral", "sliding_window": None}, 1, "decode", "window", {None}),
        (LLAMA | {"rope_parameters": {"partial_rotary_factor": 0.25}}, 1, "rope", "rotary", {32}),
        (QWEN2, 1, "decode", "window", {None}),
        (QWEN2 | {"use_sliding_window": True}, 1, "decode", "window", {None, 4096}),
        (QWEN2 | {"use_sliding_window": True, "max_window_layers": 0}, 1, "decode", "window", {4096}),
        (GEMMA3, 2, "decode", "window", {None, 1024}),
        (LLAMA | {"model_type": "gemma2", "query_pre_attn_scalar": 144}, 1, "decode", "_scale", {1 / 12}),
        (PRESETS["gemma-4-31b"], 1, "decode", "head", {256, 512}),
        (PRESETS["deepseek-v3"], 8, "latent", "heads", {16}),
        (PRESETS["deepseek-v3"], 8, "route", "groups", {(8, 4)}),
        (PRESETS["nemotron-3-nano"], 2, "ssm", "heads", {(4, 32)}),
        (PRESETS["qwen3.5-35b-a3b"], 1, "conv", "channels", {8192}),
        (PRESETS["gpt-oss-120b"], 8, "experts", "width", {128, 384}),
        (MOE, 4, "experts", "width", {128, 192}),
    ],
)
def test_sizes(config, tp, test, key, values):
    assert {row[key] for row in rows(parse("m", config, tp), test)} == values


def test_expert_parallel_gives_each_rank_whole_experts():
    (experts,) = parse("m", MOE, 4, expert_parallel=True).each(parts.Experts)
    assert (experts.count, experts.activation.width, experts.remote) == (32, 768, True)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"hidden_act": "relu2"}, "relu2"),
        ({"model_type": "new"}, "new apart from Llama"),
        ({"layer_types": ["linear_attention", "full_attention"]}, "linear_attention"),
        ({"rope_scaling": {"rope_type": "new"}}, "positions new"),
        ({"rope_scaling": {"twist": 2}}, "rope_scaling.twist"),
        ({"use_softmax": False}, "use_softmax"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "output layer"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ({"quantization_config": {"quant_method": "gptq", "desc_act": True}}, "reordered"),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [64, 64]}}, "per block"),
        (compressed(eight("int", "channel"), eight("int", "token", symmetric=False)), "asymmetric"),
        (compressed(eight("float", "tensor"), eight("float", "tensor"), kv_cache_scheme={"num_bits": 4}), "KV cache"),
    ],
)
def test_what_is_not_tested_is_named(change, named):
    assert named in " ".join(parse("m", LLAMA | change).untested)


@pytest.mark.parametrize(
    ("change", "side", "plain"),
    [
        (compressed(eight("int", "channel"), eight("int", "token")), None, set()),
        (compressed(eight("int", "channel"), eight("int", "tensor"), ignore=["re:.*down_proj"]), None, {"down_proj"}),
        ({"quantization_config": {"quant_method": "awq", "modules_to_not_convert": ["o_proj"]}}, None, {"o_proj"}),
        ({}, {"quant_algo": "NVFP4", "exclude_modules": ["model.layers.3.self_attn*"]}, {"qkv_proj", "o_proj"}),
    ],
)
def test_exclusions(change, side, plain):
    model = parse("m", LLAMA | change, side=side and {"quantization": side})
    assert {row["matrix"] for row in rows(model, "linear")} == {"lm_head", *plain}
    assert {"scaled_matmul", "dequant_linear"} & set(ops(model))
    assert not model.untested


@pytest.mark.parametrize(
    ("config", "tp", "named"),
    [
        (LLAMA, 3, "--tp 3 does not divide num_attention_heads"),
        (LLAMA | {"num_attention_heads": 24, "head_dim": 128}, 6, "--tp 6 does not divide num_key_value_heads"),
        (LLAMA | {"intermediate_size": 14335}, 2, "--tp 2 does not divide intermediate_size"),
        (GEMMA3, 16, "text_config.num_attention_heads"),
        (without(LLAMA, "hidden_size"), 1, "hidden_size is missing"),
        (LLAMA | {"hidden_size": "4096"}, 1, "hidden_size is '4096'"),
        (LLAMA | {"hidden_size": 4097}, 1, "head_dim is missing"),
        (LLAMA | {"vocab_size": True}, 1, "vocab_size"),
        (LLAMA | {"vocab_size": 10**12}, 1, "vocab_size"),
        (LLAMA | {"num_key_value_heads": 5}, 1, "num_key_value_heads"),
        (LLAMA | {"rms_norm_eps": float("nan")}, 1, "rms_norm_eps"),
        (LLAMA | {"torch_dtype": "int4"}, 1, "torch_dtype"),
        (LLAMA | {"head_dim": 33}, 1, "head_dim"),
        (LLAMA | {"quantization_config": "fp8"}, 1, "quantization_config"),
        ([], 1, "not a JSON object"),
    ],
)
def test_errors_name_the_field(config, tp, named):
    with pytest.raises(UsageError, match=named):
        parse("m", config, tp)


BILLIONS = {
    "llama-3.1-8b": 8.03,
    "llama-4-scout": 109,
    "qwen2.5-0.5b": 0.494,
    "qwen2.5-14b-w8a8": 14.7,
    "qwen3-32b-fp8": 32.8,
    "qwen3-30b-a3b": 30.5,
    "qwen3-vl-8b": 8.77,
    "qwen3.5-35b-a3b": 35,
    "kimi-k2": 1026,
    "deepseek-v3": 671,
    "deepseek-v4-flash": 284,
    "gpt-oss-120b": 117,
    "gemma-4-31b": 30.7,
    "glm-5": 744,
    "mixtral-8x7b": 46.7,
    "mistral-large-fp8": 123,
    "glm-4.5-air": 106,
    "minimax-m2": 230,
    "phi-4": 14.7,
    "nemotron-3-nano": 31.6,
}


@pytest.mark.parametrize("preset", PRESETS)
def test_presets_have_the_published_parameter_counts(preset):
    model = load(preset)
    assert model.parameters / 1e9 == pytest.approx(BILLIONS[preset], rel=0.025)
    assert bool(model.untested) == (preset == "deepseek-v4-flash")


def test_the_plans_are_the_catalogues_cases_and_share_only_equal_ones():
    twins = [parse("m", LLAMA | change) for change in ({}, {"query_pre_attn_scalar": 100})]
    models = (*twins, *map(load, ("glm-5", "nemotron-3-nano", "qwen3.5-35b-a3b")))
    tests = [test for name, test in vars(suite).items() if name.startswith("test_")]
    ids = [spec.id for test in tests for spec in expand(test, Options(targets=models))]
    assert sorted(ids) == sorted(set().union(*plans(models)))
    first, second = plans(models)[:2]
    assert {second[name][0] for name in second.keys() - first.keys()} == {"prefill", "decode"}


NAMES = st.sampled_from(
    [*LLAMA, *QWEN2, *MOE, "text_config", "head_dim", "layer_types", "quantization_config", "quant_method", "type"]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "yarn", "fp8", "gemma2"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=2),
    max_leaves=3,
)


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.dictionaries(NAMES, VALUES, max_size=2))
def test_any_config_gives_rows_or_a_usage_error(change):
    try:
        (plan,) = plans((parse("m", QWEN2 | {"use_sliding_window": True} | change),))
    except UsageError:
        return
    assert "linear" in {test for test, _ in plan.values()}


def test_the_command_needs_no_torch():
    code = "import sys, conformance.cli; conformance.cli.main(sys.argv[1:]); sys.exit('torch' in sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", code, "model", "glm-5", "--json"])
    assert {"latent_attention", "index_scores", "experts"} < set(json.loads(printed)["ops"])
