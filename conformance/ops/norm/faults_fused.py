"""Faults and correct variants of RMSNorm's options, and of the norms that are fused with a sum or a gate."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from conformance.faults import Deserves, Replacement, add, bfloat, fault, stored_as, through, variant
from conformance.ops.activation.faults import safe_sigmoid
from conformance.ops.faults import first_4096_columns, last_vector_dropped, row_offset_wraps_at_32_bits, with_options
from conformance.ops.norm.faults import all_stored, mean, padded, running_mean, unit

Formula = Callable[..., Any]
WITH_OFFSET, FUSED = ["rms_norm", "add_rms_norm"], ["add_rms_norm", "gated_rms_norm"]


def rounding(deserves: Deserves, dtype: torch.dtype) -> Formula:
    """A kernel that meets the SHOULD keeps all of float32's bits."""
    if deserves == "passed":
        return lambda t: through(t, dtype)
    return stored_as(dtype)


@fault(["rms_norm", *FUSED], "dtype")
def weight_read_in_dtype_of_rows(plain: Replacement, x: Tensor, *args: Tensor, **options: Any) -> Any:
    *others, weight = args
    return plain(x, *others, weight.contiguous().view(x.dtype)[: len(weight)], **options)


@fault("rms_norm", "dtype")
def promotes_to_dtype_of_weight(plain: Replacement, x: Tensor, weight: Tensor, **options: Any) -> Any:
    return plain(x, weight, **options).to(weight.dtype)


for op in WITH_OFFSET:
    with_options(op, "offset_dropped", lambda **_: {"offset": 0.0})
    with_options(op, "offset_is_a_flag", lambda offset=0.0, **_: {"offset": float(offset != 0)})
for op in FUSED:
    with_options(op, "eps_fixed", lambda **_: {"eps": 1e-5})


@fault(WITH_OFFSET, "effects")
def offset_added_in_place(plain: Replacement, *args: Tensor, eps: float, offset: float = 0.0) -> Any:
    args[-1].add_(offset)
    return plain(*args, eps=eps)


@variant("rms_norm")
def offset_distributed(_: Replacement, x: Tensor, weight: Tensor, *, eps: float, offset: float = 0.0) -> Tensor:
    normalized = unit(x.float(), eps)
    return (normalized * weight + normalized * offset).to(x.dtype)


@variant("rms_norm", only_must=True)
def gain_stored(_: Replacement, x: Tensor, weight: Tensor, *, eps: float, offset: float = 0.0) -> Tensor:
    gain = weight.to(x.dtype) + offset
    return all_stored(x.float(), gain.float(), eps, stored_as(x.dtype)).to(x.dtype)


def added(name: str, kind: str, deserves: Deserves, formula: Formula) -> None:
    """`formula(x, residual, eps, stored)` gives the normalized sum before the weight, and the sum, in float32."""

    def kernel(_: Replacement, x: Tensor, residual: Tensor, weight: Tensor, *, eps: float, offset: float = 0.0) -> Any:
        normalized, total = formula(x.float(), residual.float(), eps, rounding(deserves, x.dtype))
        return (normalized * (weight.float() + offset)).to(x.dtype), total.to(x.dtype)

    add(name, kind, deserves, {"add_rms_norm": kernel})


def narrow_sum(x: Tensor, r: Tensor, eps: float, _: Formula) -> tuple[Tensor, Tensor]:
    return (x + r) * (running_mean((x + r) ** 2, 32, bfloat) + eps).rsqrt(), x + r


def sum_all_stored(x: Tensor, r: Tensor, eps: float, stored: Formula) -> tuple[Tensor, Tensor]:
    total = stored(stored(x) + stored(r))
    return all_stored(total, torch.ones(()), eps, stored), total


added("added_after_norm", "convention", "failed", lambda x, r, eps, _: (unit(x, eps) + r, x + r))
added("residual_not_updated", "unwritten", "failed", lambda x, r, eps, _: (unit(x + r, eps), r))
added("mean_of_residual", "convention", "failed", lambda x, r, eps, _: (unit(x + r, eps, r * r), x + r))
added("no_cross_term", "convention", "failed", lambda x, r, eps, _: (unit(x + r, eps, x * x + r * r), x + r))
added("first_8192", "shape", "failed", lambda x, r, eps, _: (unit(x + r, eps, (x + r)[..., :8192] ** 2), x + r))
added("squares_stored", "range", "failed", lambda x, r, eps, s: (unit(x + r, eps, s((x + r) ** 2)), x + r))
added("sum_in_bfloat16", "precision", "failed", lambda x, r, eps, _: (unit(x + r, eps), bfloat(x + r)))
added("sum_of_squares_stored", "precision", "failed", narrow_sum)
added("rounded_first", "exact", "passed", lambda x, r, eps, s: (s(unit(s(x + r), eps)), x + r))
added("mean_before_rounding", "exact", "passed", lambda x, r, eps, s: (unit(s(x + r), eps, (x + r) ** 2), x + r))
added("all_stored", "MUST only", "passed-or-degraded", sum_all_stored)


@fault("add_rms_norm", "convention")
def results_swapped(plain: Replacement, *args: Tensor, **options: Any) -> Any:
    return plain(*args, **options)[::-1]


@fault("add_rms_norm", "effects")
def overwrites_residual(plain: Replacement, x: Tensor, residual: Tensor, weight: Tensor, **options: Any) -> Any:
    out, total = plain(x, residual, weight, **options)
    return out, residual.copy_(total) if residual.is_contiguous() else total


@fault(FUSED, "layout")
def second_tensor_takes_strides_of_first(plain: Replacement, x: Tensor, second: Tensor, *args: Any, **kw: Any) -> Any:
    if x.is_contiguous() and 0 not in second.stride():
        second = second.as_strided(x.shape, x.stride())
    return plain(x, second, *args, **kw)


def gated(name: str, kind: str, deserves: Deserves, formula: Formula) -> None:
    """`formula(x, gate, weight, eps, gate_first, stored)` in float32, with the groups as an axis of their own."""

    def kernel(_: Replacement, *args: Tensor, eps: float, gate_first: bool = False, group: int | None = None) -> Tensor:
        x = args[0]
        size = group or x.shape[-1]
        grouped = (t.float().unflatten(-1, (x.shape[-1] // size, size)) for t in args)
        return formula(*grouped, eps, gate_first, rounding(deserves, x.dtype)).flatten(-2).to(x.dtype)

    add(name, kind, deserves, {"gated_rms_norm": kernel})


def opened(x: Tensor, opening: Tensor, first: bool, norm: Formula) -> Tensor:
    """The norm, with the activated gate applied before it or after."""
    return norm(x * opening) if first else norm(x) * opening


def gated_by(name: str, kind: str, opening: Formula) -> None:
    """`opening(gate)` takes the place of SiLU."""

    def formula(x: Tensor, g: Tensor, w: Tensor, eps: float, first: bool, _: Formula) -> Tensor:
        return opened(x, opening(g), first, lambda t: unit(t, eps) * w)

    gated(name, kind, "failed", formula)


def normalized_by(name: str, kind: str, deserves: Deserves, norm: Formula) -> None:
    """`norm(rows, weight, eps, stored)`."""

    def formula(x: Tensor, g: Tensor, w: Tensor, eps: float, first: bool, stored: Formula) -> Tensor:
        return opened(x, F.silu(g), first, lambda t: norm(t, w, eps, stored))

    gated(name, kind, deserves, formula)


def gate_all_stored(x: Tensor, g: Tensor, w: Tensor, eps: float, first: bool, stored: Formula) -> Tensor:
    opening = stored(g * safe_sigmoid(g, stored))
    return opened(x, opening, first, lambda t: stored(all_stored(stored(t), stored(w), eps, stored)))


gated_by("sigmoid_gate", "convention", torch.sigmoid)
gated_by("exp_over_one_plus_exp", "range", lambda g: g * g.exp() / (1 + g.exp()))
normalized_by("first_groups_weight", "shape", "failed", lambda t, w, eps, _: unit(t, eps) * w[:1])
normalized_by("first_groups_mean", "shape", "failed", lambda t, w, eps, _: unit(t, eps, t[..., :1, :] ** 2) * w)
normalized_by("first_8192", "shape", "failed", lambda t, w, eps, _: unit(t, eps, t[..., :8192] ** 2) * w)
normalized_by("squares_stored", "range", "failed", lambda t, w, eps, s: unit(t, eps, s(t * t)) * w)
normalized_by("divides_by_padded_group", "padding", "failed", lambda t, w, eps, _: unit(t, eps, padded(t * t)) * w)
normalized_by("rounded_before_weight", "exact", "passed", lambda t, w, eps, s: s(s(unit(t, eps)) * w))
normalized_by("weight_first", "exact", "passed", lambda t, w, eps, _: t * w / (mean(t * t) + eps).sqrt())
gated("all_stored", "MUST only", "passed-or-degraded", gate_all_stored)
with_options("gated_rms_norm", "gate_always_last", lambda **_: {"gate_first": False})
with_options(
    "gated_rms_norm", "group_implies_gate_first", lambda group=None, **_: {"gate_first": True} if group else {}
)
with_options("gated_rms_norm", "group_dropped", lambda **_: {"group": None})
fault("gated_rms_norm", "shape")(last_vector_dropped)
fault("gated_rms_norm", "shape")(first_4096_columns)
fault(["rms_norm", *FUSED], "int32")(row_offset_wraps_at_32_bits)
