"""Batches so long that a count passes 16 or 31 bits. Their first and last rows are live, and the rest is padding."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import markers
from conformance.harness.catalogue import Group, Rows, cases, rule
from conformance.harness.device import Device
from conformance.ops import padding
from conformance.ops.attention import inputs as attention
from conformance.ops.attention.merge import typical as merge
from conformance.ops.declaration import Call, declared
from conformance.ops.formats.inputs import with_dtypes
from conformance.ops.judge import judge
from conformance.ops.latent import inputs as latent
from conformance.oracle.draw import Draw
from conformance.oracle.grids import BF16, E4M3, grid
from conformance.oracle.sizes import HIDDEN, KEYS, TOKENS
from conformance.suites.test_moe_experts import FORMATS

#: So many sequences of 64 heads pass the 65,535 blocks that a launch grid has on its second and third axis.
SEQUENCES = 1024
STEP = {"lengths": (1, 1, 1)}
#: With `TOKENS` rows, each of these has 2^31 elements.
WIDE_HEADS = {"heads": 128, "head": 128}


def is_decode(**_: object) -> bool:
    """No engine captures a batch this long."""
    return False


def judge_padded(device: Device, call: Call, count: int, **each: int) -> None:
    """With `count` rows or sequences of padding. `each` gives, by axis, the rows of one such sequence."""
    judge(device, call, program=partial(padding.exercise, count, each))


def written(rows: Rows, gib: float, read: float = 0) -> Group:
    """Cases in which the kernel writes so many GiB, and reads so many that are only reserved."""
    memory = markers.memory(math.ceil((gib + 0.5) * markers.GiB))
    reserved = markers.reserves(math.ceil(read * markers.GiB))
    return cases(rows, memory, reserved, depth="full")


@rule("precision.bound")
@cases(grid(dtype=BF16, op="delta_rule", heads=(8, 64), decay=["head", "channel"], **STEP))
@cases(grid(dtype=BF16, op="ssm_scan", heads=(8, 64), **STEP))
@cases(grid(dtype=BF16, op="rope", heads=64, head=64, tokens=4))
def test_rows_times_heads(device: Device, draw: Draw, op: str, **row: Any) -> None:
    judge_padded(device, declared()[op].sample(draw, **row), SEQUENCES, T=1)


@rule("precision.bound")
@cases(grid(dtype=BF16, op=["attention", "varlen_attention", "paged_attention", "merge_attention"]))
@cases(grid(dtype=BF16, op=["latent_attention", "index_scores"]))
def test_sequences_times_heads(device: Device, draw: Draw, op: str, dtype: torch.dtype) -> None:
    calls = {
        "attention": partial(attention.dense, batch=2, queries=1, keys=4, heads=(64, 8), head=64),
        "varlen_attention": partial(attention.packed, queries=[2, 1, 3], heads=(64, 8), head=64, causal=True),
        "paged_attention": partial(attention.paged, heads=(64, 8), head=64),
        "merge_attention": partial(merge, heads=64, head=64),
        "latent_attention": partial(latent.latent, heads=64),
        "index_scores": partial(latent.indexer, heads=64),
    }
    judge_padded(device, calls[op](draw, dtype), SEQUENCES)


@rule("precision.bound", "varlen_attention")
@cases(grid(dtype=BF16, value=[None, 128]), markers.reserves(8 * markers.GiB + 64 * markers.MiB))
def test_packed_keys_past_31_bits(device: Device, draw: Draw, dtype: torch.dtype, value: int | None) -> None:
    """The sequences in the middle have keys and no query, so nothing need read them."""
    head = 192 if value else 128
    call = attention.packed(draw, dtype, queries=[2, 1, 3], heads=(8, 8), head=head, value=value, causal=True)
    judge_padded(device, call, math.ceil(2**31 / (KEYS * 8 * head)), K=KEYS)


@rule("precision.bound", "index_scores")
@cases(grid(dtype=BF16, sequences=512), markers.reserves(2200 * markers.MiB))
@cases(grid(dtype=BF16, sequences=2048), markers.reserves(8500 * markers.MiB), depth="full")
def test_scores_past_31_bits(device: Device, draw: Draw, dtype: torch.dtype, sequences: int) -> None:
    """An engine's table has room for a million positions, and so has each row of the result: 2^31 bytes or elements."""
    call = latent.indexer(draw, dtype, keys=[70, 129])
    table = call["block_table"]
    spare = (1 << 20) // call["cache"].shape[1] - table.shape[1]
    judge_padded(device, call.given(block_table=F.pad(table, (0, spare), value=int(table[0, -1]))), sequences)


@rule("precision.bound")
@written(grid(dtype=BF16, op=["swiglu", "geglu"], width=HIDDEN // 2), 4, read=4)
@written(grid(dtype=BF16, op="relu2", width=HIDDEN), 8, read=4)
@written(grid(dtype=BF16, op="rms_norm", width=HIDDEN), 4, read=4)
@written(grid(dtype=BF16, op="add_rms_norm", width=HIDDEN), 8, read=8)
@written(grid(dtype=BF16, op="gated_rms_norm", width=HIDDEN), 4, read=8)
@written(grid(dtype=BF16, op="rope", **WIDE_HEADS), 4, read=4)
@written(grid(dtype=BF16, op="merge_attention", **WIDE_HEADS), 4, read=8)
@written(grid(dtype=BF16, op="quantize", to=torch.int8, width=HIDDEN), 2, read=4)
@written(grid(dtype=BF16, op="quantize", to=E4M3, group=128, width=HIDDEN), 2, read=4)
@written(grid(dtype=BF16, op="linear", k=HIDDEN, n=16), 0, read=4)
@written(grid(dtype=BF16, op="linear", k=16, n=HIDDEN), 4)
@written(grid(dtype=E4M3, op="scaled_matmul", k=HIDDEN, n=16), 0, read=2)
@written(grid(dtype=E4M3, op="scaled_matmul", k=128, n=HIDDEN), 4)
@written(grid(dtype=BF16, op="dequant_linear", k=HIDDEN, n=64), 0, read=4)
@written(grid(dtype=BF16, op="dequant_linear", k=128, n=HIDDEN), 4)
@written(grid(dtype=BF16, op="causal_conv", channels=HIDDEN), 4, read=4)
@written(grid(dtype=BF16, op="delta_rule", heads=(16, 128), value=128), 4, read=5)
@written(grid(dtype=BF16, op="ssm_scan", heads=(8, 128), value=128), 4, read=5)
def test_tokens_past_31_bits(device: Device, draw: Draw, op: str, **row: Any) -> None:
    """A contiguous argument or result has over 2^31 elements. Kernels often have a path of their own for those."""
    judge_padded(device, declared()[op].sample(draw, **row), TOKENS, T=1)


@rule("precision.bound", "varlen_attention")
@written(grid(dtype=BF16), 4, read=4)
def test_packed_queries_past_31_bits(device: Device, draw: Draw, dtype: torch.dtype) -> None:
    call = attention.packed(draw, dtype, queries=[2, 1, 3], heads=(128, 8), causal=True)
    judge_padded(device, call, TOKENS // KEYS, Q=KEYS)


@rule("precision.bound", "attention")
@written(grid(dtype=BF16, queries=1, keys=1024, heads=(8, 8)), 0, read=8)
@written(grid(dtype=BF16, queries=128, keys=4, heads=(64, 8)), 4, read=4)
def test_dense_past_31_bits(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge_padded(device, attention.dense(draw, dtype, batch=2, **shape), 2048)


@rule("precision.bound", "experts")
@written([with_dtypes(row) for row in grid(dtype=BF16, scheme=FORMATS, hidden=128, width=2048)], 0, read=8)
@written([with_dtypes(row) for row in grid(dtype=BF16, scheme=FORMATS, hidden=4096, width=128)], 2, read=9)
def test_pairs_past_31_bits(device: Device, draw: Draw, **row: Any) -> None:
    """Engines keep a row for each pair of a token and an expert, even a remote one: its input, and its activation."""
    judge_padded(device, declared()["experts"].sample(draw, experts=16, top_k=16, **row), 32768)
