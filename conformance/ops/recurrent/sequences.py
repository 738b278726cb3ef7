"""What the three references share: which tokens and which slot a sequence has, and what else must stay as it was."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from conformance.oracle.rounding import Expected, Part, chunks
from conformance.oracle.tensors import Sparse

#: Takes the rows `[S,L]` of sequences of one length, and their float64 states. Gives their outputs and last states.
Layer = Callable[[Tensor, Tensor], tuple[Part, Part]]
EVERYWHERE = torch.tensor(True)


def exactly(want: Tensor) -> Part:
    zero = torch.zeros((), dtype=torch.float64)
    return Part((), want, zero, lambda: zero)


def anything(where: Tensor, like: Tensor) -> Part:
    blank = torch.zeros(len(where), *like.shape[1:], dtype=torch.float64)
    return replace(exactly(blank), where=(where,), unjudged=EVERYWHERE)


@dataclass(frozen=True)
class Sequences:
    states: Tensor | Sparse
    slots: Tensor
    totals: Tensor
    has_state: Tensor

    def of_one_length(self, state_size: int, token_size: int) -> Iterator[tuple[Tensor, int]]:
        """The numbers of the sequences that have a slot and tokens, a few at a time, with the length they share."""
        by_length = defaultdict(list)
        for number, (length, slot) in enumerate(zip(self.totals.diff().tolist(), self.slots.tolist(), strict=True)):
            if length and slot >= 0:
                by_length[length].append(number)
        for length, numbers in by_length.items():
            for some in chunks(len(numbers), max(state_size, length * token_size)):
                yield torch.tensor(numbers[some]), length

    def expected(self, layer: Layer, like: Tensor) -> tuple[Expected, Expected]:
        """The output, which is `like` a tensor of tokens, and the pool of states."""
        slots, totals = self.slots.long(), self.totals.long()
        is_live, lengths = slots >= 0, totals.diff()
        if isinstance(self.states, Sparse):
            pool, blocks = self.states.content, self.states.ids
            slots = torch.searchsorted(blocks, slots)
        else:
            pool, blocks = self.states, None

        outs, states = [], []
        for members, length in self.of_one_length(math.prod(pool.shape[1:]), math.prod(like.shape[1:])):
            rows = totals[members, None] + torch.arange(length)
            start = pool[slots[members]].double()
            start[~self.has_state[members]] = 0
            out, state = layer(rows, start)
            outs.append(replace(out, where=(rows,)))
            states.append(replace(state, where=(slots[members],)))

        padding_rows = (~is_live).repeat_interleave(lengths).nonzero()[:, 0]
        if len(padding_rows):
            outs.append(anything(padding_rows, like))
        slots_of_empty = slots[is_live & (lengths == 0)]
        if len(slots_of_empty):
            states.append(anything(slots_of_empty, pool))
        free_slots = torch.isin(torch.arange(len(pool)), slots[is_live], invert=True).nonzero()[:, 0]
        if len(free_slots):
            unchanged = exactly(pool[free_slots].double())
            states.append(replace(unchanged, where=(free_slots,), in_range=lambda: EVERYWHERE))
        out_shape, pool_shape = tuple(like.shape), tuple(pool.shape)
        return (
            Expected(out_shape, like.dtype, out_shape, outs),
            Expected(pool_shape, pool.dtype, pool_shape, states, blocks=blocks),
        )
