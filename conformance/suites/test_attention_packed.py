"""Packed attention: sequences of any lengths, end to end in `[T,H,D]`."""

from typing import Any

import torch

from conformance.harness.catalogue import cases, rule
from conformance.harness.device import Device
from conformance.ops.attention import inputs
from conformance.ops.axes import with_nan_row
from conformance.ops.judge import judge, judge_speed
from conformance.oracle.draw import Draw
from conformance.oracle.grids import BF16, FLOATS, edges, grid, pairwise
from conformance.oracle.sizes import KEYS, TOKENS

#: Query and key lengths of each sequence.
BATCHES = {
    "prefill": ([70, 1, 129, 16], [70, 1, 129, 16]),
    "chunked": ([5, 129, 1, 64, 17], [18, 463, 300, 64, 145]),
    "decode": ([1, 1, 1, 1], [523, 37, 1, 129]),
    "equal": ([64, 64, 64], [64, 64, 64]),
    "equal-totals": ([30, 50, 20], [50, 20, 30]),
    "edges": (edges(257), edges(257)),
    "chunked-edges": ([min(n, 9) for n in edges(2049)], edges(2049)),
    "long-keys": ([33, 3, 33], [KEYS, 5, 8193]),
    "long-prefill": ([3, 2049], [3, 2049]),
    "many": ([1 + n % 7 for n in range(1025)], [4 + n % 7 + n % 3 for n in range(1025)]),
    "tokens": ([250, 262] * (TOKENS // 512), [9, 7] * (TOKENS // 512)),
    "key-tokens": ([2, 1] * (TOKENS // 1024), [500, 524] * (TOKENS // 1024)),
    "no-queries": ([4, 0, 0, 9, 0], [4, 7, 0, 20, 3]),
    "empty-first": ([0, 5, 0, 130, 0], [0, 5, 0, 130, 0]),
    "no-keys": ([4, 3, 9], [4, 0, 20]),
    "few-keys": ([9, 12, 5], [4, 12, 2]),
    "nothing": ([], []),
}
COMBINED = pairwise(
    dtype=FLOATS,
    batch=["prefill", "chunked", "decode", "equal"],
    causal=[True, False],
    heads=[(2, 2), (6, 2)],
    head=[64, 128, 256],
    recipe=["owned", "normal"],
)


def judge_batch(device: Device, draw: Draw, rule: str, dtype: torch.dtype, batch: str, **shape: Any) -> None:
    queries, keys = BATCHES[batch]
    judge(device, inputs.packed(draw, dtype, keys=keys, queries=queries, **shape), rule)


@rule("precision.bound", "varlen_attention")
@cases(grid(dtype=FLOATS, batch=["chunked", "prefill", "decode"], causal=[True, False]), smoke=2)
@cases(grid(dtype=BF16, batch=["edges", "chunked-edges", "long-keys", "many"], causal=True))
@cases(grid(dtype=BF16, batch="long-prefill", heads=(1, 1), causal=True))
@cases(grid(dtype=BF16, batch=["equal-totals", "edges", "tokens", "key-tokens"], heads=(1, 1)))
@cases(grid(dtype=FLOATS, batch=["prefill", "chunked", "decode"], window=[1, 16, 100]))
@cases(grid(dtype=BF16, batch="long-keys", window=4096))
@cases(COMBINED)
def test_packed(device: Device, draw: Draw, **shape: Any) -> None:
    judge_batch(device, draw, "precision.bound", **shape)


@rule("edges.empty", "varlen_attention")
@cases(grid(dtype=FLOATS, batch=["empty-first", "no-queries", "no-keys", "nothing"], causal=True), smoke=1)
@cases(grid(dtype=FLOATS, batch="few-keys", causal=True), reach="hardening")
@cases(grid(dtype=BF16, batch=["empty-first", "no-keys"]))
def test_packed_empty(device: Device, draw: Draw, **shape: Any) -> None:
    judge_batch(device, draw, "edges.empty", **shape)


@rule("edges.hidden", "varlen_attention")
@cases(grid(dtype=FLOATS, queries=[80, 9], window=[None, 17]))
def test_packed_hidden(device: Device, draw: Draw, dtype: torch.dtype, queries: int, window: int | None) -> None:
    call = inputs.packed(draw, dtype, keys=[80], queries=[queries], causal=True, window=window)
    judge(device, inputs.loudly_hidden(call), "edges.hidden")


@rule("edges.hidden", "varlen_attention")
@cases(grid(dtype=FLOATS))
def test_packed_neighbours(device: Device, draw: Draw, dtype: torch.dtype) -> None:
    judge(device, inputs.loud_neighbours(inputs.packed(draw, dtype, keys=[20, 45, 7])), "edges.hidden")


@rule("edges.nan-row", "varlen_attention")
@cases(grid(dtype=BF16, lse=[False, True], window=[None, 16]))
def test_packed_padding(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    """As an engine pads a prefill: the spare tokens are one more sequence, of NaN, and the spare rows are empty."""
    call = inputs.packed(draw, dtype, keys=[70, 1, 41, 16, 0, 0, 0, 0], causal=True, **shape)
    judge(device, with_nan_row(call, 3), "edges.nan-row")


@rule("precision.bound", "varlen_attention")
@cases(grid(dtype=BF16, keys=(384, 100, 28), heads=(8, 2)))
def test_speed_packed(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge_speed(device, inputs.packed(draw, dtype, "normal", causal=True, **shape))
