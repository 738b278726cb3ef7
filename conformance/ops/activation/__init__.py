"""Activations, gated and not.

The bound of `swiglu`, with g the gate, v the other half, s its sigmoid and y the result:

    SHOULD   |y| (2u + 6ε + (6 + 4|g|) ε (1 - s))  +  t (1 + |v|)
    MUST     the same with 5c for 2u and 2t for t, plus (t + 2ε) |g| |v|

Under SHOULD, silu and the product are each rounded once, and exp's error reaches the result as far as `1 + exp(-g)`
depends on it. MUST also rounds exp, the sum and the reciprocal. Its last term covers a subnormal sigmoid, and one
computed as `(1 + tanh(g/2)) / 2`, which cancels for a negative gate.

The options apply to the clamped g and v. With beta, `|v| + |beta|` stands for |v|, in |y| too, and the sum is one more
rounding. With alpha, MUST adds how far s moves when its argument is off by 2c of itself, and 2c |y|. So it does for
float32 with a limit or beta, where g and v are intermediates of 11 bits.

The bound of `geglu`, with Φ the share of the gate that GELU lets through:

    SHOULD   |y| (2u + 6ε)  +  8ε |g| |v|  +  t (1 + |v|)
    MUST     the same with 5c for 2u and 2t for t, plus (d + t) |g| |v|

`1 + erf` and `1 + tanh` cancel for a negative gate, which leaves their absolute error: 8ε in float32. Under MUST, d is
how far Φ moves when the argument is off by 1.25c (erf) or 7.1c (tanh) of itself, with or without rounding Φ to the
steps of c/2 that a stored erf or tanh gives. d is taken for each gate, and so tells the two forms apart even in
bfloat16.

`relu2` is within `(u + 2ε) y + t` under SHOULD, and `3c y + t` under MUST.

docs/bounds.md defines u, c, t and ε. In the code, factors such as 1.01 leave room for the products of these errors.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from conformance.ops.activation import inputs
from conformance.ops.declaration import Op, Values, has_model_width
from conformance.oracle.rounding import (
    FLUSH,
    SERVING_RANGE,
    U32,
    Expected,
    Part,
    chunks,
    coarse_roundoff,
    exp_error,
    roundoff,
    underflow,
)


def gated(x: Tensor, product: Callable[[slice, Tensor, Tensor], Part], interleaved: bool = False) -> Expected:
    """`product(where, gate, up)` answers for some rows."""
    count, width = math.prod(x.shape[:-1]), x.shape[-1] // 2
    rows = x.reshape(count, 2 * width)
    gates, ups = rows[:, :width], rows[:, width:]
    if interleaved:
        gates, ups = rows[:, 0::2], rows[:, 1::2]
    parts = (product(where, gates[where].double(), ups[where].double()) for where in chunks(count, 2 * width))
    return Expected((*x.shape[:-1], width), x.dtype, (count, width), parts)


def near_zero(gate_size: Tensor, up_size: Tensor, dtype: torch.dtype) -> Tensor:
    """What a gated product loses where an input, the activation or the result underflows."""
    return gate_size.mul(2 * FLUSH).add_(underflow(dtype)).mul_(up_size + 1)


def within_serving_range(a: Tensor, b: Tensor) -> Tensor:
    return torch.maximum(a.abs(), b.abs()) <= SERVING_RANGE


def silu_product(
    where: slice, gate: Tensor, up: Tensor, dtype: torch.dtype, alpha: float = 1, beta: float = 0, copied: bool = False
) -> Part:
    """`copied` says that gate and up are intermediates, of which MUST lets float32 keep only 11 bits."""
    u, c, tiny = roundoff(dtype), coarse_roundoff(dtype), underflow(dtype)
    steep = alpha * gate
    sigmoid = torch.sigmoid(steep)
    activation = gate * sigmoid
    gate_size, up_size = gate.abs(), up.abs().add_(abs(beta))
    size = activation.abs().mul_(up_size)
    exponential = exp_error(steep)
    if alpha != 1:
        exponential += 2 * U32 * steep.abs()
    # silu, the product and any sum with beta are each rounded once; exp's error counts as far as 1 + exp depends on it.
    roundings = 3 if beta else 2
    bound = exponential.mul_(1 - sigmoid).add_((1 + u) ** roundings - 1 + 6 * U32).mul_(size)
    bound += near_zero(gate_size, up_size, dtype)

    def coarse() -> Tensor:
        # exp, its sum with 1 and the reciprocal are rounded too, and a sigmoid built on tanh cancels.
        more = ((roundings + 3) * c - roundings * u) * 1.01 * size + tiny * (1 + up_size)
        more += (tiny + 2 * U32) * gate_size * up_size
        if alpha != 1 or (copied and c > u):
            # So are the sigmoid's argument, twice, and both factors or the quotient of `silu(alpha * g) / alpha`.
            flatter, steeper = (torch.sigmoid(steep * stretch) for stretch in (1 - 2.01 * c, 1 + 2.01 * c))
            moved = torch.maximum((flatter - sigmoid).abs(), (steeper - sigmoid).abs())
            more += 1.04 * (moved * gate_size * up_size + 2 * c * size)
        return more

    return Part((where,), activation * (up + beta), bound, coarse, in_range=partial(within_serving_range, gate, up))


def swiglu(
    x: Tensor, *, limit: float | None = None, alpha: float = 1.0, beta: float = 0.0, interleaved: bool = False
) -> Expected:
    def product(where: slice, gate: Tensor, up: Tensor) -> Part:
        if limit is None:
            return silu_product(where, gate, up, x.dtype, alpha, beta, copied=beta != 0)
        part = silu_product(where, gate.clamp(max=limit), up.clamp(-limit, limit), x.dtype, alpha, beta, copied=True)
        # The range rule speaks of the inputs as they are before the clamp.
        part.in_range = partial(within_serving_range, gate, up)
        return part

    return gated(x, product, interleaved)


def geglu(x: Tensor, *, tanh: bool = False) -> Expected:
    u, c, tiny = roundoff(x.dtype), coarse_roundoff(x.dtype), underflow(x.dtype)
    # Under MUST: the roundings on the way to tanh, or one product and the known error of the constant √2.
    argument_error = (7.1 if tanh else 1.25) * c

    def share(gate: Tensor, stretch: float = 1.0) -> Tensor:
        """Of the gate that GELU lets through, in a form that does not cancel."""
        if tanh:
            return torch.sigmoid(stretch * math.sqrt(8 / math.pi) * (gate + 0.044715 * gate**3))
        return torch.special.erfc(-stretch * math.sqrt(0.5) * gate) / 2

    def product(where: slice, gate: Tensor, up: Tensor) -> Part:
        exact = share(gate)
        want = gate * exact * up
        gate_size, up_size = gate.abs(), up.abs()
        whole = gate_size * up_size
        # GELU and the product are each rounded once. For a negative gate, 1 + erf cancels and leaves erf's error.
        bound = want.abs() * (u * (2 + u) + 6 * U32) + 8 * U32 * whole + near_zero(gate_size, up_size, x.dtype)

        def coarse() -> Tensor:
            moved = torch.zeros_like(exact)
            for stretch in (1 - argument_error, 1 + argument_error):
                shifted = share(gate, stretch)
                # Near -1 a stored erf or tanh has steps of c, so the share has steps of half that.
                stepped = (shifted * (2 / c)).round() * (c / 2)
                moved = moved.maximum((shifted - exact).abs()).maximum((stepped - exact).abs())
            return (5 * c - 2 * u) * 1.01 * want.abs() + (1.02 * moved + tiny) * whole + tiny * (1 + up_size)

        return Part((where,), want, bound, coarse, in_range=partial(within_serving_range, gate, up))

    return gated(x, product)


def relu2(x: Tensor) -> Expected:
    flat, u = x.reshape(-1), roundoff(x.dtype)

    def part(where: slice) -> Part:
        values = flat[where].double()
        want = values.clamp(min=0).square()
        bound = want * (u + 2 * U32) + underflow(x.dtype)

        def coarse() -> Tensor:
            # Both factors may be rounded as well.
            return (3.01 * coarse_roundoff(x.dtype) - u) * want

        return Part((where,), want, bound, coarse, in_range=lambda: values.abs() <= SERVING_RANGE)

    return Expected(tuple(x.shape), x.dtype, (len(flat),), map(part, chunks(len(flat), 1)))


SWIGLU = Op(
    "swiglu",
    area="swiglu",
    arguments={"x": Values("... 2*W")},
    reference=swiglu,
    sample=inputs.typical,
    other_sample=inputs.with_other_scalars,
    bias_sample=partial(inputs.typical, tokens=256, width=256, std=1.0),
    options={
        "limit": {"limit": 7.0},
        "alpha": {"alpha": 1.702},
        "beta": {"beta": 1.0},
        "interleaved": {"interleaved": True},
    },
    is_served=has_model_width,
    revision=1,
)
GEGLU = Op(
    "geglu",
    area="swiglu",
    arguments={"x": Values("... 2*W")},
    reference=geglu,
    sample=inputs.geglu,
    bias_sample=partial(inputs.geglu, tokens=256, width=256, std=1.0),
    options={"tanh": {"tanh": True}},
    is_served=has_model_width,
    revision=1,
)
RELU2 = Op(
    "relu2",
    area="swiglu",
    arguments={"x": Values("... W")},
    reference=relu2,
    sample=inputs.relu2,
    bias_sample=partial(inputs.relu2, tokens=256, width=256),
    is_served=has_model_width,
    revision=1,
)
