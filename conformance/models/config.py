"""A Hugging Face config.json as the sizes that one tensor-parallel rank computes with."""

import math
from dataclasses import dataclass
from typing import Any

from conformance.models.families import FAMILIES, SIZES, UNTESTED, Family
from conformance.models.fields import Fields
from conformance.models.quantization import Quantization, read_quantization
from reports.outcome import UsageError

DTYPES = {"bfloat16": 2, "float16": 2, "float32": 4}
SPELLINGS = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "float": "float32"}
#: Engines pad the vocabulary to a multiple of this before they split it.
VOCABULARY_STEP = 64
MOST_HEADS, WIDEST_HEAD = 1024, 1024


@dataclass(frozen=True)
class Model:
    """`heads`, `kv_heads`, `intermediate` and `vocabulary_share` are one rank's."""

    name: str
    tp: int
    dtype: str
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head: int
    rotary: int
    scale: float
    eps: float
    vocabulary: int
    vocabulary_share: int
    positions: int
    windows: tuple[int | None, ...]  #: Each that some layer has; None where a layer sees every key.
    qk_norm: bool
    qkv_bias: bool
    gated: bool
    swiglu: bool
    rms_norm: bool
    tied: bool
    quantization: Quantization
    untested: tuple[str, ...]  #: What the model needs and no case tests.

    @property
    def dtypes(self) -> list[str]:
        """Its own, then those that it is quantized to."""
        quantized = [scheme.dtype for scheme in self.quantization.schemes]
        return list(dict.fromkeys([self.dtype, *quantized]))

    @property
    def projections(self) -> dict[str, tuple[int, int]]:
        """The input and output width of each matrix in a layer, fused as engines fuse them."""
        up, parts = ("gate_up_proj", 2) if self.gated else ("up_proj", 1)
        return {
            "qkv_proj": (self.hidden, (self.heads + 2 * self.kv_heads) * self.head),
            "o_proj": (self.heads * self.head, self.hidden),
            up: (self.hidden, parts * self.intermediate),
            "down_proj": (self.intermediate, self.hidden),
        }

    @property
    def weight_bytes(self) -> int:
        """On one rank, at the least: experts, norms and scales are not counted."""
        item = DTYPES[self.dtype]
        bits = self.quantization.bits or 8 * item
        layer = sum(k * n for k, n in self.projections.values()) * bits // 8
        embedding = self.vocabulary_share * self.hidden * item
        lm_head = 0 if self.tied else embedding
        return self.layers * layer + embedding + lm_head


def read_dtype(*configs: Fields) -> str | None:
    for config in configs:
        for name in ("dtype", "torch_dtype"):
            if word := config.word(name).removeprefix("torch."):
                if (word := SPELLINGS.get(word, word)) not in DTYPES:
                    raise config.wrong(name, f"one of {', '.join(DTYPES)}")
                return word
    return None


def read_windows(text: Fields, family: Family, layers: int, positions: int) -> tuple[int | None, ...]:
    if not text.flag("use_sliding_window", True) or text.get("sliding_window", 0) == 0:
        return (None,)
    window = text.size("sliding_window")
    if kinds := text.words("layer_types"):
        sliding = {kind == "sliding_attention" for kind in kinds}
    elif (full := text.get("max_window_layers")) is not None:
        full = 0 if full == 0 else text.size("max_window_layers")
        sliding = {full == 0, full < layers}
    else:
        sliding = {True, not family.alternating}
    if window >= positions:
        return (None,)
    return tuple(window if slides else None for slides in sorted(sliding))


def read_rotary(text: Fields, head: int) -> int:
    # transformers 5 moved the field into `rope_parameters`.
    moved = text.part("rope_parameters")
    holder = moved if moved.get("partial_rotary_factor") else text
    rotary = int(head * holder.number("partial_rotary_factor", 1.0, most=1.0))
    if rotary % 2 or not rotary:
        raise UsageError(f"head_dim and partial_rotary_factor leave {rotary} channels to rotate, which is not pairs")
    return rotary


def split(text: Fields, name: str, size: int, tp: int) -> int:
    if size % tp:
        raise UsageError(f"--tp {tp} does not divide {text.path}{name}, which is {size}")
    return size // tp


def read_untested(top: Fields, text: Fields) -> list[str]:
    found = [f"{what} ({name})" for name, what in UNTESTED.items() if text.get(name) or top.get(name)]
    if any(text.part(name).get("mrope_section") for name in ("rope_scaling", "rope_parameters")):
        found.append("multimodal rotary positions (mrope_section)")
    others = set(text.words("layer_types")) - {"full_attention", "sliding_attention"}
    found += [f"{kind:.60} layers (layer_types)" for kind in sorted(others)[:10]]
    heads = [name for name in top.words("architectures") if not name.endswith(("causallm", "conditionalgeneration"))]
    return found + [f"the output layer of {name:.60} (architectures)" for name in heads[:1]]


def parse(name: str, values: Any, tp: int = 1) -> Model:
    if not isinstance(values, dict):
        raise UsageError("the config is not a JSON object")
    top = Fields(values)
    given = top.part("text_config") if top.part("text_config").values else top
    kind = given.word("model_type") or top.word("model_type")
    family = FAMILIES.get(kind, Family())
    sizes = dict(zip(SIZES, family.sizes, strict=False)) if given is not top else {}
    text = Fields(sizes | family.defaults | given.values, given.path)

    hidden, layers = text.size("hidden_size"), text.size("num_hidden_layers")
    heads = text.size("num_attention_heads", most=MOST_HEADS)
    kv_heads = text.size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise text.wrong("num_key_value_heads", f"a divisor of num_attention_heads, which is {heads}")
    states_head = text.get("head_dim") is not None or text.get("kv_lora_rank")
    if not states_head and (hidden % heads or hidden > heads * WIDEST_HEAD):
        raise UsageError(f"{text.path}head_dim is missing, and hidden_size / num_attention_heads is no head size")
    head = text.size("head_dim", text.size("v_head_dim", max(1, hidden // heads)), most=WIDEST_HEAD)
    vocabulary = text.size("vocab_size", top.get("vocab_size"))
    padded = math.ceil(vocabulary / VOCABULARY_STEP) * VOCABULARY_STEP
    positions = text.size("max_position_embeddings", 32768, most=1 << 31)
    # YaRN stretches a model past `max_position_embeddings` without changing that field.
    for rope in map(text.part, ("rope_scaling", "rope_parameters")):
        if rope.word("rope_type", rope.word("type")) == "yarn":
            stretched = rope.size("original_max_position_embeddings", positions) * rope.number("factor", 1.0)
            positions = max(positions, int(stretched))

    untested = read_untested(top, text)
    if kind not in FAMILIES:
        untested.append(f"whatever sets {kind or 'this model'} apart from Llama (model_type)")
    key = "hidden_activation" if "hidden_activation" in text.values else "hidden_act"
    activation = text.word(key, family.defaults.get(key, "silu"))
    swiglu = family.gated and activation in ("silu", "swish")
    if not swiglu:
        untested.append(f"the activation {activation} ({key})")
    if family.layer_norm:
        untested.append("LayerNorm")
    if (dtype := read_dtype(given, top)) is None:
        untested.append("any dtype but bfloat16: the config names none (dtype, torch_dtype)")
    described = (part.part(key) for part in (top, given) for key in ("quantization_config", "compression_config"))
    quantization = read_quantization(next((part for part in described if part.values), Fields({})))

    return Model(
        name=name,
        tp=tp,
        dtype=dtype or "bfloat16",
        layers=layers,
        hidden=hidden,
        heads=split(text, "num_attention_heads", heads, tp),
        # Where there are more ranks than KV heads, several ranks hold a copy of each.
        kv_heads=1 if tp % kv_heads == 0 else split(text, "num_key_value_heads", kv_heads, tp),
        intermediate=split(text, "intermediate_size", text.size("intermediate_size"), tp),
        head=head,
        rotary=read_rotary(text, head),
        scale=text.number("query_pre_attn_scalar", head) ** -0.5,
        eps=text.number("rms_norm_eps", 1e-6, most=1.0),
        vocabulary=vocabulary,
        vocabulary_share=math.ceil(padded / tp),
        positions=positions,
        windows=read_windows(text, family, layers, positions),
        qk_norm=family.qk_norm,
        qkv_bias=family.qkv_bias or text.flag("attention_bias"),
        gated=family.gated,
        swiglu=swiglu,
        rms_norm=not family.layer_norm,
        tied=top.flag("tie_word_embeddings", text.flag("tie_word_embeddings")),
        quantization=quantization,
        untested=(*untested, *quantization.untested),
    )
