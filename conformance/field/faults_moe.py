"""Reported faults of routing and experts."""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from conformance.faults import Replacement, fault
from conformance.field.common import (
    AITER,
    ASCEND,
    FLASHINFER,
    ILLEGAL_ACCESS,
    SGLANG,
    VLLM,
    XPU,
    filled,
    first_index_past,
    garbled,
    raise_if,
)

route_fault = partial(fault, "route")
experts_fault = partial(fault, "experts")


class Arguments(NamedTuple):
    """Those that `experts` takes by position."""

    x: Tensor
    w_in: Tensor
    w_out: Tensor
    weights: Tensor
    ids: Tensor


def is_ungrouped_biased_sigmoid(options: dict[str, Any]) -> bool:
    ungrouped = (options.get("groups") or 1) == 1
    return ungrouped and options.get("scoring") == "sigmoid" and options.get("bias") is not None


def is_softmax(options: dict[str, Any]) -> bool:
    return options.get("scoring", "softmax") == "softmax"


def has_block_scales(w_in: Tensor, options: dict[str, Any]) -> bool:
    return options.get("format") == "fp8" and options["s_in"].shape[1] != w_in.shape[1]


@route_fault("special", report=f"{FLASHINFER}/pull/3803")
def chosen_sigmoids_sum_to_zero(plain: Replacement, logits: Tensor, **options: Any) -> Any:
    """The bias can choose experts whose sigmoids all underflow, and renormalising then divides zero by zero."""
    weights, ids = plain(logits, **options)
    if is_ungrouped_biased_sigmoid(options) and options.get("renormalize"):
        chosen = logits.gather(1, ids.long().clamp(min=0)).float().sigmoid().bfloat16()
        filled(weights, (chosen == 0).all(-1), math.nan)
    return weights, ids


@route_fault("dropped", report=f"{FLASHINFER}/pull/3499")
def ungrouped_sigmoid_scale_fixed_at_1(plain: Replacement, logits: Tensor, **options: Any) -> Any:
    """Biased sigmoid routing without groups was written for a model with no scale, and ignores it."""
    if is_ungrouped_biased_sigmoid(options):
        options.pop("scale", None)
    return plain(logits, **options)


@route_fault("special", report=f"{AITER}/pull/4530")
def padding_column_wins_a_nan_row(plain: Replacement, logits: Tensor, **options: Any) -> Any:
    """The -inf that pads the experts to a tile outranks a real -inf or a negative NaN, and its id is no expert.

    Guess: a tile is 32 experts.
    """
    weights, ids = plain(logits, **options)
    if logits.shape[1] % 32:
        outranked = logits.isneginf() | (logits.isnan() & logits.signbit())
        has_too_few = (~outranked).sum(-1) < options["top_k"]
        ids[has_too_few, -1] = logits.shape[1] // 32 * 32 + 31
    return weights, ids


@route_fault("convention", report=f"{AITER}/pull/4247")
def bias_enters_the_softmax(plain: Replacement, logits: Tensor, **options: Any) -> Any:
    """With softmax scores, the bias is added to the logits as well, which changes the choice and the weights."""
    if is_softmax(options) and options.get("bias") is not None:
        logits = logits.float() + options["bias"]
    return plain(logits, **options)


@route_fault("special", report=f"{AITER}/pull/1086")
def grouped_gate_chooses_nothing_for_nan(plain: Replacement, logits: Tensor, **options: Any) -> Any:
    """In grouped sigmoid routing, no score of a NaN row wins a comparison.

    Guess: the ids keep a starting value that is no expert.
    """
    weights, ids = plain(logits, **options)
    if options.get("groups") and options.get("scoring") == "sigmoid":
        filled(ids, logits.isnan().all(-1), logits.shape[1])
    return weights, ids


@route_fault("shape", report=f"{ASCEND}/pull/11391")
def softmax_router_overruns_past_1024_tokens(plain: Replacement, logits: Tensor, **options: Any) -> Any:
    """Ungrouped softmax routing of more than 1,024 tokens overruns its local buffer and gives infinite weights.

    Guess: the first 1,024 tokens are right.
    """
    out = plain(logits, **options)
    return filled(out, slice(1024, None), math.inf) if is_softmax(options) and not options.get("groups") else out


@experts_fault("special", "raises", report=f"{VLLM}/pull/39391")
def repeated_expert_breaks_the_sort(plain: Replacement, *args: Tensor, **options: Any) -> Any:
    """A token that names one expert twice, as a router does for a NaN row, leaves a wild index in the sort."""
    given = Arguments(*args)
    ordered = given.ids.sort(-1).values
    raise_if(((ordered.diff() == 0) & (ordered[:, 1:] >= 0)).any(), ILLEGAL_ACCESS)
    return plain(*args, **options)


@experts_fault("shape", "raises", report=f"{VLLM}/pull/13693")
def second_chunk_overruns_its_buffer(plain: Replacement, *args: Tensor, **options: Any) -> Any:
    """Past 32,768 tokens, a shorter last chunk gets a buffer that was cut without regard to the experts per token.

    Guess: that only a shorter last chunk, with several experts a token, overruns.
    """
    given = Arguments(*args)
    raise_if(len(given.x) > 32768 and len(given.x) % 32768 and given.ids.shape[1] > 1, ILLEGAL_ACCESS)
    return plain(*args, **options)


@experts_fault("convention", report=f"{VLLM}/pull/46408")
def other_rank_means_the_last_expert(
    plain: Replacement, x: Tensor, w_in: Tensor, w_out: Tensor, weights: Tensor, ids: Tensor, **options: Any
) -> Any:
    """An id of -1 indexes from the end, so the last local expert answers for another rank's."""
    return plain(x, w_in, w_out, weights, ids % len(w_in), **options)


@experts_fault("special", report=f"{ASCEND}/pull/10579")
def other_rank_borrows_a_row(plain: Replacement, *args: Tensor, **options: Any) -> Any:
    """The row -1 of another rank's expert becomes row 1 with weight 0, which spreads a NaN in that row.

    Guess: row 1 is NaN whenever some token is.
    """
    given = Arguments(*args)
    out = plain(*args, **options)
    return filled(out, (given.ids < 0).any(-1), math.nan) if given.x.isnan().any() else out


@experts_fault("convention", report=f"{XPU}/pull/66")
def router_weights_meet_the_wrong_experts(
    plain: Replacement, x: Tensor, w_in: Tensor, w_out: Tensor, weights: Tensor, ids: Tensor, **options: Any
) -> Any:
    """With more than one expert a token, the weights are applied to the wrong results.

    Guess: they are read with their axes swapped.
    """
    return plain(x, w_in, w_out, weights.T.reshape(weights.shape), ids, **options)


@experts_fault("special", report=f"{VLLM}/issues/47303")
def mxfp4_scales_read_past_the_depth(plain: Replacement, *args: Tensor, **options: Any) -> Any:
    """Where the depth is no multiple of the tile, as 2,880 is not, a stray byte is taken for the scale NaN.

    Guess: a tile is 128 deep, and the stray byte follows the last expert.
    """
    given = Arguments(*args)
    out = plain(*args, **options)
    if options.get("format") == "mxfp4" and (given.x.shape[1] % 128 or given.w_out.shape[2] % 128):
        filled(out, (given.ids == len(given.w_out) - 1).any(-1), math.nan)
    return out


@experts_fault("range", report=f"{VLLM}/pull/34914")
def dead_expert_scales_give_nan(plain: Replacement, *args: Tensor, **options: Any) -> Any:
    """A token that is routed to an fp8 expert with block scales near 10^-23 gets NaN, where it should get nothing.

    Guess: the trouble starts below 10^-20.
    """
    given = Arguments(*args)
    out = plain(*args, **options)
    if has_block_scales(given.w_in, options):
        dead = (options["s_in"].flatten(1).amax(-1) < 1e-20).nonzero()
        filled(out, torch.isin(given.ids, dead).any(-1), math.nan)
    return out


@experts_fault("shape", "raises", report=f"{AITER}/pull/4482")
def prefix_sum_ends_at_expert_512(plain: Replacement, *args: Tensor, **options: Any) -> Any:
    """One thread counts each expert in a block of 512, so a token for a later expert gets a wild row."""
    given = Arguments(*args)
    raise_if((given.ids >= 512).any(), ILLEGAL_ACCESS)
    return plain(*args, **options)


@experts_fault("int32", report=f"{AITER}/pull/4343")
def packed_experts_wrap_at_4_gib(plain: Replacement, *args: Tensor, **options: Any) -> Any:
    """4-bit experts that start past 4 GiB of the packed first weight use the weights of earlier ones."""
    given = Arguments(*args)
    out = plain(*args, **options)
    if options.get("format") == "mxfp4":
        expert = first_index_past(2**32, given.w_in.shape[1] * given.w_in.shape[2] // 2)
        garbled(out, (given.ids >= expert).any(-1))
    return out


@experts_fault("unwritten", report=f"{AITER}/pull/3997")
def one_token_sums_into_an_uncleared_buffer(
    plain: Replacement, x: Tensor, w_in: Tensor, *args: Tensor, **options: Any
) -> Any:
    """One token with fp8 blocks is split so that each part is a single tile of 256, and the sum is not zeroed first.

    Guess: 2 to 16 parts can be chosen.
    """
    out = plain(x, w_in, *args, **options)
    one_tile_each = x.shape[1] in range(512, 4097, 256)
    return garbled(out) if has_block_scales(w_in, options) and len(x) == 1 and one_tile_each else out


@experts_fault("dtype", "raises", report=f"{AITER}/pull/4063")
def channel_scales_strided_as_bytes(plain: Replacement, *args: Tensor, **options: Any) -> Any:
    """fp8 scales per channel are viewed as bytes, which makes an expert's stride four times too long."""
    given = Arguments(*args)
    per_channel = options.get("format") == "fp8" and not has_block_scales(given.w_in, options)
    raise_if(per_channel and (4 * given.ids >= len(given.w_in)).any(), ILLEGAL_ACCESS)
    return plain(*args, **options)


@experts_fault("int32", "raises", report=f"{FLASHINFER}/pull/2642", depth="full")
def activation_rows_overflow(plain: Replacement, *args: Tensor, **options: Any) -> Any:
    """The activation between two fp8 products faults once its input for all routed tokens has 2^31 elements."""
    given = Arguments(*args)
    raise_if(options.get("format") == "fp8" and given.ids.numel() * given.w_in.shape[1] > 2**31, ILLEGAL_ACCESS)
    return plain(*args, **options)


@experts_fault("int32", "raises", report=f"{XPU}/pull/269", depth="full")
def copies_of_tokens_overflow(plain: Replacement, *args: Tensor, **options: Any) -> Any:
    """Copying each token once for each of its experts faults when the copies pass 2^31 elements."""
    given = Arguments(*args)
    raise_if(given.ids.numel() * given.x.shape[1] > 2**31, ILLEGAL_ACCESS)
    return plain(*args, **options)


@experts_fault("shape", report=f"{FLASHINFER}/pull/4186")
def last_tile_spills_into_the_next_token(plain: Replacement, x: Tensor, *args: Tensor, **options: Any) -> Any:
    """The NVFP4 epilogue adds whole tiles, so a width that ends inside one corrupts the start of the next row.

    Guess: a tile is 128 wide.
    """
    out = plain(x, *args, **options)
    if options.get("format") == "nvfp4":
        garbled(out[1:, : -x.shape[1] % 128])
    return out


@experts_fault("dropped", report=f"{ASCEND}/pull/11732")
def quantized_experts_always_use_silu(plain: Replacement, *args: Tensor, **options: Any) -> Any:
    """Every quantized path calls a fused SwiGLU, whatever gate the model has."""
    if options.get("format") and options.get("activation") == "gelu_tanh":
        options["activation"] = "silu"
    return plain(*args, **options)


@experts_fault("race", report=f"{ASCEND}/pull/5808")
def busy_int8_expert_reuses_its_buffer_early(plain: Replacement, *args: Tensor, **options: Any) -> Any:
    """An int8 expert with more than 384 tokens loads the next ones over a buffer that is still in use.

    Guess: the format, and that every token after the 384th is wrong.
    """
    given = Arguments(*args)
    out = plain(*args, **options)
    if options.get("format") == "int8":
        for expert in (given.ids[given.ids >= 0].bincount() > 384).nonzero():
            garbled(out, (given.ids == expert).any(-1).nonzero()[384:, 0])
    return out


@experts_fault("range", report=f"{SGLANG}/pull/9918")
def int4_products_stored_in_float16(plain: Replacement, *args: Tensor, **options: Any) -> Any:
    """The int4 product is stored in float16 even for a bfloat16 model, and large results become infinite."""
    out = plain(*args, **options)
    return torch.where(out.abs() > 65504, out * math.inf, out) if options.get("format") == "int4" else out
