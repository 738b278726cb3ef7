"""The contract's kernels as vLLM-Ascend calls them. "Infer" is `npu_fused_infer_attention_score`."""

from functools import cached_property
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from backends.kernels import TorchKernels, visible_keys
from backends.preconditions import require
from backends.spec import Unsupported

HALF = (torch.float16, torch.bfloat16)
#: Values of `sparse_mode`. The last two count from the bottom right, and take the fixed triangle as their mask.
GIVEN_MASK, CAUSAL, BAND = 0, 3, 4
#: The most sequences in one packed call.
INFER_BATCH, FUSION_BATCH = 4096, 1024
#: `inner_precise` for a mask that may hide a whole row.
HIDDEN_ROWS = 2


class NpuKernels(TorchKernels):
    """The compute half of `NpuBackend`. Linear, casts and sampling are plain torch ops there, as in the base."""

    family: str  #: The name of the chip's `host.Family`; empty for a chip newer than that table.
    toolkit: tuple[int, ...]  #: The CANN release, or nothing where it cannot be read.

    @property
    def ops(self) -> Any:
        return import_module("torch_npu")

    @property
    def is_310p(self) -> bool:
        return self.family == "310P"

    @property
    def is_a2_or_later(self) -> bool:
        """Whether the chip has bfloat16 and the fused attention kernels."""
        return self.family not in ("910", "310P", "310B")

    @cached_property
    def triangle(self) -> Tensor:
        """The mask of every causal call, whatever its lengths. As in all masks here, True hides."""
        return torch.ones(2048, 2048, dtype=torch.bool).triu(1).to(self.device)

    def swiglu(self, x: Tensor) -> Tensor:
        if self.is_310p and x.shape[-1] % 32:
            return super().swiglu(x)
        require("npu_swiglu", x, not_empty=True)
        self.ran("npu_swiglu", fused=True)
        out: Tensor = self.ops.npu_swiglu(x.contiguous())
        return out

    def sparsity(self, causal: bool, window: int | None, before: str, after: str) -> dict[str, Any]:
        """Causal and window rules as keywords. The two kernels spell the edges of the band differently."""
        if not causal:
            return {}
        if window is None:
            return {"atten_mask": self.triangle, "sparse_mode": CAUSAL}
        return {"atten_mask": self.triangle, "sparse_mode": BAND, before: window - 1, after: 0}

    def infer_takes(self, q: Tensor, kv_heads: int, *, packed: bool) -> bool:
        heads, size = q.shape[1], q.shape[-1]
        if packed:
            has_size = size == 192 or (size == 128 and not () < self.toolkit < (8, 3))
        else:
            has_size = size % 16 == 0 and size <= 512
        return self.is_a2_or_later and q.dtype in HALF and has_size and heads <= min(256, 64 * kv_heads)

    def infer(
        self, q: Tensor, k: Tensor, v: Tensor, kv_heads: int, causal: bool, window: int | None, **options: Any
    ) -> Tensor:
        self.ran("npu_fused_infer_attention_score", fused=True)
        options |= self.sparsity(causal, window, "pre_tokens", "next_tokens")
        out: Tensor = self.ops.npu_fused_infer_attention_score(
            q.contiguous(),
            k.contiguous(),
            v.contiguous(),
            num_heads=q.shape[1],
            num_key_value_heads=kv_heads,
            **options,
        )[0]
        return out

    def fusion(
        self, q: Tensor, k: Tensor, v: Tensor, layout: str, causal: bool, window: int | None, **options: Any
    ) -> Tensor:
        require("npu_fusion_attention", q, k, not_empty=True)
        if q.shape[1] > 256:
            raise Unsupported("Ascend's attention takes at most 256 heads")
        self.ran("npu_fusion_attention", fused=True)
        options |= self.sparsity(causal, window, "pre_tockens", "next_tockens")
        out: Tensor = self.ops.npu_fusion_attention(q, k, v, q.shape[1], layout, **options)[0]
        return out

    def attend(  # type: ignore[override]
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool, window: int | None, mask: Tensor | None
    ) -> Tensor:
        if not self.is_a2_or_later:
            return super().attend(q, k, v, scale, causal, window, mask)
        queries, keys = q.shape[2], k.shape[2]
        if mask is not None:
            visible = visible_keys(queries, keys, causal, window, mask, q.device)
            assert visible is not None
            # A mask with heads must have the batch too.
            hidden = (~visible).expand(len(q) if visible.shape[1] > 1 else -1, -1, -1, -1).contiguous()
            given = {"atten_mask": hidden, "sparse_mode": GIVEN_MASK, "inner_precise": HIDDEN_ROWS}
            return self.fusion(q, k, v, "BNSD", False, None, scale=scale, **given)
        # For a lone query infer ignores `sparse_mode`. Such a query sees every key, unless there is a window.
        if self.infer_takes(q, k.shape[1], packed=False) and (queries != 1 or window is None):
            return self.infer(q, k, v, k.shape[1], causal and queries != 1, window, scale=scale, input_layout="BNSD")
        return self.fusion(q, k, v, "BNSD", causal, window, scale=scale)

    def attends_grouped(self) -> bool:
        return False

    def varlen_attention(  # type: ignore[override]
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
    ) -> Tensor:
        if not self.is_a2_or_later or v.shape[-1] != q.shape[-1]:
            return super().varlen_attention(
                q, k, v, cu_seqlens_q, cu_seqlens_k, scale=scale, causal=causal, window=window
            )
        infers = self.infer_takes(q, k.shape[1], packed=True)
        batch = INFER_BATCH if infers else FUSION_BATCH

        def call(rows: list[int], keys: list[int]) -> Tensor:
            query, key, value = q[rows[0] : rows[-1]], k[keys[0] : keys[-1]], v[keys[0] : keys[-1]]
            # Both kernels take running totals without the leading 0.
            ends, key_ends = ([total - totals[0] for total in totals[1:]] for totals in (rows, keys))
            if infers:
                lengths = {"actual_seq_lengths": ends, "actual_seq_lengths_kv": key_ends}
                return self.infer(
                    query, key, value, k.shape[1], causal, window, scale=scale, input_layout="TND", **lengths
                )
            lengths = {"actual_seq_qlen": ends, "actual_seq_kvlen": key_ends}
            return self.fusion(query, key, value, "TND", causal, window, scale=scale, **lengths)

        rows, keys = cu_seqlens_q.tolist(), cu_seqlens_k.tolist()
        parts = [slice(first, first + batch + 1) for first in range(0, max(1, len(rows) - 1), batch)]
        outs = [call(rows[part], keys[part]) for part in parts]
        return outs[0] if len(outs) == 1 else torch.cat(outs)

    def paged_attention(  # type: ignore[override]
        self,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        block_table: Tensor,
        seq_lens: Tensor,
        *,
        scale: float,
        window: int | None = None,
    ) -> Tensor:
        blocks, size, kv_heads = k_cache.shape[:3]
        lengths = seq_lens.tolist()
        # Infer wants no fewer blocks in the cache than the batch reads, shared ones counted each time.
        has_form = size % 16 == 0 and size <= 1024 and sum(-(-length // size) for length in lengths) <= blocks
        if has_form and len(q) <= INFER_BATCH and self.infer_takes(q, kv_heads, packed=True):
            return self.infer(
                q,
                k_cache.flatten(2),
                v_cache.flatten(2),
                kv_heads,
                True,
                window,
                scale=scale,
                input_layout="TND",
                block_table=block_table.contiguous(),
                block_size=size,
                actual_seq_lengths=list(range(1, len(q) + 1)),
                actual_seq_lengths_kv=lengths,  # Not totals, once there is a block table.
            )
        if not (self.is_a2_or_later and q.dtype in HALF and q.numel() and window is None):
            return super().paged_attention(q, k_cache, v_cache, block_table, seq_lens, scale=scale, window=window)
        self.ran("_npu_paged_attention", fused=True)
        out = q.new_empty(q.shape)
        self.ops._npu_paged_attention(
            query=q,
            key_cache=k_cache.contiguous(),
            value_cache=v_cache.contiguous(),
            num_kv_heads=kv_heads,
            num_heads=q.shape[1],
            scale_value=scale,
            block_table=block_table,
            context_lens=torch.tensor(lengths, dtype=torch.int32),
            out=out,
        )
        return out

    def write_kv_cache(self, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:  # type: ignore[override]
        scatter = getattr(torch.ops.npu, "npu_scatter_pa_kv_cache", None)
        # The newer kernel once wrote tiled caches only, and documents no slot for padding.
        scatters = scatter is not None and "cache_mode" in str(scatter.default._schema) and -1 not in slots.tolist()
        if not (self.is_a2_or_later and k.numel() and (scatters or k.dtype in (*HALF, torch.int8))):
            super().write_kv_cache(k, v, k_cache, v_cache, slots)
        elif not (k_cache.is_contiguous() and v_cache.is_contiguous()):
            raise Unsupported("Ascend's kernels write only to a contiguous KV cache")
        elif scatters:
            self.ran("npu_scatter_pa_kv_cache", fused=True)
            self.ops.npu_scatter_pa_kv_cache(
                k.contiguous(), v.contiguous(), k_cache, v_cache, slots.contiguous(), cache_mode="Norm"
            )
        else:
            self.ran("_npu_reshape_and_cache", fused=True)
            self.ops._npu_reshape_and_cache(
                key=k, value=v, key_cache=k_cache, value_cache=v_cache, slot_indices=slots.int()
            )

    def rms_norm(self, x: Tensor, weight: Tensor, *, eps: float) -> Tensor:
        if self.is_310p and x.shape[-1] * x.element_size() < 32:
            raise Unsupported("on the 310P npu_rms_norm needs rows of at least 32 bytes")
        self.ran("npu_rms_norm", fused=True)
        out: Tensor = self.ops.npu_rms_norm(torch.atleast_2d(x), weight, epsilon=eps)[0]
        return out.reshape(x.shape)

    def rope(self, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
        size, multiple = x.shape[-1], 64 // x.element_size()
        if not (self.is_a2_or_later and x.numel()) or size % multiple or 2 * cos.shape[1] % multiple:
            return super().rope(x, positions, cos, sin, interleaved=interleaved)
        self.ran("npu_mrope", fused=True)
        # The kernel turns a query and a key at once. One head serves as the key.
        out: Tensor = self.ops.npu_mrope(
            positions,
            x.flatten(1),
            x[:, 0],
            torch.cat([cos, sin], -1),
            size,
            mrope_section=[0, 0, 0],
            rotary_mode="interleaved" if interleaved else "half",
        )[0]
        return out.reshape(x.shape)

    def scaled_matmul(
        self, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, *, out_dtype: torch.dtype
    ) -> Tensor:
        if a.dtype != torch.int8 or out_dtype not in HALF:
            raise Unsupported("npu_quant_matmul is documented for int8 inputs and 16-bit results only")
        if not (a.numel() and b.numel()) or max(b.shape) > 65535:
            raise Unsupported("npu_quant_matmul takes no empty tensor, and K and N up to 65535")
        if self.is_a2_or_later:
            scale, per_token = scale_b, scale_a.flatten().expand(len(a)).contiguous()
        elif self.is_310p and scale_a.numel() == 1:
            scale, per_token = scale_a * scale_b, None
        else:
            raise Unsupported("npu_quant_matmul needs an A2 or later, or a 310P and one scale for all tokens")
        self.ran("npu_quant_matmul", fused=True)
        out: Tensor = self.ops.npu_quant_matmul(a, b, scale.flatten(), pertoken_scale=per_token, output_dtype=out_dtype)
        return out
