"""Faults and correct variants of attention's options, and of long contexts."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from conformance.faults import Deserves, Replacement, add, bfloat, fault, remembered, through
from conformance.ops.attention import FORMS, UNPAGED
from conformance.ops.attention.faults import DENSE, PACKED, PAGED, core, first_channels
from conformance.ops.attention.flash import LOG2E, Flash, Split

Options = dict[str, Any]


def altering(name: str, kind: str, ops: Iterable[str], option: str, change: Callable[[Options], Options]) -> None:
    """In a call that has `option`, `change(keywords)` gives those that the plain kernel gets otherwise."""

    def kernel(plain: Replacement, *args: Tensor, **kwargs: Any) -> Any:
        if option in kwargs:
            kwargs |= change(kwargs)
        return plain(*args, **kwargs)

    for op in ops:
        add(name, kind, "failed", {op: kernel})


def dropping(name: str, ops: Iterable[str], option: str, when: Callable[..., object]) -> None:
    """The option is ignored in the calls for which `when(args, keywords)` holds."""

    def kernel(plain: Replacement, *args: Tensor, **kwargs: Any) -> Any:
        if when(args, kwargs):
            kwargs[option] = None
        return plain(*args, **kwargs)

    for op in ops:
        add(name, "dropped", "failed", {op: kernel})


def most_keys(args: tuple[Tensor, ...]) -> int:
    """Of any sequence, in a call of any form."""
    q, k, *_, last = args
    if q.dim() == 4:
        return k.shape[2]
    is_paged = k.dim() == 4
    lengths = last if is_paged else last.diff()
    return max(lengths.tolist(), default=0)


def is_long_decode(args: tuple[Tensor, ...], kwargs: Options) -> bool:
    return "cu_seqlens_q" not in kwargs and most_keys(args) > 8192


for option in "softcap", "sinks":
    dropping(f"{option}_ignored", FORMS, option, lambda args, kwargs: True)
    dropping(f"{option}_ignored_in_a_window", FORMS, option, lambda args, kwargs: "window" in kwargs)
    dropping(f"{option}_ignored_past_32k", FORMS, option, lambda args, kwargs: most_keys(args) > 32768)
    dropping(f"{option}_ignored_in_long_decode", PAGED, option, is_long_decode)
    dropping(f"{option}_ignored_with_scales", PAGED, option, lambda args, kwargs: "k_scale" in kwargs)
    dropping(f"{option}_ignored_with_mask", DENSE, option, lambda args, kwargs: "mask" in kwargs)
    dropping(f"{option}_ignored_with_lse", PACKED, option, lambda args, kwargs: "lse" in kwargs)
dropping("window_ignored_with_several_queries", PAGED, "window", lambda args, kwargs: "cu_seqlens_q" in kwargs)
dropping("window_ignored_past_2_to_20", PAGED, "window", lambda args, kwargs: most_keys(args) > 1 << 20)

altering("cap_before_scale", "convention", FORMS, "softcap", lambda o: {"softcap": o["softcap"] * o["scale"]})
altering("cap_is_always_50", "dropped", DENSE, "softcap", lambda o: {"softcap": 50.0})
altering("large_cap_is_50", "dropped", PAGED, "softcap", lambda o: {"softcap": 50.0} if o["softcap"] > 10 else {})
altering("sinks_scaled", "convention", FORMS, "sinks", lambda o: {"sinks": o["sinks"] * o["scale"]})
altering("sinks_in_base_2", "convention", PAGED, "sinks", lambda o: {"sinks": o["sinks"] / LOG2E})
altering("sink_of_first_head", "shape", FORMS, "sinks", lambda o: {"sinks": o["sinks"][:1].expand_as(o["sinks"])})
altering("negative_sinks_are_zero", "special", DENSE, "sinks", lambda o: {"sinks": o["sinks"].clamp(min=0)})
altering("scales_swapped", "convention", PAGED, "k_scale", lambda o: {"k_scale": o["v_scale"], "v_scale": o["k_scale"]})
altering("k_scale_for_both", "dropped", PAGED, "k_scale", lambda o: {"v_scale": o["k_scale"]})
altering("k_scale_ignored", "dropped", PAGED, "k_scale", lambda o: {"k_scale": 1.0})


@fault(PAGED, "precision", "degraded")
def sinks_in_bfloat16(plain: Replacement, *args: Tensor, **kwargs: Any) -> Any:
    if "sinks" in kwargs:
        kwargs["sinks"] = kwargs["sinks"].bfloat16().float()
    return plain(*args, **kwargs)


def capped_sinks(o: Options) -> Options:
    return {"sinks": o["softcap"] * (o["sinks"] / o["softcap"]).tanh()} if "softcap" in o else {}


altering("sinks_capped", "convention", FORMS, "sinks", capped_sinks)


@fault(FORMS, "history")
def keeps_sinks_by_shape(plain: Replacement, *args: Tensor, **kwargs: Any) -> Any:
    if "sinks" in kwargs:
        kwargs["sinks"] = remembered.setdefault(str([a.shape for a in args]), kwargs["sinks"].clone())
    return plain(*args, **kwargs)


def tanh_by_exp(x: Tensor) -> Tensor:
    return (x.exp() - (-x).exp()) / (x.exp() + (-x).exp())


core("cap_is_a_clamp", "convention", "failed", FORMS, Flash(tanh=lambda x: x.clamp(-1, 1)))
core("tanh_overflows", "range", "failed", FORMS, Flash(tanh=tanh_by_exp))
core("cap_after_mask", "convention", "failed", FORMS, Flash(caps_hidden=True))
core("sink_in_every_split", "convention", "failed", FORMS, Split(sink_in_each=True))
core("split_with_wrong_weight", "precision", "failed", PAGED, Split(keys=65536, first_off_by=0.25))
core("split_and_merged", "exact", "passed", PAGED, Split())
core("parts_stored", "MUST only", "passed-or-degraded", PACKED, Split(parts=through))


def slice_off_by_a_quarter(q: Tensor, k: Tensor, *args: Any, **options: Any) -> Any:
    is_sliced = q.shape[2] >= 4096 and k.shape[2] >= 8192
    return Split(keys=4096, first_off_by=0.25 * is_sliced)(q, k, *args, **options)


core(
    "long_prefill_slice_has_wrong_lse",
    "precision",
    "failed",
    FORMS,
    slice_off_by_a_quarter,
    report="https://github.com/HabanaAI/vllm-hpu-extension/pull/413",
)


@fault(FORMS, "shape")
def first_256_channels(plain: Replacement, q: Tensor, *args: Tensor, **kwargs: Any) -> Any:
    return plain(first_channels(q, 256), *args, **kwargs)


@fault(UNPAGED, "shape")
def scores_over_value_size(plain: Replacement, q: Tensor, k: Tensor, v: Tensor, *args: Tensor, **kwargs: Any) -> Any:
    return plain(first_channels(q, v.shape[-1]), k, v, *args, **kwargs)


@fault(UNPAGED, "shape")
def values_over_key_size(plain: Replacement, q: Tensor, k: Tensor, v: Tensor, *args: Tensor, **kwargs: Any) -> Any:
    return plain(q, k, first_channels(v, q.shape[-1]), *args, **kwargs)


def log_sums(name: str, kind: str, deserves: Deserves, change: Callable[[Tensor], Tensor]) -> None:
    def kernel(plain: Replacement, *args: Tensor, **kwargs: Any) -> Any:
        result = plain(*args, **kwargs)
        return (result[0], change(result[1])) if kwargs.get("lse") else result

    add(name, kind, deserves, {"varlen_attention": kernel})


log_sums("lse_in_base_2", "convention", "failed", lambda lse: lse * LOG2E)
log_sums("lse_heads_first", "layout", "failed", lambda lse: lse.t().reshape(lse.shape))
log_sums("lse_of_no_key_is_inf", "special", "failed", lambda lse: lse.masked_fill(lse == -math.inf, math.inf))
log_sums("lse_of_no_key_is_finite", "special", "failed", lambda lse: lse.clamp(min=-1e30))
log_sums("lse_overflows", "range", "failed", lambda lse: lse.exp().log())
log_sums("lse_through_bfloat16", "precision", "degraded", bfloat)


def lse_without(option: str) -> Replacement:
    def kernel(plain: Replacement, *args: Tensor, **kwargs: Any) -> Any:
        if not kwargs.get("lse"):
            return plain(*args, **kwargs)
        out, _ = plain(*args, **kwargs)
        _, lse = plain(*args, **kwargs | {option: None})
        return out, lse

    return kernel


for option in "sinks", "softcap", "window":
    add(f"lse_without_{option}", "dropped", "failed", {"varlen_attention": lse_without(option)})
