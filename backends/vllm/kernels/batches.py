"""A batch of the `recurrent` area, as vLLM's kernels for a decode step and for prefill take it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from backends.kernels.batching import along_rows
from backends.kernels.common import live_rows


@dataclass(frozen=True)
class Batch:
    states: Tensor
    slots: Tensor
    totals: Tensor
    has_state: Tensor
    is_decode: bool

    def initial_states(self) -> Tensor:
        """Each sequence's, in a new tensor. Padding gets the content of the pool's last slot."""
        found = self.states[self.slots]
        return found.masked_fill(along_rows(~self.has_state & (self.slots >= 0), found), 0).contiguous()

    def store(self, final: Tensor) -> None:
        """Write each sequence's state to its slot. Padding repeats a live write, so that the host reads nothing."""
        source = live_rows(self.slots >= 0)
        self.states[self.slots[source]] = final[source]

    def clear_fresh_slots(self) -> None:
        """A decode kernel always reads its slot."""
        self.store(self.initial_states())


def over_batch(
    kernel: Callable[..., Tensor],
    tokens: list[Tensor],
    states: Tensor,
    slots: Tensor,
    cu_seqlens: Tensor,
    has_state: Tensor,
) -> Tensor:
    """`kernel(batch, *tokens)`, whose result is like the first of `tokens`.

    The engine pads only the decode steps of a GPU. Elsewhere its kernels see no padding and no empty sequence.
    """
    slots, cu_seqlens, has_state = slots.contiguous(), cu_seqlens.contiguous(), has_state.contiguous()
    like, lengths = tokens[0], cu_seqlens.diff()
    if not like.is_cpu and 0 < len(like) == len(slots):
        is_captured = torch.cuda.is_current_stream_capturing()
        if is_captured or bool((lengths == 1).all()):
            return kernel(Batch(states, slots, cu_seqlens, has_state, is_decode=True), *tokens)
    is_live = (slots >= 0) & (lengths > 0)
    rows = is_live.repeat_interleave(lengths).nonzero()[:, 0]
    totals = torch.cat([cu_seqlens[:1], lengths[is_live].cumsum(0, dtype=torch.int32)])
    batch = Batch(states, slots[is_live], totals, has_state[is_live], is_decode=len(rows) == len(totals) - 1)
    out = like.new_zeros(like.shape)
    if not len(rows):
        return out
    if len(rows) == len(like):
        return kernel(batch, *tokens)
    return out.index_copy_(0, rows, kernel(batch, *(t[rows] for t in tokens)))
