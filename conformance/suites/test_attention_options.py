"""Attention's options beside each other, and at the sizes of the models that use them."""

from typing import Any

import torch

from conformance.harness.catalogue import cases, rule
from conformance.harness.device import Device
from conformance.ops.attention import FORMS, RAGGED, UNPAGED, features, inputs
from conformance.ops.judge import judge, judge_bias
from conformance.oracle.draw import Draw
from conformance.oracle.grids import BF16, E4M3, FLOATS, FP16, NARROW, grid, pairwise
from conformance.suites.test_attention_packed import judge_batch

#: Models cap at 30 or 50. A small cap bends ordinary scores too.
CAPS = [None, 1.5, 50.0]
EITHER = [False, True]
DENSE = pairwise(
    softcap=CAPS,
    sinks=EITHER,
    value=[None, 64, 192],
    queries=[1, 19, 150],
    window=[None, 40],
    causal=EITHER,
    mask=[None, "bqk"],
    heads=[(2, 2), (6, 2)],
)
PACKED = pairwise(
    softcap=CAPS,
    sinks=EITHER,
    lse=EITHER,
    value=[None, 64, 192],
    batch=["prefill", "chunked", "decode"],
    window=[None, 40],
    causal=EITHER,
    heads=[(2, 2), (6, 2)],
)
#: Whole, and as one rank's share.
MODELS = [
    *grid(heads=[(64, 8), (8, 1)], head=64, sinks=True, window=[None, 128]),  # gpt-oss
    *grid(heads=[(16, 8), (2, 1)], head=256, softcap=50.0, recipe="peaked"),  # Gemma 2
    *grid(heads=[(32, 4), (4, 1)], head=512),  # Gemma 4
    *grid(heads=[(64, 1), (8, 1)], head=512, sinks=True, window=128),  # DeepSeek V4
]
#: The prefill of latent attention: DeepSeek's, whole and split; and with the latent as its keys and values.
DEEPSEEK = grid(heads=[(128, 128), (16, 16)], head=192, value=128)
LATENT = DEEPSEEK + grid(heads=(16, 1), head=576, value=512) + grid(heads=(8, 1), head=320, value=256)
EVERY_OPTION = {"softcap": 30.0, "sinks": True}


@rule("precision.bound", "attention")
@cases(grid(dtype=BF16, softcap=1.5, sinks=True, causal=True, queries=19), smoke=1)
@cases({"dtype": BF16} | row for row in DENSE)
def test_dense_features(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge(device, inputs.dense(draw, dtype, batch=2, keys=150, **shape))


@rule("precision.bound", "varlen_attention")
@cases(grid(dtype=BF16, batch="chunked", sinks=True, lse=True, causal=True), smoke=1)
@cases({"dtype": BF16} | row for row in PACKED)
@cases(grid(dtype=BF16, batch="many", lse=True, sinks=True, causal=True, head=64))
def test_packed_features(device: Device, draw: Draw, **shape: Any) -> None:
    judge_batch(device, draw, "precision.bound", **shape)


@rule("precision.bound")
@cases(grid(dtype=FLOATS, op=FORMS, recipe="peaked", **EVERY_OPTION))
@cases(grid(dtype=FLOATS, op=FORMS, recipe="owned", softcap=1.5, sinks=True))
@cases(grid(dtype=FLOATS, op="varlen_attention", recipe=["offset", "owned"], lse=True, value=64))
@cases(grid(dtype=BF16, op=FORMS, recipe=["creeping", "rising"], sinks=True, keys=2100))
def test_features(device: Device, draw: Draw, op: str, dtype: torch.dtype, keys: int = 300, **shape: Any) -> None:
    judge(device, inputs.single(draw, op, dtype, keys=keys, queries=8, heads=(4, 2), **shape))


@rule("precision.bound")
@cases({"dtype": BF16, "op": op} | row for op in FORMS for row in MODELS)
@cases({"dtype": BF16, "op": op, "keys": 40} | row for op in UNPAGED for row in LATENT)
@cases({"dtype": BF16, "op": "varlen_attention", "keys": 40, "lse": True} | row for row in DEEPSEEK)
@cases(grid(dtype=[BF16, FP16], op="paged_attention", head=512, queries=1, heads=(32, 4), cache=[None, E4M3]))
@cases(grid(dtype=BF16, op="paged_attention", head=64, queries=1, heads=(64, 8), sinks=True, window=[None, 128]))
@cases(grid(dtype=BF16, op=FORMS, head=512, queries=[1, 70], recipe="normal"))
@cases(grid(dtype=BF16, op=FORMS, head=[384, 576], queries=[1, 70]), reach="hardening")
def test_families(device: Device, draw: Draw, op: str, dtype: torch.dtype, **shape: Any) -> None:
    usual: dict[str, Any] = {"recipe": "owned", "keys": 140, "queries": 5}
    judge(device, inputs.chunk(draw, op, dtype, **usual | shape))


@rule("range.serving")
@cases(grid(dtype=NARROW, op=FORMS, recipe=["wide", "low"], softcap=50.0))
@cases(grid(dtype=BF16, op=FORMS, recipe=["high", "low", "loud"], sinks=True))
@cases(grid(dtype=NARROW, op="varlen_attention", recipe=["high", "low", "wide"], lse=True))
@cases(grid(dtype=NARROW, op="paged_attention", recipe=["loud", "loud-q", "loud-k"], cache=torch.int8))
def test_features_range(device: Device, draw: Draw, op: str, dtype: torch.dtype, recipe: str, **shape: Any) -> None:
    judge(device, inputs.single(draw, op, dtype, recipe, 256, **shape), "range.serving")


@rule("range.serving")
@cases(grid(dtype=BF16, op=FORMS), modes=())
@cases(grid(dtype=BF16, op="varlen_attention", lse=True))
def test_far_sinks(device: Device, draw: Draw, op: str, dtype: torch.dtype, **shape: Any) -> None:
    """Sinks of either sign, and some so far from the scores that the exp of the difference overflows."""
    call = inputs.chunk(draw, op, dtype, "owned", 20, 20, heads=(6, 2), **shape)
    judge(device, call.given(sinks=torch.tensor([-200.0, -1.5, 0.0, 12.0, 100.0, 3.0])), "range.serving")


@rule("edges.hidden")
@cases(grid(dtype=BF16, op=FORMS, window=[None, 3]), modes=())
def test_cap_before_mask(device: Device, draw: Draw, op: str, dtype: torch.dtype, window: int | None) -> None:
    """Scores at the cap's lower end, where a hidden key would join them if it were capped after it was hidden."""
    judge(device, inputs.chunk(draw, op, dtype, "sunken", 40, 40, softcap=50.0, window=window), "edges.hidden")


@rule("edges.hidden")
@cases(grid(dtype=BF16, op=RAGGED, softcap=50.0, window=17), modes=())
@cases(grid(dtype=BF16, op=RAGGED, sinks=True), modes=())
@cases(grid(dtype=NARROW, op="paged_attention", window=[None, 17]), modes=())
def test_features_hidden(device: Device, draw: Draw, op: str, dtype: torch.dtype, **shape: Any) -> None:
    call = inputs.loudly_hidden(inputs.packed(draw, dtype, keys=[80], queries=[30], causal=True, **shape))
    judge(device, features.in_pages(call, 16) if op == "paged_attention" else call, "edges.hidden")


@rule("edges.empty", "varlen_attention")
@cases(grid(dtype=BF16, batch=["no-keys", "no-queries"], lse=True, sinks=EITHER, causal=EITHER))
@cases(grid(dtype=BF16, batch="no-keys", lse=True, head=192, value=128))
@cases(grid(dtype=BF16, batch="few-keys", lse=True, sinks=EITHER, causal=True), reach="hardening")
def test_packed_features_empty(device: Device, draw: Draw, **shape: Any) -> None:
    judge_batch(device, draw, "edges.empty", **shape)


@rule("precision.bias")
@cases(grid(dtype=BF16, op="varlen_attention", heads=(16, 16), **EVERY_OPTION))
@cases(grid(dtype=BF16, op="paged_attention", heads=(128, 16), cache=torch.int8))
def test_features_bias(device: Device, draw: Draw, op: str, dtype: torch.dtype, **shape: Any) -> None:
    judge_bias(device, inputs.single(draw, op, dtype, "positive", 16, **shape))
