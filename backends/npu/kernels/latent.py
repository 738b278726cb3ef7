"""Latent attention."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from backends.npu.kernels.common import HALF, require_copyable, steps
from backends.npu.kernels.infer import ALL_BLOCKS, INFER_V2, LATENT, LONGEST_DECODE, ROTARY
from backends.npu.kernels.paged import NpuPaged

#: The engine sends no more queries of one sequence this way. It expands the keys of longer ones.
MOST_QUERIES = 16
MOST_LATENT_HEADS = 128


class NpuLatent(NpuPaged):
    def _infer_takes_latents(
        self, q: Tensor, cache: Tensor, block_table: Tensor, value_size: int, lengths: list[int], ends: list[int]
    ) -> bool:
        _, heads, size = q.shape
        has_heads = heads <= MOST_LATENT_HEADS and (size, value_size) == (LATENT + ROTARY, LATENT)
        has_queries = q.numel() > 0 and q.dtype in HALF and max(steps([0, *ends]), default=0) <= MOST_QUERIES
        block = cache.shape[1]
        has_blocks = block in ALL_BLOCKS if self.has_cann((8, 5)) else block == 128
        longest = block_table.shape[1] * block if self.static else max(lengths, default=0)
        has_batch = has_blocks and self.infer_takes_pages(cache, block_table, lengths) and longest <= LONGEST_DECODE
        has_kernel = self.has(INFER_V2) and self.can_refresh(INFER_V2)
        return has_heads and has_queries and has_batch and has_kernel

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
        lengths = self.read(seq_lens)
        ends = self.query_ends(q, cu_seqlens_q)
        if indices is not None or not self._infer_takes_latents(q, cache, block_table, value_size, lengths, ends):
            return super().latent_attention(
                q,
                cache,
                block_table,
                seq_lens,
                scale=scale,
                value_size=value_size,
                cu_seqlens_q=cu_seqlens_q,
                indices=indices,
            )
        require_copyable(INFER_V2, cache)
        # The engine keeps the two parts in caches of their own, and pads the heads to a power of two.
        latent, key_rope = (part.contiguous()[:, None] for part in cache.split([LATENT, ROTARY], -1))
        heads = q.shape[1]
        padded_heads = 1 << (heads - 1).bit_length()
        padded = F.pad(q, (0, 0, 0, padded_heads - heads))
        if cu_seqlens_q is None:
            padded = padded[:, :, None]
            options: dict[str, Any] = {"input_layout": "BNSD_NBSD"}
        else:
            options = self.sparsity(True, None, "pre_tokens", "next_tokens")
            options |= {"input_layout": "TND_NTD", "actual_seq_qlen": ends}
        query, query_rope = (part.contiguous() for part in padded.split([LATENT, ROTARY], -1))
        # Both layouts give the heads first.
        out = self.infer_pages(
            INFER_V2,
            seq_lens,
            query.transpose(0, 1).shape,
            query,
            latent,
            latent,
            query_rope=query_rope,
            key_rope=key_rope,
            num_query_heads=padded_heads,
            num_key_value_heads=1,
            softmax_scale=scale,
            block_table=block_table.contiguous(),
            block_size=cache.shape[1],
            actual_seq_kvlen=lengths,
            **options,
        )
        return out[:heads].reshape(heads, len(q), LATENT).transpose(0, 1).contiguous()
