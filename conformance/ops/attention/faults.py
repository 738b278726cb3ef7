"""Faults and correct variants of the three forms of attention."""

import math
import os
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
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
from conformance.ops.attention.flash import Flash, with_core
from conformance.ops.faults import EXCEPTIONS, changing

ATTENTIONS = ["attention", "varlen_attention", "paged_attention"]
DENSE, PACKED, PAGED = ([op] for op in ATTENTIONS)
MASKING = DENSE + PACKED
attend = CpuBackend().attend

for op in ATTENTIONS:
    # MUST allows six roundings to 11 bits, and one to 8 bits is hardly more.
    EXCEPTIONS[op, "float32_through_bfloat16"] = "degraded"


def core(name: str, kind: str, deserves: Deserves, ops: Iterable[str], kernel: Callable[..., Tensor]) -> None:
    for op in ops:
        add(name, kind, deserves, {op: with_core(op, kernel)})


def if_bfloat16(t: Tensor, dtype: torch.dtype) -> Tensor:
    return through(t, dtype) if dtype == torch.bfloat16 else t


def tf32(t: Tensor, dtype: torch.dtype) -> Tensor:
    return to_bits(t, 11) if dtype == torch.float32 else through(t, dtype)


FAST_SOFTMAX = Flash(raw_scores=if_bfloat16, scores=if_bfloat16, exp=lambda x, dtype: if_bfloat16(x, dtype).exp())

core("maximum_starts_at_minus_5e4", "special", "failed", ATTENTIONS, Flash(first_maximum=-5e4))
core("maximum_starts_at_zero", "special", "failed", DENSE, Flash(first_maximum=0.0))
core("maximum_of_first_tile", "range", "failed", PAGED, Flash(updates_maximum=False))
core("sum_not_rescaled", "dropped", "failed", ATTENTIONS, Flash(tile=2048, rescales_sum=False))
core("hidden_tile_gives_nan", "special", "failed", DENSE, Flash(guards_hidden_tiles=False))
core("mask_is_minus_1e4", "special", "failed", MASKING, Flash(hidden=-1e4))
core("mask_added_as_0_and_1", "dtype", "failed", DENSE, Flash(hidden=-1.0))
core("padding_keys_count", "padding", "failed", ATTENTIONS, Flash(tile=64, pads_tiles=True))
core("epsilon_in_denominator", "precision", "degraded", DENSE, Flash(smallest_sum=1e-4))
core("scores_stored", "range", "failed", ATTENTIONS, Flash(raw_scores=through))
core("soft_cap_50", "convention", "failed", DENSE, Flash(scores=lambda s, _: 50 * (s / 50).tanh()))
core("output_summed_in_storage", "precision", "failed", DENSE + PAGED, Flash(tile=64, running_output=if_bfloat16))
core("weights_summed_in_storage", "precision", "failed", PACKED, Flash(tile=64, running_sum=if_bfloat16))
core("output_overflows_float16", "range", "failed", PAGED, Flash(running_output=through))
core("weights_in_fp8", "precision", "failed", DENSE, Flash(weights=lambda p, _: through(p, torch.float8_e4m3fn)))
core("weights_truncated", "precision", "degraded", DENSE, Flash(weights=lambda p, d: truncated(p, d).float()))
core("light_keys_skipped", "precision", "failed", PAGED, Flash(exp=lambda x, _: x.exp() * (x > -9)))
core("softmax_in_bfloat16", "precision", "degraded", ATTENTIONS, FAST_SOFTMAX)
core("tf32", "precision", "degraded", DENSE, Flash(inputs=tf32))

core("flash", "exact", "passed", DENSE, Flash(tile=256))
core("by_exp2", "exact", "passed", PACKED, Flash(tile=1024, exp=lambda x, _: torch.exp2(x * math.log2(math.e))))
core("backwards", "exact", "passed", PAGED, Flash(tile=128, backwards=True, sums_rounded_weights=True))
core("gaudi_fast_mode", "MUST only", "passed-or-degraded", DENSE, FAST_SOFTMAX)
core(
    "tf32_and_finite_mask", "MUST only", "passed-or-degraded", PACKED, Flash(inputs=tf32, weights=tf32, hidden=-65504.0)
)


def seeing(name: str, kind: str, ops: Iterable[str], rule: Callable[..., Tensor]) -> None:
    """`rule(visible, query, position, key, causal, window)` gives the keys that the faulty kernel sees."""

    def kernel(
        q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool, window: int | None, mask: Tensor | None
    ) -> Tensor:
        queries, keys = q.shape[2], k.shape[2]
        query, key = torch.arange(queries)[:, None], torch.arange(keys)
        right = visible_keys(queries, keys, causal, window, mask, q.device)
        seen = rule(key >= 0 if right is None else right, query, query + keys - queries, key, causal, window)
        return attend(q, k, v, scale, False, None, seen)

    core(name, kind, "failed", ops, kernel)


seeing("causal_top_left", "convention", MASKING, lambda m, i, p, j, c, w: m & (j <= i) if c else m)
seeing("causal_strict", "convention", MASKING, lambda m, i, p, j, c, w: m & ((j < p) | (j == 0)) if c else m)
seeing("causal_by_four_rows", "shape", MASKING, lambda m, i, p, j, c, w: m | (j > p) & (j <= p | 3) if c else m)
seeing("causal_leaks_past_4096", "shape", MASKING, lambda m, i, p, j, c, w: m | (j == p + 1) & (p > 4096))
seeing("causal_in_float16", "precision", DENSE, lambda m, i, p, j, c, w: m | (j > p) & (j.half() == p.half()))
seeing("window_one_longer", "convention", MASKING, lambda m, i, p, j, c, w: m | (j == p - w) if w else m)
seeing(
    "window_by_tiles",
    "padding",
    MASKING,
    lambda m, i, p, j, c, w: m | (j <= p - w) & (j >= p - w + 1 & ~15) if w else m,
)
seeing("mask_dropped_under_causal", "dropped", DENSE, lambda m, i, p, j, c, w: j <= p if c and not w else m)
seeing("mask_of_first_batch", "dropped", DENSE, lambda m, i, p, j, c, w: m[:1] if m.dim() == 4 else m)
seeing("mask_of_first_head", "dropped", DENSE, lambda m, i, p, j, c, w: m[:, :1] if m.dim() == 4 else m)
seeing(
    "last_key_of_long_sequence_dropped", "shape", ATTENTIONS, lambda m, i, p, j, c, w: m & ((j < j[-1:]) | (j < 2048))
)
seeing("one_key_at_a_split_dropped", "shape", ATTENTIONS, lambda m, i, p, j, c, w: m & (j != 20480))


def pairing(name: str, kind: str, rule: Callable[[Tensor, int, int], Tensor]) -> None:
    """`rule(query head, group size, KV heads)` gives the KV head that it reads."""

    def kernel(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Tensor:
        head, group = torch.arange(q.shape[1]), q.shape[1] // k.shape[1]
        read = rule(head, group, k.shape[1])
        return (
            attend(q, k, v, *options)
            if torch.equal(read, head // group)
            else attend(q, k[:, read], v[:, read], *options)
        )

    core(name, kind, "failed", ATTENTIONS, kernel)


pairing("heads_paired_by_remainder", "convention", lambda h, group, kv: h % kv)
pairing("kv_head_per_tile_of_16", "shape", lambda h, group, kv: (h // 16 * 16 if group > 16 else h) // group)


@fault(ATTENTIONS, "dropped")
def default_scale(plain: Replacement, q: Tensor, *args: Tensor, **kwargs: Any) -> Any:
    return plain(q, *args, **kwargs | {"scale": q.shape[-1] ** -0.5})


@fault(ATTENTIONS, "history")
def keeps_scale_by_shape(plain: Replacement, *args: Tensor, scale: float, **kwargs: Any) -> Any:
    return plain(*args, scale=remembered.setdefault(str([(a.shape, a.dtype) for a in args]), scale), **kwargs)


@fault(ATTENTIONS, "shape")
def head_size_rounded_down_to_32(plain: Replacement, q: Tensor, *args: Tensor, **kwargs: Any) -> Any:
    return plain(q * (torch.arange(q.shape[-1]) < q.shape[-1] // 32 * 32), *args, **kwargs)


@fault(ATTENTIONS, "unwritten")
def windowed_decode_unwritten(plain: Replacement, q: Tensor, *args: Tensor, **kwargs: Any) -> Any:
    decoding = q.shape[2] == 1 if q.dim() == 4 else len(q) <= len(args[-1])
    return torch.zeros_like(q) if kwargs.get("window") and decoding else plain(q, *args, **kwargs)


@fault(ATTENTIONS, "special", "degraded")
def no_key_gives_nan(plain: Replacement, *args: Tensor, **kwargs: Any) -> Any:
    return changing(plain(*args, **kwargs), lambda out: out.masked_fill((out == 0).all(-1, keepdim=True), math.nan))


@fault("varlen_attention", "shape")
def stops_at_empty_sequence(plain: Replacement, *args: Tensor, **kwargs: Any) -> Any:
    out = plain(*args, **kwargs)
    for empty in (args[3].diff() == 0).nonzero()[:1]:
        out[int(args[3][empty]) :] = 0
    return out


@fault("varlen_attention", "convention")
def query_lengths_for_keys(plain: Replacement, *args: Tensor, **kwargs: Any) -> Any:
    return plain(*args[:4], args[3] if len(args[0]) == len(args[1]) else args[4], **kwargs)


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


def paging(name: str, kind: str, change: Callable[..., tuple[Tensor, Tensor]]) -> None:
    """`change(table, lengths, block size)` gives the table and lengths that the plain kernel gets."""

    def kernel(
        plain: Replacement, q: Tensor, k: Tensor, v: Tensor, table: Tensor, lengths: Tensor, **kwargs: Any
    ) -> Any:
        return plain(q, k, v, *change(table, lengths, k.shape[1]), **kwargs)

    add(name, kind, "failed", {"paged_attention": kernel})


paging("length_rounded_up", "padding", lambda table, n, block: (table, (n + block - 1) // block * block))
paging(
    "full_last_block_dropped", "shape", lambda table, n, block: (table, n - block * ((n % block == 0) & (n > block)))
)
paging("block_id_in_15_bits", "int32", lambda table, n, block: (table % 32768, n))
paging("blocks_taken_in_id_order", "dropped", lambda table, n, block: (table.sort().values, n))
paging("first_16384_keys", "shape", lambda table, n, block: (table, n.clamp(max=16384)))


@fault("paged_attention", "convention")
def window_one_longer(plain: Replacement, *args: Tensor, scale: float, window: int | None = None) -> Any:
    return plain(*args, scale=scale, window=window and window + 1)


def whole_blocks(hidden: float) -> Replacement:
    """Gathers whole blocks and hides stale slots by a bias, as Gaudi's decode does."""

    def kernel(
        _: Replacement,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        table: Tensor,
        lengths: Tensor,
        *,
        scale: float,
        window: int | None = None,
    ) -> Tensor:
        out = torch.zeros(q.shape, dtype=q.dtype)
        for row, length in enumerate(lengths.tolist()):
            k, v = (
                c[table[row, : -(-length // c.shape[1])]].flatten(0, 1).transpose(0, 1).float()
                for c in (k_cache, v_cache)
            )
            key = torch.arange(k.shape[1])
            bias = torch.where((key < length) & (key >= length - (window or length)), 0.0, hidden)
            scores = q[row].float().unflatten(0, (len(k), -1)) @ k.mT * scale + bias
            out[row] = (through(F.softmax(scores, -1), q.dtype) @ v).flatten(0, 1)
        return out

    return kernel


def nan_as_1000(plain: Replacement, *args: Tensor, **kwargs: Any) -> Any:
    """`edges.nan-slots` excuses a NaN, and no other garbage."""
    out = plain(*args, **kwargs)
    return out + 1000 if args[1].isnan().all(-1).any() else out


add("stale_slots_biased_by_1e4", "padding", "failed", {"paged_attention": whole_blocks(-1e4)})
add("nan_slots_become_large", "padding", "failed", {"paged_attention": nan_as_1000})
add("nan_slots_leak", "padding", "degraded", {"paged_attention": whole_blocks(-math.inf)})
add("whole_blocks", "MUST only", "passed-or-degraded", {"paged_attention": whole_blocks(-math.inf)})
