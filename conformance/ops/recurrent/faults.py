"""Faults in how the three methods treat sequences and slots, and the faults and variants of the convolution."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from backends.kernels.recurrent import by_length
from conformance.faults import Deserves, Replacement, add, bfloat, fault
from conformance.ops.faults import last_vector_dropped, with_options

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


with_options("causal_conv", "bias_dropped", lambda **_: {"bias": None})
with_options("causal_conv", "always_silu", lambda **_: {"silu": True})
with_options("ssm_scan", "skip_dropped", lambda **_: {"D": None})
fault(ALL, "shape")(last_vector_dropped)


@fault("causal_conv", "convention")
def newest_tap_first(plain: Replacement, x: Tensor, weight: Tensor, *args: Tensor, **options: Any) -> Tensor:
    return plain(x, weight.flip(1), *args, **options)


@fault("causal_conv", "dtype")
def weight_read_in_the_inputs_dtype(plain: Replacement, x: Tensor, w: Tensor, *args: Tensor, **options: Any) -> Tensor:
    return plain(x, w.contiguous().view(x.dtype).flatten()[: w.numel()].view(w.shape), *args, **options)


@fault("causal_conv", "convention")
def bias_after_silu(plain: Replacement, *args: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
    out = plain(*args, **options)
    return out if bias is None else (out + bias).to(out.dtype)


@fault("causal_conv", "convention")
def gelu(plain: Replacement, *args: Tensor, silu: bool = True, **options: Any) -> Tensor:
    out = plain(*args, silu=False, **options)
    return F.gelu(out) if silu else out


def stepwise(history: Tensor, weight: Tensor) -> Tensor:
    """Every product and every partial sum is in the inputs' dtype."""
    terms = history.unfold(1, weight.shape[1], 1) * weight.to(history.dtype)
    return sum(terms.unbind(-1), torch.zeros_like(terms[..., 0]))


def convolving(
    stored: Callable[[Tensor, Tensor], Tensor], convolve: Callable[[Tensor, Tensor], Tensor] = stepwise
) -> Replacement:
    """A kernel whose sums are `convolve(history, weight)`, and whose next state is `stored(state, x)`."""

    def kernel(
        _: Replacement, x: Tensor, weight: Tensor, *rest: Tensor, bias: Tensor | None = None, silu: bool = True
    ) -> Tensor:
        def layer(state: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
            total = convolve(torch.cat([state, x], 1), weight)
            if bias is not None:
                total = total + bias.to(total.dtype)
            out = total * total.sigmoid() if silu else total
            return out, stored(state, x)

        return by_length(layer, [x], *rest)

    return kernel


def shifted(state: Tensor, x: Tensor) -> Tensor:
    return torch.cat([state, x], 1)[:, x.shape[1] :]


def zero_filled(state: Tensor, x: Tensor) -> Tensor:
    """A short prefill forgets what came before it."""
    return shifted(state if x.shape[1] == 1 else torch.zeros_like(state), x)


def rounded_products(history: Tensor, weight: Tensor) -> Tensor:
    """As Triton multiplies in the inputs' dtype and adds in float32."""
    return (history.unfold(1, weight.shape[1], 1) * weight).float().sum(-1)


def grouped_conv1d(history: Tensor, weight: Tensor) -> Tensor:
    return F.conv1d(history.mT.float(), weight[:, None].float(), groups=len(weight)).mT


def tiles_without_halo(history: Tensor, weight: Tensor) -> Tensor:
    total = rounded_products(history, weight)
    tokens = history[:, weight.shape[1] - 1 :]
    total[:, 256::256] = tokens[:, 256::256] * weight[:, -1].float()
    return total


def conv(name: str, kind: str, deserves: Deserves, kernel: Replacement) -> None:
    add(name, kind, deserves, {"causal_conv": kernel})


conv("short_prefill_forgets", "state", "failed", convolving(zero_filled))
conv("state_newest_first", "convention", "failed", convolving(lambda state, x: shifted(state, x).flip(1)))
conv("state_one_token_old", "state", "failed", convolving(lambda state, x: shifted(state, x[:, :-1])))
conv("tiles_without_halo", "shape", "failed", convolving(shifted, tiles_without_halo))
conv("rounded_products", "exact", "passed", convolving(shifted, rounded_products))
conv("conv1d", "exact", "passed", convolving(shifted, grouped_conv1d))
conv("all_stored", "MUST only", "passed-or-degraded", convolving(shifted))
