"""Faults and correct variants of RMSNorm."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from conformance.faults import Deserves, Replacement, add, bfloat, fault, through, to_bits
from conformance.ops.faults import in_place, last_vector_dropped, needs_multiples_of_8

Formula = Callable[..., Tensor]


def norm(name: str, kind: str, deserves: Deserves, formula: Formula) -> None:
    """`formula(x, weight, eps, stored)` in float32."""

    def kernel(_: Replacement, x: Tensor, weight: Tensor, *, eps: float) -> Tensor:
        return formula(x.float(), weight.float(), eps, lambda t: through(t, x.dtype)).to(x.dtype)

    add(name, kind, deserves, {"rms_norm": kernel})


def mean(t: Tensor) -> Tensor:
    return t.mean(-1, keepdim=True)


def running_mean(t: Tensor, tile: int, stored: Formula) -> Tensor:
    total = torch.zeros_like(t[..., :1])
    for part in t.split(tile, -1):
        total = stored(total + part.sum(-1, keepdim=True) / t.shape[-1])
    return total


def all_stored(x: Tensor, w: Tensor, eps: float, stored: Formula) -> Tensor:
    """Every step rounded to the storage type's digits, with float32's range where float16's would overflow."""
    digits = bfloat if stored(torch.tensor(1 + 2.0**-10)) == 1 else lambda t: to_bits(t, 11)
    return digits(x * digits(digits(digits(mean(digits(x * x))) + eps).rsqrt())) * w


norm("eps_outside_root", "convention", "failed", lambda x, w, eps, _: x / (mean(x * x).sqrt() + eps) * w)
norm("eps_fixed", "dropped", "failed", lambda x, w, eps, _: x * (mean(x * x) + 1e-6).rsqrt() * w)
norm("eps_as_floor", "convention", "failed", lambda x, w, eps, _: x * mean(x * x).clamp(min=eps).rsqrt() * w)
norm("subtracts_mean", "convention", "failed", lambda x, w, eps, _: x * (mean((x - mean(x)) ** 2) + eps).rsqrt() * w)
norm("weight_plus_one", "convention", "failed", lambda x, w, eps, _: x * (mean(x * x) + eps).rsqrt() * (1 + w))
norm("squares_stored", "range", "failed", lambda x, w, eps, s: x * (mean(s(x * x)) + eps).rsqrt() * w)
norm("weight_product_stored", "range", "failed", lambda x, w, eps, s: s(x * w) * (mean(x * x) + eps).rsqrt())
norm("sum_stored", "precision", "failed", lambda x, w, eps, s: x * (running_mean(x * x, 32, bfloat) + eps).rsqrt() * w)
norm("rough_rsqrt", "precision", "degraded", lambda x, w, eps, _: x * to_bits((mean(x * x) + eps).rsqrt(), 12) * w)
norm("first_8192", "shape", "failed", lambda x, w, eps, _: x * (mean(x[..., :8192] ** 2) + eps).rsqrt() * w)
norm(
    "divides_by_n_minus_1",
    "convention",
    "failed",
    lambda x, w, eps, _: x * ((x * x).sum(-1, keepdim=True) / max(1, x.shape[-1] - 1) + eps).rsqrt() * w,
)
norm(
    "divides_by_padded_width",
    "padding",
    "failed",
    lambda x, w, eps, _: x * (mean(F.pad(x * x, (0, -x.shape[-1] % 64))) + eps).rsqrt() * w,
)
norm("weight_in_float32", "exact", "passed", lambda x, w, eps, _: x * (mean(x * x) + eps).rsqrt() * w)
norm("dividing", "exact", "passed", lambda x, w, eps, s: s(x / (mean(x * x) + eps).sqrt()) * w)
norm("tiled", "exact", "passed", lambda x, w, eps, _: x * w * (running_mean(x * x, 32, Tensor.float) + eps).rsqrt())
norm("all_stored", "MUST only", "passed-or-degraded", all_stored)
fault("rms_norm", "effects")(in_place)
fault("rms_norm", "shape")(last_vector_dropped)
fault("rms_norm", "shape", "raises")(needs_multiples_of_8)
