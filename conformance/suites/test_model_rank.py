"""The cases that `--model` adds: each op at the shapes of one tensor-parallel rank. models/plan.py has the rows.

They use the recipes and bounds of the other areas. Their sizes are:

- `rank_linear`, `rank_scaled`, `rank_dequant`: Each fused projection, for one token and for a prefill; the rank's share
  of `lm_head`.
- `rank_cast`: Activations to fp8, at each projection's input width.
- `rank_quantize`: Activations to 8 bits with their scales, at the same widths.
- `rank_route`, `rank_experts`: The whole router; one or two experts at their true size, and all of the rank's at a
  small one.
- `rank_latent`, `rank_merge`, `rank_indexer`, `rank_top_k`: The rank's heads; up to 8,321 keys.
- `rank_conv`, `rank_delta`, `rank_ssm`, `rank_gated_norm`: The rank's heads, in decode and prefill.
- `rank_elementwise`: Gates, scales, the cap on logits and LayerNorm, as plain torch ops, within four roundings.
- `rank_norm`, `rank_add_norm`, `rank_swiglu`, `rank_activation`, `rank_rope`: The model's widths, eps and rotary size;
  up to 131,072 positions.
- `rank_prefill`, `rank_decode`, `rank_cache_write`: The rank's heads and each window; up to 32,768 keys, in blocks of
  128.
- `rank_sampling`, `rank_sample`, `rank_argmax`: The whole vocabulary.
- `rank_seeding`: `torch.Generator` on the device, which dummy loading and seeded requests need.
- `rank_decoder`: The decoder of test_model.py, with the rank's heads and the model's kinds of layer.
- `rank_collectives`: With `--tp` above 1, a group of that size. The CPU runs up to 16 ranks as processes.
- `rank_memory`: The weights against the card's memory. The cache and activations are not counted. Without room it is
  `unsupported`.

A matrix that is larger than 3 GiB, or than an eighth of the host's free memory, runs with fewer outputs. The model is
then only `partly tested`. A quantized one counts as float32 here.
"""

from collections.abc import Callable
from typing import Any

import torch

import markers
from backends.spec import Unsupported
from conformance.harness.catalogue import Row, Test, cases, rule
from conformance.harness.device import Device
from conformance.harness.launcher import Launcher
from conformance.harness.options import Options
from conformance.models import rank
from conformance.models.decoder import inputs as decoder
from conformance.models.decoder.judge import judge_sampling, judge_serving
from conformance.models.plan import IN_EVERY_MODE, plans
from conformance.ops import activation, attention, latent, matmul, moe, norm, recurrent, rope
from conformance.ops.attention import merge
from conformance.ops.generator.checks import stock_recipe
from conformance.ops.generator.programs import stock_draws
from conformance.ops.judge import judge
from conformance.ops.sampling import inputs as sampling
from conformance.oracle.compare import check_same
from conformance.oracle.draw import Draw
from conformance.suites.test_sampling_draws import FILTERS, judge_draws
from conformance.system.collectives import Ranks, judge_all
from reports.record import MODES

DTYPE_KEYS = "dtype", "out", "to", "fp8", "cache"
#: More ranks than any one machine has cards. The host would try to start them all.
MOST_RANKS = 16
#: The bytes of a quantized weight on a device that has no kernel for it, and makes it float32 first.
WIDENED = 4


def with_torch_dtypes(row: Row) -> Row:
    return {key: getattr(torch, value) if key in DTYPE_KEYS else value for key, value in row.items()}


def planned(test: Test) -> Test:
    """The model's rows for the test of this name, at every depth."""
    name = test.__name__.removeprefix("test_rank_")

    def rows(options: Options) -> list[Row]:
        everything = [entry for plan in plans(options.targets) for entry in plan.values()]
        return [with_torch_dtypes(row) for test_name, row in everything if test_name == name]

    return cases(rows, depth="smoke", reach="serving", modes=MODES if name in IN_EVERY_MODE else None)(test)


@rule("model.fit")
@planned
def test_rank_memory(device: Device, weights: int, tp: int, encoder: int = 0) -> None:
    rank.check_weights_fit(device, weights + encoder, tp)


@rule("precision.bound", "rms_norm")
@planned
def test_rank_norm(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge(device, norm.inputs.typical(draw, dtype, **shape))


@rule("precision.bound", "rope")
@planned
def test_rank_rope(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge(device, rope.inputs.typical(draw, dtype, **shape))


@rule("precision.bound", "swiglu")
@planned
def test_rank_swiglu(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge(device, activation.inputs.typical(draw, dtype, **shape))


@rule("precision.bound", "linear")
@planned
def test_rank_linear(device: Device, draw: Draw, dtype: torch.dtype, matrix: str, **shape: Any) -> None:
    shape["n"] = rank.columns(device, shape["n"], shape["k"] * dtype.itemsize)
    judge(device, rank.linear(draw, dtype, **shape))


@rule("precision.bound", "scaled_matmul")
@planned
def test_rank_scaled(device: Device, draw: Draw, dtype: torch.dtype, matrix: str, **shape: Any) -> None:
    shape["n"] = rank.columns(device, shape["n"], shape["k"] * WIDENED)
    judge(device, rank.scaled(draw, dtype, **shape))


@rule("precision.bound", "cast")
@planned
def test_rank_cast(device: Device, draw: Draw, dtype: torch.dtype, to: torch.dtype, width: int) -> None:
    judge(device, matmul.inputs.conversion(draw, dtype, to, (33, width), matmul.inputs.E4M3_COMMON / 5))


@rule("precision.bound", "quantize")
@planned
def test_rank_quantize(device: Device, draw: Draw, **row: Any) -> None:
    judge(device, matmul.inputs.quantization(draw, recipe="spikes", **row))


@rule("precision.bound", "add_rms_norm")
@planned
def test_rank_add_norm(device: Device, draw: Draw, **row: Any) -> None:
    judge(device, norm.inputs.added(draw, **row))


@rule("precision.bound", "gated_rms_norm")
@planned
def test_rank_gated_norm(device: Device, draw: Draw, **row: Any) -> None:
    judge(device, norm.inputs.gated(draw, **row))


@rule("precision.bound", "merge_attention")
@planned
def test_rank_merge(device: Device, draw: Draw, **row: Any) -> None:
    judge(device, merge.typical(draw, **row))


@rule("choice.allowed", "route")
@planned
def test_rank_route(device: Device, draw: Draw, **row: Any) -> None:
    judge(device, moe.inputs.route(draw, **row))


@rule("precision.bound", "causal_conv")
@planned
def test_rank_conv(device: Device, draw: Draw, **row: Any) -> None:
    judge(device, recurrent.inputs.conv(draw, **row))


@rule("precision.bound", "delta_rule")
@planned
def test_rank_delta(device: Device, draw: Draw, **row: Any) -> None:
    judge(device, recurrent.inputs.delta(draw, **row))


@rule("precision.bound", "ssm_scan")
@planned
def test_rank_ssm(device: Device, draw: Draw, **row: Any) -> None:
    judge(device, recurrent.inputs.ssm(draw, **row))


@rule("choice.allowed", "argmax")
@planned
def test_rank_argmax(device: Device, draw: Draw, **row: Any) -> None:
    judge(device, sampling.argmax(draw, **row))


@rule("choice.allowed", "top_k")
@planned
def test_rank_top_k(device: Device, draw: Draw, **row: Any) -> None:
    judge(device, sampling.top_k(draw, lengths="ragged", **row))


@rule("random.distribution", "sample")
@planned
def test_rank_sample(device: Device, draw: Draw, vocabulary: int) -> None:
    judge_draws(device, draw, sampling.sample(draw, vocabulary, **FILTERS["usual"]), rows=12)


@rule("precision.bound")
@planned
def test_rank_activation(device: Device, draw: Draw, op: str, **row: Any) -> None:
    judge(device, getattr(activation.inputs, op)(draw, **row))


@rule("precision.bound")
@planned
def test_rank_elementwise(device: Device, draw: Draw, **row: Any) -> None:
    rank.check_elementwise(device, draw, **row)


@rule("precision.bound", "dequant_linear")
@planned
def test_rank_dequant(device: Device, draw: Draw, matrix: str, n: int, **row: Any) -> None:
    judge(device, rank.dequant(draw, n=rank.columns(device, n, row["k"] * WIDENED), **row))


@rule("precision.bound", "experts")
@planned
def test_rank_experts(device: Device, draw: Draw, **row: Any) -> None:
    rank.need_room(device, 3 * row["experts"] * row["hidden"] * row["width"] * row["dtype"].itemsize)
    clamp = {name: row.pop(name) for name in ("limit", "alpha", "beta") if name in row}
    judge(device, moe.inputs.experts(draw, **row).given(**clamp))


@rule("precision.bound", "latent_attention")
@planned
def test_rank_latent(device: Device, draw: Draw, keys: int, scale: float, **row: Any) -> None:
    call = latent.inputs.latent(draw, keys=[keys, 1], padding="end", **row)
    judge(device, call.given(scale=scale) if row["recipe"] == "peaked" else call)


@rule("precision.bound", "index_scores")
@planned
def test_rank_indexer(device: Device, draw: Draw, keys: int, **row: Any) -> None:
    judge(device, latent.inputs.indexer(draw, keys=[keys, 1], **row))


def judge_attention(device: Device, make: Callable[..., Any], scale: float, **shape: Any) -> None:
    rank.need_room(device, 4 * max(shape["keys"]) * shape["heads"][1] * shape["head"] * shape["dtype"].itemsize)
    call = make(**shape)
    # The other recipe sets a scale of its own, to make each key count.
    judge(device, call.given(scale=scale) if shape["recipe"] == "peaked" else call)


@rule("precision.bound", "varlen_attention")
@planned
def test_rank_prefill(device: Device, draw: Draw, batch: str, keys: int, **shape: Any) -> None:
    queries, lengths = rank.lengths(batch, keys)
    judge_attention(device, attention.inputs.packed, draw=draw, keys=lengths, queries=queries, causal=True, **shape)


@rule("precision.bound", "paged_attention")
@planned
def test_rank_decode(device: Device, draw: Draw, batch: str, keys: int, **shape: Any) -> None:
    _, lengths = rank.lengths(batch, keys)
    judge_attention(device, attention.inputs.paged, draw=draw, keys=lengths, **shape)


@rule("cache.write", "write_kv_cache")
@planned
def test_rank_cache_write(device: Device, draw: Draw, dtype: torch.dtype, tokens: int, **shape: Any) -> None:
    write: Callable[..., Any] = attention.cache.scaled_write if "cache" in shape else attention.cache.write
    judge(device, write(draw, dtype, tokens=tokens, padding="end" if tokens > 1 else "none", **shape))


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
    check_same(again, first, "random.stock", "draws from the same seed: ")


@rule("model.logits")
@planned
def test_rank_decoder(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    """The model's heads and kinds of layer in the small decoder."""
    judge_serving([device], draw, decoder.typical(draw, decoder.Shape(dtype, **shape)))


@rule("collectives.sum")
@markers.devices(1)
@planned
def test_rank_collectives(
    launcher: Launcher, draw: Draw, dtype: torch.dtype, world: int, width: int, logits: int
) -> None:
    with rank.sizing(launcher.observed):
        launcher.group_cards(world)
        if world > max(MOST_RANKS, len(launcher.cards)):
            raise Unsupported(f"the host runs at most {MOST_RANKS} ranks")
    group = Ranks(launcher.open_group(world), draw)
    for rows, columns in ((1, width), (33, width), (1, logits)):
        judge_all(group, dtype, rows, columns)
