"""Tensors as bits, and those that are too large to hold."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
#: The layouts that repeat one slice, each with the axis whose stride is 0.
EXPANDED = {"expanded": 0, "expanded-heads": 1}


def first_along(t: Tensor, layout: str) -> Tensor:
    """The slice that an expanded layout repeats."""
    return t[(slice(None),) * EXPANDED[layout] + (slice(1),)]


def bits(t: Tensor) -> Tensor:
    """The same memory as integers, for exact comparison and for dtypes that torch cannot index."""
    return t.view(INTEGERS[t.element_size()])


def same_bits(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    whole = all(t.is_contiguous() and not t.storage_offset() for t in (a, b))
    if whole and a.nbytes > 4096 and a.nbytes % 8 == 0:
        # Several times quicker.
        return np.array_equal(a.view(-1).view(torch.int64).numpy(), b.view(-1).view(torch.int64).numpy())
    return torch.equal(bits(a), bits(b))


def poison(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """NaN, or for integers zero, which a kernel that ignores strides can read as an index without harm."""
    value = math.nan if dtype.is_floating_point else 0.0
    # From float32, which NaN a float16 gets differs between releases of torch.
    pattern = bits(torch.full((), value, dtype=torch.float64).to(dtype))
    return torch.full(shape, int(pattern), dtype=pattern.dtype).view(dtype)


@dataclass(frozen=True)
class Sparse:
    """A tensor too large to send, such as a cache: these blocks of its first axis, and one value everywhere else."""

    blocks: int
    ids: Tensor  #: Ascending.
    content: Tensor
    fill: float | None  #: None for memory that is only reserved on the device: nothing writes the rest, or reads it.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.blocks, *self.content.shape[1:]

    @property
    def dtype(self) -> torch.dtype:
        return self.content.dtype

    def blank(self) -> Tensor:
        return torch.full((), self.fill or 0.0).to(self.dtype).expand(self.shape)

    def holding(self, ids: Tensor) -> "Sparse":
        """An equal copy that has these blocks among its content."""
        held = torch.cat([self.ids, ids.flatten().long()]).unique()
        blank = bits(self.blank())[: len(held)]
        content = blank.index_copy(0, torch.searchsorted(held, self.ids), bits(self.content))
        return Sparse(self.blocks, held, content.view(self.dtype), self.fill)

    def __getitem__(self, ids: Tensor) -> Tensor:
        source = self if torch.isin(ids, self.ids).all() else self.holding(ids)
        return bits(source.content)[torch.searchsorted(source.ids, ids)].view(self.dtype)


def dense(t: Tensor | Sparse) -> Tensor:
    return t if isinstance(t, Tensor) else t.blank().index_copy(0, t.ids, t.content)
