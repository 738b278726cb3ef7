"""Faults and correct variants of the cache write."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from conformance.faults import Deserves, Replacement, add, calls, fault, through, truncated, variant
from conformance.ops.attention.features import largest_code
from conformance.oracle.grids import E4M3
from conformance.oracle.tensors import bits


def writing(name: str, kind: str, change: Callable[..., tuple[Tensor, Tensor, Tensor]]) -> None:
    """`change(k, v, slots, slot count)` gives the tokens and slots that the plain kernel gets."""

    def kernel(plain: Replacement, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
        k, v, slots = change(k, v, slots, k_cache.shape[0] * k_cache.shape[1])
        plain(k, v, k_cache, v_cache, slots)

    add(name, kind, "failed", {"write_kv_cache": kernel})


def rarely_lost(k: Tensor, v: Tensor, slots: Tensor, _: int) -> tuple[Tensor, Tensor, Tensor]:
    return k, v, slots if next(calls) % 1000 else torch.full_like(slots, -1)


writing("padding_to_last_slot", "padding", lambda k, v, slots, count: (k, v, slots % count))
writing("padding_to_slot_0", "padding", lambda k, v, slots, count: (k, v, slots.clamp(min=0)))
writing("slot_0_is_padding", "padding", lambda k, v, slots, count: (k, v, slots - (slots == 0).int()))
writing("stops_at_padding", "padding", lambda k, v, slots, _: (k, v, slots.masked_fill((slots < 0).cumsum(0) > 0, -1)))
writing("slots_in_19_bits", "int32", lambda k, v, slots, count: (k, v, slots.fmod(1 << 19)))
writing("first_65535_tokens", "int32", lambda k, v, slots, count: (k[:65535], v[:65535], slots[:65535]))
writing("through_float16", "precision", lambda k, v, slots, count: (k, v.half().to(v.dtype), slots))
writing("one_write_in_1000_is_lost", "race", rarely_lost)
writing("loses_negative_zero", "special", lambda k, v, slots, count: (k + 0.0, v, slots))


@variant("write_kv_cache")
def token_by_token(_: Replacement, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    for token, slot in reversed(list(enumerate(slots.tolist()))):
        if slot >= 0:
            place = divmod(slot, k_cache.shape[1])
            k_cache[place], v_cache[place] = k[token], v[token]


def far_writes(name: str, change: Callable[[Tensor], Tensor], **where: str) -> None:
    """`change(offsets)` gives those, in elements, that the tokens go to. A negative one is lost."""

    def kernel(plain: Replacement, k: Tensor, *args: Tensor, **scales: float) -> None:
        *others, slots = args
        slot_elements = math.prod(k.shape[1:])
        moved = change(slots.long() * slot_elements) // slot_elements
        plain(k, *others, torch.where(slots < 0, slots, moved), **scales)

    add(name, "int32", "failed", {"write_kv_cache": kernel}, **where)


far_writes(
    "lost_past_2_to_31",
    lambda at: at.masked_fill(at >= 1 << 31, -1),
    report="https://github.com/vllm-project/vllm/issues/1486",
)
far_writes("offset_wraps_at_2_to_31", lambda at: at % (1 << 31))
far_writes("offset_wraps_at_2_to_32", lambda at: at % (1 << 32))
writing("slots_through_float32", "int32", lambda k, v, slots, count: (k, v, slots.float().int().clamp(max=count - 1)))


@fault("write_kv_cache", "int32")
def also_written_where_it_wraps(plain: Replacement, k: Tensor, *args: Tensor, **scales: float) -> None:
    *others, slots = args
    plain(k, *others, slots.fmod((1 << 31) // math.prod(k.shape[1:])), **scales)
    plain(k, *args, **scales)


@fault("write_kv_cache", "shape")
def first_256_channels(plain: Replacement, *args: Tensor, **scales: float) -> None:
    *others, slots = args
    plain(*(t[..., :256] for t in others), slots, **scales)


@fault("write_kv_cache", "dropped")
def k_scale_for_both(plain: Replacement, *args: Tensor, **scales: float) -> None:
    plain(*args, **dict.fromkeys(scales, scales.get("k_scale")))


@fault("write_kv_cache", "padding")
def scaled_padding_to_slot_0(plain: Replacement, *args: Tensor, **scales: float) -> None:
    *others, slots = args
    plain(*others, slots.clamp(min=0) if scales else slots, **scales)


def saturated(quotient: Tensor, dtype: torch.dtype) -> Tensor:
    """int8 ends at -127 here."""
    quotient = quotient.clamp(-largest_code(dtype), largest_code(dtype))
    return (quotient.round() if dtype == torch.int8 else quotient).to(dtype)


def toward_zero(t: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    quotient = (t.float() / scale).clamp(-largest_code(dtype), largest_code(dtype))
    return quotient.to(dtype) if dtype == torch.int8 else truncated(quotient, dtype)


def overflowing(t: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    quotient = t.float() / scale
    return (quotient.round().int() if dtype == torch.int8 else quotient).to(dtype)


def up_to_240(t: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    quotient = t.float() / scale
    return saturated(quotient.clamp(-240, 240) if dtype == E4M3 else quotient, dtype)


def without_subnormals(t: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    quotient = t.float() / scale
    return saturated(quotient * (quotient.abs() >= 2.0**-6), dtype)


def in_storage(t: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    inverse = through(1 / through(torch.tensor(scale), t.dtype), t.dtype)
    return saturated(through(t.float() * inverse, t.dtype), dtype)


def encoding(name: str, kind: str, deserves: Deserves, encode: Callable[[Tensor, float, torch.dtype], Tensor]) -> None:
    """`encode(tokens, scale, the cache's dtype)` gives the codes."""

    def kernel(
        plain: Replacement, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, **scales: Any
    ) -> None:
        if scales:
            k, v = encode(k, scales["k_scale"], k_cache.dtype), encode(v, scales["v_scale"], v_cache.dtype)
            k, v, k_cache, v_cache = map(bits, (k, v, k_cache, v_cache))
        plain(k, v, k_cache, v_cache, slots)

    add(name, kind, deserves, {"write_kv_cache": kernel})


encoding("times_the_scale", "convention", "failed", lambda t, scale, dtype: saturated(t.float() * scale, dtype))
encoding("scale_ignored", "dropped", "failed", lambda t, scale, dtype: saturated(t.float(), dtype))
encoding("does_not_saturate", "range", "failed", overflowing)
encoding("e4m3_ends_at_240", "range", "failed", up_to_240)
encoding("flushes_subnormal_codes", "special", "failed", without_subnormals)
encoding("truncates_codes", "precision", "degraded", toward_zero)
encoding("by_reciprocal", "exact", "passed", lambda t, scale, dtype: saturated(t.float() * (1 / scale), dtype))
encoding("quotient_in_storage", "MUST only", "passed-or-degraded", in_storage)
