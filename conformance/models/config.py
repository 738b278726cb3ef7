"""A Hugging Face config.json as the parts that one tensor-parallel rank computes with.

The presets' families and their relatives are known, also inside a `text_config`. A field that a config leaves out gets
the default that transformers gives it. A field that cannot be read, or that `--tp` does not divide, is named in a
message with exit status 2. With more ranks than KV heads, each rank holds a copy of one.
"""

import math
from dataclasses import replace
from typing import Any

from conformance.models import known
from conformance.models.families import FAMILIES, SIZES, Family
from conformance.models.fields import Fields
from conformance.models.layers import read_layers
from conformance.models.mixers import rope_settings, rope_type
from conformance.models.parts import Elementwise, Experts, Latent, Matrix, Model, Norm, Part, Weights
from conformance.models.quantization import BLOCK, Quantization, read_quantization, with_fp4_experts
from conformance.models.reading import Reading
from reports.outcome import UsageError

#: The bytes of an element.
DTYPES = {"bfloat16": 2, "float16": 2, "float32": 4}
SPELLINGS = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "float": "float32"}
#: Engines pad the vocabulary to a multiple of this before they split it.
VOCABULARY_STEP = 64
ENCODERS = {"vision_config": "an image encoder", "audio_config": "an audio encoder"}
MULTIPLIERS = "embedding_multiplier", "residual_multiplier", "logits_scaling"
EPS_NAMES = "rms_norm_eps", "layer_norm_epsilon", "layernorm_epsilon", "norm_eps", "layer_norm_eps"
#: How the `architectures` end whose output layer gives the next token's logits.
GENERATING = "causallm", "conditionalgeneration"


def split_config(values: dict[str, Any]) -> tuple[Fields, Fields, str]:
    """The outer fields, the text decoder's with its family's defaults, and the family's name.

    Without a `text_config`, the first two are one object.
    """
    top = Fields(values)
    is_nested = bool(top.part("text_config").values)
    given = top.part("text_config") if is_nested else top
    kind = (given.word("model_type") or top.word("model_type")).removesuffix("_text")
    family = FAMILIES.get(kind, Family())
    # A null window means none, but a null activation means the family's.
    stated = {key: value for key, value in given.values.items() if value is not None or key != "hidden_activation"}
    if not is_nested:
        text = Fields(family.defaults | stated)
        return text, text, kind
    sizes = dict(zip(SIZES, family.sizes, strict=False))
    return Fields(values | {"text_config": None}), Fields(sizes | family.defaults | stated, given.path), kind


def read_dtype(config: Fields) -> str | None:
    name = config.which("dtype", "torch_dtype")
    word = config.word(name).removeprefix("torch.")
    if not word:
        return None
    dtype = SPELLINGS.get(word, word)
    if dtype not in DTYPES:
        raise config.wrong(name, f"one of {', '.join(DTYPES)}")
    return dtype


def read_positions(text: Fields) -> int:
    positions = text.size("max_position_embeddings", 32768, most=1 << 31)
    rope = rope_settings(text)
    if rope_type(rope) != "yarn":
        return positions
    # YaRN stretches a model past `max_position_embeddings` without changing that field.
    stretched = rope.size("original_max_position_embeddings", positions) * rope.number("factor", 1.0)
    return max(positions, int(stretched))


def encoder_parameters(config: Any) -> int:
    """Roughly: those of its layers, as plain transformer layers."""
    encoder = Fields(config if isinstance(config, dict) else {})
    try:
        hidden = encoder.count("embed_dim", "hidden_size", "vt_hidden_size")
        width = encoder.count("intermediate_size", "vt_intermediate_size") or 4 * hidden
        layers = encoder.count("depth", "num_hidden_layers", "vt_num_hidden_layers")
    except UsageError:
        return 0
    return layers * hidden * (4 * hidden + 2 * width)


def find_quantization(top: Fields, text: Fields, side: Any) -> tuple[Quantization, list[str]]:
    """With the fields of its description that nothing reads. ModelOpt's own file is the one that engines go by."""
    described = [part.get(key) for part in (top, text) for key in ("quantization_config", "compression_config")]
    config = Fields({"quantization_config": next(filter(None, described), None)}).part("quantization_config")
    unknown = []
    if side is not None:
        own = Fields({"hf_quant_config": side}).part("hf_quant_config")
        own = own.part("quantization") if own.get("quantization") else own
        if own.get("quant_algo") or own.get("kv_cache_quant_algo"):
            config = own
        else:
            unknown.append("the quantization that hf_quant_config.json describes")
    found = read_quantization(config)
    if text.word("expert_dtype") == "fp4":
        found = with_fp4_experts(found)
    elif text.word("expert_dtype") not in ("", "fp8"):
        unknown.append("experts in an unknown format (expert_dtype)")
    return found, unknown + known.leftovers(config)


def assemble(at: Reading, layers: list[list[Part]], share: int, quantization: Quantization) -> list[Part]:
    """The parts of every layer in turn and then the output's, each matrix as the checkpoint stores it."""
    found = []
    for number, layer in enumerate(layers):
        for part in layer:
            if isinstance(part, Weights) and part.module:
                part = replace(part, module="", storage=quantization.storage(f"layers.{number}.{part.module}"))
            found.append(part)
    return [*found, Matrix("lm_head", at.hidden, share, "", quantization.storage("lm_head"))]


def size_of(parts: list[Part], embedding: int, itemsize: int) -> tuple[int, int]:
    """Parameters and bytes. Norms, biases and the scales of 8-bit weights are too few to count."""
    weights = [part for part in parts if isinstance(part, Weights)]
    parameters = sum(part.parameters for part in weights)
    bits = sum(part.parameters * (part.storage.bits or 8 * itemsize) for part in weights)
    return embedding + parameters, embedding * itemsize + int(bits) // 8


def splits_blocks(parts: list[Part]) -> bool:
    return any(
        part.activation.width % BLOCK and any(scheme.scales == "block" for scheme in part.storage.schemes)
        for part in parts
        if isinstance(part, Experts)
    )


def outside_the_layers(at: Reading, vocabulary: int) -> list[Part]:
    found: list[Part] = [Elementwise("layer_norm", at.hidden) if at.family.layer_norm else Norm(at.hidden)]
    if at.text.optional("final_logit_softcapping"):
        found.append(Elementwise("cap", vocabulary))
    return found + [Elementwise("scale", at.hidden) for name in MULTIPLIERS if at.text.optional(name)]


def read_remarks(top: Fields, at: Reading) -> list[str]:
    found = []
    if any(known.DRAFT_PATTERN.search(name) and value for name, value in at.text.values.items()):
        found.append("its layers that draft tokens are neither tested nor counted")
    own_code = [config.get("auto_map") for config in (top, at.text)]
    if any(own_code) and at.kind in FAMILIES:
        found.append("its own code (auto_map) is not run: the cases follow the family as engines serve it")
    return found


def read_gaps(top: Fields, parts: list[Part], quantization: Quantization) -> list[str]:
    gaps = [f"{what} ({key})" for key, what in ENCODERS.items() if top.get(key)]
    gaps += quantization.gaps
    if quantization.fp8_cache and any(isinstance(part, Latent) for part in parts):
        gaps.append("a latent cache in fp8: it is tested in the model's dtype")
    if splits_blocks(parts):
        gaps.append("experts whose blocks of scales this --tp splits, which engines refuse: try --expert-parallel")
    return gaps


def read_untested(top: Fields, at: Reading, of_quantization: list[str]) -> list[str]:
    """To be called last, since it names every field that has not been read by then."""
    found = [*at.family.untested, *at.untested]
    if at.kind not in FAMILIES:
        found.append(f"whatever sets {at.kind or 'this model'} apart from Llama (model_type)")
    if other_heads := [name for name in top.words("architectures") if not name.endswith(GENERATING)]:
        found.append(f"the output layer of {other_heads[0]:.60} (architectures)")
    top.ignore("hidden_size")  # A wrapper may repeat it.
    return found + of_quantization + known.leftovers(at.text) + known.leftovers(top, is_wrapper=top is not at.text)


def parse(name: str, values: Any, tp: int = 1, expert_parallel: bool = False, side: Any = None) -> Model:
    """`side` is what hf_quant_config.json holds, where the model has one."""
    if not isinstance(values, dict):
        raise UsageError("the config is not a JSON object")
    top, text, kind = split_config(values)
    family = FAMILIES.get(kind, Family())
    at = Reading(text, kind, family, text.size("hidden_size"), read_positions(text), tp, expert_parallel)

    layers = read_layers(at)
    vocabulary = text.size("vocab_size", top.get("vocab_size"))
    padded_vocabulary = math.ceil(vocabulary / VOCABULARY_STEP) * VOCABULARY_STEP
    share = math.ceil(padded_vocabulary / tp)
    quantization, unknown = find_quantization(top, text, side)
    parts = outside_the_layers(at, vocabulary) + assemble(at, layers, share, quantization)
    whole = parts if tp == 1 else assemble(at, read_layers(replace(at, tp=1)), vocabulary, quantization)

    remarks = read_remarks(top, at)
    of_text, of_top = read_dtype(text), read_dtype(top)
    if not (of_text or of_top):
        remarks.append("the config names no dtype, so it is tested in bfloat16")
    dtype = of_text or of_top or "bfloat16"

    itemsize = DTYPES[dtype]
    is_tied = top.flag("tie_word_embeddings", text.flag("tie_word_embeddings"))
    embedding_row = 0 if is_tied else at.hidden
    parameters, weight_bytes = size_of(whole, vocabulary * embedding_row, itemsize)
    _, rank_bytes = size_of(parts, share * embedding_row, itemsize)
    encoders = sum(encoder_parameters(top.get(key)) for key in ENCODERS)

    gaps = read_gaps(top, parts, quantization)
    eps = text.number(text.which(*EPS_NAMES), 1e-6, most=1.0)
    norm_offset = 1.0 if text.flag("use_gemma_norm") else 0.0
    biases = [text.flag("qkv_bias"), text.flag("attention_bias")]
    untested = read_untested(top, at, quantization.untested + unknown)

    return Model(
        name=name,
        family=kind,
        tp=tp,
        expert_parallel=any(isinstance(part, Experts) and part.remote for part in parts),
        dtype=dtype,
        layers=len(layers),
        hidden=at.hidden,
        vocabulary=vocabulary,
        vocabulary_share=share,
        positions=at.positions,
        eps=eps,
        norm_offset=norm_offset,
        qkv_bias=any(biases),
        fp8_cache=quantization.fp8_cache,
        parts=tuple(dict.fromkeys(parts)),
        rank_bytes=rank_bytes,
        encoder_bytes=encoders * itemsize,
        parameters=parameters + encoders,
        weight_bytes=weight_bytes + encoders * itemsize,
        probe=f"engine/family/model_type={family.probe}" if family.probe else "",
        untested=tuple(dict.fromkeys(untested)),
        gaps=tuple(dict.fromkeys(gaps)),
        remarks=tuple(remarks),
    )
