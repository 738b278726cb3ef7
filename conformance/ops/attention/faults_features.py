"""Faults and correct variants of attention's options, and of long contexts and large caches."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from conformance.faults import Deserves, Replacement, add, bfloat, fault, remembered, through, variant
from conformance.ops.attention.faults import ATTENTIONS, DENSE, MASKING, PACKED, PAGED, core
from conformance.ops.attention.flash import Flash, Split, with_core
from conformance.oracle.grids import E4M3, FNUZ

LOG2E = math.log2(math.e)
Options = dict[str, Any]


def altering(
    name: str, kind: str, ops: Iterable[str], option: str, change: Callable[[Options], Options], **where: str
) -> None:
    """In a call that has `option`, `change(keywords)` gives those that the plain kernel gets otherwise."""

    def kernel(plain: Replacement, *args: Tensor, **kwargs: Any) -> Any:
        return plain(*args, **kwargs | (change(kwargs) if option in kwargs else {}))

    for op in ops:
        add(name, kind, "failed", {op: kernel}, **where)


def dropping(name: str, ops: Iterable[str], option: str, when: Callable[..., object]) -> None:
    """The option is ignored in the calls for which `when(args, keywords)` holds."""

    def kernel(plain: Replacement, *args: Tensor, **kwargs: Any) -> Any:
        return plain(*args, **kwargs | ({option: None} if when(args, kwargs) else {}))

    for op in ops:
        add(name, "dropped", "failed", {op: kernel})


def most_keys(args: tuple[Tensor, ...]) -> int:
    if args[0].dim() == 4:
        return args[1].shape[2]
    lengths = args[4] if args[1].dim() == 4 else args[4].diff()
    return max(lengths.tolist(), default=0)


def is_long_decode(args: tuple[Tensor, ...], kwargs: Options) -> bool:
    return "cu_seqlens_q" not in kwargs and most_keys(args) > 8192


for option in "softcap", "sinks":
    dropping(f"{option}_ignored", ATTENTIONS, option, lambda args, kwargs: True)
    dropping(f"{option}_ignored_in_a_window", ATTENTIONS, option, lambda args, kwargs: "window" in kwargs)
    dropping(f"{option}_ignored_past_32k", ATTENTIONS, option, lambda args, kwargs: most_keys(args) > 32768)
    dropping(f"{option}_ignored_in_long_decode", PAGED, option, is_long_decode)
    dropping(f"{option}_ignored_with_scales", PAGED, option, lambda args, kwargs: "k_scale" in kwargs)
    dropping(f"{option}_ignored_with_mask", DENSE, option, lambda args, kwargs: "mask" in kwargs)
    dropping(f"{option}_ignored_with_lse", PACKED, option, lambda args, kwargs: "lse" in kwargs)
dropping("window_ignored_with_several_queries", PAGED, "window", lambda args, kwargs: "cu_seqlens_q" in kwargs)
dropping("window_ignored_past_2_to_20", PAGED, "window", lambda args, kwargs: most_keys(args) > 1 << 20)

altering("cap_before_scale", "convention", ATTENTIONS, "softcap", lambda o: {"softcap": o["softcap"] * o["scale"]})
altering("cap_is_always_50", "dropped", DENSE, "softcap", lambda o: {"softcap": 50.0})
altering("large_cap_is_50", "dropped", PAGED, "softcap", lambda o: {"softcap": 50.0} if o["softcap"] > 10 else {})
altering("sinks_scaled", "convention", ATTENTIONS, "sinks", lambda o: {"sinks": o["sinks"] * o["scale"]})
altering("sinks_in_base_2", "convention", PAGED, "sinks", lambda o: {"sinks": o["sinks"] / LOG2E})
altering("sink_of_first_head", "shape", ATTENTIONS, "sinks", lambda o: {"sinks": o["sinks"][:1].expand_as(o["sinks"])})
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


altering("sinks_capped", "convention", ATTENTIONS, "sinks", capped_sinks)


@fault(ATTENTIONS, "history")
def keeps_sinks_by_shape(plain: Replacement, *args: Tensor, **kwargs: Any) -> Any:
    if "sinks" in kwargs:
        kwargs["sinks"] = remembered.setdefault(str([a.shape for a in args]), kwargs["sinks"].clone())
    return plain(*args, **kwargs)


def tanh_by_exp(x: Tensor) -> Tensor:
    return (x.exp() - (-x).exp()) / (x.exp() + (-x).exp())


core("cap_is_a_clamp", "convention", "failed", ATTENTIONS, Flash(tanh=lambda x: x.clamp(-1, 1)))
core("tanh_overflows", "range", "failed", ATTENTIONS, Flash(tanh=tanh_by_exp))
core("cap_after_mask", "convention", "failed", ATTENTIONS, Flash(caps_hidden=True))
core("sink_in_every_split", "convention", "failed", ATTENTIONS, Split(sink_in_each=True))
core("split_with_wrong_weight", "precision", "failed", PAGED, Split(keys=65536, first_off_by=0.25))
core("split_and_merged", "exact", "passed", PAGED, Split())
core("parts_stored", "MUST only", "passed-or-degraded", PACKED, Split(parts=through))


def slice_off_by_a_quarter(q: Tensor, k: Tensor, *args: Any, **options: Any) -> Any:
    is_sliced = q.shape[2] >= 4096 and k.shape[2] >= 8192
    return Split(keys=4096, first_off_by=0.25 * is_sliced)(q, k, *args, **options)


for op in ATTENTIONS:
    add(
        "long_prefill_slice_has_wrong_lse",
        "precision",
        "failed",
        {op: with_core(op, slice_off_by_a_quarter)},
        report="https://github.com/HabanaAI/vllm-hpu-extension/pull/413",
    )


@fault(ATTENTIONS, "shape")
def first_256_channels(plain: Replacement, q: Tensor, *args: Tensor, **kwargs: Any) -> Any:
    return plain(q * (torch.arange(q.shape[-1]) < 256), *args, **kwargs)


@fault(MASKING, "shape")
def scores_over_value_size(plain: Replacement, q: Tensor, k: Tensor, v: Tensor, *args: Tensor, **kwargs: Any) -> Any:
    return plain(q * (torch.arange(q.shape[-1]) < v.shape[-1]), k, v, *args, **kwargs)


@fault(MASKING, "shape")
def values_over_key_size(plain: Replacement, q: Tensor, k: Tensor, v: Tensor, *args: Tensor, **kwargs: Any) -> Any:
    return plain(q, k, v * (torch.arange(v.shape[-1]) < q.shape[-1]), *args, **kwargs)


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
        result = plain(*args, **kwargs)
        return (result[0], plain(*args, **kwargs | {option: None})[1]) if kwargs.get("lse") else result

    return kernel


for option in "sinks", "softcap", "window":
    add(f"lse_without_{option}", "dropped", "failed", {"varlen_attention": lse_without(option)})


def query_by_query(position: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Replacement:
    """Each query as a decode of its own, at `position(its number, its sequence's queries, the length)`."""

    def kernel(
        plain: Replacement, q: Tensor, k: Tensor, v: Tensor, table: Tensor, lengths: Tensor, **kwargs: Any
    ) -> Any:
        if (totals := kwargs.pop("cu_seqlens_q", None)) is not None:
            owner = torch.repeat_interleave(totals.diff().long())
            at = position(torch.arange(len(q)) - totals[owner], totals.diff()[owner], lengths[owner])
            table, lengths = table[owner], (at + 1).clamp(min=0)
        return plain(q, k, v, table, lengths, **kwargs)

    return kernel


for name, position in {
    "new_tokens_see_each_other": lambda i, n, length: length - 1,
    "new_tokens_from_the_start": lambda i, n, length: i,
    "new_tokens_in_pairs": lambda i, n, length: length - n + (i | 1).minimum(n - 1),
    "position_restarts_at_64": lambda i, n, length: length - n + i % 64,
}.items():
    add(name, "convention", "failed", {"paged_attention": query_by_query(position)})


def reading(name: str, kind: str, dtype: torch.dtype, change: Callable[[Tensor], Tensor]) -> None:
    """`change(codes)` gives what the kernel takes a small cache of this dtype to hold."""

    def kernel(plain: Replacement, q: Tensor, k: Tensor, v: Tensor, *args: Tensor, **kwargs: Any) -> Any:
        if k.dtype == dtype and k.numel() < 1 << 30:
            k, v = change(k), change(v)
        return plain(q, k, v, *args, **kwargs)

    add(name, kind, "failed", {"paged_attention": kernel})


reading("fnuz_read_as_e4m3fn", "dtype", FNUZ, lambda t: t.view(E4M3))
reading("e5m2_read_as_e4m3fn", "dtype", torch.float8_e5m2, lambda t: t.view(E4M3))
reading("int8_read_unsigned", "dtype", torch.int8, lambda t: t.view(torch.uint8))
reading("e4m3_read_up_to_240", "range", E4M3, lambda t: t.float().clamp(-240, 240))
reading("subnormal_codes_are_zero", "special", E4M3, lambda t: t.float() * (t.float().abs() >= 2.0**-6))


@variant("paged_attention")
def scales_folded(plain: Replacement, q: Tensor, *args: Tensor, scale: float, **kwargs: Any) -> Any:
    """The codes go in as they are. One scale joins the scores', and the other multiplies the float32 result."""
    if "k_scale" not in kwargs:
        return plain(q, *args, scale=scale, **kwargs)
    out = plain(q.float(), *args, scale=scale * kwargs["k_scale"], **kwargs | {"k_scale": 1.0, "v_scale": 1.0})
    return (out * kwargs["v_scale"]).to(q.dtype)


@fault("paged_attention", "padding")
def padded_rows_join_the_last(plain: Replacement, q: Tensor, *args: Tensor, **kwargs: Any) -> Any:
    """Rows of length 0 take part in the last live row's sum, with a weight of 0."""
    out, live = plain(q, *args, **kwargs), int(args[3].count_nonzero())
    if "cu_seqlens_q" not in kwargs and 0 < live < len(q):
        out[live - 1] += 0 * q[-1]
    return out


@fault("paged_attention", "shape", report="https://github.com/flashinfer-ai/flashinfer/issues/4347")
def pages_of_256_end_at_4096(
    plain: Replacement, q: Tensor, k: Tensor, v: Tensor, table: Tensor, lengths: Tensor, **kwargs: Any
) -> Any:
    """Only the first 16 pages and the last count."""
    if k.shape[1] == 256 and table.shape[1] > 17:
        skipped = ((lengths - 1) // 256 - 16).clamp(min=0)
        last = table.gather(1, 16 + skipped[:, None].long())
        table, lengths = torch.cat([table[:, :16], last], 1), lengths - 256 * skipped
    return plain(q, k, v, table, lengths, **kwargs)


def wrapping(limit: Callable[[Tensor], int]) -> Replacement:
    """A block's offset in elements is taken modulo `limit(cache)`."""

    def kernel(plain: Replacement, q: Tensor, k: Tensor, v: Tensor, table: Tensor, *args: Tensor, **kwargs: Any) -> Any:
        each = math.prod(k.shape[1:])
        return plain(q, k, v, (table.long() * each % limit(k) // each).int(), *args, **kwargs)

    return kernel


add("offset_wraps_at_2_to_31", "int32", "failed", {"paged_attention": wrapping(lambda k: 1 << 31)})
add("offset_wraps_at_2_to_32", "int32", "failed", {"paged_attention": wrapping(lambda k: 1 << 32)})
add("bytes_wrap_at_2_gib", "int32", "failed", {"paged_attention": wrapping(lambda k: (1 << 31) // k.element_size())})
