"""What the three references share: which tokens and which slot a sequence has, and what else must stay as it was."""

import math
from collections import defaultdict
from collections.abc import Callable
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

    def expected(self, layer: Layer, like: Tensor) -> tuple[Expected, Expected]:
        """The output, which is `like` a tensor of tokens, and the pool of states."""
        slots, totals, blocks = self.slots.long(), self.totals.long(), None
        is_live, lengths = slots >= 0, totals.diff()
        if isinstance(self.states, Sparse):
            pool, blocks = self.states.content, self.states.ids
            slots = torch.searchsorted(blocks, slots)
        else:
            pool = self.states
        groups = defaultdict(list)
        for number, length in enumerate((lengths * is_live).tolist()):
            groups[length].append(number)
        groups.pop(0, None)

        outs, states = [], []
        for length, numbers in groups.items():
            for some in chunks(len(numbers), max(pool[0].numel(), length * math.prod(like.shape[1:]))):
                members = torch.tensor(numbers[some])
                rows, start = totals[members, None] + torch.arange(length), pool[slots[members]].double()
                start[~self.has_state[members]] = 0
                out, state = layer(rows, start)
                outs.append(replace(out, where=(rows,)))
                states.append(replace(state, where=(slots[members],)))

        if len(padding := (~is_live).repeat_interleave(lengths).nonzero()[:, 0]):
            outs.append(anything(padding, like))
        if len(of_empty := slots[is_live & (lengths == 0)]):
            states.append(anything(of_empty, pool))
        if len(untouched := (~torch.isin(torch.arange(len(pool)), slots[is_live])).nonzero()[:, 0]):
            states.append(replace(exactly(pool[untouched].double()), where=(untouched,), in_range=lambda: EVERYWHERE))
        out_shape, pool_shape = tuple(like.shape), tuple(pool.shape)
        return (
            Expected(out_shape, like.dtype, out_shape, outs),
            Expected(pool_shape, pool.dtype, pool_shape, states, blocks=blocks),
        )
