"""Caches past 2^31 elements. They are only reserved on the device, and a call touches a few of their blocks."""

import math

import torch
from torch import Tensor

from conformance.oracle.draw import Draw


def elements(bits: int) -> int:
    """The size of a cache that ends a little past `2^bits` elements."""
    return (1 << bits) + (1 << 24)


def blocks(draw: Draw, count: int, bits: int, block_elements: int) -> Tensor:
    """Distinct ids, by turns past and before the limit. Among them are the cache's last block and both at the limit."""
    total = elements(bits) // block_elements
    first_past = math.ceil((1 << bits) / block_elements)
    pairs = (count + 1) // 2
    between = first_past + 1 + draw.permutation(total - first_past - 2)[:pairs]
    past = torch.cat([torch.tensor([total - 1, first_past]), between])[:pairs]
    # Those before the limit step down from it to the cache's start, unevenly.
    stride = first_past // pairs
    before = first_past - 1 - stride * torch.arange(pairs)
    before[1:] -= draw.integers([pairs - 1], stride // 2)
    return torch.stack([past, before], 1).flatten()[:count]


def with_landings(ids: Tensor, block_elements: int, dtype: torch.dtype) -> Tensor:
    """These blocks, and those that an offset into them lands in if it wraps at 31 or 32 bits, in elements or bytes."""
    periods = {(1 << bits) // unit for bits in (31, 32) for unit in (1, dtype.itemsize)}
    first_and_last = torch.cat([ids * block_elements, (ids + 1) * block_elements - 1])
    landings = [first_and_last % period // block_elements for period in periods]
    return torch.cat([ids, *landings]).unique()
