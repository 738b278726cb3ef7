"""The half of a layer that mixes tokens: attention or latent attention, with its norms and rotary positions."""

import math

from conformance.models.fields import Fields
from conformance.models.parts import Attention, Elementwise, Indexer, Latent, Matrix, Norm, Part, Rope
from conformance.models.reading import MOST_HEADS, WIDEST_HEAD, Reading
from reports.outcome import UsageError

MOST_CHOSEN_KEYS = 1 << 14
#: They differ only in the values of their tables.
ROPE_TYPES = (
    "default",
    "linear",
    "dynamic",
    "yarn",
    "deepseek_yarn",
    "llama3",
    "longrope",
    "su",
    "mrope",
    "proportional",
)
#: By kind of layer, the names under which its heads can differ from the model's.
OWN_SIZES = {
    "sliding_attention": {
        "num_attention_heads": ("swa_num_attention_heads", "num_sliding_attention_heads"),
        "num_key_value_heads": ("swa_num_key_value_heads",),
        "head_dim": ("swa_head_dim",),
        "v_head_dim": ("swa_v_head_dim",),
    },
    "full_attention": {
        "num_key_value_heads": ("num_global_key_value_heads",),
        "head_dim": ("global_head_dim", "attention_head_dim"),
    },
}


def rope_settings(text: Fields, kind: str = "full_attention") -> Fields:
    """transformers 5 renamed the field, and lets each kind of layer have its own."""
    settings = text.part(text.which("rope_parameters", "rope_scaling"))
    return settings.part(kind) if settings.get(kind) else settings


def rope_type(settings: Fields) -> str:
    return settings.word(settings.which("rope_type", "type"), "default")


def ropes(at: Reading, kind: str, counts: tuple[int, ...], head: int, rotary: int = 0) -> list[Part]:
    """`counts` are the numbers of query heads and of KV heads. Without `rotary`, the config says how much turns."""
    text, settings = at.text, rope_settings(at.text, kind)

    def holder(name: str) -> Fields:
        """A field may be among rope's settings, which win, or beside them."""
        text.ignore(name)
        return text if settings.get(name) is None else settings

    if rope_type(settings) not in ROPE_TYPES:
        at.untested.append(f"the rotary positions {rope_type(settings)} (rope_type)")
    fraction = holder("partial_rotary_factor").number("partial_rotary_factor", 1.0, most=1.0)
    if rope_type(settings) == "proportional":
        fraction = 1.0  # It turns the whole head, part of it by an angle of 0.
    rotary = rotary or text.size("rotary_dim", int(head * fraction) or 1, most=head)
    if rotary % 2:
        raise UsageError(f"head_dim and partial_rotary_factor leave {rotary} channels to rotate, which is not pairs")
    sections = tuple(map(int, holder("mrope_section").numbers("mrope_section")))
    in_turns = holder("mrope_interleaved").flag("mrope_interleaved")
    if sections and (len(sections) != 3 or 2 * sum(sections) != rotary):
        at.untested.append("multimodal positions whose three sections do not fill the rotary size (mrope_section)")
        sections = ()
    found: list[Part] = []
    if text.flag("attn_temperature_tuning") or settings.optional("llama_4_scaling_beta"):
        found.append(Elementwise("scale", counts[0] * head))
    if not at.family.rope:
        return found
    interleaved = text.flag("rope_interleave")
    for heads in sorted(counts):
        found.append(Rope(heads, head, rotary, interleaved))
        if sections:
            found.append(Rope(heads, head, rotary, interleaved, sections, in_turns))
    return found


def head_norms(at: Reading, heads: int, kv_heads: int, head: int) -> list[Part]:
    style = at.text.word("qk_norm_type", "per_head")
    if not at.text.flag("use_qk_norm"):
        return []
    if style == "per_layer":
        return [Norm(heads * head), Norm(kv_heads * head)]
    if style != "per_head":
        at.untested.append(f"the norm {style} (qk_norm_type)")
    return [Norm(head, (heads,))]


def window_of(at: Reading, kind: str) -> int | None:
    if kind != "sliding_attention":
        return None
    window = at.text.size(at.text.which("sliding_window", "sliding_window_size"))
    return window if window < at.positions else None


def head_sizes(at: Reading, kind: str, group: int) -> tuple[int, int, int, int]:
    """One rank's query heads and KV heads, and the sizes of a key and of a value."""
    text = at.text

    def name(usual: str) -> str:
        own = text.which(*OWN_SIZES[kind].get(usual, ()), usual)
        return usual if text.get(own) is None else own

    all_heads = text.size(name("num_attention_heads"), most=MOST_HEADS)
    all_kv_heads = max(1, all_heads // group) if group else text.size(name("num_key_value_heads"), all_heads)
    if all_heads % all_kv_heads:
        raise text.wrong("num_key_value_heads", f"a divisor of num_attention_heads, which is {all_heads}")
    if text.get(name("head_dim")) is None and (at.hidden % all_heads or at.hidden > all_heads * WIDEST_HEAD):
        raise UsageError(f"{text.path}head_dim is missing, and hidden_size / num_attention_heads is no head size")
    head = text.size(name("head_dim"), at.hidden // all_heads, most=WIDEST_HEAD)
    value = text.size(name("v_head_dim"), head, most=WIDEST_HEAD)
    if value != head:
        at.untested.append("a paged cache whose keys and values differ in size (v_head_dim)")
    heads = at.split("num_attention_heads", all_heads)
    kv_heads = at.share_or_copy("num_key_value_heads", all_kv_heads)
    return heads, kv_heads, head, value


def attention(at: Reading, kind: str, group: int = 0) -> list[Part]:
    """With `group`, so many query heads share a KV head."""
    text, module = at.text, at.family.attention_module
    heads, kv_heads, head, value = head_sizes(at, kind, group)
    scale = text.optional("attention_multiplier") or text.number("query_pre_attn_scalar", head) ** -0.5
    sinks = text.flag("add_swa_attention_sink_bias" if kind == "sliding_attention" else "add_full_attention_sink_bias")
    softcap = text.optional("attn_logit_softcapping")
    found: list[Part] = [Attention((heads, kv_heads), head, value, scale, window_of(at, kind), softcap, sinks)]
    width = (heads + kv_heads) * head
    if not (text.flag("attention_k_eq_v") and kind == "full_attention"):
        width += kv_heads * value
    if text.flag(text.which("attn_output_gate", "attention_output_gate")):
        width += heads * value
        found.append(Elementwise("gate", heads * value))
    if text.flag("use_head_wise_attn_gate"):
        found += [Matrix("g_proj", at.hidden, heads, ""), Elementwise("gate", heads * value)]
    if text.optional("attention_value_scale"):
        found.append(Elementwise("scale", kv_heads * value))
    found += [
        Matrix("qkv_proj", at.hidden, width, f"{module}.q_proj"),
        Matrix("o_proj", heads * value, at.hidden, f"{module}.o_proj"),
    ]
    return found + head_norms(at, heads, kv_heads, head) + ropes(at, kind, (heads, kv_heads), head)


def indexer(at: Reading, query_width: int, rotary: int) -> list[Part]:
    """Each rank has all of it."""
    text, module = at.text, f"{at.family.attention_module}.indexer"
    if not text.count("index_topk"):
        return []
    heads = text.size("index_n_heads", most=MOST_HEADS)
    head = text.size("index_head_dim", most=WIDEST_HEAD)
    found: list[Part] = [
        Indexer(heads, head, text.size("index_topk", most=MOST_CHOSEN_KEYS)),
        Matrix("indexer_q", query_width, heads * head, f"{module}.wq_b"),
        Matrix("indexer_k", at.hidden, head, f"{module}.wk"),
        Elementwise("layer_norm", head),
    ]
    interleaved = text.flag("indexer_rope_interleave")
    return [*found, Rope(heads, head, rotary, interleaved)] if 0 < rotary <= head else found


def latent_heads(at: Reading) -> int:
    # These describe the keys as transformers expands them, and no call of an engine.
    at.text.ignore("num_key_value_heads", "head_dim")
    return at.split("num_attention_heads", at.text.size("num_attention_heads", most=MOST_HEADS))


def yarn_gain(settings: Fields) -> float:
    """What DeepSeek's YaRN multiplies queries and keys by."""
    if "yarn" not in rope_type(settings):
        return 1.0
    return 0.1 * (settings.optional("mscale_all_dim") or 0) * math.log(settings.number("factor", 1.0)) + 1


def latent(at: Reading) -> list[Part]:
    text, module, heads = at.text, at.family.attention_module, latent_heads(at)
    rank = text.size("kv_lora_rank", most=WIDEST_HEAD)
    plain = text.size("qk_nope_head_dim", most=WIDEST_HEAD)
    value = text.size("v_head_dim", most=WIDEST_HEAD)
    rotary, query_rank = text.count("qk_rope_head_dim"), text.count("q_lora_rank")
    if rotary > WIDEST_HEAD:
        raise text.wrong("qk_rope_head_dim", "a head size")
    scale = (plain + rotary) ** -0.5 * yarn_gain(rope_settings(text)) ** 2
    found: list[Part] = [
        Latent(heads, (rank + rotary, rank), (plain + rotary, value), scale, text.count("index_topk") or None),
        Matrix("qkv_a_proj", at.hidden, query_rank + rank + rotary, f"{module}.kv_a_proj_with_mqa"),
        Matrix("q_b_proj", query_rank or at.hidden, heads * (plain + rotary), f"{module}.q_b_proj"),
        Matrix("kv_b_proj", rank, heads * (plain + value), f"{module}.kv_b_proj"),
        Matrix("o_proj", heads * value, at.hidden, f"{module}.o_proj"),
        *(Norm(width) for width in (query_rank, rank) if width),
    ]
    if text.flag("mla_use_output_gate"):
        found += [Matrix("g_proj", at.hidden, heads * value, f"{module}.g_proj"), Elementwise("gate", heads * value)]
    if rotary and not text.flag("mla_use_nope"):
        found += ropes(at, "full_attention", (heads, 1), rotary, rotary)
    return found + indexer(at, query_rank or at.hidden, rotary)


def compressed(at: Reading) -> list[Part]:
    """DeepSeek V4: one head that is both key and value, over a window and over compressed keys."""
    text, module, heads = at.text, at.family.attention_module, latent_heads(at)
    head = text.size("head_dim", most=WIDEST_HEAD)
    rotary = text.size("qk_rope_head_dim", 64, most=WIDEST_HEAD)
    query_rank, out_rank = text.size("q_lora_rank"), text.size("o_lora_rank")
    groups = at.share_or_copy("o_groups", text.size("o_groups"))
    text.ignore("compress_ratios", "compress_rates")
    at.untested.append("compressing keys, and sinks beside chosen keys (compress_ratios)")
    found: list[Part] = [
        Attention((heads, 1), head, head, head**-0.5, window_of(at, "sliding_attention"), sinks=True),
        Latent(heads, (head, head), (head, head), head**-0.5, text.count("index_topk") or None),
        Matrix("qkv_a_proj", at.hidden, query_rank + head, f"{module}.wq_a"),
        Matrix("q_b_proj", query_rank, heads * head, f"{module}.wq_b"),
        *[Matrix("o_a_proj", heads * head // groups, out_rank, f"{module}.wo_a")] * groups,
        Matrix("o_proj", groups * out_rank, at.hidden, f"{module}.wo_b"),
        Norm(query_rank),
        Norm(head, (heads,)),
    ]
    return found + ropes(at, "full_attention", (heads, 1), rotary, rotary) + indexer(at, query_rank, rotary)
