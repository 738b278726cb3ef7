"""Dense and packed attention, on FusedSDPA."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from backends.hpu.kernels.common import WIDE, BridgeKernels, bridge, indices, wants_float32_softmax
from backends.kernels import spans, visible_keys
from backends.preconditions import require
from backends.spec import Unsupported

#: Sequences share one padded call until padding would multiply their tokens by more than this.
PADDING = 4
NO_WINDOW = (-1, -1)


def require_attention(q: Tensor, softcap: float | None = None) -> None:
    require("Gaudi's attention", q, dtypes=WIDE)
    if softcap is not None:
        raise Unsupported("Gaudi's attention has no soft cap")


def takes_sinks() -> bool:
    return "sink" in inspect.signature(bridge("hpex.kernels").FusedSDPA.forward).parameters


class HpuAttention(BridgeKernels):
    def fused_sdpa(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float,
        sinks: Tensor | None,
        *,
        bias: Tensor | None = None,
        causal: bool = False,
        lengths: Tensor | None = None,
    ) -> Tensor:
        kernel = bridge("hpex.kernels").FusedSDPA
        softmax = "None"
        if q.dtype == torch.bfloat16:
            softmax = "fp32" if wants_float32_softmax() else "fast"
        # It takes no keywords. Every release has these eleven arguments: the constants are no dropout, the
        # recompute mode, and the side of the padding.
        arguments: list[object] = [q, k, v, bias, 0.0, causal, scale, softmax, True, lengths, "right"]
        if sinks is not None:
            if not takes_sinks():
                raise Unsupported("this release's FusedSDPA takes no sinks")
            # No dropout mask and no probabilities are returned. vLLM holds the sinks in the model's dtype.
            arguments += [False, False, NO_WINDOW, sinks.to(q.dtype)]
        self.ran(f"FusedSDPA (softmax_mode={softmax})", fused=True)
        out: Tensor = kernel.apply(*arguments)
        if sinks is not None and self.lazy:
            bridge("core").mark_step()  # vLLM ends the graph here.
        return out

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
        require_attention(q, softcap)
        queries, keys = q.shape[2], k.shape[2]
        head, value_head = q.shape[3], v.shape[3]
        if (q.numel() == 0 or keys == 0) and not lse:
            self.ran("zeros, since FusedSDPA takes no empty tensor", fused=False)
            return q.new_zeros(*q.shape[:3], value_head)
        if lse or value_head > head:
            return super().attend(
                q, k, v, scale, causal, window, mask, sinks=sinks, lse=lse, unequal_heads=unequal_heads
            )
        if unequal_heads:
            self.ran("pad the values to the keys' head size", fused=False)
            v = F.pad(v, (0, head - value_head))
        # The kernel's own triangle is top-left, and its window needs lengths in multiples of 1024.
        if mask is None and window is None and (not causal or queries == keys):
            out = self.fused_sdpa(q, k, v, scale, sinks, causal=causal)
        else:
            visible = visible_keys(queries, keys, causal, window, mask, q.device)
            assert visible is not None
            bias = q.new_zeros(len(q), *visible.shape[1:]).masked_fill_(~visible, -torch.inf)
            out = self.fused_sdpa(q, k, v, scale, sinks, bias=bias)
        return out[..., :value_head] if unequal_heads else out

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
        require_attention(q, softcap)
        if self.static:
            raise Unsupported("packed prefill reads its lengths on the host, so it stays out of graphs")
        sequences = spans(cu_seqlens_q)
        prompts = [range(rows.start, rows.stop) for rows in sequences if rows.stop > rows.start]
        padded_tokens = len(prompts) * max(map(len, prompts), default=0)
        is_prefill = causal and window is None and sequences == spans(cu_seqlens_k)
        is_even = 0 < padded_tokens <= PADDING * len(q)
        if lse or v.shape[-1] != q.shape[-1] or not (is_prefill and is_even):
            return super().varlen_attention(
                q, k, v, cu_seqlens_q, cu_seqlens_k, scale=scale, causal=causal, window=window, sinks=sinks, lse=lse
            )
        return self.padded_prefill(q, k, v, prompts, scale, sinks)

    def padded_prefill(
        self, q: Tensor, k: Tensor, v: Tensor, prompts: list[range], scale: float, sinks: Tensor | None
    ) -> Tensor:
        """Packed prompts as one causal batch. Each is padded to the longest by repeating its last row."""
        self.ran("index_select to pad on the right", fused=False)
        width = max(map(len, prompts))
        padded = indices([min(rows.start + at, rows[-1]) for rows in prompts for at in range(width)], q)
        q, k, v = (t.index_select(0, padded).unflatten(0, (-1, width)).transpose(1, 2) for t in (q, k, v))
        lengths = indices([len(rows) for rows in prompts], q)
        out = self.fused_sdpa(q, k, v, scale, sinks, causal=True, lengths=lengths)
        live = [number * width + at for number, rows in enumerate(prompts) for at in range(len(rows))]
        return out.transpose(1, 2).flatten(0, 1).index_select(0, indices(live, q))
