"""The three forms of attention on torch's flash, efficient and cuDNN kernels.

Unlike torch's front end, FlashAttention itself aligns its triangle bottom-right.
"""

from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from backends.cuda.kernels.layout import fresh, with_aligned_strides, would_fault
from backends.cuda.kernels.sdpa import (
    BOTTOM_RIGHT,
    EFFICIENT,
    FLASH,
    FLASH_ARGUMENTS,
    FLASH_PAGE,
    MOST_SEQUENCES,
    UNMASKED,
    FusedAttention,
    as_bias,
    choose,
    empty_as_negative,
    flash,
    in_parts,
    longest,
    most_queries,
)
from backends.kernels import NATIVE_GQA, heads_first, visible_keys
from backends.kernels.attention import ungrouped
from backends.kernels.batching import query_totals
from backends.spec import Unsupported


def suits_paged_flash(k_cache: Tensor, v_cache: Tensor, sequences: int) -> bool:
    if "block_table" not in FLASH_ARGUMENTS or k_cache.shape[1] % FLASH_PAGE or sequences > MOST_SEQUENCES:
        return False
    # A cache may be too large to copy, so the gather reads one that is not aligned.
    return not (would_fault(k_cache) or would_fault(v_cache))


class CudaAttention(FusedAttention):
    #: The attention kernels that may run. torch's unfused one is a last resort, and only where it is listed.
    #: From Hopper on torch would prefer cuDNN's, which vLLM switches off.
    attention_kernels: tuple[SDPBackend, ...] = (FLASH, EFFICIENT, SDPBackend.MATH)

    def aligned(self, t: Tensor) -> Tensor:
        """torch picks the flash and cuDNN kernels with no look at an address."""
        if not would_fault(t):
            return t
        self.ran("copy to an aligned address", fused=False)
        return fresh(t)

    def takes(self, kernel: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> bool:
        """Whether `kernel` may run and serves this card, dtype, head size and layout."""
        if kernel not in self.attention_kernels or not q.numel():
            return False
        try:
            # One head: the front end of older releases refuses groups that the kernel itself takes.
            return choose([kernel], q[:, :1], k[:, :1], v[:, :1]) == kernel
        except Unsupported:
            return False

    def flash_takes(self, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> bool:
        has_size = q.shape[-1] % 8 == 0 and v.shape[-1] == q.shape[-1]
        has_form = has_size and (window is None or "window_size_left" in FLASH_ARGUMENTS)
        return has_form and self.takes(FLASH, q, k, v)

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
        if not len(q):
            self.require_math("torch launches no fused kernel for an empty batch")
        if len(q) > MOST_SEQUENCES:
            return in_parts(
                self.attend, MOST_SEQUENCES, q, k, v, scale, causal, window, mask, softcap=softcap, sinks=sinks, lse=lse
            )
        q, k, v = map(self.aligned, (q, k, v))
        call = q, k, v, scale, causal, window, mask
        if softcap is None and sinks is None and not lse:
            return self.attend_plainly(*call)
        if softcap is not None:
            self.require_math("torch's fused attention kernels have no soft cap")
            return super().attend(*call, softcap=softcap, sinks=sinks, lse=lse, unequal_heads=unequal_heads)
        if mask is None and self.flash_takes(q, k, v, window):
            out, log_sums = self.dense_flash(q, k, v, scale, causal, window)
            log_sums = empty_as_negative(log_sums)
        elif self.takes(EFFICIENT, q, k, v):
            out, log_sums = self.efficient_with_log_sums(*call)
        else:
            self.require_math("no chosen kernel gives this call's log-sum-exp, which sinks need too")
            return super().attend(*call, sinks=sinks, lse=lse, unequal_heads=unequal_heads)
        return self.finished(out, log_sums, sinks, lse)

    def require_math(self, reason: str) -> None:
        """A backend that is held to one kernel must not pass on plain ops."""
        if SDPBackend.MATH not in self.attention_kernels:
            raise Unsupported(reason)

    def efficient(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, mask_type: int, bias: Tensor | None, lse: bool
    ) -> tuple[Tensor, Tensor]:
        self.ran("_efficient_attention_forward", fused=True)
        queries = q.shape[2]
        q, k, v = (with_aligned_strides(t).transpose(1, 2) for t in (q, *ungrouped(q, k, v)))
        out, padded_log_sums, *_ = torch.ops.aten._efficient_attention_forward(
            q, k, v, bias, None, None, None, None, 0.0, mask_type, lse, scale=scale
        )
        return out.transpose(1, 2), padded_log_sums[..., :queries]

    def efficient_with_log_sums(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool, window: int | None, mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        queries, keys = q.shape[2], k.shape[2]
        if causal and mask is None and window is None and queries <= keys:
            return self.efficient(q, k, v, scale, BOTTOM_RIGHT, bias=None, lse=True)
        visible = visible_keys(queries, keys, causal, window, mask, q.device)
        if visible is None:
            return self.efficient(q, k, v, scale, UNMASKED, bias=None, lse=True)
        out, log_sums = self.efficient(q, k, v, scale, UNMASKED, as_bias(visible, q), lse=True)
        # This kernel's log-sum-exp of no key is 0.
        return out, log_sums.masked_fill(~visible.any(3), -torch.inf)

    def attend_plainly(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool, window: int | None, mask: Tensor | None
    ) -> Tensor:
        queries, keys = q.shape[2], k.shape[2]
        if mask is None and window is None and (not causal or queries == keys):
            return self.front_end(q, k, v, scale=scale, is_causal=causal)
        if mask is None and self.flash_takes(q, k, v, window):
            return self.dense_flash(q, k, v, scale, causal, window)[0]
        # torch warns against this kernel's bottom-right form with more queries than keys.
        if mask is None and window is None and queries < keys and self.takes(EFFICIENT, q, k, v):
            return self.efficient(q, k, v, scale, BOTTOM_RIGHT, bias=None, lse=False)[0]
        # If the kernel would decline with no mask too, that is the reason to give.
        choose(self.attention_kernels, q[:, :1], k[:, :1], v[:, :1])
        visible = visible_keys(queries, keys, causal, window, mask, q.device)
        assert visible is not None
        return self.front_end(q, k, v, scale=scale, attn_mask=visible.contiguous())

    def front_end(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        """`scaled_dot_product_attention`, held to the kernel that goes on the record."""
        # In many releases a fused kernel raises for an empty batch, or gives None.
        kernels = self.attention_kernels if len(q) else [SDPBackend.MATH]
        kernel = SDPBackend.MATH
        if NATIVE_GQA and q.shape[1] != k.shape[1]:
            with suppress(Unsupported):
                kernel = choose(kernels, q, k, v, enable_gqa=True, **options)
        if kernel != SDPBackend.MATH:
            options["enable_gqa"] = True
        else:
            k, v = ungrouped(q, k, v)
            kernel = choose(kernels, q, k, v, **options)
        self.ran(f"scaled_dot_product_attention ({kernel.name.lower()})", fused=kernel != SDPBackend.MATH)
        if kernel != FLASH:
            q, k, v = map(with_aligned_strides, (q, k, v))
        with sdpa_kernel(kernel):
            return F.scaled_dot_product_attention(q, k, v, **options)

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
        needs_log_sums = lse or sinks is not None
        # Early releases pad the log-sum-exp by sequence.
        has_log_sums = torch.__version__ >= "2.10" or not needs_log_sums
        fits_grid = len(cu_seqlens_q) - 1 <= MOST_SEQUENCES
        has_form = not self.static and softcap is None and has_log_sums and fits_grid
        q, k, v = map(self.aligned, (q, k, v))
        if not (has_form and self.flash_takes(heads_first(q), heads_first(k), heads_first(v), window)):
            options: dict[str, Any] = {"causal": causal, "window": window, "softcap": softcap, "sinks": sinks}
            return super().varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, scale=scale, lse=lse, **options)
        self.ran("_flash_attention_forward (packed)", fused=True)
        totals = cu_seqlens_q.contiguous(), cu_seqlens_k.contiguous()
        lengths = most_queries(cu_seqlens_q, len(q)), longest(cu_seqlens_k)
        out, log_sums = flash(q, k, v, totals, lengths, scale, causal, window)
        if not needs_log_sums:
            return out
        return self.finished(out, empty_as_negative(log_sums.T), sinks, lse)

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
        cu_seqlens_q: Tensor | None = None,
        **others: Any,
    ) -> Tensor:
        # The paged form has no cap and no 8-bit cache, and the layout of its log-sum-exp varies with the batch.
        is_plain = all(option is None for option in others.values())
        has_form = is_plain and suits_paged_flash(k_cache, v_cache, len(seq_lens))
        if has_form and cu_seqlens_q is not None:
            # For a query with no key, the kernel writes a log-sum-exp as if the batch were padded: past the buffer.
            # A graph cannot tell whether a step has such a query.
            has_form = not self.static and bool((cu_seqlens_q.diff() <= seq_lens).all())
        q = self.aligned(q)
        k, v = (cache[:1].transpose(1, 2) for cache in (k_cache, v_cache))
        if not (has_form and self.flash_takes(heads_first(q), k, v, window)):
            return super().paged_attention(
                q,
                k_cache,
                v_cache,
                block_table,
                seq_lens,
                scale=scale,
                window=window,
                cu_seqlens_q=cu_seqlens_q,
                **others,
            )
        self.ran("_flash_attention_forward (paged)", fused=True)
        most = 1 if cu_seqlens_q is None else most_queries(cu_seqlens_q, len(q))
        key_totals = F.pad(seq_lens.cumsum(0, dtype=torch.int32), (1, 0))
        paging = {"seqused_k": seq_lens.contiguous(), "block_table": block_table.contiguous()}
        # An upper bound serves. A graph takes the most that the table has room for, as vLLM's does.
        most_keys = block_table.shape[1] * k_cache.shape[1] if self.static else longest(key_totals)
        totals = query_totals(q, cu_seqlens_q), key_totals
        out, _ = flash(q, k_cache, v_cache, totals, (most, most_keys), scale, causal=True, window=window, **paging)
        return out
