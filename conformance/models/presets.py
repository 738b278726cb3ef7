"""Models that `--model` knows offline, written from their published sizes."""

from typing import Any

from conformance.models.families import SIZES

Config = dict[str, Any]


def preset(kind: str, sizes: tuple[int, ...], kv_heads: int, positions: int, eps: float, **more: Any) -> Config:
    """`sizes` are the hidden size, the MLP's width, and the numbers of layers, heads and tokens in the vocabulary."""
    values = {"model_type": kind, "dtype": "bfloat16", "num_key_value_heads": kv_heads, "rms_norm_eps": eps}
    return values | dict(zip(SIZES, sizes, strict=True)) | {"max_position_embeddings": positions} | more


def experts(count: int, top_k: int, width: int, **more: Any) -> Config:
    return {"n_routed_experts": count, "num_experts_per_tok": top_k, "moe_intermediate_size": width} | more


def latent(query_rank: int, plain: int, value: int) -> Config:
    sizes = {"q_lora_rank": query_rank, "qk_nope_head_dim": plain, "v_head_dim": value}
    return sizes | {"kv_lora_rank": 512, "qk_rope_head_dim": 64}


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
BLOCKS = {"quantization_config": FP8 | {"weight_block_size": [128, 128]}}
SHARED = {"n_shared_experts": 1, "routed_scaling_factor": 2.5}
YARN = {"rope_scaling": {"type": "yarn", "factor": 32, "mscale_all_dim": 1, "original_max_position_embeddings": 4096}}
INDEXER: Config = {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048}
V3 = experts(256, 8, 2048, first_k_dense_replace=3, n_group=8, topk_group=4) | SHARED | latent(1536, 128, 128) | BLOCKS
V3 |= {"rope_scaling": YARN["rope_scaling"] | {"factor": 40}}
K2 = V3 | YARN | experts(384, 8, 2048, first_k_dense_replace=1, n_group=1, topk_group=1, routed_scaling_factor=2.827)
V4 = experts(256, 6, 2048, n_shared_experts=1, routed_scaling_factor=1.5, expert_dtype="fp4", num_hash_layers=3)
V4 |= {"head_dim": 512, "q_lora_rank": 1024, "o_lora_rank": 1024, "o_groups": 8, "sliding_window": 128, "hc_mult": 4}
V4 |= INDEXER | {"index_topk": 512, "swiglu_limit": 10.0} | BLOCKS
GLM5 = experts(256, 8, 2048, first_k_dense_replace=3) | SHARED | latent(2048, 192, 256) | INDEXER
GLM5 |= {"index_n_heads": 32, "indexer_rope_interleave": True}
AIR = experts(128, 8, 1408, first_k_dense_replace=1, n_shared_experts=1, head_dim=128, attention_bias=True)
QWEN35 = experts(256, 8, 512, shared_expert_intermediate_size=512, linear_num_key_heads=16, linear_num_value_heads=32)
QWEN35 |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
QWEN_ENCODER: Config = {"vision_config": {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304}}
GEMMA4: Config = {
    "sliding_window": 1024,
    "num_global_key_value_heads": 4,
    "attention_k_eq_v": True,
    "final_logit_softcapping": 30.0,
    "hidden_size_per_layer_input": 0,
}
NANO = experts(128, 6, 1856, moe_shared_expert_intermediate_size=3712, head_dim=128) | SHARED
NANO |= {"mamba_num_heads": 64, "mamba_head_dim": 64, "ssm_state_size": 128}
NANO |= {"hybrid_override_pattern": "MEMEM*E" * 5 + "MEMEMEM*E" + "ME" * 4}
GPT_OSS = experts(128, 4, 2880, quantization_config={"quant_method": "mxfp4"})

PRESETS = {
    "llama-3.1-8b": preset("llama", (4096, 14336, 32, 32, 128256), 8, 131072, 1e-5),
    "llama-4-scout": preset("llama4", (5120, 8192, 48, 40, 202048), 8, 10485760, 1e-5),
    "qwen2.5-0.5b": preset("qwen2", (896, 4864, 24, 14, 151936), 2, 32768, 1e-6, tie_word_embeddings=True),
    "qwen2.5-14b-w8a8": preset("qwen2", (5120, 13824, 48, 40, 152064), 8, 32768, 1e-6, quantization_config=W8A8),
    "qwen3-32b-fp8": preset("qwen3", (5120, 25600, 64, 64, 151936), 8, 40960, 1e-6, **BLOCKS),
    "qwen3-30b-a3b": preset(
        "qwen3_moe",
        (2048, 6144, 48, 32, 151936),
        4,
        40960,
        1e-6,
        **experts(128, 8, 768, head_dim=128, norm_topk_prob=True),
    ),
    "qwen3-vl-8b": preset("qwen3_vl", (4096, 12288, 36, 32, 151936), 8, 262144, 1e-6, **QWEN_ENCODER),
    "qwen3.5-35b-a3b": preset("qwen3_5_moe", (2048, 512, 40, 16, 248320), 2, 262144, 1e-6, **QWEN35, **QWEN_ENCODER),
    "deepseek-v3": preset("deepseek_v3", (7168, 18432, 61, 128, 129280), 128, 163840, 1e-6, **V3),
    "deepseek-v4-flash": preset("deepseek_v4", (4096, 2048, 43, 64, 129280), 1, 1048576, 1e-6, **V4),
    "kimi-k2": preset("kimi_k2", (7168, 18432, 61, 64, 163840), 64, 131072, 1e-6, **K2),
    "gpt-oss-120b": preset("gpt_oss", (2880, 2880, 36, 64, 201088), 8, 131072, 1e-5, **GPT_OSS),
    "gemma-4-31b": preset("gemma4", (5376, 21504, 60, 32, 262144), 16, 262144, 1e-6, **GEMMA4),
    "mixtral-8x7b": preset("mixtral", (4096, 14336, 32, 32, 32000), 8, 32768, 1e-5),
    "mistral-large-fp8": preset(
        "mistral", (12288, 28672, 88, 96, 32768), 8, 131072, 1e-5, sliding_window=None, quantization_config=FP8
    ),
    "glm-4.5-air": preset("glm4_moe", (4096, 10944, 46, 96, 151552), 8, 131072, 1e-5, **AIR),
    "glm-5": preset("glm_moe_dsa", (6144, 12288, 78, 64, 154880), 64, 202752, 1e-5, **GLM5),
    "minimax-m2": preset(
        "minimax_m2", (3072, 1536, 62, 48, 200064), 8, 196608, 1e-6, **experts(256, 8, 1536, rotary_dim=64), **BLOCKS
    ),
    "nemotron-3-nano": preset("nemotron_h", (2688, 1856, 52, 32, 131072), 2, 262144, 1e-5, **NANO),
    "phi-4": preset("phi3", (5120, 17920, 40, 40, 100352), 10, 16384, 1e-5),
}
