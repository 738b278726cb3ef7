"""Faults and correct variants of SwiGLU's options, GeGLU and relu²."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from conformance.faults import Deserves, Replacement, add, fault, remembered, stored_as, variant
from conformance.ops.activation.faults import safe_sigmoid
from conformance.ops.faults import (
    first_4096_columns,
    in_place,
    last_vector_dropped,
    needs_multiples_of_8,
    row_offset_wraps_at_32_bits,
    with_options,
)

Formula = Callable[..., Tensor]


def clamped(name: str, kind: str, deserves: Deserves, formula: Formula) -> None:
    """`formula(gate, up, limit, alpha, beta, stored)` in float32, for the calls that have an option."""

    def kernel(plain: Replacement, x: Tensor, **options: Any) -> Tensor:
        if not options:
            return plain(x)
        gate, up = (x[..., 0::2], x[..., 1::2]) if options.get("interleaved") else x.chunk(2, -1)
        scalars = options.get("limit", math.inf), options.get("alpha", 1.0), options.get("beta", 0.0)
        return formula(gate.float(), up.float(), *scalars, stored_as(x.dtype)).to(x.dtype)

    add(name, kind, deserves, {"swiglu": kernel})


def swish(g: Tensor, alpha: float) -> Tensor:
    return g * torch.sigmoid(alpha * g)


def cap(t: Tensor, limit: float) -> Tensor:
    return t.clamp(max=limit)


def clip(t: Tensor, limit: float) -> Tensor:
    return t.clamp(-limit, limit)


def every_step_stored(g: Tensor, u: Tensor, limit: float, alpha: float, beta: float, stored: Formula) -> Tensor:
    g, steep = cap(g, limit), stored(torch.tensor(alpha))
    return stored(g * safe_sigmoid(stored(steep * g), stored)) * stored(clip(u, limit) + beta)


def distributed(g: Tensor, u: Tensor, limit: float, alpha: float, beta: float, _: Formula) -> Tensor:
    activation = F.silu(alpha * cap(g, limit)) / alpha
    return activation * clip(u, limit) + activation * beta


CONVENTIONS: dict[str, Formula] = {
    "gate_clamped_below": lambda g, u, top, a, b, _: swish(clip(g, top), a) * (clip(u, top) + b),
    "up_not_clamped_below": lambda g, u, top, a, b, _: swish(cap(g, top), a) * (cap(u, top) + b),
    "clamped_after_silu": lambda g, u, top, a, b, _: cap(swish(g, a), top) * (clip(u, top) + b),
    "beta_before_clamp": lambda g, u, top, a, b, _: swish(cap(g, top), a) * clip(u + b, top),
    "alpha_scales_result": lambda g, u, top, a, b, _: F.silu(a * cap(g, top)) * (clip(u, top) + b),
}
for name, formula in CONVENTIONS.items():
    clamped(name, "convention", "failed", formula)
clamped("distributed", "exact", "passed", distributed)
clamped("options_all_stored", "MUST only", "passed-or-degraded", every_step_stored)
with_options("swiglu", "limit_dropped", lambda **_: {"limit": None})
with_options("swiglu", "limit_always_7", lambda limit=None, **_: {"limit": limit and 7.0})
with_options("swiglu", "alpha_dropped", lambda **_: {"alpha": 1.0})
with_options("swiglu", "alpha_needs_limit", lambda limit=None, **_: {} if limit else {"alpha": 1.0})
with_options("swiglu", "beta_is_a_flag", lambda beta=0.0, **_: {"beta": float(beta != 0)})
with_options("swiglu", "limit_implies_interleaved", lambda limit=None, **_: {"interleaved": True} if limit else {})


@fault("swiglu", "convention")
def gate_in_odd_channels(plain: Replacement, x: Tensor, **options: Any) -> Any:
    if options.get("interleaved"):
        x = x.unflatten(-1, (x.shape[-1] // 2, 2)).flip(-1).flatten(-2)
    return plain(x, **options)


@fault("swiglu", "history")
def keeps_first_alpha(plain: Replacement, x: Tensor, **options: Any) -> Any:
    if "alpha" in options:
        options["alpha"] = remembered.setdefault("alpha", options["alpha"])
    return plain(x, **options)


def geglu(name: str, kind: str, deserves: Deserves, formula: Formula) -> None:
    """`formula(gate, tanh, stored)` is GELU in float32."""

    def kernel(_: Replacement, x: Tensor, *, tanh: bool = False) -> Tensor:
        gate, up = x.float().chunk(2, -1)
        return (formula(gate, tanh, stored_as(x.dtype)) * up).to(x.dtype)

    add(name, kind, deserves, {"geglu": kernel})


def gelu(g: Tensor, tanh: bool, stored: Formula = Tensor.float, cubic: float = 0.044715) -> Tensor:
    """As the formula is written, with each step and constant stored."""

    def times(constant: float, t: Tensor) -> Tensor:
        return stored(stored(torch.tensor(constant)) * t)

    if tanh:
        inner = stored(g + times(cubic, stored(stored(g * g) * g)))
        signed = torch.tanh(times(math.sqrt(2 / math.pi), inner))
    else:
        signed = torch.erf(times(math.sqrt(0.5), g))
    return stored(0.5 * g * stored(1 + stored(signed)))


def without_cancelling(g: Tensor, tanh: bool, _: Formula) -> Tensor:
    if tanh:
        return g * torch.sigmoid(math.sqrt(8 / math.pi) * g * (1 + 0.044715 * g * g))
    return g * torch.erfc(-g / math.sqrt(2)) / 2


def tanh_as_quotient(g: Tensor, tanh: bool, _: Formula) -> Tensor:
    grown = torch.exp(math.sqrt(8 / math.pi) * (g + 0.044715 * g**3))
    return g * grown / (grown + 1) if tanh else gelu(g, tanh)


geglu("always_erf", "dropped", "failed", lambda g, tanh, _: gelu(g, False))
geglu("always_tanh", "convention", "failed", lambda g, tanh, _: gelu(g, True))
geglu("quick_gelu", "convention", "failed", lambda g, tanh, _: swish(g, 1.702))
geglu("cubic_term_mistyped", "convention", "failed", lambda g, tanh, _: gelu(g, tanh, cubic=0.0044715))
geglu("zero_below_minus_3", "range", "failed", lambda g, tanh, _: gelu(g, tanh) * (g > -3))
geglu("gate_clamped_at_100", "range", "failed", lambda g, tanh, _: gelu(cap(g, 100), tanh))
geglu("tanh_as_quotient", "range", "failed", tanh_as_quotient)
geglu("in_float32", "exact", "passed", lambda g, tanh, _: gelu(g, tanh))
geglu("without_cancelling", "exact", "passed", without_cancelling)
geglu("all_stored", "MUST only", "passed-or-degraded", gelu)


@fault("geglu", "convention")
def halves_swapped(plain: Replacement, x: Tensor, **options: Any) -> Any:
    return plain(x.roll(x.shape[-1] // 2, -1), **options)


def relu2(name: str, kind: str, deserves: Deserves, formula: Formula) -> None:
    """`formula(x)` in float32."""

    def kernel(_: Replacement, x: Tensor) -> Tensor:
        return formula(x.float()).to(x.dtype)

    add(name, kind, deserves, {"relu2": kernel})


relu2("not_squared", "dropped", "failed", F.relu)
relu2("squared_first", "convention", "failed", lambda x: F.relu(x * x))
relu2("leaky", "convention", "failed", lambda x: F.leaky_relu(x, 1e-3).square())
relu2("square_in_float16", "range", "failed", lambda x: F.relu(x).square().half())
relu2("clamped_at_256", "range", "failed", lambda x: x.clamp(0, 256).square())
relu2("times_its_input", "exact", "passed", lambda x: x * F.relu(x))


@variant("relu2")
def by_mask(_: Replacement, x: Tensor) -> Tensor:
    return (x * x).masked_fill(x < 0, 0)


fault(["geglu", "relu2"], "shape")(last_vector_dropped)
fault(["geglu", "relu2"], "shape")(first_4096_columns)
fault(["geglu", "relu2"], "shape", "raises")(needs_multiples_of_8)
fault("relu2", "effects")(in_place)
fault(["swiglu", "geglu", "relu2"], "int32")(row_offset_wraps_at_32_bits)
