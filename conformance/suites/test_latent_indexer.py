"""The indexer, which scores every key for sparse attention to choose among."""

import math
from typing import Any

import torch

import markers
from conformance.harness.catalogue import cases, rule
from conformance.harness.device import Device
from conformance.ops.axes import with_null_block
from conformance.ops.judge import judge
from conformance.ops.latent import inputs
from conformance.oracle.draw import Draw
from conformance.oracle.grids import BF16, FLOATS, edges, grid, pairwise

BATCHES = {
    "ragged": [70, 1, 129, 256],
    "edges": edges(1025, both_sides_to=256),
    "many": [1 + 7 * n % 16 for n in range(1025)],
    "long": [3, 8321],
    "shared": [200, 190, 129],
    "gaps": [0, 70, 0, 129, 0],
}
COMBINED = pairwise(block=[1, 16, 32, 128, 256], heads=[4, 24, 64], head=[64, 128])


@rule("precision.bound", "index_scores")
@cases(grid(dtype=FLOATS, recipe=["terms", "normal", "positive", "swamp"], batch="ragged"), smoke=1)
@cases({"dtype": BF16, "batch": "ragged"} | row for row in COMBINED)
@cases(grid(dtype=BF16, batch="ragged", heads=[1, 8, 32, 128]))
@cases(grid(dtype=BF16, batch="edges"))
@cases(grid(dtype=BF16, batch="many", heads=16, block=16))
@cases(grid(dtype=BF16, batch="long", block=[16, 256]))
@cases(grid(dtype=BF16, batch="shared", prefix=2))
@cases(grid(dtype=BF16, batch="ragged", blocks=300000), markers.reserves(5 * markers.GiB))
def test_indexer(device: Device, draw: Draw, dtype: torch.dtype, batch: str, **shape: Any) -> None:
    judge(device, inputs.indexer(draw, dtype, keys=BATCHES[batch], **shape))


@rule("precision.bound", "index_scores")
@cases(grid(dtype=BF16, length=163840, heads=8))
@cases(grid(dtype=BF16, length=1 << 20, heads=64), markers.memory(2 * markers.GiB), depth="full")
def test_indexer_far_positions(device: Device, draw: Draw, dtype: torch.dtype, length: int, heads: int) -> None:
    judge(device, inputs.stretched(inputs.indexer(draw, dtype, keys=[inputs.KEYS_TO_STRETCH], heads=heads), length))


@rule("range.serving", "index_scores")
@cases(grid(dtype=FLOATS))
def test_indexer_range(device: Device, draw: Draw, dtype: torch.dtype) -> None:
    judge(device, inputs.indexer(draw, dtype, "loud", BATCHES["ragged"], stale=1.0), "range.serving")


@rule("range.float32", "index_scores")
@cases(grid(dtype=FLOATS), reach="hardening")
def test_indexer_extremes(device: Device, draw: Draw, dtype: torch.dtype) -> None:
    judge(device, inputs.indexer(draw, dtype, "extreme", stale=1.0), "range.float32")


@rule("edges.nan-slots", "index_scores")
@cases(grid(dtype=BF16))
def test_indexer_nan_slots(device: Device, draw: Draw, dtype: torch.dtype) -> None:
    judge(device, with_null_block(inputs.indexer(draw, dtype, stale=math.nan)), "edges.nan-slots")


@rule("edges.empty", "index_scores")
@cases(grid(dtype=BF16))
def test_indexer_padded(device: Device, draw: Draw, dtype: torch.dtype) -> None:
    judge(device, inputs.with_nan_padding(inputs.indexer(draw, dtype, keys=BATCHES["gaps"])), "edges.empty")
