"""The cases that `--model` adds: each op at the shapes of one tensor-parallel rank. models/plan.py has the rows."""

from collections.abc import Callable
from typing import Any

import torch

import markers
from backends.spec import Unsupported
from conformance.checks.cache import judge_write
from conformance.checks.collectives import judge_all
from conformance.checks.decoder import judge_sampling, judge_serving
from conformance.checks.kernel import judge
from conformance.checks.room import check_weights_fit, need_room, sizing
from conformance.checks.sampling import check_same, stock_recipe
from conformance.harness.catalogue import Row, Test, cases, rule
from conformance.harness.device import Device
from conformance.harness.lab import Lab
from conformance.harness.options import Options
from conformance.inputs import attention, decoder, matmul, norm, rank, rope, swiglu
from conformance.inputs.draw import Draw
from conformance.models.plan import plan
from conformance.programs.rank import quantize
from conformance.programs.sampling import stock_draws
from conformance.reference.rounding import coarse_roundoff

DTYPE_KEYS = "dtype", "out", "to"
#: More ranks than any one machine has cards. The host would try to start them all.
MOST_RANKS = 16


def planned(test: Test) -> Test:
    """The model's rows for the test of this name, at every depth."""

    def rows(options: Options) -> list[Row]:
        found = plan(options.target)[test.__name__.removeprefix("test_rank_")] if options.target else []
        return [{key: getattr(torch, v) if key in DTYPE_KEYS else v for key, v in row.items()} for row in found]

    return cases(rows, depth="smoke")(test)


@rule("model.fit")
@planned
def test_rank_memory(device: Device, weights: int, tp: int) -> None:
    check_weights_fit(device, weights, tp)


@rule("precision.bound", "rms_norm")
@planned
def test_rank_norm(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge(device, norm.typical(draw, dtype, **shape))


@rule("precision.bound", "rope")
@planned
def test_rank_rope(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge(device, rope.typical(draw, dtype, **shape))


@rule("precision.bound", "swiglu")
@planned
def test_rank_swiglu(device: Device, draw: Draw, dtype: torch.dtype, tokens: int, width: int) -> None:
    judge(device, swiglu.typical(draw, dtype, tokens, width))


@rule("precision.bound", "linear")
@planned
def test_rank_linear(device: Device, draw: Draw, dtype: torch.dtype, matrix: str, **shape: Any) -> None:
    need_room(device, shape["k"] * shape["n"] * dtype.itemsize)
    judge(device, rank.linear(draw, dtype, **shape))


@rule("precision.bound", "scaled_matmul")
@planned
def test_rank_scaled(device: Device, draw: Draw, dtype: torch.dtype, matrix: str, **shape: Any) -> None:
    # A device without an 8-bit matmul widens the weights first.
    need_room(device, shape["k"] * shape["n"] * 2)
    judge(device, rank.scaled(draw, dtype, **shape))


@rule("precision.bound", "cast")
@planned
def test_rank_cast(device: Device, draw: Draw, dtype: torch.dtype, to: torch.dtype, width: int) -> None:
    judge(device, matmul.conversion(draw.normal([33, width], dtype, matmul.E4M3_COMMON / 5), to))


@rule("precision.bound")
@planned
def test_rank_quantize(device: Device, draw: Draw, dtype: torch.dtype, to: torch.dtype, width: int) -> None:
    x = norm.typical(draw, dtype, tokens=33, width=width)["x"]
    steps, scale = device.run(quantize, x)
    step = x.double().abs().amax(-1, keepdim=True) / 127
    error = float(((steps.double() * scale - x.double()).abs() / step).max())
    # The scale and the quotient may each be rounded.
    slack = 2 * 127 * coarse_roundoff(torch.float32)
    message = f"a quantized activation is {error:.3g} steps from its value"
    device.check("precision.bound", error <= 1 + slack, message)
    device.check("precision.float32", error <= 0.5 + slack, message)


def judge_attention(device: Device, make: Callable[..., Any], scale: float, **shape: Any) -> None:
    need_room(device, 4 * max(shape["keys"]) * shape["heads"][1] * shape["head"] * shape["dtype"].itemsize)
    call = make(**shape)
    # The other recipe sets a scale of its own, to make each key count.
    judge(device, call.given(scale=scale) if shape["recipe"] == "peaked" else call)


@rule("precision.bound", "varlen_attention")
@planned
def test_rank_prefill(device: Device, draw: Draw, batch: str, keys: int, **shape: Any) -> None:
    queries, lengths = rank.BATCHES[batch](keys)
    judge_attention(device, attention.packed, draw=draw, keys=lengths, queries=queries, causal=True, **shape)


@rule("precision.bound", "paged_attention")
@planned
def test_rank_decode(device: Device, draw: Draw, batch: str, keys: int, **shape: Any) -> None:
    judge_attention(device, attention.paged, draw=draw, keys=rank.BATCHES[batch](keys)[1], **shape)


@rule("cache.write", "write_kv_cache")
@planned
def test_rank_cache_write(device: Device, draw: Draw, dtype: torch.dtype, tokens: int, **shape: Any) -> None:
    judge_write(device, attention.cache_write(draw, dtype, tokens, padding="end" if tokens > 1 else "none", **shape))


@rule("random.zero-class", "multinomial")
@planned
def test_rank_sampling(device: Device, draw: Draw, classes: int) -> None:
    logits = draw.normal([16, classes], torch.float32, 2.0)
    logits[0, -1] = logits[1, 0] = 20.0
    judge_sampling(device, draw, logits)


@rule("random.stock", "stock_generator")
@planned
def test_rank_seeding(device: Device, draw: Draw, dtype: torch.dtype) -> None:
    """Engines need torch's own generator to load dummy weights, and for any request that has a seed."""
    with stock_recipe(device):
        first, again = device.run(stock_draws, [draw.seed()] * 2, dtype)
    check_same(device, "random.stock", first, again, "draws from the same seed")


@rule("model.logits")
@planned
def test_rank_decoder(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    """The model's heads in the small decoder."""
    judge_serving([device], draw, decoder.typical(draw, decoder.Shape(dtype, **shape)))


@rule("collectives.sum")
@markers.devices(1)
@planned
def test_rank_collectives(lab: Lab, draw: Draw, dtype: torch.dtype, world: int, width: int, logits: int) -> None:
    with sizing(lab.verdict):
        lab.group_cards(world)
        if world > max(MOST_RANKS, len(lab.cards)):
            raise Unsupported(f"the host runs at most {MOST_RANKS} ranks")
    group = lab.open_group(world)
    for rows, columns in ((1, width), (33, width), (1, logits)):
        judge_all(lab, group, draw, dtype, rows, columns)
