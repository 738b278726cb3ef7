"""What the suite knows of models: the defaults that a config.json leaves to transformers, and the presets."""

from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Family:
    #: The values of fields that a config leaves out.
    defaults: dict[str, Any] = field(default_factory=dict)
    #: The same for the main sizes, which only a nested `text_config` leaves out.
    sizes: tuple[int, ...] = ()
    qk_norm: bool = False
    qkv_bias: bool = False
    gated: bool = True
    layer_norm: bool = False
    #: Layers with and without a window alternate.
    alternating: bool = False


SIZES = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size"

QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "use_sliding_window": False}
QWEN |= {"sliding_window": 4096, "max_window_layers": 28}
GEMMA = {"head_dim": 256, "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": True}
GEMMA |= {"max_position_embeddings": 8192}
GEMMA2 = GEMMA | {"num_key_value_heads": 4, "sliding_window": 4096, "query_pre_attn_scalar": 256}
MISTRAL = {"num_key_value_heads": 8, "max_position_embeddings": 131072}

FAMILIES = {
    "llama": Family({"max_position_embeddings": 2048}, (4096, 11008, 32, 32, 32000)),
    "mistral": Family(MISTRAL | {"sliding_window": 4096}, (4096, 14336, 32, 32, 32000)),
    "mixtral": Family(MISTRAL | {"rms_norm_eps": 1e-5, "num_local_experts": 8}, (4096, 14336, 32, 32, 32000)),
    "qwen2": Family(QWEN, (4096, 22016, 32, 32, 151936), qkv_bias=True),
    "qwen3": Family(QWEN | {"head_dim": 128}, (4096, 22016, 32, 32, 151936), qk_norm=True),
    "qwen2_moe": Family(QWEN | {"num_key_value_heads": 16, "num_experts": 60}, qkv_bias=True),
    "qwen3_moe": Family(QWEN | {"num_key_value_heads": 4, "num_experts": 128}, qk_norm=True),
    "gemma": Family(GEMMA | {"num_key_value_heads": 16}, (3072, 24576, 28, 16, 256000)),
    "gemma2": Family(
        GEMMA2 | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
        (2304, 9216, 26, 8, 256000),
        alternating=True,
    ),
    "gemma3_text": Family(
        GEMMA2 | {"max_position_embeddings": 131072}, (2304, 9216, 26, 8, 262208), qk_norm=True, alternating=True
    ),
    "phi": Family(
        {"hidden_act": "gelu_new", "partial_rotary_factor": 0.5, "max_position_embeddings": 2048},
        (2048, 8192, 24, 32, 51200),
        qkv_bias=True,
        gated=False,
        layer_norm=True,
    ),
    "phi3": Family({"rms_norm_eps": 1e-5, "max_position_embeddings": 4096}, (3072, 8192, 32, 32, 32064)),
    "phimoe": Family(MISTRAL | {"rms_norm_eps": 1e-5, "num_local_experts": 16}, layer_norm=True),
}
QWEN2_VL = Family(QWEN | {"num_key_value_heads": 8}, qkv_bias=True)
FAMILIES |= {name + end: QWEN2_VL for name in ("qwen2_vl", "qwen2_5_vl") for end in ("", "_text")}
FAMILIES |= {"qwen3_vl_text": replace(FAMILIES["qwen3"], sizes=())}
FAMILIES |= {"gemma3": FAMILIES["gemma3_text"], "ministral": FAMILIES["mistral"]}

#: Fields that, when set, call for something that no kernel of the contract does.
UNTESTED = {
    **dict.fromkeys(("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"), "experts"),
    "kv_lora_rank": "latent attention",
    "attn_logit_softcapping": "a soft cap on attention scores",
    "final_logit_softcapping": "a soft cap on logits",
    "attention_chunk_size": "attention in chunks",
    "dual_chunk_attention_config": "dual chunk attention",
    "blocksparse_block_size": "block-sparse attention",
    "use_bidirectional_attention": "bidirectional attention",
    "alibi": "ALiBi",
    "vision_config": "an image encoder",
    "audio_config": "an audio encoder",
    "auto_map": "whatever the model's own code does",
    "quantization": "quantization in an unknown format",
    "quantize": "quantization in an unknown format",
}


def preset(kind: str, sizes: tuple[int, ...], kv_heads: int, positions: int, eps: float, **more: Any) -> dict[str, Any]:
    values = {"model_type": kind, "dtype": "bfloat16", "num_key_value_heads": kv_heads, "rms_norm_eps": eps}
    return values | dict(zip(SIZES, sizes, strict=True)) | {"max_position_embeddings": positions} | more


W8A8 = {
    "quant_method": "compressed-tensors",
    "config_groups": {
        "group_0": {
            "weights": {"num_bits": 8, "type": "int", "strategy": "channel"},
            "input_activations": {"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True},
        }
    },
    "ignore": ["lm_head"],
}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}

#: Models that `--model` knows offline: the fields of their public configs that decide shapes.
PRESETS = {
    "llama-3.1-8b": preset("llama", (4096, 14336, 32, 32, 128256), 8, 131072, 1e-5),
    "qwen2.5-0.5b": preset("qwen2", (896, 4864, 24, 14, 151936), 2, 32768, 1e-6, tie_word_embeddings=True),
    "qwen2.5-14b-w8a8": preset("qwen2", (5120, 13824, 48, 40, 152064), 8, 32768, 1e-6, quantization_config=W8A8),
    "mistral-large-fp8": preset(
        "mistral", (12288, 28672, 88, 96, 32768), 8, 131072, 1e-5, sliding_window=None, quantization_config=FP8
    ),
}
