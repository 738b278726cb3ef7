"""The probe models, by transformers' `model_type`: two narrow layers with real head sizes.

With a default initialisation an ignored cap or sink stays below rounding. So windows, caps and rope tables are sized
for a few hundred tokens, and `gains` and `ranges` shape the weights until each feature counts.
"""

from dataclasses import dataclass, field, replace
from typing import Any

VOCABULARY = 256
WIDTH = 256
LAYERS = 2
EXPERTS = 16
CONTEXT = 1024


@dataclass(frozen=True)
class Family:
    #: In the keys of published checkpoints.
    config: dict[str, Any]
    #: Factors on the weights whose names match a pattern.
    gains: dict[str, float] = field(default_factory=dict)
    #: Weights that are drawn from a range of their own.
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)

    def but(self, **settings: Any) -> "Family":
        return replace(self, config=self.config | settings)


BASE = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": 512,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
}
HEADS_128 = BASE | {"head_dim": 128}
WINDOW = {"sliding_window": 24}
ALTERNATING = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
GEMMA = BASE | ALTERNATING | {"head_dim": 256, "query_pre_attn_scalar": 100, "tie_word_embeddings": True}
MIXTURE = {"num_experts_per_tok": 4, "moe_intermediate_size": 128, "norm_topk_prob": True}
GROUPED = MIXTURE | {
    "n_routed_experts": EXPERTS,
    "n_shared_experts": 1,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "first_k_dense_replace": 0,
    "num_nextn_predict_layers": 0,
}
STRETCHED = {"factor": 8.0, "original_max_position_embeddings": CONTEXT // 8}
YARN = STRETCHED | {"rope_type": "yarn", "beta_fast": 32.0, "beta_slow": 1.0}
LLAMA3_ROPE = STRETCHED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}

GEMMA3 = GEMMA | {
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
GPT_OSS = {
    **BASE,
    **ALTERNATING,
    "head_dim": 64,
    "num_attention_heads": 8,
    "rope_scaling": YARN | {"truncate": False},
    "num_local_experts": EXPERTS,
    "num_experts_per_tok": 4,
    "intermediate_size": WIDTH,
    "swiglu_limit": 7.0,
}
DEEPSEEK_V3 = {
    **BASE,
    **GROUPED,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": 128,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rope_interleave": True,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
}
QWEN3_NEXT = {
    **BASE,
    **MIXTURE,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "num_experts": EXPERTS,
    "shared_expert_intermediate_size": 128,
}

#: Sharper attention, with a larger share of the residual stream.
ATTENTIVE = {"q_proj|q_b_proj|q_norm": 1.5, "o_proj": 1.5}
#: Gemma multiplies its embedding by the root of the width.
GEMMA_GAINS = {"embed_tokens": WIDTH**-0.5}
GROUPED_GAINS = {"shared_experts.down_proj": 0.4}
CHOICE_BIAS = {"e_score_correction_bias": (-0.5, 0.3)}

FAMILIES = {
    "llama": Family(HEADS_128 | {"rope_scaling": LLAMA3_ROPE}, ATTENTIVE),
    "mistral": Family(HEADS_128 | WINDOW, ATTENTIVE),
    "qwen3": Family(HEADS_128, ATTENTIVE),
    "qwen3_moe": Family(HEADS_128 | MIXTURE | {"num_experts": EXPERTS}, ATTENTIVE | {"down_proj": 2.0}),
    "gemma2": Family(GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 2.0}, GEMMA_GAINS),
    "gemma3_text": Family(GEMMA3, GEMMA_GAINS),
    "gpt_oss": Family(
        GPT_OSS,
        {"o_proj.weight": 3.0, "gate_up_proj": 4.0, "down_proj$": 0.15},
        # Near the log-sum-exp of each layer's scores, so that a sink takes about half of the softmax.
        {r"0\.self_attn.sinks": (4.0, 5.5), r"1\.self_attn.sinks": (6.5, 8.0)},
    ),
    "deepseek_v3": Family(DEEPSEEK_V3, GROUPED_GAINS | {"o_proj": 1.5}, CHOICE_BIAS),
    "qwen3_next": Family(
        QWEN3_NEXT,
        ATTENTIVE | {"experts.down_proj": 2.0},
        # A slow decay, so that a state outlasts a chunk.
        {"A_log": (-6.0, -2.0), "dt_bias": (0.0, 0.0)},
    ),
    "glm4_moe": Family(
        HEADS_128 | GROUPED | {"partial_rotary_factor": 0.5, "attention_bias": True, "use_qk_norm": True},
        ATTENTIVE | GROUPED_GAINS,
        CHOICE_BIAS,
    ),
}
