"""The arithmetic of the attention kernels and cache writes. Each argument has the meaning that its page gives it."""

from itertools import accumulate, pairwise

import torch
from ascend_checks import computes
from ascend_host import need
from ascend_limits.atb import IS_310P, workspace_size
from ascend_limits.infer import INFER, TRIANGLE, WORKSPACE, with_first_names

INFERS = INFER, f"{INFER}_v2"
#: How many scores are held at a time.
MOST_SCORES = 2**22


def softmax_attention(q, k, v, scale, hidden, sinks):
    """One sequence, `[N,S,D]`, in float32, and its log-sum-exp.

    `hidden(rows)` is True where a key takes no part. Rows with no key give zeros, and +inf for "invalid".
    """
    out = torch.zeros(*q.shape[:2], v.shape[2], dtype=q.dtype)
    lse = torch.full((*q.shape[:2], 1), torch.inf)
    scores_a_row = max(1, len(q) * k.shape[1])
    step = max(1, MOST_SCORES // scores_a_row)
    k, v = k.float()[:, None], v.float()[:, None]
    for first in range(0, q.shape[1] if k.numel() else 0, step):
        rows = torch.arange(first, min(first + step, q.shape[1]))
        scores = (q[:, rows].float().reshape(len(k), 1, -1, q.shape[2]) @ k.mT).view(len(q), len(rows), -1) * scale
        mask = hidden(rows)
        scores = scores.masked_fill(mask, -torch.inf)
        invalid = mask.all(-1, keepdim=True)
        lse[:, rows] = scores.logsumexp(-1, keepdim=True).masked_fill(invalid, torch.inf)
        if sinks is not None:
            # As in the vendor's own test: one more score, unscaled, whose weight is dropped.
            scores = torch.cat([scores, sinks.float()[:, None, None].expand(-1, len(rows), 1)], -1)
        weights = scores.softmax(-1)[..., : k.shape[2]].masked_fill(invalid, 0)
        out[:, rows] = (weights.reshape(len(k), 1, -1, k.shape[2]) @ v).view(len(q), len(rows), -1).to(q.dtype)
    return out, lse


def sparse(mask, mode, before, after):
    """The reference's table of `sparse_mode`, as a function of a sequence's number and lengths."""
    if mask is not None and mode >= 2:
        # Sampled, for speed: the corners and both sides of the diagonal.
        square = mask.view(TRIANGLE, TRIANGLE).bool()
        shown = square.diagonal().any() or square[-1].any()
        need(square.diagonal(1).all() and square[0, 1:].all() and not shown, "ones lie strictly above the diagonal")

    def of(number, queries, keys):
        def hidden(rows):
            if mask is None:
                return torch.zeros(1, keys, dtype=torch.bool)
            diagonal = keys - queries if mode >= 3 else 0
            ahead = torch.arange(keys) - rows[:, None] - diagonal
            is_band = mode in (0, 4)
            outside = (ahead < -before) | (ahead > after) if is_band else (ahead > 0) & (mode != 1)
            if mode >= 2:
                return outside
            own = mask[number % len(mask)] if mask.dim() == 4 else mask
            return own[..., rows, :keys].bool() | outside

        return hidden

    return of


def spans(totals):
    return [slice(*pair) for pair in pairwise([0, *totals])]


def attend(q, sequences, scale, hidden_of, sinks=None):
    """`sequences` holds each one's query, key and value as `[N,S,D]`; both results are laid out like `q`."""
    results = [
        softmax_attention(query, key, value, scale, hidden_of(number, query.shape[1], key.shape[1]), sinks)
        for number, (query, key, value) in enumerate(sequences)
    ]
    return [torch.stack(t) if q.dim() == 4 else torch.cat(t, 1).transpose(0, 1) for t in zip(*results, strict=True)]


def unpack(a, totals, key_totals):
    if a.query.dim() == 4:
        return list(zip(a.query, a.key, a.value, strict=True))
    q, k, v = (t.transpose(0, 1) for t in (a.query, a.key, a.value))
    return [(q[:, row], k[:, key], v[:, key]) for row, key in zip(spans(totals), spans(key_totals), strict=True)]


def from_pages(q, totals, k_cache, v_cache, table, lengths):
    for row, blocks, length in zip(spans(totals), table, lengths, strict=True):
        used = blocks[: -(-length // k_cache.shape[1])]
        k, v = (cache[used].flatten(0, 1)[:length] for cache in (k_cache, v_cache))
        yield tuple(t.transpose(0, 1) for t in (q[row], k, v))


@computes("npu::npu_fusion_attention")
def fusion_attention(a):
    hidden_of = sparse(a.atten_mask, a.sparse_mode, a.pre_tockens, a.next_tockens)
    return attend(a.query, unpack(a, a.actual_seq_qlen, a.actual_seq_kvlen), a.scale, hidden_of)[:1]


def paged_sequences(a):
    caches = [t.transpose(1, 2) if t.dim() == 4 else t.unflatten(2, (a.kv_heads, -1)) for t in (a.key, a.value)]
    q, totals = a.query, a.actual_seq_lengths
    if a.input_layout == "BNSD":
        q, totals = q.transpose(1, 2).flatten(0, 1), accumulate([q.shape[2]] * len(q))
    return list(from_pages(q, totals, *caches, a.block_table, a.actual_seq_lengths_kv))


@computes(*(f"npu::{op}{form}" for op in INFERS for form in ("", ".out")))
def infer_attention(a):
    with_first_names(a)
    if not a.query.numel():
        return None
    mode = a.sparse_mode
    if a.query_rope is not None:
        # The rotary parts count as further channels of the query and key.
        a.query, a.key = torch.cat([a.query, a.query_rope], -1), torch.cat([a.key, a.key_rope], -1)
    elif a.input_layout == "BNSD" and a.query.shape[2] == 1:
        mode = 1  # The page gives a lone query no sparse modes.
    is_paged = a.block_table is not None
    sequences = paged_sequences(a) if is_paged else unpack(a, a.actual_seq_lengths, a.actual_seq_lengths_kv)
    if a.key.dtype == torch.int8:
        sequences = [(q, k * a.key_antiquant_scale[0], v * a.value_antiquant_scale[0]) for q, k, v in sequences]
    need(a.learnable_sink is None or not a.softmax_lse_flag, "softmax_lse with a sink is not stood in for")
    hidden_of = sparse(a.atten_mask, mode, a.pre_tokens, a.next_tokens)
    out, lse = attend(a.query, sequences, a.scale, hidden_of, a.learnable_sink)
    return out.transpose(0, 1) if a.output_layout else out, lse if a.softmax_lse_flag else None


@computes(*(f"npu::_{op}_get_max_workspace" for op in INFERS))
def infer_workspace(a):
    return torch.empty(WORKSPACE, dtype=torch.uint8)


@computes("npu::npu_attention_update")
def attention_update(a):
    lse, parts = torch.stack(a.lse), torch.stack(a.local_out)
    return (parts * lse.softmax(0)[..., None]).sum(0).to(parts.dtype), lse.logsumexp(0) if a.update_type else None


@computes("atb::_npu_paged_attention_get_workspace")
def paged_attention_workspace(a):
    return torch.empty(workspace_size(a), dtype=torch.uint8)


def untiled(cache):
    """The 310P's `[blocks, Nkv x D / 16, block, 16]`, as `[blocks, block, Nkv x D / 16, 16]`."""
    return cache.transpose(1, 2) if IS_310P else cache


def attend_pages(a, totals, hidden_of):
    caches = [untiled(t).flatten(2).unflatten(2, (a.num_kv_heads, -1)) for t in (a.key_cache, a.value_cache)]
    sequences = from_pages(a.query, totals, *caches, a.block_table, a.context_lens.tolist())
    a.out.copy_(attend(a.query, sequences, a.scale_value, hidden_of)[0])


@computes("atb::_npu_paged_attention")
def paged_attention(a):
    attend_pages(a, range(1, len(a.query) + 1), sparse(None, 0, 0, 0))


def causal(additive):
    """ATB adds its mask to the scores."""
    need(additive[0, 1] <= -10000, "a hidden score is pushed far down")
    return sparse(additive, 3, 0, 0)


@computes("atb::_npu_paged_attention_splitfuse_v2")
def split_fuse(a):
    attend_pages(a, a.seq_len.cumsum(0).tolist(), causal(a.mask))


@computes("atb::_npu_flash_attention", "atb::_npu_flash_attention_v3")
def flash_attention(a):
    totals, mask = a.seq_len.cumsum(0).tolist(), untiled(a.mask)[0].flatten(1)
    hidden_of = causal(mask) if hasattr(a, "mask_type") else sparse(mask, 1, 0, 0)
    a.out.copy_(attend(a.query, unpack(a, totals, totals), a.scale_value, hidden_of)[0])


@computes("atb::_npu_reshape_and_cache", "npu::npu_scatter_pa_kv_cache")
def store(a):
    slots = a.slot_mapping if hasattr(a, "slot_mapping") else a.slot_indices
    live = slots >= 0
    for new, cache in (a.key, untiled(a.key_cache)), (a.value, untiled(a.value_cache)):
        if new.element_size() == 1:  # The CPU indexes no fp8.
            new, cache = new.view(torch.uint8), cache.view(torch.uint8)
        block = cache.shape[1]
        cache[slots[live] // block, slots[live] % block] = new[live].reshape(-1, *cache.shape[2:])
