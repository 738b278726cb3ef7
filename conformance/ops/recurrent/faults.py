"""Faults in how the three methods treat sequences and slots."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from conformance.faults import Deserves, Replacement, add, bfloat, fault
from conformance.ops.faults import last_vector_dropped

SCANS = ["delta_rule", "ssm_scan"]
ALL = ["causal_conv", *SCANS]


@dataclass(frozen=True)
class Launch:
    """A call of any of the three, with its last four arguments by name."""

    plain: Replacement
    tensors: list[Tensor]
    states: Tensor
    slots: Tensor
    totals: Tensor
    has_state: Tensor
    options: dict[str, Any]

    def __call__(self, **changes: Any) -> Tensor:
        call = replace(self, **changes)
        return call.plain(*call.tensors, call.states, call.slots, call.totals, call.has_state, **call.options)

    @property
    def lengths(self) -> Tensor:
        return self.totals.diff()

    @property
    def is_decode(self) -> bool:
        return bool((self.lengths == 1).all())

    @property
    def is_past_int32(self) -> Tensor:
        """For each sequence, whether its state starts 2^31 elements into the pool."""
        return self.slots.long() * self.states[0].numel() >= 2**31

    def skipping(self, sequences: Tensor) -> Tensor:
        return self(slots=self.slots.masked_fill(sequences, -1))

    def keeping(self, slots: Tensor) -> Tensor:
        """The call, but these slots end as they began."""
        slots = slots[slots >= 0].long()
        before, out = self.states[slots], self()
        self.states[slots] = before
        return out


def launch_fault(ops: list[str], kind: str, deserves: Deserves = "failed") -> Callable[[Replacement], None]:
    """Like `fault`, for a function of a `Launch`."""

    def register(change: Replacement) -> None:
        def kernel(plain: Replacement, *args: Tensor, **options: Any) -> Tensor:
            *tensors, states, slots, totals, has_state = args
            return change(Launch(plain, tensors, states, slots, totals, has_state, options))

        for op in ops:
            add(change.__name__, kind, deserves, {op: kernel})

    return register


@launch_fault(ALL, "state")
def always_loads_state(call: Launch) -> Tensor:
    return call(has_state=torch.ones_like(call.has_state))


@launch_fault(ALL, "state")
def prefill_starts_afresh(call: Launch) -> Tensor:
    return call(has_state=call.has_state & (call.lengths == 1))


@launch_fault(ALL, "state")
def decode_always_loads_state(call: Launch) -> Tensor:
    return call(has_state=call.has_state | call.is_decode)


@launch_fault(ALL, "state")
def first_sequence_decides_on_state(call: Launch) -> Tensor:
    return call(has_state=call.has_state[:1].expand_as(call.has_state))


def scaling_stale_states(call: Launch, factor: float) -> Tensor:
    call.states[call.slots[~call.has_state & (call.slots >= 0)].long()] *= factor
    return call(has_state=torch.ones_like(call.has_state))


@launch_fault(ALL, "special", "degraded")
def clears_state_by_product(call: Launch) -> Tensor:
    return scaling_stale_states(call, 0.0)


@launch_fault(ALL, "state")
def stale_state_leaks(call: Launch) -> Tensor:
    return scaling_stale_states(call, 1e-4)


@launch_fault(ALL, "state")
def fresh_state_not_stored(call: Launch) -> Tensor:
    return call.keeping(call.slots[~call.has_state])


@launch_fault(ALL, "state")
def decodes_among_prefills_not_stored(call: Launch) -> Tensor:
    return call.keeping(call.slots[(call.lengths == 1) & (call.lengths > 1).any()])


@launch_fault(ALL, "state")
def whole_chunks_not_stored(call: Launch) -> Tensor:
    return call.keeping(call.slots[call.lengths % 128 == 0])


@launch_fault(ALL, "padding")
def slot_0_is_null(call: Launch) -> Tensor:
    return call.skipping(call.slots == 0)


@launch_fault(ALL, "padding")
def padding_goes_to_slot_0(call: Launch) -> Tensor:
    return call(slots=call.slots.clamp(min=0))


@launch_fault(ALL, "padding")
def padding_goes_to_last_slot(call: Launch) -> Tensor:
    return call(slots=call.slots % len(call.states))


@launch_fault(ALL, "padding")
def padding_writes_back_slot_0(call: Launch) -> Tensor:
    return call.keeping(call.slots[call.slots < 0] + 1)


@launch_fault(ALL, "padding")
def stops_at_first_padding(call: Launch) -> Tensor:
    return call.skipping((call.slots < 0).cumsum(0) > 0)


@launch_fault(ALL, "padding")
def empty_sequence_shifts_the_slots(call: Launch) -> Tensor:
    number_among_nonempty = (call.lengths > 0).cumsum(0) - 1
    return call(slots=call.slots[number_among_nonempty.clamp(min=0)])


@launch_fault(ALL, "padding")
def as_many_tokens_as_sequences_is_a_decode(call: Launch) -> Tensor:
    if len(call.slots) == len(call.tensors[0]):
        return call(totals=torch.arange(len(call.totals)))
    return call()


@launch_fault(ALL, "convention")
def slots_in_batch_order(call: Launch) -> Tensor:
    is_live = call.slots >= 0
    return call(slots=call.slots.masked_scatter(is_live, call.slots[is_live].sort().values))


@launch_fault(ALL, "shape")
def first_1024_sequences(call: Launch) -> Tensor:
    return call.skipping(torch.arange(len(call.slots)) >= 1024)


@launch_fault(ALL, "int32")
def state_offset_wraps(call: Launch) -> Tensor:
    return call.skipping(call.is_past_int32)


@launch_fault(ALL, "int32")
def decode_state_offset_wraps(call: Launch) -> Tensor:
    return call.skipping(call.is_past_int32 & call.is_decode)


@launch_fault(ALL, "layout")
def updates_a_copy_of_the_pool(call: Launch) -> Tensor:
    return call(states=call.states.contiguous())


@launch_fault(ALL, "layout")
def decode_ignores_the_pools_stride(call: Launch) -> Tensor:
    if call.is_decode and call.states[0].is_contiguous():
        without_gaps = call.states[0].numel(), *call.states.stride()[1:]
        return call(states=call.states.as_strided(call.states.shape, without_gaps))
    return call()


@launch_fault(ALL, "effects")
def clears_the_next_slot(call: Launch) -> Tensor:
    out, following = call(), call.slots.long() + 1
    free = following[(following < len(call.states)) & ~torch.isin(following, call.slots.long())]
    call.states[free, -1] = 0
    return out


@launch_fault(SCANS, "effects")
def rounds_the_whole_pool(call: Launch) -> Tensor:
    out = call()
    if call.states.numel() < 2**31:
        call.states.copy_(bfloat(call.states))
    return out


@launch_fault(ALL, "shape")
def restarts_after_8192_tokens(call: Launch) -> Tensor:
    if len(call.slots) != 1 or call.totals[-1] <= 8192:
        return call()
    head = call(totals=call.totals.clamp(max=8192))
    return head + call(totals=call.totals.clamp(min=8192), has_state=torch.zeros_like(call.has_state))


fault(ALL, "shape")(last_vector_dropped)
