"""Attention, the cache write and latent attention on CUDA. Only a paged prefill on FlashAttention 2 reads lengths."""

import math
from typing import Any

import torch
from torch import Tensor

from backends.cuda.kernels.layout import require_aligned
from backends.kernels.batching import query_totals
from backends.preconditions import require
from backends.spec import Unsupported
from backends.vllm.kernels.common import NARROW, VllmKernels, cache_format, require_latent, stored

KERNEL = "vLLM's FlashAttention"


def require_flash_blocks(cache: Tensor) -> None:
    if cache.shape[1] % 16:
        raise Unsupported(f"{KERNEL} needs blocks of a multiple of 16 tokens")


def require_keys(q: Tensor, batch: dict[str, Any]) -> None:
    """For a query with no key, the paged kernel writes a log-sum-exp as if each sequence had the most queries."""
    is_uneven = "block_table" in batch and batch["max_seqlen_q"] * len(batch["seqused_k"]) > len(q)
    if is_uneven and (batch["cu_seqlens_q"].diff() > batch["seqused_k"]).any():
        raise Unsupported(f"{KERNEL} 2 writes out of bounds for a packed query that has no key in the cache")


def paged_batch(q: Tensor, cache: Tensor, table: Tensor, lengths: Tensor, totals: Tensor | None) -> dict[str, Any]:
    """The greatest lengths are upper limits that follow from the shapes, as in the engine's graphs."""
    return {
        "cu_seqlens_q": query_totals(q, totals),
        "max_seqlen_q": 1 if totals is None else len(q),
        "block_table": table.contiguous(),
        "seqused_k": lengths.contiguous(),
        "max_seqlen_k": table.shape[1] * cache.shape[1],
        "causal": True,
    }


class CudaAttention(VllmKernels):
    imports = ("vllm.v1.attention.backends.flash_attn", "vllm.v1.attention.backends.mla.triton_mla")

    def _flash(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float,
        window: int | None,
        softcap: float | None,
        sinks: Tensor | None,
        **batch: Any,
    ) -> Any:
        from vllm.v1.attention.backends import fa_utils

        require(KERNEL, q, dtypes=NARROW, multiple_of=8)
        has_sinks, head_size = sinks is not None, q.shape[2]
        version = fa_utils.get_flash_attn_version(
            head_size=head_size, has_sinks=has_sinks, requires_softcap=bool(softcap)
        )
        if version is None:
            raise Unsupported(f"{KERNEL} does not run on this card")
        largest = 512 if version == 4 else 256
        if head_size > largest:
            raise Unsupported(f"{KERNEL} {version} takes heads of up to {largest}")
        if has_sinks and (version == 2 or q.dtype != torch.bfloat16):
            raise Unsupported(f"{KERNEL} takes sinks only from version 3, in bfloat16")
        require_aligned(KERNEL, q, k, v)
        if version == 2:
            require_keys(q, batch)
        self.ran(f"flash_attn_varlen_func (FA{version})", fused=True)
        return fa_utils.flash_attn_varlen_func(
            q=q,
            k=k,
            v=v,
            out=q.new_empty(q.shape),
            softmax_scale=scale,
            window_size=None if window is None else [window - 1, 0],
            softcap=softcap or 0.0,
            s_aux=None if sinks is None else sinks.to(q.dtype).contiguous(),
            fa_version=version,
            **batch,
        )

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
        if v.shape[2] != q.shape[2]:
            # The prefill of latent attention has kernels of its own for each generation of cards.
            options: dict[str, Any] = {"causal": causal, "window": window, "softcap": softcap, "sinks": sinks}
            return super().varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, scale=scale, lse=lse, **options)
        if lse and sinks is not None:
            raise Unsupported("vLLM asks for no log-sum-exp together with sinks")
        batch = {"cu_seqlens_q": cu_seqlens_q.contiguous(), "cu_seqlens_k": cu_seqlens_k.contiguous()}
        longest = {"max_seqlen_q": len(q), "max_seqlen_k": len(k)}
        result = self._flash(
            q, k, v, scale, window, softcap, sinks, causal=causal, return_softmax_lse=lse, **batch, **longest
        )
        if not lse:
            return result
        out, log_sums = result
        # FlashAttention 2 marks a query that has no key with +inf.
        return out, log_sums.masked_fill(log_sums == math.inf, -math.inf).T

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
        if k_scale is not None or v_scale is not None:
            raise Unsupported(f"beside an 8-bit cache {KERNEL} takes 8-bit queries, which the specification does not")
        require_flash_blocks(k_cache)
        batch = paged_batch(q, k_cache, block_table, seq_lens, cu_seqlens_q)
        return self._flash(q, k_cache, v_cache, scale, window, softcap, sinks, **batch)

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
        from vllm import _custom_ops as ops

        format = cache_format(k_cache, k_scale)
        require_aligned("vLLM's cache write", k, v, k_cache, v_cache)
        self.ran("_C_cache_ops.reshape_and_cache_flash", fused=True)
        scales = (k.new_full((), scale or 1.0, dtype=torch.float32) for scale in (k_scale, v_scale))
        ops.reshape_and_cache_flash(k, v, stored(k_cache), stored(v_cache), slots.long().contiguous(), format, *scales)

    def latent_attention(
        self,
        q: Tensor,
        cache: Tensor,
        block_table: Tensor,
        seq_lens: Tensor,
        *,
        scale: float,
        value_size: int,
        cu_seqlens_q: Tensor | None = None,
        indices: Tensor | None = None,
    ) -> Tensor:
        from vllm.v1.attention.backends import fa_utils

        is_hopper = fa_utils.flash_attn_supports_mla()
        if indices is not None or (cu_seqlens_q is not None and not is_hopper):
            options: dict[str, Any] = {"value_size": value_size, "cu_seqlens_q": cu_seqlens_q, "indices": indices}
            return super().latent_attention(q, cache, block_table, seq_lens, scale=scale, **options)
        require_latent(q, value_size)
        require("vLLM's latent attention on CUDA", q, dtypes=NARROW)
        require_flash_blocks(cache)
        keys = cache.unsqueeze(2)
        if not is_hopper:
            return self._decode_latent(q, keys, value_size, block_table.contiguous(), seq_lens.contiguous(), scale)
        require_aligned(KERNEL, q, cache)
        self.ran("flash_attn_varlen_func (FA3, q_v)", fused=True)
        return fa_utils.flash_attn_varlen_func(
            q=q[..., value_size:],
            k=keys[..., value_size:],
            v=keys[..., :value_size],
            q_v=q[..., :value_size],
            softmax_scale=scale,
            fa_version=3,
            **paged_batch(q, cache, block_table, seq_lens, cu_seqlens_q),
        )

    def _decode_latent(
        self, q: Tensor, keys: Tensor, value_size: int, table: Tensor, lengths: Tensor, scale: float
    ) -> Tensor:
        from vllm.platforms import current_platform
        from vllm.v1.attention.backends.mla import triton_mla

        self.ran("decode_attention_fwd (Triton)", fused=True)
        block_size = keys.shape[1]
        splits = triton_mla._compute_num_kv_splits(table.shape[1] * block_size, current_platform.num_compute_units())
        out, lse = q.new_zeros(*q.shape[:2], value_size), q.new_zeros(q.shape[:2])
        parts = q.new_empty(*q.shape[:2], splits, value_size + 1, dtype=torch.float32)
        one = q.new_ones((), dtype=torch.float32)
        tensors = q.contiguous(), keys, keys[..., :value_size], out, lse, table, lengths, parts
        triton_mla.decode_attention_fwd(*tensors, splits, scale, block_size, k_scale=one, v_scale=one, is_mla=True)
        return out
