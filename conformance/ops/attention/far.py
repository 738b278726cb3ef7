"""Caches past 2^31 elements. They are only reserved on the device, and a call touches a few of their blocks."""

import torch
from torch import Tensor

from conformance.oracle.draw import Draw


def elements(bits: int) -> int:
    """The size of a cache that ends a little past `2^bits` elements."""
    return (1 << bits) + (1 << 24)


def blocks(draw: Draw, count: int, bits: int, each: int) -> Tensor:
    """Distinct ids, by turns past and before the limit. Among them are the cache's last block and both at the limit."""
    total, first_past = elements(bits) // each, -(-(1 << bits) // each)
    pairs = (count + 1) // 2
    inner = first_past + 1 + draw.permutation(total - first_past - 2)[:pairs]
    past = torch.cat([torch.tensor([total - 1, first_past]), inner])[:pairs]
    stride = first_past // pairs
    before = first_past - 1 - stride * torch.arange(pairs)
    before[1:] -= draw.integers([pairs - 1], stride // 2)
    return torch.stack([past, before], 1).flatten()[:count]


def with_landings(ids: Tensor, each: int, dtype: torch.dtype) -> Tensor:
    """These blocks, and those that an offset into them lands in if it wraps at 31 or 32 bits, in elements or bytes."""
    periods = {(1 << bits) // unit for bits in (31, 32) for unit in (1, dtype.itemsize)}
    ends = torch.cat([ids * each, (ids + 1) * each - 1])
    return torch.cat([ids, *(ends % period // each for period in periods)]).unique()
