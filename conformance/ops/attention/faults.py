"""Faults and correct variants of the three forms of attention."""

import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from backends.cpu import CpuBackend
from backends.kernels import visible_keys
from conformance.faults import (
    Deserves,
    Planted,
    Replacement,
    add,
    fault,
    remembered,
    through,
    to_bits,
    truncated,
)
from conformance.ops.attention import FORMS, UNPAGED
from conformance.ops.attention.flash import Flash, by_exp2, with_core
from conformance.ops.faults import EXCEPTIONS, changing

DENSE, PACKED, PAGED = ["attention"], ["varlen_attention"], ["paged_attention"]
attend = CpuBackend().attend

for op in FORMS:
    # MUST allows six roundings to 11 bits, and one to 8 bits is hardly more.
    EXCEPTIONS[op, "float32_through_bfloat16"] = "degraded"


def core(
    name: str, kind: str, deserves: Deserves, ops: Iterable[str], kernel: Callable[..., Tensor], **where: str
) -> None:
    """These forms of attention, built on `kernel` in place of `attend`."""
    for op in ops:
        add(name, kind, deserves, {op: with_core(op, kernel)}, **where)


def if_bfloat16(t: Tensor, dtype: torch.dtype) -> Tensor:
    return through(t, dtype) if dtype == torch.bfloat16 else t


def tf32(t: Tensor, dtype: torch.dtype) -> Tensor:
    return to_bits(t, 11) if dtype == torch.float32 else through(t, dtype)


FAST_SOFTMAX = Flash(raw_scores=if_bfloat16, scores=if_bfloat16, exp=lambda x, dtype: if_bfloat16(x, dtype).exp())

core("maximum_starts_at_minus_5e4", "special", "failed", FORMS, Flash(first_maximum=-5e4))
core("maximum_starts_at_zero", "special", "failed", DENSE, Flash(first_maximum=0.0))
core("maximum_of_first_tile", "range", "failed", PAGED, Flash(updates_maximum=False))
core("sum_not_rescaled", "dropped", "failed", FORMS, Flash(tile=2048, rescales_sum=False))
core("hidden_tile_gives_nan", "special", "failed", DENSE, Flash(guards_hidden_tiles=False))
core("mask_is_minus_1e4", "special", "failed", UNPAGED, Flash(hidden=-1e4))
core("mask_added_as_0_and_1", "dtype", "failed", DENSE, Flash(hidden=-1.0))
core("padding_keys_count", "padding", "failed", FORMS, Flash(tile=64, pads_tiles=True))
core("epsilon_in_denominator", "precision", "degraded", DENSE, Flash(smallest_sum=1e-4))
core("scores_stored", "range", "failed", FORMS, Flash(raw_scores=through))
core("soft_cap_50", "convention", "failed", DENSE, Flash(scores=lambda s, _: 50 * (s / 50).tanh()))
core("output_summed_in_storage", "precision", "failed", DENSE + PAGED, Flash(tile=64, running_output=if_bfloat16))
core("weights_summed_in_storage", "precision", "failed", PACKED, Flash(tile=64, running_sum=if_bfloat16))
core("output_overflows_float16", "range", "failed", PAGED, Flash(running_output=through))
core("weights_in_fp8", "precision", "failed", DENSE, Flash(weights=lambda p, _: through(p, torch.float8_e4m3fn)))
core("weights_truncated", "precision", "degraded", DENSE, Flash(weights=lambda p, d: truncated(p, d).float()))
core("light_keys_skipped", "precision", "failed", PAGED, Flash(exp=lambda x, _: x.exp() * (x > -9)))
core("softmax_in_bfloat16", "precision", "degraded", FORMS, FAST_SOFTMAX)
core("tf32", "precision", "degraded", DENSE, Flash(inputs=tf32))

core("flash", "exact", "passed", DENSE, Flash(tile=256))
core("by_exp2", "exact", "passed", PACKED, Flash(tile=1024, exp=by_exp2))
core("backwards", "exact", "passed", PAGED, Flash(tile=128, backwards=True, sums_rounded_weights=True))
core("gaudi_fast_mode", "MUST only", "passed-or-degraded", DENSE, FAST_SOFTMAX)
core(
    "tf32_and_finite_mask", "MUST only", "passed-or-degraded", PACKED, Flash(inputs=tf32, weights=tf32, hidden=-65504.0)
)


@dataclass(frozen=True)
class Sight:
    """What decides which keys a query sees. The tensors broadcast to `[B,H,Sq,Sk]`."""

    right: Tensor  #: What a correct kernel sees.
    query: Tensor  #: The query's number.
    position: Tensor  #: The query's place among the keys.
    key: Tensor
    causal: bool
    window: int | None


Rule = Callable[[Sight], Tensor]


def seeing(ops: Iterable[str], kind: str) -> Callable[[Rule], Rule]:
    """A fault whose function gives the keys that the kernel sees."""

    def register(rule: Rule) -> Rule:
        def kernel(
            q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool, window: int | None, mask: Tensor | None
        ) -> Tensor:
            queries, keys = q.shape[2], k.shape[2]
            query, key = torch.arange(queries)[:, None], torch.arange(keys)
            right = visible_keys(queries, keys, causal, window, mask, q.device)
            if right is None:
                right = torch.ones(keys, dtype=torch.bool)
            seen = rule(Sight(right, query, query + keys - queries, key, causal, window))
            return attend(q, k, v, scale, False, None, seen)

        core(rule.__name__, kind, "failed", ops, kernel)
        return rule

    return register


@seeing(UNPAGED, "convention")
def causal_top_left(at: Sight) -> Tensor:
    return at.right & (at.key <= at.query) if at.causal else at.right


@seeing(UNPAGED, "convention")
def causal_strict(at: Sight) -> Tensor:
    return at.right & ((at.key < at.position) | (at.key == 0)) if at.causal else at.right


@seeing(UNPAGED, "shape")
def causal_by_four_rows(at: Sight) -> Tensor:
    if not at.causal:
        return at.right
    last_of_four = at.position // 4 * 4 + 3
    return at.right | ((at.position < at.key) & (at.key <= last_of_four))


@seeing(UNPAGED, "shape")
def causal_leaks_past_4096(at: Sight) -> Tensor:
    return at.right | ((at.key == at.position + 1) & (at.position > 4096))


@seeing(DENSE, "precision")
def causal_in_float16(at: Sight) -> Tensor:
    return at.right | ((at.key > at.position) & (at.key.half() == at.position.half()))


@seeing(UNPAGED, "convention")
def window_one_longer(at: Sight) -> Tensor:
    return at.right | (at.key == at.position - at.window) if at.window else at.right


@seeing(UNPAGED, "padding")
def window_by_tiles(at: Sight) -> Tensor:
    if not at.window:
        return at.right
    first = at.position - at.window + 1
    return at.right | ((first // 16 * 16 <= at.key) & (at.key < first))


@seeing(DENSE, "dropped")
def mask_dropped_under_causal(at: Sight) -> Tensor:
    return at.key <= at.position if at.causal and not at.window else at.right


@seeing(DENSE, "dropped")
def mask_of_first_batch(at: Sight) -> Tensor:
    return at.right[:1] if at.right.dim() == 4 else at.right


@seeing(DENSE, "dropped")
def mask_of_first_head(at: Sight) -> Tensor:
    return at.right[:, :1] if at.right.dim() == 4 else at.right


@seeing(FORMS, "shape")
def last_key_of_long_sequence_dropped(at: Sight) -> Tensor:
    return at.right & (at.key < max(2048, len(at.key) - 1))


@seeing(FORMS, "shape")
def one_key_at_a_split_dropped(at: Sight) -> Tensor:
    return at.right & (at.key != 20480)


def pairing(name: str, kind: str, rule: Callable[[Tensor, int, int], Tensor]) -> None:
    """`rule(query head, group size, KV heads)` gives the KV head that it reads."""

    def kernel(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Tensor:
        head, group = torch.arange(q.shape[1]), q.shape[1] // k.shape[1]
        read = rule(head, group, k.shape[1])
        if not torch.equal(read, head // group):
            k, v = k[:, read], v[:, read]
        return attend(q, k, v, *options)

    core(name, kind, "failed", FORMS, kernel)


pairing("heads_paired_by_remainder", "convention", lambda h, group, kv: h % kv)
pairing("kv_head_per_tile_of_16", "shape", lambda h, group, kv: (h // 16 * 16 if group > 16 else h) // group)


@fault(FORMS, "dropped")
def default_scale(plain: Replacement, q: Tensor, *args: Tensor, **kwargs: Any) -> Any:
    return plain(q, *args, **kwargs | {"scale": q.shape[-1] ** -0.5})


@fault(FORMS, "history")
def keeps_scale_by_shape(plain: Replacement, *args: Tensor, scale: float, **kwargs: Any) -> Any:
    shapes = tuple((t.shape, t.dtype) for t in args)
    return plain(*args, scale=remembered.setdefault(shapes, scale), **kwargs)


def first_channels(t: Tensor, count: int) -> Tensor:
    """With zeros in the others."""
    return t * (torch.arange(t.shape[-1]) < count)


@fault(FORMS, "shape")
def head_size_rounded_down_to_32(plain: Replacement, q: Tensor, *args: Tensor, **kwargs: Any) -> Any:
    return plain(first_channels(q, q.shape[-1] // 32 * 32), *args, **kwargs)


@fault(FORMS, "unwritten")
def windowed_decode_unwritten(plain: Replacement, q: Tensor, *args: Tensor, **kwargs: Any) -> Any:
    decoding = q.shape[2] == 1 if q.dim() == 4 else len(q) <= len(args[-1])
    return torch.zeros_like(q) if kwargs.get("window") and decoding else plain(q, *args, **kwargs)


@fault(FORMS, "special", "degraded")
def no_key_gives_nan(plain: Replacement, *args: Tensor, **kwargs: Any) -> Any:
    return changing(plain(*args, **kwargs), lambda out: out.masked_fill((out == 0).all(-1, keepdim=True), math.nan))


def zeroed_from_empty_sequence(out: Tensor, totals: Tensor) -> Tensor:
    empty = (totals.diff() == 0).nonzero()
    if len(empty):
        out[int(totals[empty[0]]) :] = 0
    return out


@fault("varlen_attention", "shape")
def stops_at_empty_sequence(plain: Replacement, *args: Tensor, **kwargs: Any) -> Any:
    cu_seqlens_q = args[3]
    return zeroed_from_empty_sequence(plain(*args, **kwargs), cu_seqlens_q)


@fault("varlen_attention", "convention")
def query_lengths_for_keys(plain: Replacement, *args: Tensor, **kwargs: Any) -> Any:
    q, k, v, cu_seqlens_q, cu_seqlens_k = args
    return plain(q, k, v, cu_seqlens_q, cu_seqlens_q if len(q) == len(k) else cu_seqlens_k, **kwargs)


@fault("varlen_attention", "shape", "raises")
def aborts_on_empty_sequence(plain: Replacement, *args: Any, **kwargs: Any) -> Any:
    *_, cu_seqlens_k = args
    if (cu_seqlens_k.diff() == 0).any():
        os.write(2, b"Planted: division by a key length of 0\n")
        os.abort()
    return plain(*args, **kwargs)


@fault("attention", "shape", "raises")
def loses_device_on_one_shape(plain: Replacement, q: Tensor, k: Tensor, v: Tensor, **kwargs: Any) -> Any:
    mask = kwargs.get("mask")
    is_the_shape = q.shape[3] == 64 and q.shape[2] > 16 and k.shape[2] > 128
    if remembered or (is_the_shape and mask is not None and mask.dim() == 4):
        remembered["lost"] = True
        raise Planted("device lost")
    return plain(q, k, v, **kwargs)
