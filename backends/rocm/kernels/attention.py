"""Attention on AOTriton, which is behind both torch's flash and its efficient op on ROCm. It has no paged form."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from backends.cuda.kernels.layout import fresh
from backends.cuda.kernels.sdpa import (
    BOTTOM_RIGHT,
    EFFICIENT,
    FLASH,
    MOST_SEQUENCES,
    UNMASKED,
    FusedAttention,
    as_bias,
    choose,
    flash,
    in_parts,
    longest,
)
from backends.kernels import heads_first, visible_keys
from backends.kernels.attention import ungrouped

MATH = SDPBackend.MATH
ALIGNMENT = 8  #: In elements. The kernel is compiled for such starts and strides, and nothing checks them.


def prefers_ck() -> bool:
    """Whether TORCH_ROCM_FA_PREFER_CK has put Composable Kernel in AOTriton's place."""
    preferred = getattr(torch.backends.cuda, "preferred_rocm_fa_library", None)
    return preferred is not None and preferred().name == "Ck"


def has_direct_calls() -> bool:
    """Earlier releases ignore a window, or give the log-sum-exp in base 2. CK has conventions of its own."""
    return torch.__version__ >= "2.9" and not prefers_ck()


def aligned(t: Tensor) -> Tensor:
    starts = t.storage_offset(), *t.stride()[:-1]
    if t.stride(-1) == 1 and all(start % ALIGNMENT == 0 for start in starts):
        return t
    return fresh(t)


def pick(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> SDPBackend:
    """The kernel that torch picks, given as many KV heads as query heads. It knows which cards AOTriton serves."""
    if not q.numel():
        return MATH  # Not every release declines an empty batch before it launches.
    return choose([FLASH, EFFICIENT, MATH], q[:, :1], k[:, :1], v[:, :1], **options)


def flash_takes(q: Tensor, k: Tensor, v: Tensor) -> bool:
    return has_direct_calls() and q.shape[-1] % ALIGNMENT == 0 and pick(q, k, v) == FLASH


def efficient_takes(q: Tensor, k: Tensor, v: Tensor) -> bool:
    # Flash takes no mask, so with one the choice is between the other two.
    return has_direct_calls() and pick(q, k, v, attn_mask=q.new_ones(1, 1, 1, 1, dtype=torch.bool)) == EFFICIENT


def suits_packed_flash(cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, causal: bool) -> bool:
    queries, keys = cu_seqlens_q.diff(), cu_seqlens_k.diff()
    # For a query with no key, the kernel writes into the log-sum-exp of the next sequence.
    suits = queries == keys if causal else keys > 0
    return len(queries) <= MOST_SEQUENCES and bool((suits | (queries == 0)).all())


class RocmAttention(FusedAttention):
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
        options: dict[str, Any] = {"softcap": softcap, "sinks": sinks, "lse": lse, "unequal_heads": unequal_heads}
        if softcap is not None:
            return super().attend(q, k, v, scale, causal, window, mask, **options)
        if len(q) > MOST_SEQUENCES:
            return in_parts(self.attend, MOST_SEQUENCES, q, k, v, scale, causal, window, mask, **options)
        q, k, v = aligned(q), aligned(k), aligned(v)
        needs_log_sums = lse or sinks is not None
        # The flash op aligns a window top-left, and in some releases its triangle, so a causal call must be square.
        has_flash_form = mask is None and (not causal or q.shape[2] == k.shape[2])
        if has_flash_form and window is None and not needs_log_sums:
            return self.front_end(q, k, v, scale, is_causal=causal)
        if has_flash_form and flash_takes(q, k, v):
            out, log_sums = self.dense_flash(q, k, v, scale, causal, window)
        elif efficient_takes(q, k, v):
            out, log_sums = self.efficient(q, k, v, scale, causal, window, mask)
        elif needs_log_sums:
            return super().attend(q, k, v, scale, causal, window, mask, **options)
        else:
            visible = visible_keys(q.shape[2], k.shape[2], causal, window, mask, q.device)
            assert visible is not None
            return self.front_end(q, k, v, scale, attn_mask=visible.contiguous())
        return self.finished(out, log_sums, sinks, lse)

    def front_end(self, q: Tensor, k: Tensor, v: Tensor, scale: float, **options: Any) -> Tensor:
        """`scaled_dot_product_attention`, held to the kernel that goes on the record."""
        mask = options.get("attn_mask")
        kernel = pick(q, k, v) if mask is None else pick(q, k, v, attn_mask=mask[:, :1])
        # Only the flash op takes grouped heads, and not in early releases.
        if kernel == FLASH and has_direct_calls():
            options["enable_gqa"] = True
        else:
            k, v = ungrouped(q, k, v)
        self.ran(f"scaled_dot_product_attention ({kernel.name.lower()})", fused=kernel != MATH)
        with sdpa_kernel(kernel):
            return F.scaled_dot_product_attention(q, k, v, scale=scale, **options)

    def efficient(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool, window: int | None, mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        self.ran("_efficient_attention_forward", fused=True)
        queries, keys = q.shape[2], k.shape[2]
        # Under its own triangle, a block of queries with no key writes past the end of a padded head.
        is_triangle = causal and window is None and mask is None and queries <= keys
        visible = None if is_triangle else visible_keys(queries, keys, causal, window, mask, q.device)
        bias = None if visible is None else as_bias(visible, q)
        q, k, v = (t.transpose(1, 2) for t in (q, *ungrouped(q, k, v)))
        out, log_sums, *_ = torch.ops.aten._efficient_attention_forward(
            q, k, v, bias, None, None, None, None, 0.0, BOTTOM_RIGHT if is_triangle else UNMASKED, True, scale=scale
        )
        if visible is not None:
            # Its log-sum-exp of no key is finite.
            log_sums = log_sums.masked_fill(~visible.any(3), -torch.inf)
        return out.transpose(1, 2), log_sums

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
        # Earlier releases pad the log-sum-exp by sequence.
        has_log_sums = torch.__version__ >= "2.13" or not (lse or sinks is not None)
        has_form = not self.static and softcap is None and has_log_sums
        q, k, v = aligned(q), aligned(k), aligned(v)
        is_taken = has_form and flash_takes(heads_first(q), heads_first(k), heads_first(v))
        if not (is_taken and suits_packed_flash(cu_seqlens_q, cu_seqlens_k, causal)):
            options: dict[str, Any] = {"causal": causal, "window": window, "softcap": softcap, "sinks": sinks}
            return super().varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, scale=scale, lse=lse, **options)
        self.ran("_flash_attention_forward (packed)", fused=True)
        totals = cu_seqlens_q.contiguous(), cu_seqlens_k.contiguous()
        lengths = longest(cu_seqlens_q), longest(cu_seqlens_k)
        out, log_sums = flash(q, k, v, totals, lengths, scale, causal, window)
        return self.finished(out, log_sums.mT, sinks, lse)
