"""How a tensor reaches the device: whole, as a view into a guarded buffer, or as a mostly empty cache."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from conformance.inputs.draw import bits

View = Callable[[Tensor], Tensor]


def same_bits(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    wide = a.is_contiguous() and b.is_contiguous() and not (a.nbytes % 8 or a.storage_offset() or b.storage_offset())
    if wide and a.nbytes > 4096:
        return np.array_equal(a.view(-1).view(torch.int64).numpy(), b.view(-1).view(torch.int64).numpy())
    return torch.equal(bits(a), bits(b))


def frame(layout: str, shape: tuple[int, ...], item: int) -> tuple[tuple[int, ...], View]:
    """The shape of a buffer, and the view of it that has `shape`. Unless `unaligned`, offsets are 16-byte multiples."""
    pad, count, (*outer, width) = 16 // item, math.prod(shape), shape
    match layout:
        case "offset":
            return (count + 2 * pad,), lambda b: b[pad : pad + count].view(shape)
        case "unaligned":
            return (count + pad,), lambda b: b[1 : 1 + count].view(shape)
        case "rows":
            return (*outer, (math.ceil(width / pad) + 3) * pad), lambda b: b[..., pad : pad + width]
        case "unaligned-rows":
            return (*outer, width + 3), lambda b: b[..., 1 : 1 + width]
        case "columns":
            return (*outer, 2 * width), lambda b: b[..., ::2]
        case "steps":
            return (2 * shape[0], *shape[1:]), lambda b: b[::2]
        case "transposed":
            return (*outer[:-1], width, outer[-1]), lambda b: b.transpose(-1, -2)
        case "permuted":
            return (*outer[:-2], outer[-1], outer[-2], width), lambda b: b.transpose(-2, -3)
        case "expanded":
            return (1, *shape[1:]), lambda b: b.expand(shape)
    raise ValueError(layout)


def poison(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """NaN, or for integers zero, which a kernel that ignores strides can read as an index without harm."""
    return torch.full((), math.nan if dtype.is_floating_point else 0.0).to(dtype).expand(shape).contiguous()


@dataclass(frozen=True)
class Sparse:
    """A cache too large to send: these blocks, and one value everywhere else."""

    blocks: int
    ids: Tensor  #: Ascending.
    content: Tensor
    fill: float

    @property
    def shape(self) -> tuple[int, ...]:
        return self.blocks, *self.content.shape[1:]

    def __getitem__(self, ids: Tensor) -> Tensor:
        return self.content[torch.searchsorted(self.ids, ids)]

    def blank(self) -> Tensor:
        return torch.full((), self.fill, dtype=self.content.dtype).expand(self.shape)

    def dense(self) -> Tensor:
        return self.blank().index_copy(0, self.ids, self.content)

    def to_device(self, backend: Any) -> Tensor:
        """Made there, so that the host need not hold it; but not where the device's own indexing is in doubt."""
        if len(self.ids) and self.blank().nbytes >= 1 << 31:
            return backend.to_device(self.dense())
        cache: Tensor = backend.to_device(self.blank())
        return cache.index_copy_(0, *map(backend.to_device, (self.ids, self.content))) if len(self.ids) else cache


class Placed:
    """A tensor on the device, with the buffer around it."""

    def __init__(self, backend: Any, value: Tensor | Sparse, layout: str | None = None) -> None:
        self.backend = backend
        self.view: View = lambda buffer: buffer
        self.sent: Tensor | Sparse = value
        if layout and isinstance(value, Tensor):
            shape, self.view = frame(layout, tuple(value.shape), value.element_size())
            self.sent = value[:1] if layout == "expanded" else poison(shape, value.dtype)
            if layout != "expanded":
                bits(self.view(self.sent)).copy_(bits(value))
        self.buffer = backend.to_device(self.sent) if isinstance(self.sent, Tensor) else self.sent.to_device(backend)
        self.tensor = self.view(self.buffer)

    def intact(self) -> bool:
        """Whether the whole buffer is as it was sent. Smaller caches than a sparse one show that as well."""
        return isinstance(self.sent, Sparse) or same_bits(self.backend.to_host(self.buffer), self.sent)

    def guard_intact(self, after: Tensor) -> bool:
        """Whether a host copy of the buffer is as it was sent outside the view. The copy is spent."""
        if isinstance(self.sent, Sparse) or self.tensor is self.buffer:
            return True
        bits(self.view(after)).copy_(bits(self.view(self.sent)))
        return same_bits(after, self.sent)
