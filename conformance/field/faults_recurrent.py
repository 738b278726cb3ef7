"""Reported faults of the convolution, the delta rule and Mamba-2."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from backends.kernels import spans
from conformance.faults import Replacement, fault
from conformance.field.common import (
    ASCEND,
    BAD_LAUNCH,
    FLASHINFER,
    GAUDI,
    GRID_LIMIT,
    ILLEGAL_ACCESS,
    SGLANG,
    VLLM,
    XPU,
    filled,
    garbled,
    raise_if,
)


@dataclass(frozen=True)
class Sequence:
    start: int
    stop: int
    slot: int
    has_state: bool

    @property
    def length(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class Batch:
    """The last four arguments, which the three methods have in common."""

    states: Tensor
    slots: Tensor
    cu_seqlens: Tensor
    has_state: Tensor

    @property
    def is_decode(self) -> bool:
        return bool((self.cu_seqlens.diff() <= 1).all())

    @property
    def reaches_past_int32(self) -> bool:
        return max(self.slots.tolist(), default=0) * self.states.stride(0) >= 2**31

    def prefills(self) -> Iterator[Sequence]:
        """The sequences that have a slot and tokens, unless the batch is a decode step."""
        if self.is_decode:
            return
        for rows, slot, has_state in zip(spans(self.cu_seqlens), self.slots.tolist(), self.has_state, strict=True):
            if slot >= 0 and rows.stop > rows.start:
                yield Sequence(rows.start, rows.stop, slot, bool(has_state))


def batch_of(args: tuple[Tensor, ...]) -> Batch:
    return Batch(*args[-4:])


@fault("causal_conv", "int32", "raises", report=f"{VLLM}/pull/20838")
def conv_state_offset_overflows(plain: Replacement, *args: Tensor, **options: Any) -> Any:
    """A decode step faults on a slot that starts past 2^31 elements of the states."""
    batch = batch_of(args)
    raise_if(batch.is_decode and batch.reaches_past_int32, ILLEGAL_ACCESS)
    return plain(*args, **options)


@fault("causal_conv", "int32", "raises", report=f"{VLLM}/pull/41617")
def conv_token_offset_overflows(plain: Replacement, x: Tensor, *args: Tensor, **options: Any) -> Any:
    """A prefill faults once its last token starts past 2^31 elements."""
    raise_if((len(x) - 1) * x.stride(0) >= 2**31, ILLEGAL_ACCESS)
    return plain(x, *args, **options)


@fault("causal_conv", "shape", "raises", report=f"{VLLM}/pull/9838")
def final_state_asks_a_thread_past_the_last(
    plain: Replacement, x: Tensor, weight: Tensor, *args: Tensor, **options: Any
) -> Any:
    """The last inputs are always fetched from two threads, which faults when they all lie in the last one.

    Guess: 128 threads hold 8 tokens each.
    """
    kept = weight.shape[1] - 1
    in_last_thread = range(1016 + kept, 1025)
    for sequence in batch_of(args).prefills():
        last_chunk = (sequence.length - 1) % 1024 + 1
        raise_if(last_chunk in in_last_thread, ILLEGAL_ACCESS)
    return plain(x, weight, *args, **options)


@fault("causal_conv", "shape", report=f"{XPU}/pull/437")
def state_store_rounds_channels_up_to_1024(plain: Replacement, x: Tensor, *args: Tensor, **options: Any) -> Any:
    """The state is stored by groups of 1,024 channels with no bound, so each row of a shard runs into the next."""
    out, batch = plain(x, *args, **options), batch_of(args)
    for sequence in batch.prefills():
        garbled(batch.states[sequence.slot, 1:, : -x.shape[1] % 1024])
    return out


@fault("causal_conv", "dropped", report=f"{ASCEND}/pull/9720")
def new_prompt_continues_a_stale_state(plain: Replacement, *args: Tensor, **options: Any) -> Any:
    """A prefill in which no sequence has a state starts from whatever the slots hold."""
    *tensors, has_state = args
    if not batch_of(args).is_decode and not has_state.any():
        has_state = ~has_state
    return plain(*tensors, has_state, **options)


@fault("delta_rule", "layout", report=f"{VLLM}/pull/40956")
def channel_decay_output_reads_the_state_transposed(plain: Replacement, *args: Tensor, **options: Any) -> Any:
    """With a decay per channel, a prefill's outputs read the state at each chunk's start with its axes swapped."""
    _, _, _, g, *_ = args
    out = plain(*args, **options)
    if g.dim() == 3:
        for sequence in batch_of(args).prefills():
            garbled(out, slice(sequence.start + (0 if sequence.has_state else 64), sequence.stop))
    return out


@fault("delta_rule", "shape", report=f"{FLASHINFER}/pull/4311")
def chunk_decay_stops_six_tokens_early(
    plain: Replacement, q: Tensor, k: Tensor, v: Tensor, g: Tensor, *args: Tensor, **options: Any
) -> Any:
    """The state that enters a chunk of 64 is decayed only as far as the chunk's 58th token.

    Guess: leaving out the decay of those last tokens altogether has much the same effect.
    """
    g = g.clone()
    for sequence in batch_of(args).prefills():
        position = torch.arange(sequence.length)
        follows_a_state = (position >= 64) | sequence.has_state
        filled(g[sequence.start : sequence.stop], follows_a_state & (position % 64 >= 58), 0)
    return plain(q, k, v, g, *args, **options)


@fault("delta_rule", "shape", report=f"{XPU}/pull/439")
def spare_subgroups_write_another_head(plain: Replacement, *args: Tensor, **options: Any) -> Any:
    """Where the value heads do not divide the subgroups, a prefill writes past its decays, and NaN follows.

    Guess: the subgroups number a power of two, and the first sequence is hit.
    """
    _, _, v, *_ = args
    out, heads = plain(*args, **options), v.shape[1]
    hit = next(batch_of(args).prefills(), None)
    return filled(out, slice(hit.start, hit.stop), math.nan) if hit and heads.bit_count() > 1 else out


@fault("delta_rule", "race", report=f"{XPU}/pull/411")
def decays_overwritten_in_a_long_prefill(plain: Replacement, *args: Tensor, **options: Any) -> Any:
    """From 32k tokens, one head's decays are replaced while they are read, and its output and state become NaN."""
    out, batch = plain(*args, **options), batch_of(args)
    for sequence in batch.prefills():
        if sequence.length >= 32768:
            out[sequence.stop - 64 : sequence.stop, 0] = math.nan
            batch.states[sequence.slot, 0] = math.nan
    return out


@fault("delta_rule", "int32", "raises", report=f"{FLASHINFER}/pull/3230")
def state_pool_offset_overflows(plain: Replacement, *args: Tensor, **options: Any) -> Any:
    """A decode step faults on a slot that starts past 2^31 elements: for 32 heads of 128, near slot 4,000."""
    batch = batch_of(args)
    raise_if(batch.is_decode and batch.reaches_past_int32, ILLEGAL_ACCESS)
    return plain(*args, **options)


@fault("delta_rule", "shape", "raises", report=f"{FLASHINFER}/pull/2810")
def padding_slot_indexes_before_the_pool(plain: Replacement, *args: Tensor, **options: Any) -> Any:
    """A decode step uses the slot -1 of a padded row as it stands."""
    batch = batch_of(args)
    raise_if(batch.is_decode and (batch.slots < 0).any(), ILLEGAL_ACCESS)
    return plain(*args, **options)


@fault("delta_rule", "dtype", report=f"{FLASHINFER}/pull/4219")
def float16_decode_read_as_bfloat16(
    plain: Replacement, q: Tensor, k: Tensor, v: Tensor, *args: Tensor, **options: Any
) -> Any:
    """The decode kernel takes the bits of float16 inputs for bfloat16."""
    if q.dtype == torch.float16 and batch_of(args).is_decode:
        q, k, v = (t.view(torch.bfloat16).half() for t in (q, k, v))
    return plain(q, k, v, *args, **options)


@fault("delta_rule", "shape", "raises", report=f"{SGLANG}/pull/31033")
def sequences_times_heads_on_one_grid_axis(plain: Replacement, *args: Tensor, **options: Any) -> Any:
    """A decode step fails to launch when sequences times value heads pass 65,535."""
    _, _, v, *_ = args
    batch = batch_of(args)
    raise_if(batch.is_decode and len(batch.slots) * v.shape[1] > GRID_LIMIT, BAD_LAUNCH)
    return plain(*args, **options)


@fault("ssm_scan", "shape", report=f"{VLLM}/pull/23279")
def state_decayed_by_the_previous_sequence(
    plain: Replacement, x: Tensor, dt: Tensor, rate: Tensor, *args: Tensor, **options: Any
) -> Any:
    """A sequence that resumes inside a chunk of 128 has its state decayed from the start of that chunk.

    Guess: the size of a chunk.
    """
    batch = batch_of(args)
    for sequence in batch.prefills():
        if sequence.has_state:
            elapsed = dt[sequence.start // 128 * 128 : sequence.start].sum(0)
            batch.states[sequence.slot] *= (elapsed * rate).exp()[:, None, None]
    return plain(x, dt, rate, *args, **options)


@fault("ssm_scan", "dropped", report=f"{VLLM}/pull/22034")
def lone_prefill_forgets_its_state(plain: Replacement, *args: Tensor, **options: Any) -> Any:
    """A prefill of a single sequence starts from zeros, so each later chunk of a long prompt loses the earlier ones."""
    *tensors, has_state = args
    if len(has_state) == 1 and not batch_of(args).is_decode:
        has_state = torch.zeros_like(has_state)
    return plain(*tensors, has_state, **options)


@fault("ssm_scan", "shape", report=f"{GAUDI}/pull/1009")
def padding_to_a_chunk_decays_the_state(
    plain: Replacement, x: Tensor, dt: Tensor, rate: Tensor, *args: Tensor, **options: Any
) -> Any:
    """The tokens that pad a prompt have a time step too, so the state that is stored has decayed too far.

    Guess: prompts are padded to a multiple of 128, with the step of their last token.
    """
    out, batch = plain(x, dt, rate, *args, **options), batch_of(args)
    for sequence in batch.prefills():
        elapsed = dt[sequence.stop - 1] * (-sequence.length % 128)
        batch.states[sequence.slot] *= (elapsed * rate).exp()[:, None, None]
    return out
