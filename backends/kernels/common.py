"""What every family of kernels builds on."""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

Method = TypeVar("Method", bound=Callable[..., Any])
#: In elements: a batch whose float32 temporaries would take gigabytes, and the part of one that is computed at a time.
HUGE, PIECE = 1 << 29, 1 << 21


def in_pieces(*batched: int, result_width: Callable[..., int] = lambda *args: 0) -> Callable[[Method], Method]:
    """Run a huge batch a few rows at a time. The arguments at these places have a row per token, or one for all."""

    def decorate(method: Method) -> Method:
        @wraps(method)
        def kernel(self: Any, *args: Any, **kwargs: Any) -> Any:
            count = len(args[0])
            width = max(math.prod(args[0].shape[1:]), result_width(*args))
            if count * width < HUGE or any(len(args[place]) not in (1, count) for place in batched):
                return method(self, *args, **kwargs)
            step = max(1, PIECE // width)
            to_cut = [place for place in batched if len(args[place]) == count]
            results: list[Tensor] = []
            for start in range(0, count, step):
                rows = slice(start, start + step)
                piece = [t[rows] if place in to_cut else t for place, t in enumerate(args)]
                out = method(self, *piece, **kwargs)
                parts = out if isinstance(out, tuple) else (out,)
                if not results:
                    results = [part.new_empty((count, *part.shape[1:])) for part in parts]
                for result, part in zip(results, parts, strict=True):
                    result[rows] = part
            return tuple(results) if len(results) > 1 else results[0]

        return cast(Method, kernel)

    return decorate


def live_rows(is_live: Tensor) -> Tensor:
    """Each row's own number, or for padding a live one's. Gaudi's compiler gets `where` on integers wrong."""
    live = is_live.int()
    return live * torch.arange(len(live), device=live.device) + (1 - live) * live.argmax()


def put_live(pool: Tensor, places: tuple[Tensor, ...], rows: Tensor, is_live: Tensor) -> None:
    """`pool[places] = rows` for the live rows alone, in shapes that do not depend on which those are."""
    if not len(rows):
        return
    # Padding repeats the write of a live row. With none, it puts back what the first place holds.
    source = live_rows(is_live)
    places = tuple((place * is_live).index_select(0, source) for place in places)
    rows = rows.index_select(0, source)
    if len(places) == 1:  # Gaudi's compiler takes these, and no indexing.
        pool.index_copy_(0, places[0], torch.where(is_live.any(), rows, pool.index_select(0, places[0])))
    else:
        pool[places] = torch.where(is_live.any(), rows, pool[places])


def two_to_the(exponents: Tensor) -> Tensor:
    """Exactly, for whole numbers. torch-xla would compute `exp2` on the host."""
    return 2.0**exponents if exponents.device.type == "xla" else torch.exp2(exponents)


def gathered(t: Tensor, index: Tensor) -> Tensor:
    """`gather` within each row. torch-xla cannot gather from a batch of none."""
    return t.gather(1, index) if len(t) else t.new_empty(index.shape)


def nibbles(codes: Tensor, dim: int = -1) -> Tensor:
    """4-bit codes in pairs along an axis, the first in the low half of its byte."""
    low, high = codes.unflatten(dim, (-1, 2)).unbind(dim % codes.dim() + 1)
    return (low | high << 4).contiguous()


class Kernels:
    device_type = ""
    device: torch.device
    #: A graph is being recorded, or compiled code is running: no shape or branch may depend on a tensor's contents.
    static = False

    def statically(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """`fn`, with `static` set while it runs."""

        def call(*args: Any, **kwargs: Any) -> Any:
            before, self.static = self.static, True
            try:
                return fn(*args, **kwargs)
            finally:
                self.static = before

        return call

    def ran(self, kernel: str, *, fused: bool) -> None:
        """Note for the result which kernel serves the current call."""
        vars(self).setdefault("kernels_run", {})[kernel] = fused

    def flush(self) -> None:
        """Start the work that a lazy device has gathered, as an engine does after each layer, without waiting."""

    def to_device(self, t: Tensor) -> Tensor:
        return t.to(self.device, copy=True, memory_format=torch.contiguous_format)

    def to_host(self, t: Tensor) -> Tensor:
        return t.to("cpu", copy=True, memory_format=torch.contiguous_format)
