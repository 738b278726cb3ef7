"""Which kinds of layer a model has, in each of the ways that configs say it."""

import math
from collections.abc import Sequence
from functools import cache
from typing import TypeVar

from conformance.models import mixers, mlps, recurrences
from conformance.models.fields import Fields
from conformance.models.parts import Part
from conformance.models.reading import Reading

Item = TypeVar("Item")
#: The kinds of a layer's first half, and of its second.
FULL, SLIDING, LINEAR, MAMBA = "full_attention", "sliding_attention", "linear_attention", "mamba"
DENSE, SPARSE = "dense", "sparse"
MOST_LAYERS = 10_000
#: Nemotron-NAS rounds the width of an MLP up to a multiple of this.
NAS_WIDTH_STEP = 256
#: Nemotron-H's layers have only one half each.
HALVES = {"*": FULL, "attention": FULL, "m": MAMBA, LINEAR: MAMBA, "-": DENSE, "mlp": DENSE, "e": SPARSE, "moe": SPARSE}
#: Engines serve Llama 4's chunks as sequences of their own, through the usual calls.
SPELLINGS = dict.fromkeys(["attention", "chunked_attention", "deepseek_sparse_attention", "indexed_attention"], FULL)
SPELLINGS |= {"moe": SPARSE}


def repeated(items: Sequence[Item], count: int) -> list[Item]:
    """A list may also have the layers that draft tokens, or only one period."""
    return [items[number % len(items)] for number in range(count)]


def mixer_kinds(text: Fields, count: int) -> list[str]:
    nested = text.part("linear_attn_config")
    nested.ignore("full_attn_layers")
    text.ignore("attention_chunk_size")
    interval = text.count("full_attention_interval")
    period = text.count("_sliding_window_pattern", "sliding_window_pattern")
    slides = text.flag("use_sliding_window", True) and text.count("sliding_window", "sliding_window_size") > 0
    if kinds := text.words("layer_types"):
        kinds = [SPELLINGS.get(kind, kind) for kind in kinds]
    elif pattern := text.numbers("hybrid_layer_pattern"):
        kinds = [SLIDING if mark else FULL for mark in pattern]
    elif linear := nested.numbers("kda_layers"):
        kinds = [LINEAR if number + 1 in linear else FULL for number in range(count)]
    elif interval or period:
        other = LINEAR if interval else SLIDING
        kinds = [other if (number + 1) % (interval or period) else FULL for number in range(count)]
    else:
        first = text.count("max_window_layers")
        kinds = [SLIDING if number >= first else FULL for number in range(count)]
    return [FULL if kind == SLIDING and not slides else kind for kind in repeated(kinds, count)]


def mlp_kinds(text: Fields, count: int) -> list[str]:
    first_sparse = text.count("first_k_dense_replace")
    dense = text.numbers("mlp_only_layers")
    step = text.count("decoder_sparse_step", "interleave_moe_layer_step") or 1
    frequency = text.get("moe_layer_freq")
    listed = text.numbers("moe_layers")
    if not text.flag("enable_moe_block", True) or not text.count(*mlps.EXPERT_COUNTS):
        text.ignore("norm_topk_prob", "moe_intermediate_size", *mlps.TOP_KS, *mlps.EXPERT_COUNTS)
        return [DENSE] * count
    if kinds := text.words("mlp_layer_types"):
        return repeated([SPELLINGS.get(kind, kind) for kind in kinds], count)
    if frequency and isinstance(frequency, list):
        sparse = repeated(text.numbers("moe_layer_freq"), count)
    elif listed:
        sparse = [number in listed for number in range(count)]
    else:
        every = text.count("moe_layer_freq") or 1
        sparse = [
            number >= first_sparse and number not in dense and number % every == 0 and (number + 1) % step == 0
            for number in range(count)
        ]
    return [SPARSE if is_sparse else DENSE for is_sparse in sparse]


def half(at: Reading, kind: str) -> list[Part]:
    text = at.text
    if kind == DENSE:
        return mlps.dense(at)
    if kind == SPARSE:
        return mlps.experts(at)
    if text.get("o_lora_rank"):
        return mixers.compressed(at)
    if kind == MAMBA and text.get("mamba_num_heads"):
        return recurrences.mamba(at)
    if kind == LINEAR and text.get("linear_num_key_heads"):
        return recurrences.delta(at)
    if kind == LINEAR and (text.get("linear_num_heads") or text.get("linear_attn_config")):
        return recurrences.channel_delta(at)
    if kind not in (FULL, SLIDING):
        at.untested.append(f"{kind:.60} layers, which are sized as attention (layer_types)")
        kind = FULL
    return mixers.latent(at) if text.get("kv_lora_rank") else mixers.attention(at, kind)


def nas_layer(at: Reading, block: Fields) -> list[Part]:
    """A layer of Nemotron-NAS, whose halves each have their own size or are left out."""
    attention, ffn = block.part("attention"), block.part("ffn")
    group = attention.count("n_heads_in_group")
    multiple = ffn.number("ffn_mult", 1.0, most=1000)
    found = []
    if not attention.flag("no_op") and group:
        found += mixers.attention(at, FULL, group)
    if not ffn.flag("no_op"):
        width = max(1, int(2 * multiple * at.hidden / 3))
        found += mlps.dense(at, math.ceil(width / NAS_WIDTH_STEP) * NAS_WIDTH_STEP)
    return found


def read_layers(at: Reading) -> list[list[Part]]:
    text = at.text
    read = cache(lambda kind: half(at, kind))
    # A model that has no such layer may still have these fields.
    text.ignore("intermediate_size", "intermediate_size_mlp", "dense_intermediate_size")
    text.ignore("add_swa_attention_sink_bias", "add_full_attention_sink_bias", "moe_router_dtype")
    text.ignore(*(name for names in mixers.OWN_SIZES[SLIDING].values() for name in names))
    pattern = text.words("layers_block_type") or list(str(text.get("hybrid_override_pattern", "")).lower())
    blocks = text.items("block_configs")
    count = text.size("num_hidden_layers", len(pattern or blocks) or None, most=MOST_LAYERS)
    if blocks:
        return [nas_layer(at, block) for block in blocks]
    if pattern and text.get("mamba_num_heads"):
        text.ignore("hybrid_override_pattern", *mlps.EXPERT_COUNTS)
        return [read(HALVES.get(mark, mark)) for mark in repeated(pattern, count)]
    if pattern:
        at.untested.append("its mix of layers, which are all sized as attention (layers_block_type)")
    halves = zip(mixer_kinds(text, count), mlp_kinds(text, count), strict=True)
    return [read(mixer) + read(mlp) for mixer, mlp in halves]
