"""The half of a layer that mixes tokens through a state: the delta rule or Mamba-2."""

from conformance.models.parts import Conv, Elementwise, GatedNorm, Matrix, Norm, Part, Scan
from conformance.models.reading import MOST_HEADS, WIDEST_HEAD, Reading

#: The taps of a convolution: where the config gives none, and at most.
TAPS, MOST_TAPS = 4, 64


def delta(at: Reading) -> list[Part]:
    text = at.text
    key_heads, value_heads = at.share("linear_num_key_heads"), at.share("linear_num_value_heads")
    if value_heads % key_heads or value_heads > MOST_HEADS:
        raise text.wrong("linear_num_value_heads", f"a multiple of linear_num_key_heads up to {MOST_HEADS}")
    key = text.size("linear_key_head_dim", most=WIDEST_HEAD)
    value = text.size("linear_value_head_dim", most=WIDEST_HEAD)
    inner = value_heads * value
    channels = 2 * key_heads * key + inner
    module = "linear_attn.in_proj_qkvz" if at.kind == "qwen3_next" else "linear_attn.in_proj_qkv"
    return [
        Matrix("in_proj", at.hidden, channels + inner, module),
        Matrix("in_proj_ba", at.hidden, 2 * value_heads, ""),
        Matrix("out_proj", inner, at.hidden, "linear_attn.out_proj"),
        Conv(channels, text.size("linear_conv_kernel_dim", TAPS, most=MOST_TAPS), bias=False),
        Scan("delta", (key_heads, value_heads), key, value),
        GatedNorm(value, (value_heads,)),
    ]


def channel_delta(at: Reading) -> list[Part]:
    """Kimi's, with a decay for each channel. Its own config nests the sizes, and that of transformers does not."""
    text, nested = at.text, at.text.part("linear_attn_config")
    heads = at.split("linear_num_heads", text.size("linear_num_heads", nested.get("num_heads"), most=MOST_HEADS))
    head = text.size("linear_head_dim", nested.get("head_dim"), most=WIDEST_HEAD)
    taps = text.size("linear_conv_kernel_dim", nested.get("short_conv_kernel_size", TAPS), most=MOST_TAPS)
    inner = heads * head
    projections = 4 if nested.flag("use_full_rank_gate") else 3
    return [
        Matrix("in_proj", at.hidden, projections * inner, "self_attn.q_proj"),
        Matrix("decay_proj", head, inner, ""),
        Matrix("out_proj", inner, at.hidden, "self_attn.o_proj"),
        Conv(3 * inner, taps, bias=False),
        Scan("delta", (heads, heads), head, head, "channel"),
        Norm(head, (heads,)),
        Elementwise("gate", inner),
    ]


def mamba(at: Reading) -> list[Part]:
    text = at.text
    heads = at.share("mamba_num_heads")
    groups = at.share_or_copy("n_groups", text.size("n_groups", 8))
    if heads % groups or heads > MOST_HEADS:
        raise text.wrong("mamba_num_heads", f"a multiple of n_groups up to {MOST_HEADS}")
    head = text.size("mamba_head_dim", most=WIDEST_HEAD)
    state = text.size("ssm_state_size", most=WIDEST_HEAD)
    inner = heads * head
    channels = inner + 2 * groups * state
    return [
        Matrix("in_proj", at.hidden, inner + channels + heads, "mixer.in_proj"),
        Matrix("out_proj", inner, at.hidden, "mixer.out_proj"),
        Conv(channels, text.size("conv_kernel", TAPS, most=MOST_TAPS), text.flag("use_conv_bias")),
        Scan("ssm", (groups, heads), state, head),
        GatedNorm(inner, group=inner // groups),
    ]
