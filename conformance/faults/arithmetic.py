"""Ways of rounding that the specimens share."""

import torch
from torch import Tensor

from conformance.inputs.draw import INTEGERS


def to_bits(t: Tensor, bits: int, truncate: bool = False) -> Tensor:
    """float32 with only this many significant bits, as TF32 keeps 11."""
    dropped = 24 - bits
    word = t.float().contiguous().view(torch.int32)
    rounded = ((word + (0 if truncate else 1 << dropped - 1)) >> dropped << dropped).view(torch.float32)
    return torch.where(t.float().isfinite(), rounded, t.float())


def truncated(t: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounded toward zero."""
    nearest = t.to(dtype)
    codes = nearest.view(INTEGERS[dtype.itemsize])
    return (codes - (nearest.float().abs() > t.float().abs()).to(codes.dtype)).view(dtype)


def through(t: Tensor, dtype: torch.dtype) -> Tensor:
    """float32 that has been stored in `dtype`."""
    return t.to(dtype).float()


def bfloat(t: Tensor) -> Tensor:
    return through(t, torch.bfloat16)
