"""Faults and correct variants of RMSNorm."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from conformance.faults import Deserves, Replacement, add, bfloat, fault, through, to_bits
from conformance.ops.faults import in_place, last_vector_dropped, needs_multiples_of_8

Formula = Callable[..., Tensor]


def norm(name: str, kind: str, deserves: Deserves, formula: Formula) -> None:
    """`formula(x, weight, eps, stored)` in float32, where `stored` rounds to the input's dtype."""

    def kernel(_: Replacement, x: Tensor, weight: Tensor, *, eps: float) -> Tensor:
        return formula(x.float(), weight.float(), eps, lambda t: through(t, x.dtype)).to(x.dtype)

    add(name, kind, deserves, {"rms_norm": kernel})


def mean(t: Tensor) -> Tensor:
    return t.mean(-1, keepdim=True)


def unit(x: Tensor, eps: float, squares: Tensor | None = None) -> Tensor:
    """Normalized by its own mean square, or by that of other values."""
    return x * (mean(x * x if squares is None else squares) + eps).rsqrt()


def padded(t: Tensor) -> Tensor:
    """With zeros, to whole tiles of 64."""
    return F.pad(t, (0, -t.shape[-1] % 64))


def running_mean(t: Tensor, tile: int, stored: Formula) -> Tensor:
    total = torch.zeros_like(t[..., :1])
    for part in t.split(tile, -1):
        total = stored(total + part.sum(-1, keepdim=True) / t.shape[-1])
    return total


def all_stored(x: Tensor, w: Tensor, eps: float, stored: Formula) -> Tensor:
    """Every step rounded to the storage type's digits, with float32's range where float16's would overflow."""
    is_bfloat16 = stored(torch.tensor(1 + 2.0**-10)) == 1
    digits = bfloat if is_bfloat16 else partial(to_bits, bits=11)
    mean_square = digits(mean(digits(x * x)))
    scale = digits(digits(mean_square + eps).rsqrt())
    return digits(x * scale) * w


def by_n_minus_1(x: Tensor, w: Tensor, eps: float, _: Formula) -> Tensor:
    variance = (x * x).sum(-1, keepdim=True) / max(1, x.shape[-1] - 1)
    return x * (variance + eps).rsqrt() * w


norm("eps_outside_root", "convention", "failed", lambda x, w, eps, _: x / (mean(x * x).sqrt() + eps) * w)
norm("eps_fixed", "dropped", "failed", lambda x, w, eps, _: unit(x, 1e-6) * w)
norm("eps_as_floor", "convention", "failed", lambda x, w, eps, _: x * mean(x * x).clamp(min=eps).rsqrt() * w)
norm("subtracts_mean", "convention", "failed", lambda x, w, eps, _: unit(x, eps, (x - mean(x)) ** 2) * w)
norm("weight_plus_one", "convention", "failed", lambda x, w, eps, _: unit(x, eps) * (1 + w))
norm("squares_stored", "range", "failed", lambda x, w, eps, s: unit(x, eps, s(x * x)) * w)
norm("weight_product_stored", "range", "failed", lambda x, w, eps, s: s(x * w) * (mean(x * x) + eps).rsqrt())
norm("sum_stored", "precision", "failed", lambda x, w, eps, s: x * (running_mean(x * x, 32, bfloat) + eps).rsqrt() * w)
norm("rough_rsqrt", "precision", "degraded", lambda x, w, eps, _: x * to_bits((mean(x * x) + eps).rsqrt(), 12) * w)
norm("first_8192", "shape", "failed", lambda x, w, eps, _: unit(x, eps, x[..., :8192] ** 2) * w)
norm("divides_by_n_minus_1", "convention", "failed", by_n_minus_1)
norm("divides_by_padded_width", "padding", "failed", lambda x, w, eps, _: unit(x, eps, padded(x * x)) * w)
norm("weight_in_float32", "exact", "passed", lambda x, w, eps, _: unit(x, eps) * w)
norm("dividing", "exact", "passed", lambda x, w, eps, s: s(x / (mean(x * x) + eps).sqrt()) * w)
norm("tiled", "exact", "passed", lambda x, w, eps, _: x * w * (running_mean(x * x, 32, Tensor.float) + eps).rsqrt())
norm("all_stored", "MUST only", "passed-or-degraded", all_stored)
fault("rms_norm", "effects")(in_place)
fault("rms_norm", "shape")(last_vector_dropped)
fault("rms_norm", "shape", "raises")(needs_multiples_of_8)
