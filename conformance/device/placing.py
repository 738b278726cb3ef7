"""How a tensor reaches the device and comes back: whole, as a view into a guarded buffer, or as a few blocks."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from conformance.device.watched import Watched
from conformance.oracle.rules import Violation
from conformance.oracle.tensors import EXPANDED, Sparse, bits, dense, first_along, poison, same_bits

View = Callable[[Tensor], Tensor]

#: Each layout of a view, with the fewest dimensions at which it differs from the others.
LAYOUTS = {"offset": 1, "steps": 1, "expanded": 1, "rows": 2, "columns": 2, "transposed": 2, "permuted": 3}
UNALIGNED = ["unaligned", "unaligned-rows"]


def frame(layout: str, shape: tuple[int, ...], item: int) -> tuple[tuple[int, ...], View]:
    """The shape of a buffer, and the view of it that has `shape`. Unless `unaligned`, offsets are 16-byte multiples."""
    if layout in EXPANDED:
        axis = EXPANDED[layout]
        return (*shape[:axis], 1, *shape[axis + 1 :]), lambda b: b.expand(shape)
    pad, count = 16 // item, math.prod(shape)
    *outer, width = shape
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
        case "transposed-rows":
            buffer, view = frame("rows", (*outer[:-1], width, outer[-1]), item)
            return buffer, lambda b: view(b).transpose(-1, -2)
        case "lone-axes":
            # torch leaves any stride on an axis of size 1, and still calls the tensor contiguous.
            usual = torch.empty(shape, device="meta").stride()
            strides = [1 if size == 1 else stride for size, stride in zip(shape, usual, strict=True)]
            return shape, lambda b: b.as_strided(shape, strides)
    raise ValueError(layout)


def framed(t: Tensor, layout: str) -> tuple[Tensor, View]:
    """A buffer on the host with poison around the tensor, and the view of it that is the tensor."""
    shape, view = frame(layout, tuple(t.shape), t.element_size())
    if layout in EXPANDED:
        return first_along(t, layout), view
    buffer = poison(shape, t.dtype)
    bits(view(buffer)).copy_(bits(t))
    return buffer, view


def fetch(backend: Watched, result: object) -> Tensor:
    if not isinstance(result, Tensor):
        raise Violation("form.result", f"expected a tensor, got {type(result).__name__}")
    if result.device.type != backend.device.type:
        raise Violation("device.no-fallback", f"the result is on {result.device}, not on {backend.device}")
    host = backend.to_host(result)
    if not isinstance(host, Tensor) or host.device.type != "cpu":
        raise Violation("copy.exact", "to_host did not return a tensor on the host")
    return host


def fetch_changed(backend: Watched, t: Tensor) -> Tensor:
    """After a change in place, a lazy device can hand back another shape than the tensor claims to have."""
    host = fetch(backend, t)
    if host.shape != t.shape or host.dtype != t.dtype:
        raise Violation("form.result", f"the call turned {list(t.shape)} into {list(host.shape)} of {host.dtype}")
    return host


def send_sparse(backend: Watched, t: Sparse) -> Tensor:
    """Made on the device, so that the host need not hold it."""
    if t.fill is None:
        buffer = backend.reserve_tensor(t.shape, t.dtype)
        # Block by block, since the device's own indexing is in doubt at this size.
        for block, content in zip(t.ids.tolist(), t.content, strict=True):
            buffer[block].copy_(backend.to_device(content))
        return buffer
    if not len(t.ids):
        return backend.to_device(t.blank())
    if t.blank().nbytes >= 1 << 31:
        # Here the device's own indexing is in doubt.
        return backend.to_device(dense(t))
    buffer = backend.to_device(t.blank())
    return buffer.index_copy_(0, backend.to_device(t.ids), backend.to_device(t.content))


def fetch_sparse(backend: Watched, buffer: Tensor, like: Sparse) -> Sparse:
    """The blocks that hold anything but the fill. They come in parts, so that the host need not hold the whole."""
    if like.fill is None:
        blocks = [backend.to_host(buffer[block]) for block in like.ids.tolist()]
        return replace(like, content=torch.stack(blocks))
    step = math.ceil(like.blocks / 16)
    fill = bits(like.blank())[0].flatten()[0].item()
    ids, contents = [], []
    for start in range(0, like.blocks, step):
        part = backend.to_host(buffer[start : start + step])
        differs = (bits(part).flatten(1).numpy() != fill).any(1)
        held = torch.from_numpy(np.flatnonzero(differs))
        ids.append(held + start)
        contents.append(part.index_select(0, held))
    return Sparse(like.blocks, torch.cat(ids), torch.cat(contents), like.fill)


class Placed:
    """A tensor on the device, with the buffer around it."""

    def __init__(self, backend: Watched, value: Tensor | Sparse, layout: str | None = None) -> None:
        self.backend, self.sent, self.layout = backend, value, layout
        self.view: View = lambda buffer: buffer
        if layout:
            self.sent, self.view = framed(dense(value), layout)
        if isinstance(self.sent, Sparse):
            self.buffer = send_sparse(backend, self.sent)
        else:
            self.buffer = backend.to_device(self.sent)
        self.tensor = self.view(self.buffer)
        backend.placed.append(self)

    def as_buffer(self, t: Tensor) -> Tensor:
        return framed(t, self.layout)[0] if self.layout else t

    def overwrite(self, t: Tensor) -> None:
        """Other contents in the same memory."""
        self.buffer.copy_(self.backend.to_device(self.as_buffer(t)))

    def intact(self) -> bool:
        """Whether the whole buffer is as it was sent. Smaller caches than a sparse one show that as well."""
        return isinstance(self.sent, Sparse) or same_bits(self.backend.to_host(self.buffer), self.sent)

    def read_back(self) -> tuple[Tensor | Sparse, bool]:
        """For a tensor that a call may change: what it holds now, and whether the memory around it is intact."""
        if isinstance(self.sent, Sparse):
            return fetch_sparse(self.backend, self.buffer, self.sent), True
        buffer = fetch_changed(self.backend, self.buffer)
        if self.tensor is self.buffer:
            return buffer, True
        content = self.view(buffer).clone()
        bits(self.view(buffer)).copy_(bits(self.view(self.sent)))
        return content, same_bits(buffer, self.sent)
