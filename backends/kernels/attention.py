"""Dense, packed and paged attention, the merge of two results, and the cache write."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from backends.kernels import paging
from backends.kernels.batching import alike, batched, runs, spans, unbatched
from backends.kernels.common import Kernels, in_pieces, put_live
from backends.kernels.paging import encoded, indexable, read_blocks
from backends.spec import Unsupported

NATIVE_GQA = torch.__version__ >= "2.5"
#: Unfused attention holds the scores of this many queries at a time.
UNFUSED_ROWS = 128


def visible_keys(
    queries: int, keys: int, causal: bool, window: int | None, mask: Tensor | None, device: torch.device
) -> Tensor | None:
    """The contract's rules as one 4-D mask in which True attends, or None when every key is visible."""
    if causal:
        position = torch.arange(keys - queries, keys, device=device)[:, None]
        key = torch.arange(keys, device=device)
        band = key <= position if window is None else (key <= position) & (key > position - window)
        mask = band if mask is None else mask & band
    if mask is None:
        return None
    sequences, heads = (1, 1, *mask.shape[:-2])[-2:]
    return mask.expand(sequences, heads, queries, keys)


def ungrouped(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """k and v with a head for each of q's."""
    group = q.shape[1] // k.shape[1]
    if group == 1:
        return k, v
    return k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)


def attend_options(q: Tensor, v: Tensor, softcap: float | None, sinks: Tensor | None) -> dict[str, Any]:
    """The keywords of `attend` that a call needs and no others, since an override may lack any of them."""
    options: dict[str, Any] = {}
    if softcap is not None:
        options["softcap"] = softcap
    if sinks is not None:
        options["sinks"] = sinks
    if v.shape[-1] != q.shape[-1]:
        options["unequal_heads"] = True
    return options


def unfused(
    q: Tensor, k: Tensor, v: Tensor, scale: float, visible: Tensor | None, softcap: float | None, sinks: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Dense attention and its log-sum-exp, all in float32."""
    grouped = (len(q), k.shape[1], q.shape[1] // k.shape[1] * q.shape[2])
    scores = (q.reshape(*grouped, q.shape[3]) @ k.mT * scale).reshape(*q.shape[:3], k.shape[2])
    if softcap is not None:
        scores = (scores / softcap).tanh_().mul_(softcap)
    if visible is not None:
        scores = scores.masked_fill_(~visible, -torch.inf)
    sink = q.new_full((1,), -torch.inf) if sinks is None else sinks[:, None, None]
    peak = torch.maximum(scores.amax(-1, keepdim=True), sink)
    peak = peak.masked_fill(peak == -torch.inf, 0.0)
    weights = (scores - peak).exp_()
    total = weights.sum(-1, keepdim=True) + (sink - peak).exp()
    sums = (weights.reshape(*grouped, k.shape[2]) @ v).reshape(*q.shape[:3], v.shape[3])
    # The total is at least 1, unless there is nothing to attend to.
    return sums / total.clamp(min=1), (peak + total.log())[..., 0]


def unfused_by_rows(
    q: Tensor, k: Tensor, v: Tensor, scale: float, visible: Tensor | None, softcap: float | None, sinks: Tensor | None
) -> tuple[Tensor, Tensor]:
    """`unfused` for a few queries at a time, from and to q's dtype."""
    k, v = k.float(), v.float()
    outs, log_sums = [], []
    for start in range(0, max(1, q.shape[2]), UNFUSED_ROWS):
        rows = slice(start, start + UNFUSED_ROWS)
        seen = None if visible is None else visible[:, :, rows]
        out, log_sum = unfused(q[:, :, rows].float(), k, v, scale, seen, softcap, sinks)
        outs.append(out)
        log_sums.append(log_sum)
    return torch.cat(outs, 2).to(q.dtype), torch.cat(log_sums, 2)


def keys_in_range(
    cache: Tensor, tables: Tensor, first: int, end: int, scale: float | None, dtype: torch.dtype
) -> Tensor:
    """The positions from `first` up to `end` of each table's sequence, as `[B,Hkv,S,D]`."""
    size = cache.shape[1]
    blocks = tables[:, first // size : math.ceil(end / size)]
    content = read_blocks(cache, blocks.flatten(), scale, dtype).reshape(len(tables), -1, *cache.shape[2:])
    start = first % size
    return content[:, start : start + end - first].transpose(1, 2)


class AttentionKernels(Kernels):
    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float,
        causal: bool,
        window: int | None,
        mask: Tensor | None,
        *,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        lse: bool = False,
        unequal_heads: bool = False,
    ) -> Any:
        """The dense kernel behind all three forms of attention.

        With `lse` it gives the log-sum-exp `[B,Hq,Sq]` too. `unequal_heads` says that v's head size is not q's.
        """
        queries, keys = q.shape[2], k.shape[2]
        if softcap is not None or sinks is not None or lse or unequal_heads:
            self.ran("float32 matmul and softmax", fused=False)
            visible = visible_keys(queries, keys, causal, window, mask, q.device)
            out, log_sums = unfused_by_rows(q, k, v, scale, visible, softcap, sinks)
            return (out, log_sums) if lse else out
        self.ran("scaled_dot_product_attention", fused=True)
        options: dict[str, Any] = {"scale": scale}
        # torch aligns its triangle top-left, which is the contract's only for a square.
        if causal and queries == keys and window is None and mask is None:
            options["is_causal"] = True
        else:
            options["attn_mask"] = visible_keys(queries, keys, causal, window, mask, q.device)
        if q.shape[1] > k.shape[1] and self.attends_grouped():
            options["enable_gqa"] = True
        else:
            k, v = ungrouped(q, k, v)
        return F.scaled_dot_product_attention(q, k, v, **options)

    def attends_grouped(self) -> bool:
        """Whether torch's attention takes fewer KV heads than query heads on this device."""
        return NATIVE_GQA

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: float,
        causal: bool = False,
        window: int | None = None,
        mask: Tensor | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        return self.attend(q, k, v, scale, causal, window, mask, **attend_options(q, v, softcap, sinks))

    def varlen_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cu_seqlens_q: Tensor,
        cu_seqlens_k: Tensor,
        *,
        scale: float,
        causal: bool = False,
        window: int | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        lse: bool = False,
    ) -> Any:
        if self.static:
            raise Unsupported("packed prefill reads its lengths on the host, so it stays out of graphs")
        self.ran("gather, one call per length", fused=False)
        out = torch.zeros(*q.shape[:2], v.shape[2], dtype=q.dtype, device=q.device)
        options = attend_options(q, v, softcap, sinks)
        if lse:
            options["lse"] = True
            with_no_key = torch.full((1,), -torch.inf, device=q.device) if sinks is None else sinks
            log_sums = with_no_key.expand(q.shape[:2]).clone(memory_format=torch.contiguous_format)
        rows, keys = spans(cu_seqlens_q), spans(cu_seqlens_k)
        lengths = [(a.stop - a.start, b.stop - b.start) for a, b in zip(rows, keys, strict=True)]
        for (queries, length), members in alike(lengths).items():
            if not (queries and length):
                continue
            at_q = runs([rows[member].start for member in members], queries, q.device)
            at_k = runs([keys[member].start for member in members], length, q.device)
            q_batch = batched(q, at_q, len(members))
            k_batch, v_batch = (batched(t, at_k, len(members)) for t in (k, v))
            result = self.attend(q_batch, k_batch, v_batch, scale, causal, window, None, **options)
            if lse:
                result, found = result
                log_sums.index_copy_(0, at_q, unbatched(found))
            out.index_copy_(0, at_q, unbatched(result))
        return (out, log_sums) if lse else out

    def paged_attention(
        self,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        block_table: Tensor,
        seq_lens: Tensor,
        *,
        scale: float,
        window: int | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        cu_seqlens_q: Tensor | None = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
    ) -> Tensor:
        out = torch.zeros(q.shape, dtype=q.dtype, device=q.device)
        options = attend_options(q, v_cache, softcap, sinks)
        if self.static:
            self.ran("gather of whole tables, with a mask", fused=False)
            tables, ends = paging.per_query(len(q), block_table, seq_lens, cu_seqlens_q)
            tables, ends = paging.within_window(tables, ends, window, k_cache.shape[1])
            for part in paging.few_at_a_time(len(q), tables.shape[1] * math.prod(k_cache.shape[1:])):
                visible = paging.visible_slots(k_cache, tables[part], ends[part], window)
                k = paging.read_tables(k_cache, tables[part], visible, k_scale, q.dtype).transpose(1, 2)
                v = paging.read_tables(v_cache, tables[part], visible, v_scale, q.dtype).transpose(1, 2)
                # Some kernels give NaN where every key is hidden.
                keyless = ~visible.any(1, keepdim=True)
                mask = (visible | keyless)[:, None, None]
                result = self.attend(q[part, :, None], k, v, scale, False, None, mask, **options)
                out[part] = result[:, :, 0].masked_fill(keyless[:, None], 0.0)
            return out
        self.ran("gather, one call per length", fused=False)
        rows = spans(torch.arange(len(q) + 1) if cu_seqlens_q is None else cu_seqlens_q)
        lengths = [(span.stop - span.start, length) for span, length in zip(rows, seq_lens.tolist(), strict=True)]
        for (queries, length), members in alike(lengths).items():
            if not (queries and length):
                continue
            first = 0 if window is None else max(0, length - queries + 1 - window)
            tables = block_table.index_select(0, torch.tensor(members).to(q.device))
            k = keys_in_range(k_cache, tables, first, length, k_scale, q.dtype)
            v = keys_in_range(v_cache, tables, first, length, v_scale, q.dtype)
            at_q = runs([rows[member].start for member in members], queries, q.device)
            # A lone query sees all of these keys.
            causal, band = (True, window) if queries > 1 else (False, None)
            result = self.attend(batched(q, at_q, len(members)), k, v, scale, causal, band, None, **options)
            out.index_copy_(0, at_q, unbatched(result))
        return out

    @in_pieces(0, 1, 2, 3)
    def merge_attention(self, out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
        self.ran("exp, mul, add", fused=False)
        peak = torch.maximum(lse_a, lse_b)
        peak = peak.masked_fill(peak == -torch.inf, 0.0)
        weight_a, weight_b = (lse_a - peak).exp(), (lse_b - peak).exp()
        a = out_a.float().masked_fill((lse_a == -torch.inf)[..., None], 0.0)
        b = out_b.float().masked_fill((lse_b == -torch.inf)[..., None], 0.0)
        total = weight_a + weight_b
        share_a, share_b = ((weight / total.clamp(min=1))[..., None] for weight in (weight_a, weight_b))
        return (a * share_a + b * share_b).to(out_a.dtype), peak + total.log()

    def write_kv_cache(
        self,
        k: Tensor,
        v: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        slots: Tensor,
        *,
        k_scale: float | None = None,
        v_scale: float | None = None,
    ) -> None:
        self.ran("index_put_", fused=False)
        size = k_cache.shape[1]
        writes = (k_cache, k, k_scale), (v_cache, v, v_scale)
        if self.static:
            places = slots.long() // size, slots.long() % size
            for cache, tokens, scale in writes:
                put_live(indexable(cache), places, indexable(encoded(tokens, scale, cache.dtype)), slots >= 0)
            return
        # Sorted out on the host, as engines do: a shape that depends on values stalls a device, or leaves it.
        slots = slots.cpu().long()
        live = (slots >= 0).nonzero()[:, 0]
        rows, block, offset = (t.to(k.device) for t in (live, slots[live] // size, slots[live] % size))
        for cache, tokens, scale in writes:
            indexable(cache)[block, offset] = indexable(encoded(tokens.index_select(0, rows), scale, cache.dtype))
