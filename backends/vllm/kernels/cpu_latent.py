"""Latent attention on a CPU. The engine has blocks of 16 for `CPU_MLA`, and of a multiple of 32 for `AMX_MLA`."""

import torch
from torch import Tensor

from backends.preconditions import require
from backends.spec import Unsupported
from backends.vllm.kernels.common import VllmKernels, has_op, require_latent

#: Both of `AMX_MLA`'s kernels take these.
NO_FEATURES = {"logit_cap": 0.0, "is_cross_attn": False, "sliding_window_size": 0, "encoder_lens": None, "sinks": None}


class CpuLatent(VllmKernels):
    imports = ("vllm.v1.attention.backends.mla.amx_mla",)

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
        from vllm import _custom_ops as ops

        if indices is not None:
            raise Unsupported("on a CPU vLLM has sparse attention only over DeepSeek V4's own cache format")
        require_latent(q, value_size)
        require("vLLM's latent attention on a CPU", cache, contiguous=True)
        # The engine joins the two parts of each query into a new tensor.
        q = q.clone(memory_format=torch.contiguous_format)
        out = q.new_zeros(*q.shape[:2], value_size)
        if cache.shape[1] == 16 and cu_seqlens_q is None:
            self.ran("_C.mla_decode_kvcache", fused=True)
            ops.mla_decode_kvcache_cpu(out, q, cache, scale, block_table.contiguous(), seq_lens.contiguous())
        elif cache.shape[1] % 32 == 0 and q.dtype == torch.bfloat16 and has_op("decode_attention_cpu"):
            self._attend_by_token(out, q, cache, block_table, seq_lens.long().contiguous(), cu_seqlens_q, scale)
        else:
            raise Unsupported(
                "on a CPU vLLM's latent attention decodes over blocks of 16, and otherwise needs bfloat16, "
                "blocks of a multiple of 32 and AVX512-BF16"
            )
        return out

    def _attend_by_token(
        self, out: Tensor, q: Tensor, cache: Tensor, table: Tensor, lengths: Tensor, totals: Tensor | None, scale: float
    ) -> None:
        """The engine takes these kernels only with AMX, but they run wherever the build has them."""
        from vllm import _custom_ops as ops
        from vllm.v1.attention.backends.mla import amx_mla

        slots = (table[:, :, None] * cache.shape[1] + torch.arange(cache.shape[1], dtype=table.dtype)).flatten(1)
        keys, sequences = cache.view(-1, 1, q.shape[2]), torch.arange(len(table))
        value_size = out.shape[2]
        values = keys[..., :value_size]
        if totals is None:
            self.ran("_C.decode_attention_cpu", fused=True)
            splits = amx_mla._compute_num_kv_splits(max(lengths.tolist(), default=0), torch.get_num_threads())
            ops.cpu_mla_decode(
                query=q,
                k_buffer=keys,
                v_buffer=values,
                output=out,
                key=None,
                value=None,
                loc=None,
                attn_logits=torch.zeros(*q.shape[:2], splits, value_size + 1),
                req_to_token=slots.contiguous(),
                req_pool_indices=sequences,
                seq_lens=lengths,
                sm_scale=scale,
                **NO_FEATURES,
            )
            return
        starts, counts = totals[:-1].long().contiguous(), totals.diff().long()
        if (counts > lengths).any():
            raise Unsupported("_C.extend_attention_cpu takes no rows of padding, which vLLM adds only on a GPU")
        self.ran("_C.extend_attention_cpu", fused=True)
        # It takes the new tokens' keys apart from the cache.
        owner = sequences.repeat_interleave(counts)
        positions = torch.arange(len(q)) + (lengths - counts - starts)[owner]
        new = keys[slots[owner, positions]]
        ops.cpu_mla_extend(
            q_extend=q,
            k_extend=new,
            v_extend=new[..., :value_size],
            o_extend=out,
            k_buffer=keys,
            v_buffer=values,
            req_to_token=slots.long().contiguous(),
            req_pool_indices=sequences,
            seq_lens=lengths,
            extend_seq_lens=counts,
            extend_start_loc=starts,
            max_len_extend=max(counts.tolist(), default=0),
            sm_scale=scale,
            **NO_FEATURES,
        )
