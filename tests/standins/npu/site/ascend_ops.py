"""CANN's and ATB's kernels behind the wheel's real schemas, written from the vendor's op reference.

The wheel itself checks little more than argument names. Each kernel here refuses what the reference rules out, and
gives every argument its documented meaning, so a caller with another convention gets an error or another answer.
"""

import os
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import torch
from ascend_aten import alias, each, replace, upload

HALF = (torch.float16, torch.bfloat16)
FLOAT = (*HALF, torch.float32)
#: The wheel hands `output_dtype` over as a number.
SCALAR_TYPES = {1: torch.int8, 3: torch.int32, 5: torch.float16, 15: torch.bfloat16}
FOLDERS = {"Ascend910ProB": "ascend910", "Ascend310P3": "ascend310p", "Ascend910B3": "ascend910b"}
SOC = os.environ["NPU_STAND_IN_SOC"]
A2 = FOLDERS[SOC] == "ascend910b"
TRIANGLE = 2048
KERNELS = {}


def need(condition, rule):
    if not condition:
        raise RuntimeError(f"error code is 161002 (argument check failed): {rule}")


def kernel(name, *, on_a2_only=True, host=()):
    """Serve an op with a function of its arguments by name, defaults filled in from the real schema."""

    def register(function):
        def call(*args, **kwargs):
            namespace, op = name.split("::")
            arguments = getattr(getattr(torch.ops, namespace), op).default._schema.arguments
            values = {argument.name: argument.default_value for argument in arguments}
            values |= dict(zip(values, args, strict=False)) | kwargs
            need(A2 or not on_a2_only, f"{op} is not supported on {SOC}")
            for key, value in values.items():
                if isinstance(value, torch.Tensor):
                    need(value.is_npu != (key in host), f"{key} must be on the {'host' if key in host else 'device'}")
                    need(A2 or value.dtype != torch.bfloat16, f"{SOC} has no bfloat16")
                    values[key] = alias(value) if value.is_npu else value
            result = function(SimpleNamespace(**values))
            return each(lambda value: upload(value) if isinstance(value, torch.Tensor) else value, result)

        KERNELS[name] = call
        return function

    return register


def contiguous(*tensors):
    need(all(t is None or t.is_contiguous() for t in tensors), "tensors must be contiguous")


def same_dtype(allowed, *tensors):
    need(len({t.dtype for t in tensors}) == 1 and tensors[0].dtype in allowed, f"one dtype of {allowed} is needed")


@kernel("npu::npu_swiglu", on_a2_only=False)
def swiglu(a):
    same_dtype(FLOAT, a.input)
    contiguous(a.input)
    need(a.input.numel() and a.input.dim() <= 8 and a.input.shape[a.dim] % 2 == 0, "an even, non-empty axis is needed")
    gate, up = a.input.float().chunk(2, a.dim)
    return (torch.nn.functional.silu(gate) * up).to(a.input.dtype)


@kernel("npu::npu_rms_norm", on_a2_only=False)
def rms_norm(a):
    x, axes = a.input, tuple(range(-a.gamma.dim(), 0))
    need(x.dtype in FLOAT and (a.gamma.dtype == x.dtype or (A2 and a.gamma.dtype == torch.float32)), "gamma's dtype")
    need(2 <= x.dim() <= 8 and x.shape[axes[0] :] == a.gamma.shape, "gamma must match the last axes of 2 to 8")
    rstd = torch.rsqrt(x.float().square().mean(axes, keepdim=True) + a.epsilon)
    return (x.float() * rstd * a.gamma.float()).to(x.dtype), rstd


@kernel("npu::npu_mrope")
def mrope(a):
    same_dtype(FLOAT, a.query, a.key, a.cos_sin_cache)
    width, multiple = a.cos_sin_cache.shape[1], 16 if a.query.dtype == torch.float32 else 32
    need(a.mrope_section in (None, [0, 0, 0]) and a.cache_mode == "default", "only plain RoPE is stood in for")
    need(a.rotary_mode in ("half", "interleaved"), "rotary_mode is half or interleaved")
    need(a.positions.dim() == 1 and a.positions.dtype in (torch.int32, torch.int64), "positions are 1-D integers")
    need(width <= a.head_size and not width % multiple and not a.head_size % multiple, f"sizes divide by {multiple}")
    cos, sin = a.cos_sin_cache[a.positions].float()[:, None].chunk(2, -1)
    first, second = slice(0, width // 2), slice(width // 2, width)
    if a.rotary_mode == "interleaved":
        first, second = slice(0, width, 2), slice(1, width, 2)

    def turn(t):
        need(t.dim() == 2 and len(t) == len(a.positions), "query and key are [tokens, heads * head_size]")
        x = t.unflatten(1, (-1, a.head_size)).float()
        out = x.clone()
        out[..., first] = x[..., first] * cos - x[..., second] * sin
        out[..., second] = x[..., second] * cos + x[..., first] * sin
        return out.flatten(1).to(t.dtype)

    return turn(a.query), turn(a.key)


@kernel("npu::npu_quant_matmul", on_a2_only=False)
def quant_matmul(a):
    need(FOLDERS[SOC] != "ascend910" and (A2 or a.pertoken_scale is None), f"this form is not supported on {SOC}")
    same_dtype([torch.int8], a.x1, a.x2)
    need(a.x1.numel() and a.x2.numel() and max(a.x1.shape[-1], a.x2.shape[-1]) <= 65535, "sizes are 1 to 65535")
    need(a.x1.shape[1] == a.x2.shape[0], "x1 is [M, K] and x2 is [K, N]")
    need(a.scale.dtype == torch.float32 and a.scale.shape in ((1,), a.x2.shape[1:]), "scale is float32 [1] or [N]")
    dtype = SCALAR_TYPES.get(a.output_dtype or 1)
    need(dtype is not None, "output_dtype is int8, int32, float16 or bfloat16")
    out = (a.x1.double() @ a.x2.double()).float() * a.scale  # Exact, like an int32 sum.
    if a.pertoken_scale is not None:
        need(a.pertoken_scale.dtype == torch.float32 and a.pertoken_scale.shape == a.x1.shape[:1], "one scale a token")
        out *= a.pertoken_scale[:, None]
    return out.to(dtype)


def softmax_attention(q, k, v, scale, hidden):
    """One sequence, `[N,S,D]`, in float32. `hidden(rows)` is True where a key takes no part; such rows give zeros."""
    need(len(q) % len(k) == 0 and len(q) <= 256, "query heads are at most 256, and a multiple of KV heads")
    out = torch.zeros(q.shape, dtype=q.dtype)
    k, v, step = k.float()[:, None], v.float()[:, None], max(1, 2**22 // max(1, len(q) * k.shape[1]))
    for first in range(0, q.shape[1] if k.numel() else 0, step):
        rows = torch.arange(first, min(first + step, q.shape[1]))
        scores = (q[:, rows].float().reshape(len(k), 1, -1, q.shape[2]) @ k.mT).view(len(q), len(rows), -1) * scale
        mask = hidden(rows)
        weights = scores.masked_fill(mask, -torch.inf).softmax(-1).masked_fill(mask.all(-1, keepdim=True), 0)
        out[:, rows] = (weights.view(len(k), 1, -1, k.shape[2]) @ v).view(len(q), len(rows), -1).to(q.dtype)
    return out


def sparse(mask, mode, before, after):
    """The reference's table of `sparse_mode`, as a function of a sequence's number and lengths."""
    need(mode in range(5), "sparse_mode is 0 to 4")
    if mask is not None and mode >= 2:
        need(mask.shape[-2:] == (TRIANGLE, TRIANGLE) == (mask.numel() // TRIANGLE, TRIANGLE), "mask is 2048 x 2048")
        # Sampled, for speed: the corners and both sides of the diagonal.
        square = mask.view(TRIANGLE, TRIANGLE).bool()
        shown = square.diagonal().any() or square[-1].any()
        need(square.diagonal(1).all() and square[0, 1:].all() and not shown, "ones lie strictly above the diagonal")

    def of(number, queries, keys):
        def hidden(rows):
            if mask is None:
                return torch.zeros(1, keys, dtype=torch.bool)
            ahead = torch.arange(keys) - rows[:, None] - (keys - queries if mode >= 3 else 0)
            outside = (ahead < -before) | (ahead > after) if mode in (0, 4) else (ahead > 0) & (mode != 1)
            if mode >= 2:
                return outside
            own = mask[number % len(mask)] if mask.dim() == 4 else mask
            return own[..., rows, :keys].bool() | outside

        return hidden

    return of


def running_totals(totals, tokens, most):
    need(totals is not None and 1 <= len(totals) <= most, f"TND needs the lengths of 1 to {most} sequences")
    bounds = list(pairwise([0, *totals]))
    need(all(start <= end for start, end in bounds) and totals[-1] == tokens, "lengths are running totals")
    return [slice(*pair) for pair in bounds]


def attend(q, sequences, scale, hidden_of):
    """`sequences` holds each one's query, key and value as `[N,S,D]`; the result is laid out like `q`."""
    outs = [
        softmax_attention(query, key, value, scale, hidden_of(number, query.shape[1], key.shape[1]))
        for number, (query, key, value) in enumerate(sequences)
    ]
    if not outs:
        return torch.empty_like(q)
    return torch.stack(outs) if q.dim() == 4 else torch.cat(outs, 1).transpose(0, 1)


def unpack(a, heads, totals, key_totals, most):
    need(a.input_layout in ("BNSD", "TND"), "only BNSD and TND are stood in for")
    need(a.query.dim() == len(a.input_layout) and a.query.shape[1] == heads, "the query does not fit its layout")
    need(a.key.shape == a.value.shape and a.key.shape[-1] == a.query.shape[-1], "key and value must match")
    if a.input_layout == "BNSD":
        need(len(a.query) == len(a.key), "batch sizes must match")
        return list(zip(a.query, a.key, a.value, strict=True))
    rows, keys = running_totals(totals, len(a.query), most), running_totals(key_totals, len(a.key), most)
    need(len(rows) == len(keys), "both lists name the same sequences")
    q, k, v = (t.transpose(0, 1) for t in (a.query, a.key, a.value))
    return [(q[:, row], k[:, key], v[:, key]) for row, key in zip(rows, keys, strict=True)]


def from_pages(q, rows, k_cache, v_cache, table, lengths):
    need(table.dtype == torch.int32 and table.dim() == 2 and len(table) == len(rows), "the table is int32 [B, blocks]")
    need(len(lengths) == len(rows) and max(lengths) <= table.shape[1] * k_cache.shape[1], "KV lengths are plain ones")
    for row, blocks, length in zip(rows, table, lengths, strict=True):
        used = blocks[: -(-length // k_cache.shape[1])]
        yield tuple(t.transpose(0, 1) for t in (q[row], *(c[used].flatten(0, 1)[:length] for c in (k_cache, v_cache))))


@kernel("npu::npu_fusion_attention")
def fusion_attention(a):
    same_dtype(FLOAT, a.query, a.key, a.value)
    need(a.query.numel() and a.key.numel() and a.query.shape[-1] <= 768, "no axis is empty, and D is at most 768")
    need(a.keep_prob == 1 and a.pse is None and a.inner_precise in (0, 1, 2), "only inference is stood in for")
    sequences, mask = unpack(a, a.head_num, a.actual_seq_qlen, a.actual_seq_kvlen, 1024), a.atten_mask
    need(mask is None or mask.dtype in (torch.bool, torch.uint8), "the mask is bool or uint8")
    if mask is not None and a.sparse_mode < 2:
        square = tuple(max(sequence[side].shape[1] for sequence in sequences) for side in (0, 1))
        leading = [(len(a.query), a.head_num), (len(a.query), 1), (1, 1)] if a.input_layout == "BNSD" else []
        need(mask.shape[-2:] == square and mask.shape[:-2] in [(), *leading], "the mask is BNSS, B1SS, 11SS or SS")
        need(a.inner_precise == 2 or not mask.bool().all(-1).any(), "a hidden row needs inner_precise=2")
    out = attend(a.query, sequences, a.scale, sparse(mask, a.sparse_mode, a.pre_tockens, a.next_tockens))
    return out, torch.empty(0), torch.empty(0), torch.empty(0), 0, 0, 0


@kernel("npu::npu_fused_infer_attention_score")
def infer_attention(a):
    same_dtype(HALF, a.query, a.key, a.value)
    contiguous(a.query, a.key, a.value, a.atten_mask, a.block_table)
    size, kv_heads, mask, mode = a.query.shape[-1], a.num_key_value_heads or a.num_heads, a.atten_mask, a.sparse_mode
    need(a.num_heads <= 64 * kv_heads and size % 16 == 0 and size <= 512, "at most 64 heads a group; D is 16-aligned")
    if not a.query.numel():
        return torch.empty_like(a.query), torch.zeros(1)
    if a.input_layout == "TND":
        sizes = (192,) if os.environ["NPU_STAND_IN_TOOLKIT"].startswith("8.2") else (128, 192)
        need(size in sizes, f"TND takes head sizes {sizes}")
    elif a.query.shape[2] == 1:
        mode = 1  # A lone query is served by the decode kernel, which has no sparse modes.
    need(mask is not None or a.sparse_mode == 0, "this sparse_mode needs a mask")
    if mask is not None and mode < 2:
        shapes = [(), (1,), (1, 1), (len(a.query), 1)]
        need(mask.shape[:-2] in shapes and mask.shape[-2:] == (a.query.shape[2], a.key.shape[2]), "the mask's shape")
    if a.block_table is None:
        need(a.key.shape[1] == kv_heads, "num_key_value_heads does not match the key")
        sequences = unpack(a, a.num_heads, a.actual_seq_lengths, a.actual_seq_lengths_kv, 4096)
    else:
        need(a.input_layout == "TND" and a.query.shape[1] == a.num_heads, "only TND is stood in for with pages")
        need(a.key.shape[1:] == (a.block_size, kv_heads * size), "a cache is [blocks, block_size, Nkv * D]")
        need(a.block_size % 16 == 0 and a.block_size <= 1024, "block_size is a multiple of 16, up to 1024")
        lengths = a.actual_seq_lengths_kv
        need(sum(-(-length // a.block_size) for length in lengths) <= len(a.key), "the batch outnumbers the blocks")
        caches = (cache.unflatten(2, (kv_heads, size)) for cache in (a.key, a.value))
        rows = running_totals(a.actual_seq_lengths, len(a.query), 4096)
        sequences = from_pages(a.query, rows, *caches, a.block_table, lengths)
    return attend(a.query, sequences, a.scale, sparse(mask, mode, a.pre_tokens, a.next_tokens)), torch.zeros(1)


@kernel("atb::_npu_paged_attention", host=["context_lens"])
def paged_attention(a):
    same_dtype(HALF, a.query, a.key_cache, a.value_cache, a.out)
    contiguous(a.key_cache, a.value_cache, a.out)
    need((a.query.shape[1], a.key_cache.shape[2]) == (a.num_heads, a.num_kv_heads), "head counts do not match")
    need(a.context_lens.dtype == torch.int32 and len(a.query), "context_lens is int32, and not empty")
    rows = [slice(row, row + 1) for row in range(len(a.query))]
    sequences = from_pages(a.query, rows, a.key_cache, a.value_cache, a.block_table, a.context_lens.tolist())
    a.out.copy_(attend(a.query, sequences, a.scale_value, sparse(None, 0, 0, 0)))


def store(a, slots):
    need(a.key.shape[1:] == a.key_cache.shape[2:] and slots.shape == a.key.shape[:1], "k and v are [T, Nkv, D]")
    contiguous(a.key_cache, a.value_cache)
    live = slots >= 0
    a.key_cache.flatten(0, 1)[slots[live]] = a.key[live]
    a.value_cache.flatten(0, 1)[slots[live]] = a.value[live]


@kernel("atb::_npu_reshape_and_cache")
def reshape_and_cache(a):
    same_dtype((*HALF, torch.int8), a.key, a.value, a.key_cache, a.value_cache)
    need(a.slot_indices.dtype == torch.int32, "slot_indices is int32")
    store(a, a.slot_indices)


@kernel("npu::npu_scatter_pa_kv_cache")
def scatter_pa_kv_cache(a):
    same_dtype((*FLOAT, torch.int8, torch.uint8), a.key, a.value, a.key_cache, a.value_cache)
    contiguous(a.key, a.value, a.slot_mapping)
    need(a.cache_mode in (None, "Norm"), "cache_mode PA_NZ needs a tiled cache")
    need((a.slot_mapping >= 0).all(), "slots run from 0")
    store(a, a.slot_mapping)


def register():
    config = Path(os.environ["ASCEND_OPP_PATH"], "built-in/op_impl/ai_core/tbe/kernel/config", FOLDERS[SOC])
    if not any(config.glob("**/binary_info_config.json")):
        # The wheel's own code stays, and its launch fails in runtime.c, as in the field.
        del KERNELS["npu::npu_swiglu"]
        # The wheel waits for the first task that it ever queues. With that one gone, errors arrive late.
        torch.npu._lazy_call(lambda: torch.npu.Event().record())
    for name, call in KERNELS.items():
        replace(name, call)
    for name in ("npu::npu_dtype_cast", "npu::_npu_dtype_cast"):
        replace(name, lambda t, dtype, *_: upload(alias(t).to(SCALAR_TYPES.get(dtype, dtype))))
