"""Faults and correct variants of SwiGLU."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from conformance.faults import Deserves, Replacement, add, fault, through, variant
from conformance.ops.faults import last_vector_dropped, needs_multiples_of_8
from conformance.oracle.sizes import ODD_WIDTHS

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
fault("swiglu", "shape")(last_vector_dropped)
fault("swiglu", "shape", "raises")(needs_multiples_of_8)


@fault("swiglu", "convention")
def interleaved(plain: Replacement, x: Tensor) -> Any:
    return plain(torch.cat([x[..., 0::2], x[..., 1::2]], -1))


@fault("swiglu", "int32")
def offset_wraps(plain: Replacement, x: Tensor) -> Any:
    """2^25 stands in for 2^31."""
    limit = 1 << 25
    if x.numel() > limit:
        x = x.clone()
        x.view(-1)[limit:] = x.view(-1)[: x.numel() - limit]
    return plain(x)


@fault("swiglu", "shape")
def one_block_per_row(plain: Replacement, x: Tensor) -> Any:
    out = plain(x)
    out[..., 32768:] = 0
    return out


@fault("swiglu", "range")
def one_scale_for_the_call(plain: Replacement, x: Tensor) -> Any:
    """Huge inputs spoil the ordinary ones beside them, which `range.float32` does not excuse."""
    return plain(x) * 0 if x.numel() and x.abs().max() > 2e4 else plain(x)


@variant("swiglu")
def refuses_what_no_engine_sends(plain: Replacement, x: Tensor) -> Any:
    is_ragged = x.shape[-1] % 8 and x.shape[-1] // 2 not in ODD_WIDTHS
    if x.stride(-1) != 1 or x.storage_offset() % 2 or is_ragged:
        raise RuntimeError("the kernel needs whole, aligned vectors")
    return plain(x)
