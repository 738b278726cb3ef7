"""The cases that a model adds, as rows for the tests of suites/test_model_rank.py."""

from typing import Any

from conformance.models.config import Model
from conformance.models.quantization import FP8

Row = dict[str, Any]

#: The far ends that the contract names; the answer says how far a model's context was tested.
KEYS, POSITIONS = 32768, 131072
#: A decode step and a prefill, each with a ragged last tile.
TOKENS = 1, 257
#: A prefill through a matrix has as many tokens as make this many products, which keeps its reference to a second.
PRODUCTS = 1 << 32


def context(model: Model) -> int:
    return min(model.positions, KEYS)


def products(model: Model) -> list[Row]:
    """Each projection in a decode step, where the sum is long, and in a prefill, where each term counts."""
    return [
        {"matrix": name, "recipe": recipe, "m": m, "k": k, "n": n}
        for name, (k, n) in model.projections.items()
        for recipe, m in (("positive", 1), ("owned", min(max(PRODUCTS // (k * n), 16), 1024) | 1))
    ]


def attention(model: Model, batches: list[tuple[str, str]]) -> list[Row]:
    shape = {"heads": (model.heads, model.kv_heads), "head": model.head}
    return [
        shape | {"window": window, "batch": batch, "recipe": recipe, "keys": keys, "_scale": model.scale}
        for window in model.windows
        for batch, recipe in batches
        for keys in [min(context(model), (window or KEYS) + 300 if batch == "long" else 300)]
    ]


def plan(model: Model) -> dict[str, list[Row]]:
    """By test, without its `rank_`. A `dtype` is a name here, since this module must not import torch."""
    quantization, own = model.quantization, {"dtype": model.dtype}
    lm_head = {"matrix": "lm_head", "recipe": "positive", "m": 4, "k": model.hidden, "n": model.vocabulary_share}
    normed = [((), model.hidden), *[((model.heads,), model.head)] * model.qk_norm] * model.rms_norm
    inputs = sorted({k for k, _ in model.projections.values()})
    # Toy models have too few channels to give each key one.
    telling = "owned" if model.head >= 32 else "normal"
    batches = [("ragged", telling), ("ragged", "peaked"), ("long", telling)]
    rope = {"head": model.head, "rotary": model.rotary, "positions": min(model.positions, POSITIONS)}
    return {
        "memory": [{"weights": model.weight_bytes, "tp": model.tp}],
        "norm": [
            own | {"recipe": recipe, "tokens": (tokens, *heads), "width": width, "eps": model.eps}
            for heads, width in normed
            for recipe, tokens in (("normal", 1), ("spikes", 257), ("near-eps", 35), ("large", 6))
        ],
        "rope": [
            own | {"tokens": tokens, "heads": heads} | rope
            for heads in sorted({model.heads, model.kv_heads})
            for tokens in TOKENS
        ],
        "swiglu": [own | {"tokens": tokens, "width": model.intermediate} for tokens in TOKENS if model.swiglu],
        "linear": [own | row for row in [*products(model) * quantization.plain, lm_head]],
        "scaled": [
            {"dtype": scheme.dtype, "out": model.dtype, "scales": scheme.scales} | row
            for scheme in quantization.schemes
            for row in products(model)
        ],
        "cast": [own | {"to": FP8, "width": k} for k in inputs if any(s.dtype == FP8 for s in quantization.schemes)],
        "quantize": [
            own | {"to": "int8", "width": k} for k in inputs if any(s.dtype == "int8" for s in quantization.schemes)
        ],
        "prefill": [own | row for row in attention(model, batches)],
        "decode": [own | row for row in attention(model, batches)],
        "cache_write": [own | {"tokens": tokens, "kv_heads": model.kv_heads, "head": model.head} for tokens in TOKENS],
        "sampling": [{"classes": model.vocabulary}],
        "seeding": [own],
        "decoder": [
            own
            | {"heads": (model.heads, model.kv_heads), "head": model.head, "rotary": model.rotary}
            | {"qk_norm": model.qk_norm, "qkv_bias": model.qkv_bias, "_eps": model.eps}
        ]
        * (model.swiglu and model.rms_norm),
        "collectives": [own | {"world": model.tp, "width": model.hidden, "logits": model.vocabulary_share}]
        * (model.tp > 1),
    }
