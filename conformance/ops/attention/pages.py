"""Where the keys of a batch lie in a paged cache, and what the rest of the cache holds."""

import torch
from torch import Tensor

from conformance.ops.attention.scores import places
from conformance.oracle.draw import Draw

#: Caches with more elements than this are sent as their used blocks alone.
SPARSE_FROM = 1 << 25
#: In the slots that no sequence uses: a key that would get weight, and a value that would then show.
STALE_KEY, STALE_VALUE = 1.0, 9984.0


def spread(draw: Draw, count: int, among: int) -> Tensor:
    """Distinct ids in no order, the last among them, since wraps and stray writes land at the ends."""
    ids = draw.permutation(among - 1)[:count]
    if count:
        ids[int(draw.integers([1], count))] = among - 1
    return ids


def blocks_needed(lengths: Tensor, block: int) -> Tensor:
    return (lengths + block - 1) // block


def near_blocks(draw: Draw, used: int, blocks: int, block_elements: int, spare_entry: bool) -> tuple[Tensor, Tensor]:
    """The blocks in use followed by two stale ones; and those that the host holds, which in a small cache are all."""
    ids = spread(draw, used + 2, blocks)
    if spare_entry and used and blocks - 1 not in ids[:used]:
        ids = ids.roll(2)  # The cache's last block must be live.
    is_sparse = blocks * block_elements > SPARSE_FROM
    return ids, ids.sort().values if is_sparse else torch.arange(blocks)


def block_table(live: Tensor, stale: Tensor, needed: Tensor, spare_entry: bool = True) -> Tensor:
    """Each row takes as many `live` blocks as it needs, and names the `stale` one in its other entries.

    With `spare_entry`, even the longest row has such an entry.
    """
    width = max([1, *needed.tolist()]) + int(spare_entry)
    is_used = torch.arange(width) < needed[:, None]
    return stale.expand(is_used.shape).masked_scatter(is_used, live)


def slots(table: Tensor, lengths: Tensor, block: int, held: Tensor) -> Tensor:
    """For sequences end to end, each key's slot among the `held` blocks, which ascend."""
    sequence, position = torch.repeat_interleave(lengths), places(lengths)
    return torch.searchsorted(held, table[sequence, position // block]) * block + position % block


def with_shared_prefix(table: Tensor, blocks: int) -> Tensor:
    """The table as a kernel gets it, with so many of the first sequence's blocks at the start of every row."""
    table = table.to(torch.int32, copy=True)
    table[1:, :blocks] = table[:1, :blocks]
    return table
