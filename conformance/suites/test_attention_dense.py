"""Dense attention: `[B,H,S,D]`, with causal alignment, windows and masks."""

from typing import Any

import torch

import markers
from conformance.harness.catalogue import cases, rule
from conformance.harness.device import Device
from conformance.ops.attention import inputs
from conformance.ops.judge import judge, judge_history, judge_speed
from conformance.oracle.draw import Draw
from conformance.oracle.grids import BF16, FLOATS, FP16, FP32, edges, grid, pairwise
from conformance.oracle.sizes import KEYS, TOKENS

MASKS = ["bhqk", "bqk", "hqk", "qk", "bk", "bhk", "qk-short", "hqk-short", "k-short"]
COMBINED = pairwise(
    dtype=FLOATS,
    batch=[1, 3],
    heads=[(2, 2), (6, 2), (4, 1)],
    queries=[1, 5, 17, 64, 130],
    keys=[130, 256, 531],
    head=[64, 80, 128, 256],
    causal=[False, True],
    mask=[None, "bqk", "bhqk"],
)
WINDOWED = pairwise(
    dtype=FLOATS,
    window=[1, 2, 16, 63, 64, 65, 128, 200, 299, 300, 1000],
    queries=[1, 37, 300],
    heads=[(2, 2), (4, 2)],
    mask=[None, "bqk"],
)


@rule("precision.bound", "attention")
@cases(grid(dtype=FLOATS, keys=131, queries=[131, 19], causal=True), smoke=6)
@cases(grid(dtype=BF16, keys=edges(8193), queries=9))
@cases([*grid(dtype=BF16, keys=16385, queries=17), *grid(dtype=BF16, keys=KEYS, queries=33)])
@cases(grid(dtype=BF16, keys=[*edges(513), 1024, 1025, 2049, 4097], heads=(1, 1), causal=True))
@cases(grid(dtype=BF16, keys=[2, 65, 1025, 4099, KEYS], queries=1, heads=(8, 1), causal=True))
@cases(grid(dtype=BF16, keys=[35, 257, 2100, 4200, KEYS], queries=34, causal=True))
@cases(grid(dtype=[FP16, FP32], keys=[1, 2, 65, 1025, 2100, KEYS], queries=1, heads=(2, 1), causal=True))
@cases(grid(dtype=[FP16, FP32], keys=[1025, 4200], queries=[34, 130], heads=(1, 1), causal=True))
@cases(grid(dtype=BF16, keys=16, queries=[*edges(2049), TOKENS], heads=(1, 1)))
@cases(grid(dtype=BF16, batch=[2, 7, 33, 257], keys=17, causal=True))
@cases(grid(dtype=BF16, batch=65537, keys=1, heads=(1, 1)), reach="hardening")
@cases(grid(dtype=BF16, batch=2, keys=200, heads=(4, 2), causal=[False, True], recipe=["normal", "rising", "falling"]))
@cases(COMBINED)
@cases(grid(dtype=BF16, keys=KEYS, heads=(1, 1), causal=True), depth="full")
@cases(grid(dtype=BF16, batch=65, keys=KEYS, queries=1, heads=(8, 8)), markers.memory(20 * markers.GiB), depth="full")
def test_dense(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge(device, inputs.dense(draw, dtype, **shape))


@rule("precision.bound", "attention")
@cases(grid(dtype=BF16, window=64, keys=300, queries=[300, 37]), smoke=2)
@cases(row | {"keys": 300} for row in WINDOWED)
@cases(grid(dtype=BF16, window=[1024, 4096], keys=[4300, KEYS], queries=33))
@cases(grid(dtype=BF16, window=[255, 1024], keys=2100, heads=(1, 1)))
def test_dense_window(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge(device, inputs.dense(draw, dtype, **shape))


@rule("precision.bound", "attention")
@cases(grid(dtype=BF16, mask=MASKS, causal=[False, True], queries=[19, 131], keys=131), smoke=2)
@cases(grid(dtype=[FP16, FP32], mask=["bhqk", "bk", "qk-short"], causal=[False, True], queries=19, keys=131))
@cases(grid(dtype=FLOATS, mask="late", causal=[False, True], queries=19, keys=1500))
@cases(grid(dtype=BF16, mask="bk", queries=[1, 16], keys=8193))
def test_dense_mask(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge(device, inputs.dense(draw, dtype, batch=2, heads=(4, 2), **shape))


@rule("edges.hidden", "attention")
@cases(grid(dtype=FLOATS, queries=[80, 9], causal=True), smoke=1)
@cases(grid(dtype=FLOATS, queries=[80, 9, 1], window=17))
@cases(grid(dtype=FLOATS, queries=[80, 9], mask="hqk", causal=[False, True]))
def test_dense_hidden(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge(device, inputs.loudly_hidden(inputs.dense(draw, dtype, keys=80, **shape)), "edges.hidden")


@rule("edges.empty", "attention")
@cases(grid(dtype=FLOATS, batch=0, causal=[False, True]), smoke=1)
@cases(grid(dtype=FLOATS, queries=0))
def test_dense_empty(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge(device, inputs.dense(draw, dtype, **shape), "edges.empty")


@rule("edges.no-key", "attention")
@cases(grid(dtype=FLOATS, how="mask"))
@cases(grid(dtype=FLOATS, how="causal"), reach="hardening")
def test_dense_no_key(device: Device, draw: Draw, dtype: torch.dtype, how: str) -> None:
    """Some queries see no key: the mask hides them all, or the queries outnumber the keys."""
    if how == "causal":
        call = inputs.dense(draw, dtype, queries=40, keys=23, causal=True)
    else:
        call = inputs.dense(draw, dtype, batch=2, queries=40, keys=70, mask="bqk")
        call["mask"][0, :, ::3] = False
    judge(device, call, "edges.empty")


@rule("effects.history", "attention")
@cases(grid(dtype=BF16, queries=[24, 8]))
def test_dense_options(device: Device, draw: Draw, dtype: torch.dtype, queries: int) -> None:
    """A mask remembered by shape would outlive the options that made it."""
    for options in ({"causal": True}, {}, {"window": 5}, {"window": 9}, {"causal": True}):
        judge(device, inputs.dense(draw, dtype, keys=24, queries=queries, **options), "effects.history")
    judge_history(device, *(inputs.dense(draw, dtype, keys=24, queries=queries, causal=True) for _ in range(2)))


@rule("precision.bound", "attention")
@cases(grid(dtype=BF16, keys=512, heads=(8, 2), causal=True))
@cases(grid(dtype=BF16, keys=2048, queries=128, heads=(8, 2), causal=True))
def test_speed_dense(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge_speed(device, inputs.dense(draw, dtype, "normal", **shape))


@rule("layout.aligned", "attention")
@cases(grid(dtype=BF16, keys=[33, 64, 129], mask=[None, "bqk"]))
def test_dense_repeated_heads(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    """Code that knows no groups expands a single KV head over the query heads."""
    call = inputs.dense(draw, dtype, batch=2, heads=(4, 4), queries=9, **shape)
    judge(device, call.viewing("k", "expanded-heads").viewing("v", "expanded-heads"), "layout.aligned")
