"""Attention: what the dense, packed and paged forms have in common."""

from functools import partial
from typing import Any

import torch

from conformance.harness.catalogue import cases, rule
from conformance.harness.device import Device
from conformance.ops.attention import FORMS, RAGGED, inputs
from conformance.ops.judge import judge
from conformance.oracle.draw import Draw
from conformance.oracle.grids import BF16, FLOATS, FP16, FP32, grid
from conformance.oracle.sizes import KEYS

HEAD_SIZES = [32, 40, 48, 64, 72, 80, 96, 100, 112, 120, 128, 160, 192, 224, 256]
HEADS = [(1, 1), (3, 3), (3, 1), (8, 8), (10, 2), (12, 2), (14, 2), (16, 1), (24, 8), (28, 4), (32, 8), (34, 2)]
HEADS += [(36, 3), (40, 40), (48, 2), (64, 2), (71, 1), (96, 2), (128, 1), (128, 8), (128, 128)]


@rule("precision.bound")
@cases(grid(dtype=BF16, recipe=["normal", "offset"], op=FORMS, keys=384), smoke=6)
@cases(grid(dtype=FLOATS, recipe=["normal", "owned", "peaked", "offset", "tiny"], op=FORMS, keys=[128, 1280]))
@cases(grid(dtype=FLOATS, recipe=["rising", "falling", "creeping", "sink", "flat"], op=FORMS, keys=4224))
@cases(grid(dtype=BF16, recipe=["sink", "flat"], op=FORMS, keys=KEYS, heads=(1, 1)))
@cases(grid(dtype=FP16, recipe="flat", op=FORMS, keys=KEYS, heads=(1, 1)))
def test_scores(device: Device, draw: Draw, op: str, dtype: torch.dtype, recipe: str, **shape: Any) -> None:
    judge(device, inputs.single(draw, op, dtype, recipe, queries=8, **shape))


@rule("precision.bound")
@cases(grid(dtype=BF16, op=FORMS, head=HEAD_SIZES, recipe=["owned", "normal"]))
@cases(grid(dtype=[FP16, FP32], op=FORMS, head=[32, 64, 80, 96, 160, 256], recipe="peaked"))
@cases(grid(dtype=BF16, op=FORMS, heads=HEADS, recipe="owned"))
@cases(grid(dtype=[FP16, FP32], op=FORMS, heads=[(8, 8), (14, 2), (48, 2)], recipe="owned"))
def test_heads(device: Device, draw: Draw, op: str, dtype: torch.dtype, **shape: Any) -> None:
    judge(device, inputs.small(draw, op, dtype, **shape))


@rule("range.serving")
@cases(grid(dtype=FLOATS, recipe=["low", "high", "wide", "loud", "loud-q", "loud-k"], op=FORMS), smoke=3)
def test_range(device: Device, draw: Draw, op: str, dtype: torch.dtype, recipe: str) -> None:
    judge(device, inputs.single(draw, op, dtype, recipe, 1024), "range.serving")


@rule("range.float32")
@cases(grid(dtype=FLOATS, op=FORMS, recipe="extreme"), reach="hardening")
@cases(grid(dtype=[BF16, FP32], op=FORMS, recipe=["extreme-q", "extreme-k"]), reach="hardening")
def test_extremes(device: Device, draw: Draw, op: str, dtype: torch.dtype, recipe: str) -> None:
    judge(device, inputs.single(draw, op, dtype, recipe, 256), "range.float32")


@rule("layout.aligned")
@cases(grid(dtype=BF16, op=FORMS, head=[64, 256, 512], queries=[1, 9], argument="all", layout="rows"))
@cases(grid(dtype=BF16, op=FORMS, queries=[1, 9], argument="all", layout="lone-axes"))
def test_head_view(
    device: Device, draw: Draw, op: str, dtype: torch.dtype, argument: str, layout: str, **shape: Any
) -> None:
    """Each head size, and a single KV head, has kernels of its own, which may take strides otherwise."""
    call = inputs.chunk(draw, op, dtype, "owned", 70, heads=(4, 1), **shape)
    judge(device, call.viewing(argument, layout), "layout.aligned")


@rule("precision.bound")
@cases(grid(dtype=BF16, op=RAGGED, group=[3, 5, 7]), modes=())
def test_ragged_groups(device: Device, draw: Draw, op: str, dtype: torch.dtype, group: int) -> None:
    """A tile of heads and queries ends inside a query: here at every offset in a tile of keys, and at a split."""
    make = inputs.paged if op == "paged_attention" else partial(inputs.packed, causal=True)
    queries, keys = [45] * 64 + [200], [*range(45, 45 + 64), 1100]
    judge(device, make(draw, dtype, keys=keys, queries=queries, heads=(group, 1), head=64))
