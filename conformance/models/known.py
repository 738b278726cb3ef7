"""The fields of a config that no layer is read from. Any that is not here is named as untested."""

import re
from typing import Any

from conformance.models.fields import Fields

#: Fields that change no kernel call in serving, whatever their value.
INERT = {
    "bookkeeping": """_name_or_path name_or_path _attn_implementation_autoset _commit_hash transformers_version
        model_type architectures tokenizer_class id2label label2id problem_type finetuning_task task_specific_params
        torchscript use_bfloat16 tf_legacy_loss return_dict return_dict_in_generate use_cache cache_implementation
        output_attentions output_hidden_states output_scores output_router_logits num_logits_to_keep is_decoder
        chunk_size_feed_forward tie_encoder_decoder ignore_index unsloth_fixed unsloth_version use_mamba_kernels""",
    "generation": """bad_words_ids begin_suppress_tokens suppress_tokens diversity_penalty do_sample early_stopping
        encoder_no_repeat_ngram_size no_repeat_ngram_size length_penalty max_length min_length
        model_max_length num_beam_groups num_beams num_return_sequences remove_invalid_values repetition_penalty
        temperature top_k top_p typical_p""",
    "training": """initializer_range pretraining_tp ep_size router_aux_loss_coef aux_loss_alpha seq_aux embd_pdrop
        resid_pdrop router_jitter_noise input_jitter_noise rescale_prenorm_residual time_step_floor time_step_max
        time_step_min""",
    "the values in rope's tables": """rope_theta swa_rope_theta rope_local_base_freq compress_rope_theta factor
        beta_fast beta_slow mscale mscale_all_dim attention_factor low_freq_factor high_freq_factor long_factor
        short_factor long_mscale short_mscale truncate original_max_position_embeddings initial_context_length
        max_position_embeddings yarn_only_types""",
    "layers that leave out a call of the others": """no_rope_layers no_rope_layer_interval indexer_types
        index_topk_freq index_topk_pattern index_skip_topk_offset num_kv_shared_layers""",
    "how an engine schedules its work": "chunk_size moe_shared_expert_overlap",
    "details of what another field switches on": """floor_scale attn_scale vocab_size_per_layer_input hc_eps
        hc_sinkhorn_iters activation_situ_beta activation_situ_linear_beta max_window_layers sliding_window""",
    "sizes that follow from others": "qk_head_dim expand",
    "the making of a quantized checkpoint": """producer version quantization_status global_compression_ratio observer
        observer_kwargs scale_dtype zp_dtype damp_percent damp_auto_increment true_sequential static_groups meta
        model_name_or_path model_file_base_name checkpoint_format pack_dtype is_marlin_format backend do_fuse
        batch_size dataset use_exllama exllama_config use_cuda_fp16 cache_block_outputs activation_scale_ub""",
}
INERT_NAMES = {name for names in INERT.values() for name in names.split()}
INERT_PATTERN = re.compile(r".*(_token_ids?|_token_index|_dropout|_placeholder)")
#: Beside a `text_config`, these describe the way from an encoder into the decoder.
ENCODER_PATTERN = re.compile(r"vision|image|video|audio|projector|^mm_|^spatial_merge")
DRAFT_PATTERN = re.compile(r"(^|_)(mtp|nextn)(_|$)")

#: The cases cover these only when they are false.
USUALLY_OFF = """add_cross_attention is_encoder_decoder mlp_bias use_bias lm_head_bias mamba_proj_bias residual_in_fp32
    use_double_wide_mlp use_mrope attention_out_bias qk_layernorm alibi replace_with_linear unshifted_sink
    use_prefill_window_in_sink_attention desc_act lm_head"""
#: Fields with the values at which the cases cover them.
USUAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(USUALLY_OFF.split(), (False,)),
    **dict.fromkeys(["mamba_ssm_dtype", "mamba_ssm_cache_dtype"], ("float32",)),
    "mamba_hidden_act": ("silu",),
    "output_gate_type": ("silu", "swish"),
    "time_step_limit": ([0.0, float("inf")], [0.0, {"__float__": "Infinity"}]),
    "use_bidirectional_attention": (False, "vision"),
    "hidden_size_per_layer_input": (0,),
    "actorder": (False, "weight", "static"),
    "fmt": ("e4m3", "float8_e4m3fn"),
}
MEANINGS = {
    "dual_chunk_attention_config": "dual chunk attention",
    "use_bidirectional_attention": "bidirectional attention",
    "alibi": "ALiBi",
    "hidden_size_per_layer_input": "an embedding for each layer",
    "num_hash_layers": "routing by token id",
    "attn_res_block_size": "attention over earlier layers' outputs",
    "transform_config": "weight transforms",
    **dict.fromkeys(
        ["sparse_attention_config", "index_topk_blocks", "blocksparse_block_size"], "block-sparse attention"
    ),
    **dict.fromkeys(["hc_mult", "hc_count"], "several residual streams"),
    **dict.fromkeys(["desc_act", "actorder"], "groups of reordered channels"),
    **dict.fromkeys(["quantization", "quantize"], "quantization in an unknown format"),
    **dict.fromkeys(["mlp_bias", "use_bias", "lm_head_bias", "mamba_proj_bias"], "biases on projections"),
}
MOST_NAMED = 40


def leftovers(config: Fields, is_wrapper: bool = False) -> list[str]:
    """What the fields that nothing has read may ask for."""
    found = []
    for path, name, value in config.unread():
        is_inert = name in INERT_NAMES or INERT_PATTERN.fullmatch(name) or DRAFT_PATTERN.search(name)
        is_of_an_encoder = is_wrapper and not path and ENCODER_PATTERN.search(name)
        if is_inert or is_of_an_encoder or value in USUAL.get(name, ()):
            continue
        meaning = MEANINGS.get(name, "a setting that the suite does not know")
        found.append(f"{meaning} ({path}{name:.60})")
    return list(dict.fromkeys(found))[:MOST_NAMED]
