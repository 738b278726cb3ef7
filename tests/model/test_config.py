import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conformance.models.config import parse
from conformance.models.families import UNTESTED
from conformance.models.plan import plan
from conformance.models.quantization import FP8, Scheme
from conformance.models.source import load
from reports.outcome import UsageError
from tests.model.configs import GEMMA3, LLAMA, QWEN2, compressed, eight

INT8_UNTESTED = ("quantizing activations to int8",)


def without(config, *names):
    return {name: value for name, value in config.items() if name not in names}


@pytest.mark.parametrize(
    ("config", "tp", "expected"),
    [
        (LLAMA, 1, {"heads": 32, "kv_heads": 8, "head": 128, "rotary": 128, "windows": (None,), "untested": ()}),
        (LLAMA, 4, {"heads": 8, "kv_heads": 2, "intermediate": 3584, "vocabulary_share": 32064, "hidden": 4096}),
        (LLAMA, 16, {"heads": 2, "kv_heads": 1}),
        (LLAMA | {"vocab_size": 32001}, 2, {"vocabulary": 32001, "vocabulary_share": 16032}),
        (without(LLAMA, "num_key_value_heads"), 1, {"kv_heads": 32}),
        (without(LLAMA, "torch_dtype") | {"dtype": "float16"}, 1, {"dtype": "float16"}),
        (LLAMA | {"head_dim": None, "torch_dtype": "torch.Float16"}, 1, {"head": 128, "dtype": "float16"}),
        (LLAMA | {"model_type": "mistral", "head_dim": 64}, 1, {"head": 64, "windows": (4096,)}),
        (LLAMA | {"model_type": "mistral", "sliding_window": None}, 1, {"windows": (None,)}),
        (LLAMA | {"model_type": "phi3", "sliding_window": 262144}, 1, {"windows": (None,), "untested": ()}),
        (LLAMA | {"model_type": "phi3", "partial_rotary_factor": 0.75}, 1, {"rotary": 96}),
        (LLAMA | {"rope_parameters": {"partial_rotary_factor": 0.25}}, 1, {"rotary": 32}),
        (LLAMA | {"model_type": "phi", "hidden_act": "gelu_new"}, 1, {"rotary": 64, "gated": False}),
        (QWEN2, 1, {"windows": (None,), "qkv_bias": True, "untested": ()}),
        (QWEN2 | {"use_sliding_window": True}, 1, {"windows": (None, 4096)}),
        (QWEN2 | {"use_sliding_window": True, "max_window_layers": 32}, 1, {"windows": (None,)}),
        (QWEN2 | {"use_sliding_window": True, "max_window_layers": 0}, 1, {"windows": (4096,)}),
        (QWEN2 | {"use_sliding_window": True, "layer_types": ["sliding_attention"]}, 1, {"windows": (4096,)}),
        (QWEN2 | {"model_type": "qwen3", "hidden_size": 1024}, 1, {"head": 128, "qk_norm": True}),
        (
            QWEN2 | {"max_position_embeddings": 32768, "rope_scaling": {"type": "yarn", "factor": 4}},
            1,
            {"positions": 131072},
        ),
        (GEMMA3, 2, {"heads": 4, "kv_heads": 2, "head": 256, "vocabulary": 262208, "windows": (None, 1024)}),
        (LLAMA | {"model_type": "gemma2", "query_pre_attn_scalar": 144}, 1, {"scale": 1 / 12}),
    ],
)
def test_shapes(config, tp, expected):
    model = parse("m", config, tp)
    assert {name: getattr(model, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "mixtral"}, "experts"),
        ({"model_type": "deepseek_v3", "kv_lora_rank": 512}, "latent attention"),
        ({"model_type": "gemma2"}, "soft cap"),
        ({"model_type": "gemma", "hidden_act": "gelu", "hidden_activation": None}, "gelu_pytorch_tanh"),
        ({"hidden_act": "relu2"}, "relu2"),
        ({"model_type": "phi"}, "LayerNorm"),
        ({"model_type": "new"}, "new apart from Llama"),
        ({"layer_types": ["linear_attention", "full_attention"]}, "linear_attention"),
        ({"rope_scaling": {"mrope_section": [16, 24, 24]}}, "multimodal"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "output layer"),
        ({"torch_dtype": None}, "names none"),
        (GEMMA3, "image encoder"),
        ({"quantization_config": {"quant_method": "awq", "bits": 4}}, "awq"),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}, "per block"),
        (compressed({"num_bits": 4, "type": "int"}, None), "weight-only int4"),
        (compressed(eight("int", "channel"), eight("int", "token", symmetric=False)), "asymmetric"),
        (compressed(eight("float", "block"), eight("float", "group")), "per block"),
        (compressed(eight("float", "tensor"), eight("float", "tensor"), kv_cache_scheme={"num_bits": 8}), "KV cache"),
    ],
)
def test_what_is_not_tested_is_named(change, named):
    assert named in " ".join(parse("m", LLAMA | change).untested)


@pytest.mark.parametrize(
    ("change", "schemes", "plain"),
    [
        (compressed(eight("int", "channel"), eight("int", "token")), [Scheme("int8", "row+column")], False),
        (compressed(eight("float", "tensor"), eight("float", "tensor")), [Scheme(FP8, "tensor")], False),
        (
            compressed(eight("int", "channel"), eight("int", "tensor"), ignore=["re:.*down_proj"]),
            [Scheme("int8", "column")],
            True,
        ),
        (
            {"quantization_config": {"quant_method": "fp8", "activation_scheme": "static"}},
            [Scheme(FP8, "tensor")],
            False,
        ),
        ({"quantization_config": {"quant_method": "fbgemm_fp8"}}, [Scheme(FP8, "row+column")], False),
    ],
)
def test_quantization(change, schemes, plain):
    model = parse("m", LLAMA | change)
    assert (list(model.quantization.schemes), model.quantization.plain) == (schemes, plain)
    assert model.untested == (INT8_UNTESTED if schemes[0].dtype == "int8" else ())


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


def test_mistral_large_over_eight_cards():
    rows = plan(load("Mistral-Large-FP8", 8))
    assert {(row["k"], row["n"]) for row in rows["scaled"]} == {
        (12288, 1792),
        (1536, 12288),
        (12288, 7168),
        (3584, 12288),
    }
    assert [(row["k"], row["n"]) for row in rows["linear"]] == [(12288, 4096)]
    assert {(row["heads"], row["head"], row["window"]) for row in rows["decode"]} == {((12, 1), 128, None)}


@pytest.mark.parametrize(
    ("preset", "billions", "item"),
    [
        ("llama-3.1-8b", 8.03, 2),
        ("qwen2.5-0.5b", 0.494, 2),
        ("qwen2.5-14b-w8a8", 14.77, 1),
        ("mistral-large-fp8", 122.6, 1),
    ],
)
def test_presets_have_the_published_parameter_counts(preset, billions, item):
    model = load(preset)
    embeddings = (2 - model.tied) * model.vocabulary * model.hidden
    assert ((model.weight_bytes - 2 * embeddings) / item + embeddings) / 1e9 == pytest.approx(billions, rel=1e-3)
    assert model.untested == (INT8_UNTESTED if "w8a8" in preset else ())


NAMES = st.sampled_from(
    [*LLAMA, *QWEN2, *UNTESTED, "text_config", "head_dim", "layer_types", "quantization_config", "quant_method", "type"]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "yarn", "fp8", "gemma2"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=2),
    max_leaves=3,
)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.dictionaries(NAMES, VALUES, max_size=2))
def test_any_config_gives_distinct_rows_or_a_usage_error(change):
    try:
        rows = plan(parse("m", QWEN2 | {"use_sliding_window": True} | change))
    except UsageError:
        return
    assert all(len(set(map(str, some))) == len(some) for some in rows.values())


def test_reading_a_model_needs_no_torch():
    code = "import sys, conformance.models.source, conformance.models.answer; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
