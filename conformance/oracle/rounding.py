"""The terms of the rounding model, and the form in which a reference answers."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

U32 = 2.0**-24
#: Anything below this may be flushed to zero.
FLUSH = 2.0**-126
#: The largest activation that `range.serving` covers.
SERVING_RANGE = 1e4
#: A reference works on about this many elements at a time, so that its temporaries stay in cache.
CHUNK = 1 << 17


def roundoff(dtype: torch.dtype) -> float:
    """The largest relative error of one rounding to this dtype."""
    return float(torch.finfo(dtype).eps) / 2


def coarse_roundoff(dtype: torch.dtype) -> float:
    """The same for an intermediate under the MUST rule, which lets float32 keep only 11 bits."""
    return max(roundoff(dtype), 2.0**-11)


def underflow(dtype: torch.dtype) -> float:
    """The largest absolute error of one rounding near zero: half a subnormal step, or a flush."""
    return max(float(torch.finfo(dtype).smallest_normal) * roundoff(dtype), FLUSH)


def exp_error(x: Tensor) -> Tensor:
    """The relative error allowed to `exp(x)`: 3 + 2|x| float32 ulp, each at most twice the roundoff."""
    return x.abs().mul_(4 * U32).add_(6 * U32)


def chunks(count: int, each: int) -> Iterator[slice]:
    """Slices over `count` rows of `each` elements."""
    step = max(1, CHUNK // max(1, each))
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


@dataclass
class Part:
    """The reference for one block of the output."""

    where: tuple[slice | Tensor, ...]
    want: Tensor
    bound: Tensor  #: SHOULD.
    coarse: Callable[[], Tensor]  #: What MUST adds to that. Few kernels need it computed.
    keyless: Tensor | None = None  #: The queries that see no key, which only a SHOULD covers.
    unjudged: Tensor | None = None  #: The elements that may hold anything, such as those of padding.
    #: The elements whose own inputs are within the serving range, in a call that has others beyond it.
    in_range: Callable[[], Tensor] | None = None


@dataclass
class Expected:
    shape: tuple[int, ...]
    dtype: torch.dtype
    grouped: tuple[int, ...]  #: The output's shape as the parts index it.
    parts: Iterable[Part]
    should: str = "precision.float32"  #: The rule that an element between the two bounds breaks.
    blocks: Tensor | None = None  #: Of a `Sparse` output, the blocks that the shape and the parts stand for.

    def values(self) -> Tensor:
        """The whole float64 result. The parts are spent."""
        out = torch.empty(self.grouped, dtype=torch.float64)
        for part in self.parts:
            out[part.where] = part.want
        return out.view(self.shape)
