"""The contract's kernels on the fused forms that torch ships for CUDA."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from backends.kernels import NATIVE_GQA, TorchKernels, heads_first, visible_keys
from backends.spec import Unsupported

FLASH, EFFICIENT, CUDNN = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION
#: The flash kernel gained windows and block tables release by release.
FLASH_ARGUMENTS = {argument.name for argument in torch.ops.aten._flash_attention_forward.default._schema.arguments}
FLASH_PAGE = 256
BOTTOM_RIGHT = 2  #: The efficient kernel's `custom_mask_type`.
INT_MM_ROWS = 32  #: `_int_mm` refuses 16 rows or fewer.


def choose(kernels: Sequence[SDPBackend], q: Tensor, k: Tensor, v: Tensor, **options: Any) -> SDPBackend:
    """The one of `kernels` that torch picks for this call; `Unsupported`, in torch's words, if all decline."""
    with warnings.catch_warnings(record=True) as said, sdpa_kernel(list(kernels)):
        warnings.simplefilter("always")
        try:
            return SDPBackend(torch._fused_sdp_choice(q, k, v, **options))
        except RuntimeError as error:
            if "No available kernel" not in str(error):
                raise
    reasons = (str(warning.message).partition(" (Triggered internally")[0] for warning in said)
    # torch also accounts for the kernels that were switched off.
    reason = " ".join(text for text in reasons if "not used because" not in text and "runtime disabled" not in text)
    raise Unsupported(reason or "torch has no such attention kernel for this call")


def longest(totals: Tensor) -> int:
    return int(totals.diff().max())


def flash(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    totals: tuple[Tensor, Tensor] | tuple[None, None],
    lengths: tuple[int, int],
    scale: float,
    causal: bool,
    window: int | None,
    **paging: Tensor,
) -> Tensor:
    """FlashAttention itself, heads last but one. Unlike torch's front end it aligns its triangle bottom-right."""
    band = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
    out: Tensor = torch.ops.aten._flash_attention_forward(
        q, k, v, *totals, *lengths, 0.0, causal, False, scale=scale, **band, **paging
    )[0]
    return out


class CudaKernels(TorchKernels):
    """The compute half of `CudaBackend`."""

    #: The attention kernels that may run. torch's unfused one is a last resort, and only where it is listed.
    attention_kernels: tuple[SDPBackend, ...] = (FLASH, EFFICIENT, CUDNN, SDPBackend.MATH)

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

    def attend(  # type: ignore[override]
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool, window: int | None, mask: Tensor | None
    ) -> Tensor:
        queries, keys = q.shape[2], k.shape[2]
        if mask is None and window is None and (not causal or queries == keys):
            return self.front_end(q, k, v, scale=scale, is_causal=causal)
        if mask is None and self.flash_takes(q, k, v, window):
            self.ran("_flash_attention_forward", fused=True)
            q, k, v = (t.transpose(1, 2) for t in (q, k, v))
            return flash(q, k, v, (None, None), (queries, keys), scale, causal, window).transpose(1, 2)
        # torch warns against this kernel's bottom-right form with more queries than keys.
        if mask is None and window is None and queries < keys and self.takes(EFFICIENT, q, k, v):
            self.ran("_efficient_attention_forward", fused=True)
            q, k, v = (t.transpose(1, 2) for t in (q, *self.ungrouped(q, k, v)))
            out: Tensor = torch.ops.aten._efficient_attention_forward(
                q, k, v, None, None, None, None, None, 0.0, BOTTOM_RIGHT, False, scale=scale
            )[0]
            return out.transpose(1, 2)
        # If the kernel would decline with no mask too, that is the reason to give.
        choose(self.attention_kernels, q[:, :1], k[:, :1], v[:, :1])
        visible = visible_keys(queries, keys, causal, window, mask, q.device)
        assert visible is not None
        return self.front_end(q, k, v, scale=scale, attn_mask=visible.contiguous())

    @staticmethod
    def ungrouped(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        group = q.shape[1] // k.shape[1]
        return (k, v) if group == 1 else (k.repeat_interleave(group, 1), v.repeat_interleave(group, 1))

    def front_end(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        """`scaled_dot_product_attention`, held to the kernel that goes on the record."""
        kernel = SDPBackend.MATH
        if NATIVE_GQA and q.shape[1] != k.shape[1]:
            with suppress(Unsupported):
                kernel = choose(self.attention_kernels, q, k, v, enable_gqa=True, **options)
        if kernel != SDPBackend.MATH:
            options["enable_gqa"] = True
        else:
            k, v = self.ungrouped(q, k, v)
            kernel = choose(self.attention_kernels, q, k, v, **options)
        self.ran(f"scaled_dot_product_attention ({kernel.name.lower()})", fused=kernel != SDPBackend.MATH)
        with sdpa_kernel(kernel):
            return F.scaled_dot_product_attention(q, k, v, **options)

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
        if not self.flash_takes(heads_first(q), heads_first(k), heads_first(v), window):
            return super().varlen_attention(
                q, k, v, cu_seqlens_q, cu_seqlens_k, scale=scale, causal=causal, window=window
            )
        self.ran("_flash_attention_forward (packed)", fused=True)
        totals = cu_seqlens_q.contiguous(), cu_seqlens_k.contiguous()
        return flash(q, k, v, totals, (longest(cu_seqlens_q), longest(cu_seqlens_k)), scale, causal, window)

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
        has_form = "block_table" in FLASH_ARGUMENTS and k_cache.shape[1] % FLASH_PAGE == 0
        k, v = (cache[:1].transpose(1, 2) for cache in (k_cache, v_cache))
        if not (has_form and self.flash_takes(heads_first(q), k, v, window)):
            return super().paged_attention(q, k_cache, v_cache, block_table, seq_lens, scale=scale, window=window)
        self.ran("_flash_attention_forward (paged)", fused=True)
        rows = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device)
        keys = F.pad(seq_lens.cumsum(0, dtype=torch.int32), (1, 0))
        paging = {"seqused_k": seq_lens.contiguous(), "block_table": block_table.contiguous()}
        return flash(q, k_cache, v_cache, (rows, keys), (1, longest(keys)), scale, True, window, **paging)

    def rms_norm(self, x: Tensor, weight: Tensor, *, eps: float) -> Tensor:
        if torch.__version__ < "2.9":
            return super().rms_norm(x, weight, eps=eps)
        self.ran("rms_norm", fused=True)
        return F.rms_norm(x, x.shape[-1:], weight, eps)

    def scaled_matmul(
        self, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, *, out_dtype: torch.dtype
    ) -> Tensor:
        multiple = 8 if a.dtype == torch.int8 else 16
        if b.shape[0] % multiple or b.shape[1] % multiple:
            raise Unsupported(f"cuBLASLt multiplies {a.dtype} only where K and N are multiples of {multiple}")
        # cuBLASLt takes 8-bit weights column-major.
        a, b = a.contiguous(), b.t().contiguous().t()
        if a.dtype != torch.int8:
            return self.fp8_matmul(a, b, scale_a, scale_b, out_dtype)
        self.ran("_int_mm, mul", fused=False)
        product = torch._int_mm(F.pad(a, (0, 0, 0, max(0, INT_MM_ROWS - len(a)))), b)[: len(a)]
        return (product * scale_a * scale_b).to(out_dtype)

    def fp8_matmul(self, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, out_dtype: torch.dtype) -> Tensor:
        def product(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
            out = torch._scaled_mm(a, b, scale_a=left, scale_b=right, out_dtype=dtype, use_fast_accum=False)
            return out if isinstance(out, Tensor) else out[0]  # Before torch 2.5 it came with an amax.

        capability = torch.cuda.get_device_capability(a.device)
        if capability < (8, 9):
            raise Unsupported("fp8 matmul needs compute capability 8.9 or later")
        if a.dtype == b.dtype == torch.float8_e5m2:
            raise Unsupported("cuBLASLt does not multiply two float8_e5m2 matrices")
        if scale_a.numel() == scale_b.numel() == 1:
            self.ran("_scaled_mm", fused=True)
            return product(scale_a, scale_b, out_dtype)
        # The one row-wise form that every release since 2.5 has.
        row_wise = capability[0] == 9 and (b.dtype, out_dtype) == (torch.float8_e4m3fn, torch.bfloat16)
        if row_wise and torch.__version__ >= "2.5":
            self.ran("_scaled_mm (row-wise)", fused=True)
            rows, columns = scale_a.expand(len(a), 1), scale_b.expand(1, b.shape[1])
            return product(rows.contiguous(), columns.contiguous(), out_dtype)
        self.ran("_scaled_mm, mul", fused=False)
        one = scale_a.new_ones(1, 1)
        return (product(one, one, torch.float32) * scale_a * scale_b).to(out_dtype)
