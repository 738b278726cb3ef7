"""The calls that a plain Llama 3 8B makes. A card has to serve each in some 16-bit dtype and block size.

The seeded generator and dummy loading have theirs in their own files.
"""

from typing import Any

from conformance.harness.catalogue import Group, cases, rule
from conformance.harness.device import Device
from conformance.models import rank
from conformance.ops import activation, attention, norm, rope
from conformance.ops.judge import judge
from conformance.oracle.draw import Draw
from conformance.oracle.grids import NARROW, grid

HIDDEN, INTERMEDIATE, HEADS, HEAD = 4096, 14336, (32, 8), 128
BLOCK_SIZES = [16, 32, 64, 128, 256]
PROMPTS = [70, 1, 129]


def core(call: str, **sizes: Any) -> Group:
    return cases(grid(dtype=NARROW, **sizes), depth="smoke", core=call)


@rule("precision.bound", "swiglu")
@core("SwiGLU in decode", tokens=1)
@core("SwiGLU in prefill", tokens=33)
def test_core_swiglu(device: Device, draw: Draw, **row: Any) -> None:
    judge(device, activation.inputs.typical(draw, width=INTERMEDIATE, **row))


@rule("precision.bound", "rms_norm")
@core("RMSNorm in decode", tokens=1)
@core("RMSNorm in prefill", tokens=33)
def test_core_norm(device: Device, draw: Draw, **row: Any) -> None:
    judge(device, norm.inputs.typical(draw, width=HIDDEN, **row))


@rule("precision.bound", "rope")
@core("rope of queries", heads=HEADS[0])
@core("rope of keys", heads=HEADS[1])
def test_core_rope(device: Device, draw: Draw, **row: Any) -> None:
    judge(device, rope.inputs.typical(draw, tokens=33, head=HEAD, positions=8192, **row))


@rule("precision.bound", "linear")
@core("output projection in prefill", m=17, k=HIDDEN, n=HIDDEN)
@cases(grid(dtype=NARROW, m=1, k=INTERMEDIATE, n=HIDDEN), core="down projection in decode")
def test_core_linear(device: Device, draw: Draw, **row: Any) -> None:
    judge(device, rank.linear(draw, recipe="positive", **row))


@rule("precision.bound", "varlen_attention")
@core("packed prefill")
def test_core_prefill(device: Device, draw: Draw, **row: Any) -> None:
    judge(device, attention.inputs.packed(draw, keys=PROMPTS, heads=HEADS, head=HEAD, causal=True, **row))


@rule("precision.bound", "paged_attention")
@core("paged decode", block=BLOCK_SIZES)
def test_core_decode(device: Device, draw: Draw, **row: Any) -> None:
    judge(device, attention.inputs.paged(draw, keys=PROMPTS, heads=HEADS, head=HEAD, **row))


@rule("cache.write", "write_kv_cache")
@core("cache write", block=BLOCK_SIZES)
def test_core_cache_write(device: Device, draw: Draw, **row: Any) -> None:
    judge(device, attention.cache.write(draw, tokens=33, kv_heads=HEADS[1], head=HEAD, **row))
