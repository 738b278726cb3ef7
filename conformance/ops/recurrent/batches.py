"""A batch for any of the three methods: its sequences, their slots, and the pool around their states."""

import math
from typing import Any

import torch
from torch import Tensor

from conformance.ops.declaration import check_recipe
from conformance.oracle.draw import Draw
from conformance.oracle.tensors import Sparse

#: The slots of a pool that no sequence has.
SPARE = 2


def those(which: str, count: int) -> Tensor:
    """A mask over so many sequences."""
    number = torch.arange(count)
    patterns = {
        "none": number < 0,
        "all": number >= 0,
        "odd": number % 2 == 1,
        "even": number % 2 == 0,
        "thirds": number % 3 == 0,
        "end": number >= count - 2,
    }
    return patterns[which]


class Batch:
    """`lengths`, `times` over. The `fresh` sequences have no state, and those of `padding` have no slot.

    The pool's first and last slot are `live` or `free`, since stray reads and writes land there.
    """

    def __init__(
        self,
        draw: Draw,
        lengths: tuple[int, ...] = (3, 3, 3),
        times: int = 1,
        fresh: str = "odd",
        padding: str = "none",
        ends: str = "live",
        stale: str = "large",
        pool: str = "small",
    ) -> None:
        check_recipe(ends, "live", "free")
        check_recipe(stale, "large", "nan")
        check_recipe(pool, "small", "huge")
        self.draw = draw
        self.stale = stale
        self.is_huge = pool == "huge"
        self.lengths = torch.tensor(lengths * times)
        self.count = len(self.lengths)
        self.tokens = int(self.lengths.sum())
        self.starts = self.lengths.cumsum(0) - self.lengths
        self.has_state = ~those(fresh, self.count)
        self.is_live = ~those(padding, self.count)
        live = int(self.is_live.sum())
        self.size = live + SPARE
        self.slots = 1 + draw.permutation(live)  #: Those of the live sequences.
        if ends == "live":
            self.slots[self.slots == live] = self.size - 1
            self.slots[self.slots == 1] = 0

    def per_token(self, of_sequence: Tensor) -> Tensor:
        return of_sequence.repeat_interleave(self.lengths)

    def padded(self, **tensors: Tensor) -> dict[str, Tensor]:
        """These tensors of tokens, with NaN in the rows of padding."""
        rows = self.per_token(~self.is_live).nonzero()[:, 0]
        return {name: t.index_fill_(0, rows, math.nan) for name, t in tensors.items()}

    def arguments(self, states: Tensor) -> dict[str, Any]:
        """The last four arguments, given a state for each sequence. Any other slot holds far larger values."""
        content = self.draw.signed((self.size, *states.shape[1:]), states.dtype, 500, 1000)
        continues = self.has_state[self.is_live]
        content[self.slots[continues]] = states[self.is_live & self.has_state]
        if self.stale == "nan":
            content[self.slots[~continues]] = math.nan
        pool: Tensor | Sparse = content
        ids = torch.arange(self.size)
        if self.is_huge:
            # Half of the slots are spread over the first 2^31 elements, and the others lie beyond.
            edge, half = math.ceil(2**31 / content[0].numel()), self.size // 2
            ids = torch.where(ids < half, ids * (edge // half), edge + ids - half)
            pool = Sparse(int(ids[-1]) + 1, ids, content, None)
        slots = torch.full([self.count], -1).masked_scatter(self.is_live, ids[self.slots])
        totals = torch.cat([self.starts, torch.tensor([self.tokens])])
        return {"states": pool, "slots": slots.int(), "cu_seqlens": totals.int(), "has_state": self.has_state}
