"""Latent attention: decode, several queries to a sequence, and sparse."""

from typing import Any

import torch

import markers
from conformance.harness.catalogue import cases, rule
from conformance.harness.device import Device
from conformance.ops.axes import with_null_block
from conformance.ops.declaration import Call
from conformance.ops.judge import judge, judge_speed
from conformance.ops.latent import inputs
from conformance.oracle.draw import Draw
from conformance.oracle.grids import BF16, FLOATS, FP16, FP32, edges, grid, pairwise
from conformance.oracle.sizes import DRAFTS, KEYS

#: The sizes of a key and of its value: DeepSeek V3 and most others, DeepSeek V4, and Mistral Small 4.
V3, V4, SMALL_4 = (576, 512), (512, 512), (320, 256)
#: Each batch's lengths, and its queries where they are packed.
BATCHES: dict[str, tuple[list[int], list[int] | None]] = {
    "ragged": ([70, 1, 129, 256], None),
    "edges": (edges(1025, both_sides_to=256), None),
    "few-keys": ([5, 16, 17, 9], None),
    "many": ([1 + 7 * n % 5 for n in range(1025)], None),
    "long": ([3, 8321], None),
    "longest": ([2 * KEYS + 1001], None),
    "128k": ([4 * KEYS], None),
    "shared": ([200, 190, 129], None),
    "gaps": ([0, 70, 0, 129, 0], None),
    "serving": ([900 + 17 * n for n in range(4)], None),
    "drafts": ([65, 130, 3, 191], [3, 3, 3, 3]),
    "mixed": ([70, 1, 129, 20], [5, 1, 2, 20]),
    "prefill": ([131, 300], [131, 67]),
    "many-drafts": ([2 + 7 * n % 5 for n in range(257)], [2] * 257),
    "many-queries": ([257] * 256, [257] * 256),
    "long-drafts": ([8322, 9], [4, 2]),
    "long-chunk": ([4200], [70]),
    "packed-gaps": ([70, 0, 0, 9, 129, 0], [2, 0, 2, 0, 3, 1]),
}
COMBINED = pairwise(
    batch=["ragged", "drafts", "mixed"],
    block=[1, 16, 32, 128, 256],
    head=[V3, V4, SMALL_4],
    chosen=[None, 100, 128],
    heads=[2, 5, 16],
)
#: The bytes of a cache of just over 2^32 elements.
PAST_32_BITS = 117000 * 64 * V3[0] * BF16.itemsize
LARGE = markers.memory(markers.GiB)
BOTH_FORMS = ["ragged", "mixed"]


def is_decode(batch: str = "ragged", **_: object) -> bool:
    queries = BATCHES[batch][1]
    return queries is None or max(queries) <= DRAFTS


def make(draw: Draw, dtype: torch.dtype, batch: str, **shape: Any) -> Call:
    keys, queries = BATCHES[batch]
    return inputs.with_nan_padding(inputs.latent(draw, dtype, keys=keys, queries=queries, **shape))


@rule("precision.bound", "latent_attention")
@cases(grid(dtype=FLOATS, batch=BOTH_FORMS, chosen=[None, 128]), smoke=4)
@cases({"dtype": BF16} | row for row in COMBINED)
@cases(grid(dtype=BF16, batch="edges"))
@cases(grid(dtype=BF16, batch="many", heads=1, block=16, head=SMALL_4))
@cases(grid(dtype=BF16, batch="many-queries", recipe="terms", heads=1, head=SMALL_4, chosen=4, padding="end"), LARGE)
@cases(grid(dtype=BF16, batch="shared", prefix=2))
@cases(grid(dtype=BF16, batch="prefill", chosen=[None, 64], padding="end", heads=2))
@cases(grid(dtype=BF16, batch="few-keys", recipe="terms", heads=[1, 8, 12, 24, 32, 48, 64, 96, 128]))
@cases(grid(dtype=BF16, batch="few-keys", recipe="terms", heads=128, head=[V4, SMALL_4]))
@cases(grid(dtype=BF16, batch="drafts", recipe="terms", heads=[24, 128], chosen=[None, 50]))
@cases(grid(dtype=BF16, batch="many-drafts", recipe="terms", heads=128, block=16, head=(96, 64)), reach="hardening")
@cases(grid(dtype=BF16, batch="many-drafts", recipe="terms", heads=128, chosen=[None, 128]), depth="full")
def test_attention(device: Device, draw: Draw, dtype: torch.dtype, batch: str, **shape: Any) -> None:
    judge(device, make(draw, dtype, batch, **shape))


@rule("precision.bound", "latent_attention")
@cases(grid(dtype=BF16, batch="longest", heads=40), LARGE)
@cases(grid(dtype=BF16, batch="long", heads=128))
@cases(grid(dtype=BF16, batch="long", heads=8, head=V4, block=[16, 256]))
@cases(grid(dtype=BF16, batch="long-drafts", heads=16, chosen=[None, 2048]))
@cases(grid(dtype=BF16, batch="long", heads=64, head=V4, chosen=[640, 2048], padding="end"))
@cases(grid(dtype=BF16, batch="long-chunk", heads=2))
@cases(grid(dtype=BF16, batch="128k", heads=128), markers.memory(2 * markers.GiB), depth="full")
def test_long(device: Device, draw: Draw, dtype: torch.dtype, batch: str, **shape: Any) -> None:
    judge(device, make(draw, dtype, batch, **shape))


@rule("precision.bound", "latent_attention")
@cases(grid(dtype=BF16, length=1 << 20, chosen=2048))
def test_far_positions(device: Device, draw: Draw, dtype: torch.dtype, length: int, chosen: int) -> None:
    call = inputs.stretched(inputs.latent(draw, dtype, keys=[inputs.KEYS_TO_STRETCH], queries=[3], heads=8), length)
    positions = torch.arange(length - 3, length)
    indices = inputs.choose(draw, positions, torch.full_like(positions, length), chosen, "mixed")
    judge(device, call.given(indices=indices))


@rule("precision.bound", "latent_attention")
@cases(grid(dtype=BF16, batch=BOTH_FORMS, chosen=[None, 128], blocks=70000), markers.reserves(5 * markers.GiB))
@cases(grid(dtype=BF16, batch="ragged", head=V4, block=16, blocks=300000), markers.reserves(5 * markers.GiB))
@cases(grid(dtype=BF16, batch="ragged", chosen=[None, 128], blocks=117000), markers.reserves(PAST_32_BITS))
@cases(grid(dtype=BF16, batch="ragged", block=16, blocks=270000), markers.reserves(5 * markers.GiB))
def test_large_cache(device: Device, draw: Draw, dtype: torch.dtype, batch: str, **shape: Any) -> None:
    judge(device, make(draw, dtype, batch, **shape))


def one_sequence(draw: Draw, dtype: torch.dtype, recipe: str, keys: int, **shape: Any) -> Call:
    """With no hidden key, or only padding, as the contract's score range asks."""
    return inputs.latent(draw, dtype, recipe, [keys], heads=8, padding="end", stale="live", **shape)


@rule("precision.bound", "latent_attention")
@cases(grid(dtype=FLOATS, recipe=["normal", "peaked", "offset", "tiny"], keys=128))
@cases(grid(dtype=BF16, recipe=["rising", "falling", "creeping"], keys=2176))
@cases(grid(dtype=BF16, recipe=["sink", "flat"], keys=8192))
@cases(grid(dtype=BF16, recipe=["offset", "rising", "flat"], keys=2176, chosen=2048))
def test_scores(device: Device, draw: Draw, dtype: torch.dtype, recipe: str, **shape: Any) -> None:
    judge(device, one_sequence(draw, dtype, recipe, **shape))


@rule("range.serving", "latent_attention")
@cases(grid(dtype=[BF16, FP16], recipe=["low", "high", "wide", "loud", "loud-q", "loud-k"], chosen=[None, 512]))
@cases(grid(dtype=FP32, recipe=["low", "wide"]))
def test_range(device: Device, draw: Draw, dtype: torch.dtype, recipe: str, **shape: Any) -> None:
    judge(device, one_sequence(draw, dtype, recipe, 576, **shape), "range.serving")


@rule("range.float32", "latent_attention")
@cases(grid(dtype=BF16, recipe=["extreme", "extreme-q", "extreme-k"]), reach="hardening")
def test_extremes(device: Device, draw: Draw, dtype: torch.dtype, recipe: str) -> None:
    judge(device, one_sequence(draw, dtype, recipe, 128), "range.float32")


@rule("edges.hidden", "latent_attention")
@cases(grid(dtype=[BF16, FP16], batch=["ragged", "drafts"], chosen=[None, 50]))
def test_hidden(device: Device, draw: Draw, dtype: torch.dtype, batch: str, **shape: Any) -> None:
    judge(device, make(draw, dtype, batch, stale="loud", **shape), "edges.hidden")


@rule("edges.nan-slots", "latent_attention")
@cases(grid(dtype=BF16, batch=BOTH_FORMS, chosen=[None, 128]))
def test_nan_slots(device: Device, draw: Draw, dtype: torch.dtype, batch: str, **shape: Any) -> None:
    judge(device, with_null_block(make(draw, dtype, batch, stale="nan", **shape)), "edges.nan-slots")


@rule("edges.empty", "latent_attention")
@cases(grid(dtype=BF16, batch=["gaps", "packed-gaps"], chosen=[None, 128]))
def test_padded(device: Device, draw: Draw, dtype: torch.dtype, batch: str, **shape: Any) -> None:
    judge(device, make(draw, dtype, batch, **shape), "edges.empty")


@rule("precision.bound", "latent_attention")
@cases(grid(dtype=BF16, batch="serving", heads=16))
def test_speed(device: Device, draw: Draw, dtype: torch.dtype, batch: str, **shape: Any) -> None:
    judge_speed(device, make(draw, dtype, batch, recipe="normal", **shape))
