"""What a `model_type` says that its config does not: transformers' defaults, and what the family's code does."""

from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Family:
    #: The values of fields that a config leaves out. What a family's code always does is here too, as the field with
    #: which another family would ask for it.
    defaults: dict[str, Any] = field(default_factory=dict)
    #: The defaults of `SIZES`, which only a nested `text_config` leaves out.
    sizes: tuple[int, ...] = ()
    probe: str = ""  #: The family of the `engine` area that runs the same code.
    gated: bool = True
    layer_norm: bool = False
    rope: bool = True
    #: What checkpoints call a layer's attention, its MLP and its shared expert.
    modules: tuple[str, str, str] = ("self_attn", "mlp", "shared_experts")
    untested: tuple[str, ...] = ()

    @property
    def attention_module(self) -> str:
        return self.modules[0]

    def given(self, **defaults: Any) -> "Family":
        return replace(self, defaults=self.defaults | defaults)


SIZES = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size"

QWEN = {
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
QWEN2 = QWEN | {"qkv_bias": True}
QWEN3 = QWEN | {"use_qk_norm": True}
QWEN_NEXT = QWEN3 | {
    "head_dim": 256,
    "num_key_value_heads": 2,
    "partial_rotary_factor": 0.25,
    "use_gemma_norm": True,
    "attn_output_gate": True,
    "full_attention_interval": 4,
    "norm_topk_prob": True,
}
QWEN_MODULES = "self_attn", "mlp", "shared_expert"
GEMMA = {
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "max_position_embeddings": 8192,
    "use_gemma_norm": True,
}
GEMMA2 = GEMMA | {"num_key_value_heads": 4, "sliding_window": 4096, "query_pre_attn_scalar": 256}
GEMMA3 = GEMMA2 | {"max_position_embeddings": 131072, "use_qk_norm": True, "sliding_window_pattern": 6}
GEMMA4 = GEMMA3 | {
    "use_gemma_norm": False,
    "query_pre_attn_scalar": 1,
    "sliding_window": 512,
    "global_head_dim": 512,
    "enable_moe_block": False,
    "norm_topk_prob": True,
    "hidden_size_per_layer_input": 256,
}
MISTRAL = {"num_key_value_heads": 8, "max_position_embeddings": 131072}
MIXTRAL = MISTRAL | {"rms_norm_eps": 1e-5, "num_local_experts": 8, "num_experts_per_tok": 2, "norm_topk_prob": True}
SPARSE_MODULES = "self_attn", "block_sparse_moe", "shared_experts"
STEERED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "norm_topk_prob": True}
DEEPSEEK = Family(STEERED | {"rope_interleave": True}, probe="deepseek_v3")
LLAMA4 = {
    "head_dim": 128,
    "num_key_value_heads": 8,
    "intermediate_size_mlp": 16384,
    "num_local_experts": 16,
    "num_experts_per_tok": 1,
    "n_shared_experts": 1,
    "attention_chunk_size": 8192,
}
LLAMA4_CODE = {"scoring_func": "sigmoid", "use_qk_norm": True, "attn_temperature_tuning": True, "rope_interleave": True}
CLAMPED = {"hidden_act": "swigluoai", "swiglu_limit": 7.0, "swiglu_alpha": 1.702}
GPT_OSS = CLAMPED | {
    "head_dim": 64,
    "sliding_window": 128,
    "sliding_window_pattern": 2,
    "attention_bias": True,
    "norm_topk_prob": True,
    "add_swa_attention_sink_bias": True,
    "add_full_attention_sink_bias": True,
}
PHI = {
    "hidden_act": "gelu_new",
    "partial_rotary_factor": 0.5,
    "max_position_embeddings": 2048,
    "qkv_bias": True,
    "layer_norm_eps": 1e-5,
}
MINIMAX = STEERED | {"head_dim": 128, "use_qk_norm": True}

FAMILIES = {
    "llama": Family({"max_position_embeddings": 2048}, (4096, 11008, 32, 32, 32000), "llama"),
    "llama4": Family(LLAMA4 | LLAMA4_CODE, modules=("self_attn", "feed_forward", "shared_expert")),
    "nemotron-nas": Family(),
    "granite": Family(),
    "seed_oss": Family({"head_dim": 128}),
    "olmo2": Family({"use_qk_norm": True, "qk_norm_type": "per_layer"}),
    "mistral": Family(MISTRAL | {"sliding_window": 4096}, (4096, 14336, 32, 32, 32000), "mistral"),
    "ministral3": Family(MISTRAL | {"head_dim": 128}),
    "mixtral": Family(MIXTRAL, (4096, 14336, 32, 32, 32000), modules=SPARSE_MODULES),
    "mistral4": Family({"rope_interleave": True, "norm_topk_prob": True}),
    "qwen2": Family(QWEN2, (4096, 22016, 32, 32, 151936)),
    "mimo": Family(QWEN2),
    "qwen2_vl": Family(QWEN2 | {"num_key_value_heads": 8, "mrope_section": [16, 24, 24]}),
    "qwen2_moe": Family(QWEN2 | {"num_key_value_heads": 16, "num_experts": 60}, modules=QWEN_MODULES),
    "qwen3": Family(QWEN3 | {"head_dim": 128}, (4096, 22016, 32, 32, 151936), "qwen3"),
    "qwen3_moe": Family(QWEN3 | {"num_key_value_heads": 4, "num_experts": 128}, probe="qwen3_moe"),
    "qwen3_vl": Family(QWEN3 | {"head_dim": 128, "mrope_section": [24, 20, 20], "mrope_interleaved": True}),
    "qwen3_next": Family(QWEN_NEXT, probe="qwen3_next", modules=QWEN_MODULES),
    "qwen3_5": Family(QWEN_NEXT | {"mrope_section": [11, 11, 10], "mrope_interleaved": True}, modules=QWEN_MODULES),
    "deepseek_v2": Family({"rope_interleave": True}),
    "deepseek_v3": DEEPSEEK,
    "deepseek_v32": replace(DEEPSEEK, probe=""),
    "deepseek_v4": Family(
        DEEPSEEK.defaults | {"scoring_func": "sqrtsoftplus", "add_swa_attention_sink_bias": True},
        modules=("attn", "ffn", "shared_experts"),
    ),
    "kimi_linear": Family(STEERED | {"mla_use_nope": True}, modules=SPARSE_MODULES),
    "gpt_oss": Family(GPT_OSS, probe="gpt_oss"),
    "gemma": Family(GEMMA | {"num_key_value_heads": 16}, (3072, 24576, 28, 16, 256000)),
    "gemma2": Family(
        GEMMA2 | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0, "sliding_window_pattern": 2},
        (2304, 9216, 26, 8, 256000),
        "gemma2",
    ),
    "gemma3": Family(GEMMA3, (2304, 9216, 26, 8, 262208), "gemma3_text"),
    "gemma4": Family(GEMMA4),
    "glm4": Family({"head_dim": 128, "attention_bias": True, "partial_rotary_factor": 0.5, "rope_interleave": True}),
    "glm4_moe": Family(STEERED | {"head_dim": 128, "partial_rotary_factor": 0.5}, probe="glm4_moe"),
    "minimax_m2": Family(MINIMAX | {"qk_norm_type": "per_layer"}, modules=SPARSE_MODULES),
    "minimax_m3": Family(MINIMAX | CLAMPED | {"use_gemma_norm": True}, modules=SPARSE_MODULES),
    "mimo_v2_flash": Family(STEERED),
    "step3p5": Family(
        STEERED | {"use_qk_norm": True, "use_gemma_norm": True, "use_head_wise_attn_gate": True},
        modules=("self_attn", "moe", "share_expert"),
    ),
    "nemotron_h": Family(
        STEERED | {"hidden_act": "relu2", "layer_norm_epsilon": 1e-5, "use_conv_bias": True},
        gated=False,
        rope=False,
        modules=("mixer", "mixer", "shared_experts"),
    ),
    "phi": Family(PHI, (2048, 8192, 24, 32, 51200), gated=False, layer_norm=True),
    "phi3": Family({"rms_norm_eps": 1e-5, "max_position_embeddings": 4096}, (3072, 8192, 32, 32, 32064)),
    "phimoe": Family(
        MIXTRAL | {"num_local_experts": 16}, layer_norm=True, modules=SPARSE_MODULES, untested=("its two-pass router",)
    ),
}
FAMILIES["qwen3_vl_moe"] = FAMILIES["qwen3_vl"].given(norm_topk_prob=True)
#: Families that are read as another is.
ALIKE = {
    "ministral": "mistral",
    "olmo3": "olmo2",
    "qwen2_5_vl": "qwen2_vl",
    "qwen3_5_moe": "qwen3_5",
    "kimi_k2": "deepseek_v3",
    "glm": "glm4",
    "glm4_moe_lite": "deepseek_v32",
    "glm_moe_dsa": "deepseek_v32",
    "minimax_m3_vl": "minimax_m3",
    "step3p7": "step3p5",
    "deci": "nemotron-nas",
}
FAMILIES |= {name: FAMILIES[other] for name, other in ALIKE.items()}
