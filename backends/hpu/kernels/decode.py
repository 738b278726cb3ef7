"""vLLM's decode on Gaudi: a softmax within each block of the batch, and a merge by token, all in the model's dtype.

Two of its mistakes are left out. It counts a sink once for each block, and lets one token's NaN reach all the others.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from backends.hpu.kernels.common import BridgeKernels, wants_float32_softmax

BY_BLOCK = "matmul and softmax by block, merged by one-hot matmuls"


class Blocks(NamedTuple):
    """A decode's metadata, with one entry for each block that a token reads."""

    ids: Tensor
    token: Tensor  #: -1 for an entry that is padding.
    hidden: Tensor  #: `[entries, block_size]`: the slots that the token does not see.
    is_last: Tensor  #: The block holds the token's own position.


def blocks_to_decode(tables: Tensor, ends: Tensor, size: int, window: int | None, *, padded: bool) -> Blocks:
    """Each token has a table of its own, and its keys end at `ends`. `padded` keeps an entry for every cell."""
    device = tables.device
    if not padded:
        ends = ends.cpu()  # Engines, too, work this out on the host.
    block_starts = size * torch.arange(tables.shape[1], dtype=torch.int32, device=ends.device)
    # For each cell: where the token's keys end and start, counted from the cell's first slot.
    stop = (ends.int()[:, None] - block_starts).flatten()
    start = stop - (window or tables.shape[1] * size)
    is_used = (stop > 0) & (start < size)
    cells = torch.arange(len(stop), dtype=torch.int32, device=ends.device)
    if not padded:
        cells, start, stop, is_used = (t[is_used].to(device) for t in (cells, start, stop, is_used))
    slot = torch.arange(size, dtype=torch.int32, device=device)
    # Padding sees all of block 0, so that its softmax has something to work on.
    hidden = ((slot < start[:, None]) | (slot >= stop[:, None])) & is_used[:, None]
    used = is_used.int()  # Compiled, `where` on integers can be wrong.
    token = (cells // tables.shape[1] + 1) * used - 1
    ids = tables.flatten().index_select(0, cells) * used
    return Blocks(ids, token, hidden, is_last=stop <= size)


def summed(one_hot: Tensor, t: Tensor) -> Tensor:
    """The sums of the rows of t that each row of `one_hot` marks.

    Zero times NaN is NaN, so values that are not finite stay out of the product. Only their own sums become NaN.
    """
    rows = t.flatten(1)
    is_finite = rows.abs() < torch.inf
    sums = one_hot @ rows.masked_fill(~is_finite, 0.0)
    is_spoilt = one_hot @ (~is_finite).to(t.dtype) > 0
    # Infinity times zero, since the compiler takes no NaN as an argument.
    sums = sums.masked_fill(is_spoilt, torch.inf) * (~is_spoilt).to(t.dtype)
    return sums.unflatten(1, t.shape[1:])


def has_fused_adjustment() -> bool:
    return hasattr(torch.ops.hpu, "block_softmax_adjustment")


class HpuDecode(BridgeKernels):
    def attend_by_block(
        self, q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, scale: float, sinks: Tensor | None
    ) -> Tensor:
        """k and v are `[entries, block_size, Hkv, D]`."""
        tokens = torch.arange(len(q), dtype=torch.int32, device=q.device)
        owners = (blocks.token[:, None] == tokens).to(q.dtype)
        queries = summed(owners, scale * q).unflatten(1, (k.shape[2], -1))
        keys = k.permute(0, 2, 3, 1)
        if wants_float32_softmax():
            self.ran("float32 scores", fused=False)
            queries, keys = queries.float(), keys.float()
        bias = queries.new_zeros(blocks.hidden.shape).masked_fill(blocks.hidden, -torch.inf)
        scores = queries @ keys + bias[:, None, None]
        peaks = scores.amax(-1, keepdim=True)
        if sinks is not None:
            sinks = sinks.to(q.dtype).to(peaks.dtype).reshape(peaks.shape[1:]).expand_as(peaks)
            sinks = sinks.masked_fill(~blocks.is_last[:, None, None, None], -torch.inf)
            peaks = torch.maximum(peaks, sinks)
        weights = (scores - peaks).exp().to(q.dtype)
        sums = weights.sum(-1, keepdim=True)
        if sinks is not None:
            sums = sums + (sinks - peaks).exp().to(q.dtype)
        parts = (weights @ v.transpose(1, 2)) * self.block_shares(peaks, sums, blocks.token, owners)
        return summed(owners.T, parts.flatten(1, 2))

    def block_shares(self, peaks: Tensor, sums: Tensor, token: Tensor, owners: Tensor) -> Tensor:
        """The factor that puts each block's weights in proportion to those of its token's other blocks."""
        tokens = owners.shape[1]
        has_kernel = self.chip == "GAUDI3" and self.release >= (1, 22) and has_fused_adjustment()
        if has_kernel and not wants_float32_softmax():
            self.ran("block_softmax_adjustment", fused=True)
            peaks, sums = peaks.unsqueeze(-1), sums.unsqueeze(-1)
            shares: Tensor = torch.ops.hpu.block_softmax_adjustment(peaks, sums, token, tokens, list(peaks.shape))
            return shares.squeeze(-1)
        factors = (peaks - self.highest_of_token(peaks, token, tokens)).exp().to(sums.dtype)
        sums = sums * factors
        totals = summed(owners, summed(owners.T, sums))
        return factors / torch.maximum(totals, sums)

    def highest_of_token(self, peaks: Tensor, token: Tensor, count: int) -> Tensor:
        # Padding gets a row of its own, the first.
        rows = token + 1
        highest = peaks.new_full((count + 1, *peaks.shape[1:]), -torch.inf)
        if self.chip == "GAUDI":  # It has no `index_reduce_`.
            self.ran("scatter_reduce_", fused=False)
            highest.scatter_reduce_(0, rows.long()[:, None, None, None].expand_as(peaks), peaks, "amax")
        else:
            self.ran("index_reduce_", fused=False)
            highest.index_reduce_(0, rows, peaks, "amax")
        return highest.index_select(0, rows)
