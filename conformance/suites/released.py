"""The rows that the tests of every op had in release 0.1.0. Baselines and waivers rely on their ids and inputs.

A new op needs nothing here.
"""

import math
from functools import partial
from typing import Any

import torch

from conformance.device.placing import UNALIGNED
from conformance.harness.catalogue import Group, Row
from conformance.ops import activation, attention, matmul, norm, rope
from conformance.ops.declaration import Call
from conformance.oracle.draw import Draw
from conformance.oracle.grids import BF16, E4M3, FLOATS, FP16, FP32, NARROW, grid

FORMS = ["attention", "varlen_attention", "paged_attention"]
BYTES = [torch.int8, E4M3]
STRIDED = ["rows", "offset", "columns", "steps"]
UNEXPANDED = [*STRIDED, "transposed", "permuted"]
EVERY_LAYOUT = [*UNEXPANDED, "expanded"]


def subject(row: Row) -> tuple[object, ...]:
    """What a row tests, whatever its sizes."""
    values = {name.lstrip("_"): value for name, value in row.items()}
    return tuple(values.get(name) for name in ("op", "dtype", "out", "to", "argument", "layout", "order"))


def of(method: str, name: str = "", smoke: int = 0, **axes: Any) -> Group:
    """Rows of one method, whose ids do not name it."""
    return Group(grid(**axes, _op=method), name=name, smoke=smoke)


def swiglu_of_rank(draw: Draw, dtype: torch.dtype, rank: int = 3) -> Call:
    return activation.inputs.typical(draw, dtype, {2: (8,), 3: (3, 8)}[rank])


def cast_with_nan(draw: Draw, dtype: torch.dtype, to: torch.dtype) -> Call:
    call = matmul.inputs.conversion(draw, dtype, to, (64,))
    call["t"][::5] = math.nan
    return call


def attention_views(dtype: torch.dtype, op: str, arguments: list[str], layouts: list[str]) -> Group:
    rows = grid(dtype=dtype, op=op, argument=arguments, layout=layouts)
    for row in rows:
        row["_recipe"] = "normal" if row["argument"] in ("q", "k", "v", "mask") else "owned"
    return Group(rows)


def attention_nans(op: str) -> Group:
    sample = partial(attention.inputs.with_nan, op=op)
    return Group(grid(dtype=FLOATS, op=op, argument=["q", "k", "v"], _sample=sample))


scaled_view = partial(of, "scaled_matmul", "scaled_view", dtype=BYTES, out=BF16)
OWNED: Row = {"_recipe": "owned", "_m": 64}
#: With another argument as the view, these have a row-major weight.
ROW_MAJOR: Row = {"_order": "rows"}
SCALES = ["scale_a", "scale_b"]
write_view = partial(of, "write_kv_cache", "cache_write_view", _sample=partial(attention.cache.write, padding="mixed"))
SMALL: Row = {"_tokens": (3, 8), "_width": 128}

RELEASED = {
    "test_view": [
        of("swiglu", smoke=1, dtype=FLOATS, layout=EVERY_LAYOUT, _argument="x", _sample=swiglu_of_rank),
        of("swiglu", dtype=FLOATS, layout=["rows", "transposed"], rank=2, _argument="x", _sample=swiglu_of_rank),
        Group(grid(dtype=FLOATS, op=FORMS, argument="all", layout=["rows", "steps"]), smoke=2),
        attention_views(BF16, "attention", ["q", "k", "v"], EVERY_LAYOUT),
        attention_views(BF16, "attention", ["mask"], [*STRIDED, "transposed", "expanded"]),
        attention_views(BF16, "varlen_attention", ["q", "k", "v"], UNEXPANDED),
        attention_views(BF16, "varlen_attention", ["cu_seqlens_q", "cu_seqlens_k"], ["steps", "offset"]),
        attention_views(BF16, "paged_attention", ["q", "k_cache", "v_cache"], UNEXPANDED),
        attention_views(BF16, "paged_attention", ["block_table"], [*STRIDED, "transposed"]),
        attention_views(BF16, "paged_attention", ["seq_lens"], ["steps", "offset"]),
        *(attention_views(FP32, op, ["q", "k", "v"], ["permuted"]) for op in ("attention", "varlen_attention")),
        write_view(dtype=BF16, argument=["k", "v", "k_cache", "v_cache"], layout=[*STRIDED, "permuted"]),
        write_view(dtype=BF16, argument="slots", layout=["steps", "offset"]),
        write_view(dtype=[FP16, FP32], argument=["k", "v_cache"], layout="steps"),
        of("rms_norm", dtype=FLOATS, argument="x", layout=EVERY_LAYOUT, **SMALL),
        of("rms_norm", dtype=FLOATS, argument="x", layout=["rows", "transposed"], tokens=8, _width=128),
        of("rms_norm", dtype=FLOATS, argument="weight", layout=["offset", "steps"], **SMALL),
        of("rope", dtype=FLOATS, argument="x", layout=EVERY_LAYOUT),
        of("rope", dtype=BF16, argument=["cos", "sin"], layout=["rows", "offset", "columns", "transposed"]),
        of("rope", dtype=BF16, argument="positions", layout=["steps", "offset", "expanded"]),
        of("rope", dtype=BF16, argument="all", layout=["rows", "steps"], interleaved=True, rotary=64),
        of(
            "linear",
            "linear_view",
            dtype=FLOATS,
            argument=["x", "weight"],
            layout=[*STRIDED, "transposed", "expanded"],
            _m=64,
        ),
        of("linear", "linear_view", dtype=BF16, argument="x", layout=["permuted", "rows"], m=(3, 8)),
        scaled_view(argument="a", layout=[*STRIDED, "transposed"], **OWNED, **ROW_MAJOR),
        scaled_view(argument="b", layout=[*STRIDED, "transposed"], **OWNED),
        scaled_view(argument=SCALES, layout=["rows", "columns"], _k=4096, **OWNED, **ROW_MAJOR),
        of(
            "cast",
            "cast_view",
            dtype=BF16,
            to=[E4M3, FP32],
            layout=["rows", "columns", "transposed", "expanded", "offset", "unaligned"],
            _argument="t",
        ),
    ],
    "test_unaligned": [
        of("swiglu", dtype=FLOATS, layout=UNALIGNED, _argument="x"),
        Group(grid(dtype=FLOATS, op=FORMS, layout=UNALIGNED, _argument="all")),
        of(
            "write_kv_cache",
            "cache_write_unaligned",
            dtype=FLOATS,
            _argument="all",
            _layout="unaligned",
            _sample=attention.cache.write,
        ),
        of("rms_norm", dtype=FLOATS, layout=UNALIGNED, _argument="all"),
        of("rope", dtype=FLOATS, layout=UNALIGNED, _argument="all"),
        of("linear", "linear_unaligned", dtype=FLOATS, layout=UNALIGNED, _argument="all"),
        of(
            "scaled_matmul",
            "scaled_unaligned",
            dtype=BYTES,
            out=BF16,
            argument=["a", "b"],
            _layout="unaligned",
            **ROW_MAJOR,
        ),
    ],
    "test_history": [
        of("swiglu", smoke=1, dtype=FLOATS, _tokens=4),
        Group(grid(dtype=FLOATS, op=FORMS), smoke=1),
        of("rms_norm", dtype=FLOATS, _tokens=4, _width=128),
        of("rope", dtype=FLOATS, _tokens=4, _positions=64),
        of("linear", "linear_history", dtype=FLOATS, _m=4),
        of("scaled_matmul", "scaled_history", dtype=BYTES, out=BF16),
        of("cast", "cast_history", dtype=BF16, to=[E4M3, FP32], _shape=(4, 64)),
    ],
    "test_nan": [
        of("swiglu", dtype=FLOATS, _sample=activation.inputs.with_nan),
        of("rms_norm", dtype=FLOATS, _sample=partial(norm.inputs.typical, recipe="nan")),
        of("rope", dtype=FLOATS, _sample=partial(rope.inputs.typical, recipe="nan")),
        of("linear", "linear_nan", dtype=FLOATS, _sample=partial(matmul.inputs.linear, recipe="nan")),
        of("scaled_matmul", "scaled_nan", dtype=E4M3, out=BF16, _sample=partial(matmul.inputs.scaled, recipe="nan")),
        of("cast", "cast_nan", dtype=BF16, to=[FP16, FP32, E4M3], _sample=cast_with_nan),
        of("cast", "cast_nan", dtype=FP32, to=NARROW, _sample=cast_with_nan),
        *map(attention_nans, FORMS),
    ],
    "test_bias": [
        of("swiglu", smoke=1, dtype=NARROW),
        of("rms_norm", dtype=NARROW),
        of("rope", dtype=NARROW, interleaved=[False, True]),
        of("linear", "linear_bias", dtype=NARROW),
        of("scaled_matmul", "scaled_bias", dtype=torch.int8, out=NARROW),
    ],
    "test_empty": [
        of("swiglu", smoke=1, dtype=FLOATS, tokens=[0, (2, 0)], _width=64),
        of("rms_norm", dtype=FLOATS, tokens=[0, (2, 0)]),
        of("rope", dtype=FLOATS, interleaved=[False, True], _tokens=0),
        of("linear", "linear_empty", dtype=FLOATS, m=[0, (2, 0)]),
        of("scaled_matmul", "scaled_empty", dtype=BYTES, out=BF16, scales=["row+column", "tensor"], _m=0),
    ],
}
