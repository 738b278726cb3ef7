"""Reported faults of fills, copies and collectives."""

from typing import Any

import torch
from torch import Tensor

from conformance.faults import Replacement, fault
from conformance.field.common import ASCEND, FLASHINFER, HANG, PYTORCH, as_contiguous, raise_if

FILLS = ["uniform_", "normal_", "exponential_", "random_"]


@fault(FILLS, "layout", report=f"{PYTORCH}/pull/165267", area="generator")
def strided_target_filled_in_a_copy(plain: Replacement, t: Tensor, *args: Any, **options: Any) -> Any:
    """A target that is not contiguous is gathered into a copy, which is filled and never written back."""
    plain(t.contiguous(), *args, **options)
    return t


@fault("to_device", "layout", report=f"{PYTORCH}/pull/86056", area="weights")
def only_views_are_gathered(plain: Replacement, t: Tensor, **options: Any) -> Any:
    """A host tensor that is strided without being a view, as one from NumPy can be, is sent as its raw memory."""
    return plain(as_contiguous(t) if t._base is None else t, **options)


@fault("all_gather", "layout", report=f"{ASCEND}/pull/3594", area="collectives")
def gathers_a_split_as_raw_memory(plain: Replacement, t: Tensor, **options: Any) -> Any:
    """The columns that a split returns are gathered as if they were contiguous."""
    return plain(as_contiguous(t), **options)


@fault("all_reduce", "special", "raises", report=f"{FLASHINFER}/pull/3304", area="collectives")
def negative_subnormal_looks_unsent(plain: Replacement, t: Tensor, **options: Any) -> Any:
    """Peers poll each 32-bit word until it is not -0.0, and a negative subnormal flushes to just that."""
    raw = t.flatten().contiguous().view(torch.uint8)
    words = raw[: len(raw) // 4 * 4].clone().view(torch.float32)
    stuck = t.is_floating_point() and ((words < 0) & (words > -(2.0**-126))).any()
    out = plain(t, **options)
    raise_if(stuck, HANG)
    return out
