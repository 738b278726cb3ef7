"""The cases that a model adds, as rows for the tests of suites/test_model_rank.py."""

from typing import Any

from conformance.models.config import Model
from conformance.models.quantization import FP8
from conformance.oracle.sizes import KEYS, POSITIONS

Row = dict[str, Any]

#: A decode step and a prefill, each with a ragged last tile.
TOKENS = 1, 257
#: A prefill through a matrix has as many tokens as make this many products, which keeps its reference to a second.
PRODUCTS = 1 << 32


def context(model: Model) -> int:
    return min(model.positions, KEYS)


def products(model: Model) -> list[Row]:
    """Each projection in a decode step, where the sum is long, and in a prefill, where each term counts."""
    rows = []
    for name, (k, n) in model.projections.items():
        prefill = min(max(PRODUCTS // (k * n), 16), 1024) | 1  # Odd, so that the last tile is ragged.
        for recipe, m in (("positive", 1), ("owned", prefill)):
            rows.append({"matrix": name, "recipe": recipe, "m": m, "k": k, "n": n})
    return rows


def attention(model: Model) -> list[Row]:
    # Toy models have too few channels to give each key one.
    telling = "owned" if model.head >= 32 else "normal"
    rows = []
    for window in model.windows:
        shape = {"heads": (model.heads, model.kv_heads), "head": model.head, "window": window}
        long = (window or KEYS) + 300
        for batch, recipe, keys in (("ragged", telling, 300), ("ragged", "peaked", 300), ("long", telling, long)):
            sizes = {"batch": batch, "recipe": recipe, "keys": min(keys, context(model))}
            rows.append(shape | sizes | {"_scale": model.scale})
    return rows


def norms(model: Model) -> list[Row]:
    shapes: list[tuple[tuple[int, ...], int]] = [((), model.hidden)]
    if model.qk_norm:
        shapes.append(((model.heads,), model.head))
    return [
        {"recipe": recipe, "tokens": (tokens, *heads), "width": width, "eps": model.eps}
        for heads, width in shapes
        for recipe, tokens in (("normal", 1), ("spikes", 257), ("near-eps", 35), ("large", 6))
    ]


def plan(model: Model) -> dict[str, list[Row]]:
    """By test, without its `rank_`. A `dtype` is a name here, since this module must not import torch."""
    schemes = model.quantization.schemes
    widths = sorted({k for k, _ in model.projections.values()})
    lm_head = {"matrix": "lm_head", "recipe": "positive", "m": 4, "k": model.hidden, "n": model.vocabulary_share}
    rope = {"head": model.head, "rotary": model.rotary, "positions": min(model.positions, POSITIONS)}
    decoder = {"heads": (model.heads, model.kv_heads), "head": model.head, "rotary": model.rotary}
    decoder |= {"qk_norm": model.qk_norm, "qkv_bias": model.qkv_bias, "_eps": model.eps}
    ranks = {"world": model.tp, "width": model.hidden, "logits": model.vocabulary_share}
    head_counts = sorted({model.heads, model.kv_heads})

    def rows_of(rows: list[Row], needed: bool = True) -> list[Row]:
        return [{"dtype": model.dtype} | row for row in rows] if needed else []

    return {
        "memory": [{"weights": model.weight_bytes, "tp": model.tp}],
        "norm": rows_of(norms(model), model.rms_norm),
        "rope": rows_of([{"tokens": count, "heads": heads} | rope for heads in head_counts for count in TOKENS]),
        "swiglu": rows_of([{"tokens": count, "width": model.intermediate} for count in TOKENS], model.swiglu),
        "linear": rows_of(products(model), model.quantization.plain) + rows_of([lm_head]),
        "scaled": [
            {"dtype": scheme.dtype, "out": model.dtype, "scales": scheme.scales} | row
            for scheme in schemes
            for row in products(model)
        ],
        "cast": rows_of([{"to": FP8, "width": width} for width in widths], FP8 in model.dtypes),
        "quantize": rows_of([{"to": "int8", "width": width} for width in widths], "int8" in model.dtypes),
        "prefill": rows_of(attention(model)),
        "decode": rows_of(attention(model)),
        "cache_write": rows_of([{"tokens": n, "kv_heads": model.kv_heads, "head": model.head} for n in TOKENS]),
        "sampling": [{"classes": model.vocabulary}],
        "seeding": rows_of([{}]),
        "decoder": rows_of([decoder], model.swiglu and model.rms_norm),
        "collectives": rows_of([ranks], model.tp > 1),
    }
