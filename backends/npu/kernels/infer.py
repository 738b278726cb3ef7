"""What "infer", `npu_fused_infer_attention_score`, takes on each chip and release, and how it is called."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from backends.npu.kernels.common import HALF, NpuCommon

INFER, INFER_V2 = "npu_fused_infer_attention_score", "npu_fused_infer_attention_score_v2"
#: The keywords that the second version renames.
V2_NAMES = {
    "num_heads": "num_query_heads",
    "scale": "softmax_scale",
    "actual_seq_lengths": "actual_seq_qlen",
    "actual_seq_lengths_kv": "actual_seq_kvlen",
}
#: Values of `sparse_mode`. The last two count from the bottom right, and take the fixed triangle as their mask.
GIVEN_MASK, CAUSAL, BAND = 0, 3, 4
TRIANGLE = 2048
#: The most query heads of any attention kernel, and the most that infer takes for each KV head.
MOST_HEADS, LARGEST_GROUP = 256, 64
#: The most sequences in one call, and in a packed one before CANN 9.0.
MOST_SEQUENCES, MOST_PACKED_ONCE = 65536, 4096
#: The most keys that infer documents for a lone query.
LONGEST_DECODE = 262144
#: Latent attention's sizes: the latent, a head expanded from it, and the rotary part beside either.
LATENT, EXPANDED, ROTARY = 512, 128, 64
#: Head sizes that take any of `ALL_BLOCKS`. Other sizes go to kernels with fewer.
USUAL_HEADS = (64, 128)
ALL_BLOCKS, SMALL_BLOCKS = range(16, 1025, 16), range(16, 513, 16)


class NpuInfer(NpuCommon):
    @cached_property
    def triangle(self) -> Tensor:
        """The mask of every causal call, whatever its lengths. As in all masks here, True hides."""
        return torch.ones(TRIANGLE, TRIANGLE, dtype=torch.bool).triu(1).to(self.device)

    def sparsity(self, causal: bool, window: int | None, before: str, after: str) -> dict[str, Any]:
        """Causal and window rules as keywords. The two kernels spell the edges of the band differently."""
        if not causal:
            return {}
        if window is None:
            return {"atten_mask": self.triangle, "sparse_mode": CAUSAL}
        # The band counts the keys before the query's own. The engine passes the whole window, and so shows one more.
        return {"atten_mask": self.triangle, "sparse_mode": BAND, before: window - 1, after: 0}

    @property
    def infer_batch(self) -> int:
        return MOST_SEQUENCES if self.has_cann((9, 0)) else MOST_PACKED_ONCE

    @property
    def infer_takes_padding(self) -> bool:
        """Whether a packed sequence may have queries and no key, as the engine's padding has on CANN 9.1."""
        return self.has_cann((9, 1))

    def infer_takes(self, q: Tensor, kv_heads: int) -> bool:
        """What every form of the call needs."""
        heads, size = q.shape[1], q.shape[-1]
        has_size = size % 16 == 0 and size <= 512
        has_heads = heads <= min(MOST_HEADS, LARGEST_GROUP * kv_heads)
        return self.is_a2_or_later and q.dtype in HALF and has_size and has_heads

    def infer_takes_packed(
        self, q: Tensor, kv_heads: int, window: int | None, sinks: Tensor | None, block: int | None = None
    ) -> bool:
        """For the layout TND, with equal head sizes. `block` is the size of the pages, if there are any."""
        if not (q.numel() and self.infer_takes(q, kv_heads) and self.infer_takes_sinks(q, q.shape[2], sinks)):
            return False
        size = q.shape[2]
        if not self.has_cann((8, 5)):
            return q.dtype == torch.bfloat16 and size == 128 and block in (None, 128) and self.has_cann((8, 3))
        has_small_blocks = block is None or block in SMALL_BLOCKS
        if size in USUAL_HEADS:
            # With large blocks, an A2's kernel takes only bfloat16 sinks.
            return has_small_blocks or (block in ALL_BLOCKS and (sinks is None or q.dtype == torch.bfloat16))
        if not self.is_a2_or_a3:
            return block is None or block in range(128, 513, 128)
        is_grouped = q.shape[1] > kv_heads
        has_form = self.has_cann((9, 0)) or (is_grouped and window is None)
        return size <= 256 and has_small_blocks and has_form

    def infer_takes_expanded(self, q: Tensor, v: Tensor, sinks: Tensor | None) -> bool:
        """The only unequal head sizes: those of latent attention's packed prefill."""
        has_sizes = q.numel() > 0 and (q.shape[2], v.shape[2]) == (EXPANDED + ROTARY, EXPANDED)
        has_dtype = self.has_cann((8, 3) if q.dtype == torch.bfloat16 else (8, 5))
        if not (has_sizes and has_dtype):
            return False
        return self.infer_takes(q, v.shape[1]) and self.infer_takes_sinks(q, EXPANDED, sinks)

    def infer_takes_sinks(self, q: Tensor, value_size: int, sinks: Tensor | None) -> bool:
        if sinks is None:
            return True
        has_dtype = q.dtype == torch.bfloat16 or (q.shape[2] == value_size and self.has_cann((9, 0)))
        if not (has_dtype and value_size in USUAL_HEADS and self.has(INFER_V2)):
            return False
        # The kernel's sinks have the query's dtype. It must not be blamed for the rounding of others.
        return bool(self.read((sinks.to(q.dtype).float() == sinks).all()))

    def infer_form(
        self, q: Tensor, kv_heads: int, causal: bool, window: int | None, sinks: Tensor | None, **options: Any
    ) -> tuple[str, dict[str, Any]]:
        """The version of infer that serves a call, and its keywords."""
        options |= self.sparsity(causal, window, "pre_tokens", "next_tokens")
        options |= {"num_heads": q.shape[1], "num_key_value_heads": kv_heads}
        if sinks is None:
            return INFER, options
        options = {V2_NAMES.get(name, name): value for name, value in options.items()}
        return INFER_V2, options | {"learnable_sink": sinks.to(q.dtype).contiguous()}

    def infer(
        self, q: Tensor, k: Tensor, v: Tensor, causal: bool, window: int | None, sinks: Tensor | None, **options: Any
    ) -> list[Tensor]:
        """Gives the result, and the log-sum-exp if the options ask for it."""
        kernel, options = self.infer_form(q, k.shape[1], causal, window, sinks, **options)
        return list(self.fused(kernel, q.contiguous(), k.contiguous(), v.contiguous(), **options))
