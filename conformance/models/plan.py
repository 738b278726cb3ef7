"""The cases that a model adds, as rows for the tests of suites/test_model_rank.py."""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from conformance.models import parts
from conformance.models.parts import FP8, Model, Scheme
from conformance.oracle.sizes import KEYS, POSITIONS

Row = dict[str, Any]
#: A test, without its `rank_`, and one of its rows. A dtype is a name here, since this module must not import torch.
Planned = tuple[str, Row]

PREFIX = "model/rank_"
#: A decode step and a prefill, each with a ragged last tile.
TOKENS = 1, 257
#: A prefill through a matrix has as many tokens as make this many products, which keeps its reference to a second.
PRODUCTS = 1 << 32
LEAST_PREFILL, MOST_PREFILL = 16, 1024
#: The weights in one of an expert's matrices, above which a case has only one such expert.
LARGE_EXPERT = 1 << 23
#: The keys of the longest sequence in latent attention and its indexer.
LATENT_KEYS = 8321
#: What a row means by leaving out a value that stays out of its id.
UNSET: dict[str, Row] = {"norm": {"_offset": 0.0}, "add_norm": {"_offset": 0.0}, "memory": {"_encoder": 0}}
#: The tests that run in every mode. The others do only where their op's declaration says so.
IN_EVERY_MODE = ("memory", "decoder")
#: The method that each test is for, where its rows do not name one.
OPS = {
    "add_norm": "add_rms_norm",
    "argmax": "argmax",
    "cache_write": "write_kv_cache",
    "cast": "cast",
    "conv": "causal_conv",
    "decode": "paged_attention",
    "delta": "delta_rule",
    "dequant": "dequant_linear",
    "experts": "experts",
    "gated_norm": "gated_rms_norm",
    "indexer": "index_scores",
    "latent": "latent_attention",
    "linear": "linear",
    "merge": "merge_attention",
    "norm": "rms_norm",
    "prefill": "varlen_attention",
    "quantize": "quantize",
    "rope": "rope",
    "route": "route",
    "sample": "sample",
    "sampling": "multinomial",
    "scaled": "scaled_matmul",
    "ssm": "ssm_scan",
    "swiglu": "swiglu",
    "top_k": "top_k",
}


def context(model: Model) -> int:
    return min(model.positions, KEYS)


def switched_on(**options: Any) -> Row:
    return {name: value for name, value in options.items() if value}


def padded(width: int, scheme: Scheme) -> int:
    """Engines pad a shard to whole groups of scales."""
    group = scheme.group or 1
    return math.ceil(width / group) * group


def named(scheme: Scheme, k: int) -> Row:
    """As the `moe` and `matmul` areas name it."""
    if scheme.format == "int4":
        return {"scheme": "int4-zeros" if scheme.zeros else "int4", "group": scheme.group or k}
    name = f"{scheme.format}-blocks" if scheme.scales == "block" else scheme.format
    return {"scheme": name, "fp8": FP8} if scheme.format in ("fp8", "nvfp4") else {"scheme": name}


def products(model: Model, matrix: parts.Matrix) -> Iterator[Planned]:
    """In a decode step, where the sum is long, and in a prefill, where each term counts."""
    prefill = min(max(PRODUCTS // matrix.parameters, LEAST_PREFILL), MOST_PREFILL)
    prefill |= 1  # Odd, so that the last tile is ragged.
    batches = [("positive", 4)] if matrix.name == "lm_head" else [("positive", 1), ("owned", prefill)]
    for recipe, m in batches:
        row = {"matrix": matrix.name, "recipe": recipe, "m": m, "k": matrix.k, "n": matrix.n}
        if not matrix.storage.schemes:
            yield "linear", row
        for scheme in matrix.storage.schemes:
            yield quantized_product(model, scheme, row)


def quantized_product(model: Model, scheme: Scheme, row: Row) -> Planned:
    if scheme.is_8_bit:
        scales = {"block": scheme.group} if scheme.scales == "block" else {"scales": scheme.scales}
        return "scaled", {"dtype": scheme.dtype, "out": model.dtype} | scales | row
    # The reference takes minutes over a 4-bit matrix of which every term counts.
    recipe = "exact" if row["recipe"] == "positive" else row["recipe"]
    return "dequant", named(scheme, row["k"]) | row | {"recipe": recipe, "k": padded(row["k"], scheme)}


def conversions(matrix: parts.Matrix) -> Iterator[Planned]:
    """Of the activations that go into a matrix of 8 bits."""
    for scheme in matrix.storage.schemes:
        row = {"to": scheme.dtype, "width": padded(matrix.k, scheme)}
        if scheme.format == "fp8" and scheme.scales != "block":
            yield "cast", row
        if scheme.format == "int8" or scheme.scales in ("row", "row+column", "block"):
            yield "quantize", row | switched_on(group=scheme.group, power_of_two=scheme.power_of_two)


def expert_options(part: parts.Experts) -> Row:
    gate = {"geglu": "gelu", "relu2": "relu2"}.get(part.activation.op, "silu")
    options: Row = {"gate": gate}
    if gate == "silu":
        options.update(part.activation.options)
    if part.bias:
        options["bias"] = "both"
    if part.weight_input:
        options["weight_input"] = True
    if part.remote:
        options["routing"] = "remote"
    return options


def experts(part: parts.Experts) -> Iterator[Planned]:
    """One or two at their true size, and then all of the rank's at a small one: together they would fill the host."""
    for scheme in part.storage.schemes or [Scheme("float")]:
        true_size = padded(part.hidden, scheme), padded(part.activation.width, scheme)
        few = 1 if math.prod(true_size) > LARGE_EXPERT else 2
        for count, tokens, (hidden, width) in ((few, 1, true_size), (few, 17, true_size), (part.count, 67, (128, 128))):
            row = {"experts": count, "top_k": min(count, part.top_k), "tokens": tokens}
            sizes = {"hidden": hidden, "width": width}
            yield "experts", named(scheme, math.gcd(hidden, width)) | row | sizes | expert_options(part)


def attention(model: Model, part: parts.Attention) -> Iterator[Planned]:
    # Toy models have too few channels to give each key one.
    telling = "owned" if part.head >= 32 else "normal"
    shape = {"heads": part.heads, "head": part.head, "window": part.window}
    options = {"_scale": part.scale} | switched_on(_softcap=part.softcap, sinks=part.sinks)
    long = min((part.window or KEYS) + 300, context(model))
    cache = {"cache": FP8} if model.fp8_cache else {}
    value = {} if part.value == part.head else {"value": part.value}
    for batch, recipe, keys in (("ragged", telling, 300), ("ragged", "peaked", 300), ("long", telling, long)):
        row = shape | {"batch": batch, "recipe": recipe, "keys": min(keys, context(model))} | options
        yield "prefill", row | value
        yield "decode", row
        if cache and recipe == telling:
            yield "decode", row | cache
    for tokens in TOKENS:
        row = {"tokens": tokens, "kv_heads": part.heads[1], "head": part.head}
        yield "cache_write", row
        if cache:
            yield "cache_write", row | cache


def latent(model: Model, part: parts.Latent) -> Iterator[Planned]:
    for recipe, keys in (("owned", 300), ("peaked", 300), ("owned", LATENT_KEYS)):
        row = {"heads": part.heads, "head": part.cached, "recipe": recipe, "keys": min(keys, context(model))}
        yield "latent", row | {"_scale": part.scale} | switched_on(chosen=part.chosen)
    if part.expanded != part.cached:
        # Engines expand a long context in pieces, and merge the results.
        head, value = part.expanded
        row = {"heads": (part.heads, part.heads), "head": head, "value": value, "batch": "long", "keys": 140}
        yield "prefill", row | {"recipe": "owned", "lse": True, "_scale": part.scale}
        yield "merge", {"tokens": 33, "heads": part.heads, "head": value}


def norms(model: Model, part: parts.Norm) -> Iterator[Planned]:
    for recipe, tokens in (("normal", 1), ("spikes", 257), ("near-eps", 35), ("large", 6)):
        row = {"recipe": recipe, "tokens": (tokens, *part.heads), "width": part.width, "eps": model.eps}
        row |= switched_on(_offset=model.norm_offset)
        yield "norm", row
        if part == parts.Norm(model.hidden) and tokens in TOKENS:
            yield "add_norm", row


def rows_of(model: Model, part: parts.Part) -> Iterator[Planned]:
    match part:
        case parts.Matrix():
            yield from products(model, part)
            yield from conversions(part)
        case parts.Experts():
            yield from experts(part)
        case parts.Attention():
            yield from attention(model, part)
        case parts.Latent():
            yield from latent(model, part)
        case parts.Norm():
            yield from norms(model, part)
        case parts.Indexer(heads, head, chosen):
            yield "indexer", {"heads": heads, "head": head, "keys": min(LATENT_KEYS, context(model))}
            yield "top_k", {"dtype": None, "width": max(context(model), chosen), "k": chosen}
        case parts.Elementwise(kind, width):
            yield "elementwise", {"kind": kind, "width": width}
        case _:
            for tokens in TOKENS:
                yield from in_batch(model, part, tokens)


def in_batch(model: Model, part: parts.Part, tokens: int) -> Iterator[Planned]:
    row: Row = {"tokens": tokens}
    sequences = {"lengths": (1, 1, 1) if tokens == 1 else (70, 1)}
    match part:
        case parts.Activation("swiglu", width, options):
            yield "swiglu", row | {"width": width} | dict(options)
        case parts.Activation(op, width, options) if op:
            yield "activation", {"op": op} | row | {"width": width} | dict(options)
        case parts.Rope(heads, head, rotary, interleaved, sections, in_turns):
            row |= {"heads": heads, "head": head, "rotary": rotary, "positions": min(model.positions, POSITIONS)}
            yield "rope", row | switched_on(interleaved=interleaved, sections=sections, sections_interleaved=in_turns)
        case parts.Router():
            yield "route", row | vars(part) | {"bias": "small" if part.bias else "none"}
        case parts.GatedNorm(width, heads, group):
            row = {"tokens": (tokens, *heads), "width": width, "eps": model.eps}
            yield "gated_norm", row | switched_on(group=group, gate_first=bool(group))
        case parts.Conv():
            yield "conv", vars(part) | sequences
        case parts.Scan(kind, heads, key, value, decay):
            options_of_kind = {"decay": decay} if kind == "delta" else {"skip": True}
            yield kind, {"heads": heads, "key": key, "value": value} | options_of_kind | sequences


def decoder(model: Model) -> Row:
    """The model's kinds of layer in the small decoder, with its first heads."""
    row: Row = {}
    if model.each(parts.Latent):
        row = {"mixer": "latent"}
    elif heads := model.each(parts.Attention):
        first = heads[0]
        rotary = next((rope.rotary for rope in model.each(parts.Rope) if rope.head == first.head), first.head)
        row = {"heads": first.heads, "head": first.head, "rotary": rotary}
        row |= {"qk_norm": any(norm.heads for norm in model.each(parts.Norm)), "qkv_bias": model.qkv_bias}
    if scans := model.each(parts.Scan):
        row["mixer"] = scans[0].kind
    if model.each(parts.Experts):
        row["mlp"] = "experts"
    return row | {"_eps": model.eps}


def planned(model: Model) -> Iterator[Planned]:
    """A row is in the model's dtype unless it names another, or None for a test that takes no dtype."""
    encoder = switched_on(_encoder=model.encoder_bytes // model.tp)
    yield "memory", {"dtype": None, "weights": model.rank_bytes, "tp": model.tp} | encoder
    for part in model.parts:
        yield from rows_of(model, part)
    yield "sampling", {"dtype": None, "classes": model.vocabulary}
    yield "sample", {"dtype": None, "vocabulary": model.vocabulary}
    yield "argmax", {"vocabulary": model.vocabulary}
    yield "seeding", {}
    yield "decoder", decoder(model)
    if model.tp > 1:
        yield "collectives", {"world": model.tp, "width": model.hidden, "logits": model.vocabulary_share}


def case_id(test: str, row: Row) -> str:
    """As the catalogue writes it."""

    def word(value: object) -> str:
        return ("+".join(map(word, value)) or "none") if isinstance(value, tuple) else str(value).lower()

    return f"{PREFIX}{test}/" + ",".join(f"{name}={word(value)}" for name, value in row.items() if name[0] != "_")


@cache
def plans(models: Sequence[Model]) -> list[dict[str, Planned]]:
    """For each model, its cases by id. Models share a case only if they agree in the values that its id leaves out."""
    taken: dict[str, Row] = {}
    found = []
    for model in models:
        own = {}
        for test, given in planned(model):
            row = {"dtype": model.dtype} | given
            if row["dtype"] is None:
                del row["dtype"]
            if taken.setdefault(case_id(test, row), row) != row:
                row = {name.lstrip("_"): value for name, value in (UNSET.get(test, {}) | row).items()}
            own[case_id(test, row)] = test, row
        found.append(own)
    return found


def ops(model: Model) -> list[str]:
    return sorted({row.get("op") or OPS.get(test, "") for test, row in planned(model)} - {""})
