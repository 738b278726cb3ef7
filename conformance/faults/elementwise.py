"""Faults and correct variants of SwiGLU, RMSNorm and rope."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from conformance.faults.arithmetic import bfloat, through, to_bits
from conformance.faults.specimen import Deserves, Replacement, add, fault, variant

Formula = Callable[..., Tensor]


def swiglu(name: str, kind: str, deserves: Deserves, formula: Formula) -> None:
    """`formula(gate, up, stored)` in float32, where `stored` rounds to the input's dtype."""

    def kernel(_: Replacement, x: Tensor) -> Tensor:
        half = x.shape[-1] // 2
        return formula(x[..., :half].float(), x[..., half:].float(), lambda t: through(t, x.dtype)).to(x.dtype)

    add(name, kind, deserves, {"swiglu": kernel})


def safe_sigmoid(g: Tensor, stored: Formula) -> Tensor:
    e = stored(torch.exp(-g.abs()))
    return stored(torch.where(g < 0, e, 1.0) / stored(1 + e))


swiglu("halves_swapped", "convention", "failed", lambda g, u, _: F.silu(u) * g)
swiglu("gelu", "convention", "failed", lambda g, u, _: F.gelu(g) * u)
swiglu("sigmoid_only", "convention", "failed", lambda g, u, _: torch.sigmoid(g) * u)
swiglu("beta_1_01", "convention", "failed", lambda g, u, _: g * torch.sigmoid(1.01 * g) * u)
swiglu("gate_clamped_at_7", "range", "failed", lambda g, u, _: F.silu(g.clamp(max=7)) * u)
swiglu("up_clamped_at_4096", "range", "failed", lambda g, u, _: F.silu(g) * u.clamp(-4096, 4096))
swiglu("zero_below_minus_10", "range", "failed", lambda g, u, _: F.silu(g) * u * (g > -10))
swiglu("zero_below_minus_30", "range", "degraded", lambda g, u, _: F.silu(g) * u * (g > -30))
swiglu("exp_over_one_plus_exp", "range", "failed", lambda g, u, _: g * g.exp() / (1 + g.exp()) * u)
swiglu("exp_in_float16", "range", "failed", lambda g, u, _: g / (1 + through((-g).exp(), torch.float16)) * u)
swiglu("product_stored_first", "range", "failed", lambda g, u, stored: stored(g * u) * torch.sigmoid(g))
swiglu("sigmoid_table", "precision", "failed", lambda g, u, _: g * torch.sigmoid((g * 16).round() / 16) * u)
swiglu("flushes_float16_subnormals", "special", "failed", lambda g, u, _: F.hardshrink(F.silu(g) * u, 2.0**-14))
swiglu("in_float32", "exact", "passed", lambda g, u, _: F.silu(g) * u)
swiglu("by_exp2", "exact", "passed", lambda g, u, _: g * (1 + torch.exp2(g * -math.log2(math.e))).reciprocal() * u)
swiglu("product_first", "exact", "passed", lambda g, u, _: g * u * torch.sigmoid(g))
swiglu("flushing", "exact", "passed", lambda g, u, _: F.hardshrink(F.silu(F.hardshrink(g, 1.1e-38)) * u, 1.1e-38))
swiglu("all_stored", "MUST only", "passed-or-degraded", lambda g, u, s: s(g * safe_sigmoid(g, s)) * u)
swiglu("by_tanh", "MUST only", "passed-or-degraded", lambda g, u, _: g * (0.5 + 0.5 * torch.tanh(g / 2)) * u)


@fault("swiglu", "convention")
def interleaved(plain: Replacement, x: Tensor) -> Any:
    return plain(torch.cat([x[..., 0::2], x[..., 1::2]], -1))


@fault(["swiglu", "rms_norm", "rope"], "shape")
def last_vector_dropped(plain: Replacement, *args: Any, **kwargs: Any) -> Any:
    out = plain(*args, **kwargs)
    out[..., out.shape[-1] // 8 * 8 :] = 0
    return out


@fault("swiglu", "int32")
def offset_wraps(plain: Replacement, x: Tensor) -> Any:
    """2^25 stands in for 2^31."""
    if x.numel() > 1 << 25:
        x = x.clone()
        x.view(-1)[1 << 25 :] = x.view(-1)[: x.numel() - (1 << 25)]
    return plain(x)


@fault("swiglu", "shape")
def one_block_per_row(plain: Replacement, x: Tensor) -> Any:
    out = plain(x)
    out[..., 32768:] = 0
    return out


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


def rope(name: str, kind: str, change: Callable[..., tuple[Any, ...]], deserves: Deserves = "failed") -> None:
    """`change(x, positions, cos, sin, interleaved)` gives what the plain kernel gets in their place."""

    def kernel(plain: Replacement, x: Tensor, *args: Tensor, interleaved: bool = False) -> Any:
        *changed, style = change(x, *args, interleaved)
        return plain(*changed, interleaved=style).to(x.dtype)

    add(name, kind, deserves, {"rope": kernel})


def padded_sines(cos: Tensor, sin: Tensor) -> Tensor:
    """From a joint table, at half the rotary size rounded up to a power of two."""
    start = 1 << (cos.shape[1] - 1).bit_length()
    return F.pad(torch.cat([cos, sin], 1), (0, start))[:, start : start + cos.shape[1]]


rope("always_halves", "dropped", lambda x, p, c, s, i: (x, p, c, s, False))
rope("turns_backwards", "convention", lambda x, p, c, s, i: (x, p, c, -s, i))
rope("pairs_turn_backwards", "convention", lambda x, p, c, s, i: (x, p, c, -s if i else s, i))
rope("counts_from_first", "dropped", lambda x, p, c, s, i: (x, (p[:1] + torch.arange(len(p))) % len(c), c, s, i))
rope("positions_in_11_bits", "precision", lambda x, p, c, s, i: (x, to_bits(p, 11, True).long(), c, s, i))
rope("positions_in_16_bits", "int32", lambda x, p, c, s, i: (x, p % 65536, c, s, i))
rope("last_position_clamped", "shape", lambda x, p, c, s, i: (x, p.clamp(max=len(c) - 2), c, s, i))
rope("sine_offset_padded", "shape", lambda x, p, c, s, i: (x, p, c, padded_sines(c, s), i))
rope("tables_in_bfloat16", "precision", lambda x, p, c, s, i: (x.float(), p, bfloat(c), bfloat(s), i))
rope("in_float32", "exact", lambda x, p, c, s, i: (x.float(), p, c.float(), s.float(), i), "passed")


@fault("rope", "unwritten")
def rest_not_copied(plain: Replacement, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, **kwargs: Any) -> Any:
    out = plain(x, positions, cos, sin, **kwargs)
    out[..., 2 * cos.shape[1] :] = 0
    return out


@fault("rope", "shape")
def first_64_heads(plain: Replacement, x: Tensor, *args: Tensor, **kwargs: Any) -> Any:
    return torch.cat([plain(x[:, :64], *args, **kwargs), x[:, 64:]], 1)


@fault(["rope", "rms_norm"], "effects")
def in_place(plain: Replacement, x: Tensor, *args: Tensor, **kwargs: Any) -> Any:
    out = plain(x, *args, **kwargs)
    return x.copy_(out) if x.is_contiguous() else out


@variant("rope")
def complex_product(
    _: Replacement, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False
) -> Tensor:
    out, half = x.clone(memory_format=torch.contiguous_format), cos.shape[1]
    a, b = (slice(0, 2 * half, 2), slice(1, 2 * half, 2)) if interleaved else (slice(half), slice(half, 2 * half))
    turn = torch.complex(cos[positions].float(), sin[positions].float())[:, None]
    turned = torch.complex(x[..., a].float(), x[..., b].float()) * turn
    out[..., a], out[..., b] = turned.real, turned.imag
    return out
