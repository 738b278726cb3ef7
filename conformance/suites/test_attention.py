"""Attention: what the dense, packed and paged forms have in common."""

from typing import Any

import torch

from conformance.checks.kernel import judge, judge_bias, judge_history, judge_layout
from conformance.harness.catalogue import cases, rule
from conformance.harness.device import Device
from conformance.inputs import attention
from conformance.inputs.draw import Draw
from conformance.inputs.grids import BF16, FLOATS, FP16, FP32, KEYS, NARROW, grid

FORMS = ["attention", "varlen_attention", "paged_attention"]
HEAD_SIZES = [32, 40, 48, 64, 72, 80, 96, 100, 112, 120, 128, 160, 192, 224, 256]
HEADS = [
    (1, 1),
    (3, 3),
    (3, 1),
    (8, 8),
    (10, 2),
    (12, 2),
    (14, 2),
    (16, 1),
    (24, 8),
    (28, 4),
    (32, 8),
    (34, 2),
    (36, 3),
]
HEADS += [(40, 40), (48, 2), (64, 2), (71, 1), (96, 2), (128, 1), (128, 8), (128, 128)]

TENSORS = {
    "attention": ["q", "k", "v", "mask"],
    "varlen_attention": ["q", "k", "v"],
    "paged_attention": ["q", "k_cache", "v_cache", "block_table"],
}
VIEWS = [
    *(row for op in FORMS for row in grid(op=op, argument=TENSORS[op], layout=["rows", "steps", "columns", "offset"])),
    *(row for op in FORMS for row in grid(op=op, argument=TENSORS[op][:3], layout=["permuted", "transposed"])),
    *grid(op="attention", argument=TENSORS["attention"], layout="expanded"),
    *grid(op="attention", argument="mask", layout="transposed"),
    *grid(op="varlen_attention", argument=["cu_seqlens_q", "cu_seqlens_k"], layout=["steps", "offset"]),
    *grid(op="paged_attention", argument="seq_lens", layout=["steps", "offset"]),
    *grid(op="paged_attention", argument="block_table", layout="transposed"),
]


@rule("precision.bound", also=["precision.float32"])
@cases(grid(dtype=BF16, recipe=["normal", "offset"], op=FORMS, keys=384), smoke=6)
@cases(grid(dtype=FLOATS, recipe=["normal", "owned", "peaked", "offset", "tiny"], op=FORMS, keys=[128, 1280]))
@cases(grid(dtype=FLOATS, recipe=["rising", "falling", "creeping", "sink", "flat"], op=FORMS, keys=4224))
@cases(grid(dtype=BF16, recipe=["sink", "flat"], op=FORMS, keys=KEYS, heads=(1, 1)))
@cases(grid(dtype=FP16, recipe="flat", op=FORMS, keys=KEYS, heads=(1, 1)))
def test_scores(device: Device, draw: Draw, op: str, dtype: torch.dtype, recipe: str, **shape: Any) -> None:
    judge(device, attention.single(draw, op, dtype, recipe, queries=8, **shape))


@rule("precision.bound")
@cases(grid(dtype=BF16, op=FORMS, head=HEAD_SIZES, recipe=["owned", "normal"]))
@cases(grid(dtype=[FP16, FP32], op=FORMS, head=[32, 64, 80, 96, 160, 256], recipe="peaked"))
@cases(grid(dtype=BF16, op=FORMS, heads=HEADS, recipe="owned"))
@cases(grid(dtype=[FP16, FP32], op=FORMS, heads=[(8, 8), (14, 2), (48, 2)], recipe="owned"))
def test_heads(device: Device, draw: Draw, op: str, dtype: torch.dtype, **shape: Any) -> None:
    judge(device, attention.small(draw, op, dtype, **shape))


@rule("range.serving")
@cases(grid(dtype=FLOATS, recipe=["low", "high", "wide", "loud", "loud-q", "loud-k"], op=FORMS), smoke=3)
def test_range(device: Device, draw: Draw, op: str, dtype: torch.dtype, recipe: str) -> None:
    judge(device, attention.single(draw, op, dtype, recipe, 1024), "range.serving")


@rule("range.float32")
@cases(grid(dtype=FLOATS, op=FORMS, recipe="extreme"))
@cases(grid(dtype=[BF16, FP32], op=FORMS, recipe=["extreme-q", "extreme-k"]))
def test_extremes(device: Device, draw: Draw, op: str, dtype: torch.dtype, recipe: str) -> None:
    judge(device, attention.single(draw, op, dtype, recipe, 256), "range.float32")


@rule("range.nan")
@cases(grid(dtype=FLOATS, op=FORMS, argument=["q", "k", "v"]))
def test_nan(device: Device, draw: Draw, op: str, dtype: torch.dtype, argument: str) -> None:
    judge(device, attention.with_nan(draw, op, dtype, argument), "range.nan")


@rule("precision.bias")
@cases(grid(dtype=NARROW, op=FORMS))
def test_bias(device: Device, draw: Draw, op: str, dtype: torch.dtype) -> None:
    # Few keys, so that outputs spread over many steps of the dtype.
    judge_bias(device, attention.single(draw, op, dtype, "positive", 16, heads=(128 if op == FORMS[2] else 16, 16)))


@rule("layout.aligned")
@cases(grid(dtype=FLOATS, op=FORMS, argument="all", layout=["rows", "steps"]), smoke=2)
@cases({"dtype": BF16} | row for row in VIEWS)
@cases(grid(dtype=FP32, op=FORMS[:2], argument=["q", "k", "v"], layout="permuted"))
def test_view(device: Device, draw: Draw, op: str, dtype: torch.dtype, argument: str, layout: str) -> None:
    judge_layout(device, attention.small(draw, op, dtype, "owned" if "_" in argument else "normal"), argument, layout)


@rule("layout.any")
@cases(grid(dtype=FLOATS, op=FORMS, layout=["unaligned", "unaligned-rows"]))
def test_unaligned(device: Device, draw: Draw, op: str, dtype: torch.dtype, layout: str) -> None:
    judge_layout(device, attention.small(draw, op, dtype), "all", layout)


@rule("effects.history", also=["effects.repeat"])
@cases(grid(dtype=BF16, op=FORMS), smoke=1)
@cases(grid(dtype=[FP16, FP32], op=FORMS))
def test_history(device: Device, draw: Draw, op: str, dtype: torch.dtype) -> None:
    judge_history(device, attention.small(draw, op, dtype), attention.small(draw, op, dtype, turn=1))
