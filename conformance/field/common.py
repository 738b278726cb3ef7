"""The trackers, and the ways in which a reported kernel goes wrong."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from backends.kernels import spans
from conformance.faults import Planted

AITER = "https://github.com/ROCm/aiter"
ASCEND = "https://github.com/vllm-project/vllm-ascend"
FLASH_ATTENTION = "https://github.com/Dao-AILab/flash-attention"
FLASHINFER = "https://github.com/flashinfer-ai/flashinfer"
GAUDI = "https://github.com/vllm-project/vllm-gaudi"
HPU_EXTENSION = "https://github.com/HabanaAI/vllm-hpu-extension"
PYTORCH = "https://github.com/pytorch/pytorch"
ROCM_VLLM = "https://github.com/ROCm/vllm"
SGLANG = "https://github.com/sgl-project/sglang"
VLLM = "https://github.com/vllm-project/vllm"
XPU = "https://github.com/vllm-project/vllm-xpu-kernels"

ILLEGAL_ACCESS = "an illegal memory access was encountered"
MISALIGNED = "misaligned address"
HANG = "the launch timed out and was terminated"
BAD_LAUNCH = "invalid configuration argument"

#: The most blocks on the second or third axis of a CUDA grid.
GRID_LIMIT = 65535


def raise_if(triggered: object, message: str) -> None:
    if triggered:
        raise Planted(message)


def first(out: Any) -> Tensor:
    """The main result of a method that may return several."""
    return out[0] if isinstance(out, tuple) else out


def filled(out: Any, where: Any, value: float) -> Any:
    """What a method returned, with this value at an index of its main result."""
    first(out)[where] = value
    return out


def garbled(out: Any, where: Any = ...) -> Any:
    """What a method returned, with plausible but wrong values at an index, as a read of the wrong memory gives."""
    result = first(out)
    result[where] = result[where].roll(1, -1)
    return out


def last_offset(t: Tensor) -> int:
    """How many elements the last one lies after the first."""
    return sum((size - 1) * stride for size, stride in zip(t.shape, t.stride(), strict=True)) if t.numel() else 0


def with_strides(t: Tensor, *strides: int) -> Tensor:
    """What a kernel reads if it assumes these strides. Where that would leave the storage, it reads correctly."""
    reach = t.storage_offset() + last_offset(torch.empty_strided(t.shape, strides, device="meta"))
    return t.as_strided(t.shape, strides) if reach * t.element_size() < t.untyped_storage().nbytes() else t


def as_contiguous(t: Tensor) -> Tensor:
    """What a kernel reads if it never looks at the strides."""
    return with_strides(t, *torch.empty(t.shape, device="meta").stride())


def first_index_past(limit: int, stride: int) -> int:
    """The first index whose product with this stride reaches the limit."""
    return math.ceil(limit / max(stride, 1))


@dataclass(frozen=True)
class Request:
    """One sequence of a paged call that has queries and keys."""

    rows: slice
    length: int
    table: Tensor

    @property
    def queries(self) -> int:
        return self.rows.stop - self.rows.start

    def read(self, cache: Tensor, start: int, stop: int) -> Tensor:
        """These positions of the sequence, in float32."""
        positions, size = torch.arange(start, stop), cache.shape[1]
        return cache[self.table[positions // size].long(), positions % size].float()


def requests(block_table: Tensor, seq_lens: Tensor, options: dict[str, Any]) -> Iterator[Request]:
    totals = options.get("cu_seqlens_q")
    all_rows = spans(torch.arange(len(seq_lens) + 1) if totals is None else totals)
    for rows, length, table in zip(all_rows, seq_lens.tolist(), block_table, strict=True):
        if length and rows.stop > rows.start:
            yield Request(rows, length, table)


def rows_where(
    block_table: Tensor, seq_lens: Tensor, options: dict[str, Any], hit: Callable[[Request], object]
) -> list[int]:
    """The query rows of the sequences that are hit."""
    chosen = filter(hit, requests(block_table, seq_lens, options))
    return [row for request in chosen for row in range(request.rows.start, request.rows.stop)]


def rows_reading(
    block: int, cache: Tensor, block_table: Tensor, seq_lens: Tensor, options: dict[str, Any]
) -> list[int]:
    """The query rows of the sequences that hold this block or a later one."""
    if block >= len(cache):
        return []

    def holds_one(request: Request) -> bool:
        in_use = math.ceil(request.length / cache.shape[1])
        return bool(request.table[:in_use].max() >= block)

    return rows_where(block_table, seq_lens, options, holds_one)


def most_queries(options: dict[str, Any]) -> int:
    """The most queries that one sequence of a paged call has."""
    totals = options.get("cu_seqlens_q")
    return 1 if totals is None else max(totals.diff().tolist(), default=0)


def nan_after_the_end(request: Request, cache: Tensor) -> bool:
    """Whether the unused part of the sequence's last block holds a NaN."""
    end_of_block = request.length + -request.length % cache.shape[1]
    return bool(request.read(cache, request.length, end_of_block).isnan().any())
