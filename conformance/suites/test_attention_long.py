"""Attention over a long context, where kernels split their work: with every option, block size and large head.

The recipe `owned` shows one key that is lost, and `regions` a split that gets the wrong weight.
"""

from typing import Any

import torch

import markers
from conformance.harness.catalogue import cases, rule
from conformance.harness.device import Device
from conformance.ops.attention import FORMS, UNPAGED, features, inputs
from conformance.ops.judge import judge
from conformance.oracle.draw import Draw
from conformance.oracle.grids import BF16, E4M3, E5M2, FNUZ, FP16, grid
from conformance.oracle.sizes import KEYS

#: Just past the lengths at which kernels start to split, and past the range of a 16-bit index.
LONG, LONGER, LONGEST = 8300, KEYS + 300, 131072 + 300
MILLION = 1 << 20
#: Just under the lengths whose scores fill shared memory, where a kernel's other uses of it tip the balance.
NEARLY_FULL = [full - 32 for full in (4096, 8192, 12288, 16384)]
BLOCK_SIZES = [16, 32, 64, 128, 256]
#: Small enough to bend the calm scores of `regions`.
CAP = 0.5
PAGED = "paged_attention"


@rule("precision.bound")
@cases(grid(dtype=[BF16, FP16], op=FORMS, keys=LONG, queries=[1, 3]))
@cases(grid(dtype=BF16, op=FORMS, keys=LONGEST, queries=1, head=32))
@cases(grid(dtype=BF16, op=FORMS, keys=LONG, queries=[1, 3], softcap=CAP))
@cases(grid(dtype=BF16, op=FORMS, keys=LONG, queries=[1, 3], sinks=True, head=64))
@cases(grid(dtype=BF16, op=FORMS, keys=LONGER, queries=2, softcap=CAP, sinks=True, head=64))
@cases(grid(dtype=BF16, op=FORMS, keys=LONG, queries=3, softcap=CAP, sinks=True, window=4096, head=64))
@cases(grid(dtype=BF16, op=UNPAGED, keys=LONG, queries=3, head=192, value=128))
@cases(grid(dtype=BF16, op="varlen_attention", keys=LONG, queries=9, head=192, value=128, lse=True, causal=False))
@cases(grid(dtype=BF16, op="attention", keys=LONG, queries=3, mask="bk", softcap=CAP, sinks=True, head=64))
@cases(grid(dtype=BF16, op=FORMS, keys=LONG, queries=1, head=512))
@cases(grid(dtype=BF16, op="varlen_attention", keys=[LONG, LONGER], queries=3, lse=True, sinks=[False, True], head=64))
@cases(grid(dtype=BF16, op=PAGED, keys=LONGER, queries=[1, 3], cache=[torch.int8, E4M3], head=64))
@cases(grid(dtype=BF16, op=PAGED, keys=LONG, queries=1, cache=[E5M2, FNUZ], sinks=True))
@cases(grid(dtype=BF16, op=PAGED, keys=LONGER, queries=3, block=[16, 256], head=64))
@cases(grid(dtype=BF16, op=PAGED, keys=NEARLY_FULL, queries=1, head=64))
@cases(grid(dtype=BF16, op=FORMS, keys=MILLION, queries=1, head=64), markers.memory(markers.GiB), depth="full")
# The keys and values of one head take 2^31 bytes.
@cases(grid(dtype=BF16, op=FORMS, keys=MILLION, queries=1, head=512), markers.memory(5 * markers.GiB), depth="full")
def test_long(device: Device, draw: Draw, op: str, dtype: torch.dtype, **shape: Any) -> None:
    judge(device, inputs.chunk(draw, op, dtype, "regions", heads=(4, 1), **shape))


@rule("precision.bound", PAGED)
@cases(grid(dtype=BF16, block=[32, 64, 256], keys=LONGER, queries=1, heads=(66, 1)))
@cases(grid(dtype=BF16, block=BLOCK_SIZES, keys=LONG, queries=5, heads=(4, 1)))
@cases(grid(dtype=BF16, block=BLOCK_SIZES, keys=LONG, queries=1, heads=(18, 1), window=4096))
@cases(grid(dtype=BF16, block=[16, 256], keys=LONG, queries=1, heads=(18, 1), cache=[torch.int8, E4M3]))
@cases(grid(dtype=BF16, block=64, keys=LONG, queries=5, heads=(4, 1), window=4096, softcap=50.0, cache=torch.int8))
@cases(grid(dtype=BF16, block=64, keys=LONG, queries=1, heads=(32, 4), head=64))
def test_long_pages(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge(device, inputs.chunk(draw, PAGED, dtype, "owned", **shape))


@rule("precision.bound", PAGED)
@cases(grid(dtype=BF16, queries=1, block=16))
@cases(grid(dtype=BF16, queries=40, block=128, sinks=True))
@cases(grid(dtype=BF16, queries=3, block=128, head=512))
def test_far_window(device: Device, draw: Draw, dtype: torch.dtype, head: int = 64, **shape: Any) -> None:
    call = inputs.chunk(draw, PAGED, dtype, "owned", 300, window=128, head=head, **shape)
    judge(device, features.further_on(call, MILLION))


@rule("precision.bound")
@cases(grid(dtype=BF16, op=FORMS, queries=4100, keys=LONG))
@cases(grid(dtype=BF16, op="varlen_attention", queries=2050, keys=LONG, softcap=CAP, sinks=True, lse=True))
@cases(grid(dtype=BF16, op=PAGED, queries=2050, keys=LONG, window=1024, sinks=True, cache=torch.int8))
@cases(grid(dtype=BF16, op=FORMS, queries=8200, keys=LONGER, head=128, sinks=[False, True]), depth="full")
def test_long_chunk(device: Device, draw: Draw, op: str, dtype: torch.dtype, head: int = 64, **shape: Any) -> None:
    judge(device, inputs.chunk(draw, op, dtype, "regions", heads=(1, 1), head=head, **shape))


@rule("precision.bound", PAGED)
@cases(grid(dtype=BF16, head=[128, 256, 512], drafts=[2, 6]))
def test_long_drafts(device: Device, draw: Draw, dtype: torch.dtype, head: int, drafts: int) -> None:
    """The parts of split keys must find their rows in a batch of several requests."""
    keys = [1100, 70, 2100]
    judge(device, inputs.paged(draw, dtype, "regions", keys, (4, 1), head, queries=[drafts] * len(keys)))
