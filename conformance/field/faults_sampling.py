"""Reported faults of top-k and sampling."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from conformance.faults import Replacement, calls, fault
from conformance.field.common import AITER, FLASHINFER, HANG, ILLEGAL_ACCESS, VLLM, as_contiguous, filled, raise_if

#: How many float32 scores the shared memory of one block is taken to hold. A longer row is shared among blocks.
ONE_BLOCK = 57344

sampling_fault = partial(fault, area="sampling")


def has_top_k(logits: Tensor, options: dict[str, Any]) -> Tensor:
    """For each row, whether it is filtered by rank."""
    top_k = options.get("top_k")
    return torch.zeros(len(logits), dtype=torch.bool) if top_k is None else (top_k > 0) & (top_k < logits.shape[1])


def is_filtered(options: dict[str, Any]) -> bool:
    return options.get("top_k") is not None or options.get("top_p") is not None


@sampling_fault("top_k", "shape", "raises", report=f"{FLASHINFER}/pull/2592")
def short_row_ends_before_its_last_block(plain: Replacement, scores: Tensor, k: int, **options: Any) -> Any:
    """Where wide rows are shared among blocks, one that starts past a row's length computes a negative size.

    Guess: the width that one block holds.
    """
    lengths, width = options.get("lengths"), scores.shape[1]
    if lengths is not None and width > ONE_BLOCK:
        last_start = width - width // math.ceil(width / ONE_BLOCK)
        raise_if(((lengths > k) & (lengths < last_start)).any(), ILLEGAL_ACCESS)
    return plain(scores, k, **options)


@sampling_fault("top_k", "range", report=f"{FLASHINFER}/pull/2605")
def crowded_threshold_bin_is_cut_short(plain: Replacement, scores: Tensor, k: int, **options: Any) -> Any:
    """Of the scores that share a coarse bin with the k-th, only 16,384 are compared, and the rest are lost.

    Guess: a bin is the top byte of the score as float16.
    """
    lengths, width = options.get("lengths"), scores.shape[1]
    if width <= max(k, 16384):
        return plain(scores, k, **options)
    live = scores if lengths is None else scores.masked_fill(torch.arange(width) >= lengths[:, None], -math.inf)
    bins = live.half().view(torch.int16) >> 8
    candidates = bins == bins.gather(1, live.topk(k).indices[:, -1:])
    lost = candidates & (candidates.cumsum(1, dtype=torch.int32) > 16384)
    return plain(scores.masked_fill(lost, -math.inf), k, **options)


@sampling_fault("top_k", "shape", report=f"{FLASHINFER}/pull/2308")
def last_vector_reads_past_the_length(plain: Replacement, scores: Tensor, k: int, **options: Any) -> Any:
    """Scores are loaded four at a time, so up to three past a row's length can be chosen."""
    lengths = options.get("lengths")
    if lengths is not None:
        vector = math.gcd(4, scores.shape[1])
        options["lengths"] = torch.where(lengths > k, lengths + -lengths % vector, lengths)
    return plain(scores, k, **options)


@sampling_fault("sample", "special", "raises", report=f"{FLASHINFER}/pull/1050")
def top_k_search_starts_at_minus_infinity(plain: Replacement, logits: Tensor, **options: Any) -> Any:
    """The search for the k-th logit bisects from the smallest, and never ends when a token is masked with -inf."""
    raise_if(logits[has_top_k(logits, options)].isneginf().any(), HANG)
    return plain(logits, **options)


@sampling_fault("sample", "special", report=f"{FLASHINFER}/pull/1178")
def masked_slice_makes_the_softmax_nan(plain: Replacement, logits: Tensor, **options: Any) -> Any:
    """A whole slice of the vocabulary that is masked with -inf turns every probability into NaN.

    Guess: a slice is 4,096 tokens, and token 0 is then drawn.
    """
    masked = torch.stack([part.isneginf().all(-1) for part in logits.split(4096, 1)])
    return filled(plain(logits, **options), masked.any(0), 0)


@sampling_fault("sample", "race", report=f"{FLASHINFER}/pull/3624")
def padding_lane_sometimes_wins(plain: Replacement, logits: Tensor, **options: Any) -> Any:
    """Rounds of an unfiltered draw share memory with no barrier, and now and then an id past the vocabulary wins.

    Guess: rounds of 4,096 tokens, and one call in 100.
    """
    out, vocabulary = plain(logits, **options), logits.shape[1]
    if not is_filtered(options) and vocabulary > 4096 and vocabulary % 4096 and next(calls) % 100 == 0:
        filled(out, slice(1), vocabulary)
    return out


@sampling_fault("sample", "race", "raises", report=f"{FLASHINFER}/pull/3615")
def barrier_reset_before_every_block_left(plain: Replacement, logits: Tensor, **options: Any) -> Any:
    """Blocks that share a wide row for top-k can miss the reset of their barrier, and wait for ever.

    Guess: the width that one block holds, and one call in 1,000.
    """
    shared = logits.shape[1] > ONE_BLOCK and has_top_k(logits, options).any()
    raise_if(shared and next(calls) % 1000 == 0, HANG)
    return plain(logits, **options)


@sampling_fault("sample", "special", "raises", report=f"{AITER}/pull/3658")
def top_p_falls_back_on_an_unset_id(plain: Replacement, logits: Tensor, **options: Any) -> Any:
    """In a NaN row no token passes the top-p test, and the id that is used in its place was never written."""
    raise_if(options.get("top_p") is not None and logits.isnan().all(-1).any(), ILLEGAL_ACCESS)
    return plain(logits, **options)


@sampling_fault("sample", "rng", report=f"{AITER}/pull/2035")
def top_p_never_advances_the_stream(plain: Replacement, logits: Tensor, *, generator: Any, **options: Any) -> Any:
    """A top-p draw reads the generator's offset and leaves it there, so the next call has the same noise."""
    stream = torch.default_generator if generator is None else generator
    state = stream.get_state()
    out = plain(logits, generator=generator, **options)
    if options.get("top_p") is not None:
        stream.set_state(state)
    return out


@sampling_fault("sample", "layout", report=f"{VLLM}/issues/42684")
def filter_takes_the_vocabulary_for_the_stride(plain: Replacement, logits: Tensor, **options: Any) -> Any:
    """The top-k and top-p kernel reads logits as contiguous, which those cut from a padded vocabulary are not."""
    return plain(as_contiguous(logits) if is_filtered(options) else logits, **options)
