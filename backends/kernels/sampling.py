"""Choosing tokens from logits."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from backends.kernels.common import Kernels, gathered
from backends.spec import Unsupported

#: `sample` sums the probabilities in runs of so many tokens.
RUN = 128


def largest_within(scores: Tensor, k: int, lengths: Tensor) -> Tensor:
    """The positions of the k largest among each row's first `lengths`, and then -1."""
    position = torch.arange(scores.shape[1], device=scores.device)
    scores = scores.masked_fill(position >= lengths[:, None], -math.inf)
    values, chosen = scores.topk(k)
    # A -inf within the length ties with the masked rest. Taking such positions from the left puts it first.
    is_lowest = values == -math.inf
    leftmost = torch.where(scores == -math.inf, position, len(position)).topk(k, largest=False).indices
    turn = (is_lowest.long().cumsum(1) - 1).clamp(min=0)
    chosen = torch.where(is_lowest, gathered(leftmost, turn), chosen)
    return chosen.masked_fill(chosen >= lengths[:, None], -1)


def invert_cdf(probs: Tensor, generator: Any, static: bool) -> Tensor:
    """One position `[B,1]` for each row, whose sum need not be 1."""
    totals = probs.cumsum(1)
    share = torch.empty((len(probs), 1), dtype=torch.float32, device=probs.device).uniform_(generator=generator)
    picks = (totals <= share * totals[:, -1:]).sum(1, keepdim=True).clamp(max=probs.shape[1] - 1)
    # Sums that are rounded in parallel can step where the probability is zero.
    is_dead = gathered(probs, picks) == 0
    if static or is_dead.any().cpu():
        picks = torch.where(is_dead, probs.argmax(1, keepdim=True), picks)
    return picks


def draw_from(probs: Tensor, generator: Any, static: bool = False) -> Tensor:
    """First a run of tokens, then one of them. A running sum over a whole vocabulary is slow, and loses its tail."""
    vocabulary = probs.shape[1]
    if vocabulary <= RUN:
        return invert_cdf(probs, generator, static)
    if ragged := -vocabulary % RUN:
        probs = F.pad(probs, (0, ragged))
    runs = probs.unflatten(1, (-1, RUN))
    run = invert_cdf(runs.sum(2), generator, static)
    within = gathered(runs, run[:, :, None].expand(-1, 1, RUN))[:, 0]
    # A row of NaN may end up in the padding.
    return (run * RUN + invert_cdf(within, generator, static)).clamp(max=vocabulary - 1)


def filtered(logits: Tensor, top_k: Tensor | None, top_p: Tensor | None, static: bool = False) -> tuple[Tensor, Tensor]:
    """The probabilities of what stays, from the best down, and their tokens."""
    vocabulary = logits.shape[1]
    if top_k is None:
        ranked, tokens = logits.sort(descending=True)
    else:
        count = top_k.masked_fill(top_k == 0, vocabulary).clamp(max=vocabulary)
        ranked, tokens = logits.topk(vocabulary if static else max(count.tolist(), default=1))
        rank = torch.arange(ranked.shape[1], device=logits.device)
        ranked = ranked.masked_fill(rank >= count[:, None], -math.inf)
    probs = ranked.softmax(1)
    if top_p is not None:
        above = probs.cumsum(1)[:, :-1]
        is_cut = (above >= top_p[:, None]) & (top_p[:, None] < 1)
        probs = torch.cat([probs[:, :1], probs[:, 1:].masked_fill(is_cut, 0.0)], 1)
    return probs, tokens


class SamplingKernels(Kernels):
    def argmax(self, logits: Tensor) -> Tensor:
        self.ran("argmax", fused=True)
        return logits.argmax(1)

    def top_k(self, scores: Tensor, k: int, *, lengths: Tensor | None = None) -> Tensor:
        self.ran("topk", fused=lengths is None)
        count = min(k, scores.shape[1])
        chosen = scores.topk(count).indices if lengths is None else largest_within(scores, count, lengths)
        return F.pad(chosen.int(), (0, k - count), value=-1)

    def sample(
        self, logits: Tensor, *, generator: Any, top_k: Tensor | None = None, top_p: Tensor | None = None
    ) -> Tensor:
        if generator is not None and not isinstance(generator, torch.Generator):
            raise Unsupported("plain torch ops cannot draw from this adapter's generator: override `sample`")
        self.ran("softmax, cumsum and a search", fused=False)
        if top_k is None and top_p is None:
            return draw_from(logits.softmax(1), generator, self.static)[:, 0]
        probs, tokens = filtered(logits, top_k, top_p, self.static)
        return gathered(tokens, draw_from(probs, generator, self.static))[:, 0]
