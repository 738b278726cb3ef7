"""Drawing tokens."""

from typing import Any

import torch
from torch import Tensor

from backends.npu.kernels.common import NpuCommon

#: The largest k that `npu_top_k_top_p` takes before CANN 9.1.
LARGEST_K = 1024


class NpuSampling(NpuCommon):
    def _filter_takes(self, counts: Tensor | None, vocabulary: int) -> bool:
        if counts is None or self.has_cann((9, 1)):
            return True
        largest = vocabulary if self.static else int(counts.max())
        return largest <= LARGEST_K

    def sample(
        self, logits: Tensor, *, generator: Any, top_k: Tensor | None = None, top_p: Tensor | None = None
    ) -> Tensor:
        vocabulary = logits.shape[1]
        counts = None
        if top_k is not None and (self.static or top_k.any()):
            # The kernel has no value for "off", so such a row keeps the whole vocabulary.
            counts = top_k.masked_fill(top_k == 0, vocabulary).clamp(max=vocabulary)
        is_filtered = counts is not None or top_p is not None
        has_filter = self._filter_takes(counts, vocabulary) and self.is_a2_or_a3 and self.has("npu_top_k_top_p")
        # The 310P's engine draws its noise on the host.
        has_noise = self.is_a2_or_later and isinstance(generator, torch.Generator | None)
        if not (len(logits) and has_noise) or (is_filtered and not has_filter):
            return super().sample(logits, generator=generator, top_k=top_k, top_p=top_p)
        if is_filtered:
            logits = self.fused("npu_top_k_top_p", logits, p=top_p, k=counts)
        self.ran("softmax, exponential_, div, argmax", fused=False)
        probs = logits.softmax(1)
        noise = torch.empty_like(probs).exponential_(generator=generator)
        return probs.div_(noise).argmax(1)
