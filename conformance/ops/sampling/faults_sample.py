"""Faults and correct variants of `sample`, and those of `multinomial` that only a sampler's cases show."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from backends.kernels.sampling import draw_from
from conformance import faults
from conformance.faults import Deserves, Replacement, bfloat, remembered
from conformance.ops import faults as generic
from conformance.ops.generator import faults as streams

add = partial(faults.add, area="sampling")
fault = partial(faults.fault, area="sampling")

#: Of the faults for every op, those that need no declaration.
GENERIC: list[tuple[Replacement, str, Deserves]] = [
    (generic.ignores_strides, "layout", "failed"),
    (generic.aligns_offset_down, "layout", "failed"),
    (generic.scribbles_on_input, "effects", "failed"),
    (generic.reuses_output_buffer, "history", "failed"),
    (generic.replays_graph_by_address, "history", "failed"),
    (generic.one_call_in_1000_is_wrong, "race", "failed"),
    (generic.refuses_empty_batch, "shape", "raises"),
]
for replacement, kind, deserves in GENERIC:
    add(replacement.__name__, kind, deserves, {"sample": partial(replacement, None)})


def of_the_stream(spoil: Replacement, kind: str) -> None:
    def kernel(plain: Replacement, logits: Tensor, *, generator: Any, **filters: Tensor) -> Any:
        if filters:
            return plain(logits, generator=generator, **filters)
        return spoil(plain, logits, generator=generator)

    add(spoil.__name__, kind, "failed", {"sample": kernel})


of_the_stream(streams.ignores_generator, "dropped")
of_the_stream(streams.moves_default_stream, "isolation")
of_the_stream(streams.small_calls_do_not_advance, "rng")


@fault("sample", "dropped")
def filters_ignore_generator(plain: Replacement, logits: Tensor, *, generator: Any, **filters: Tensor) -> Any:
    return plain(logits, generator=None if filters else generator, **filters)


@cache
def gumbel_table() -> Tensor:
    """2^20 values and then the same again, as far as a window can reach."""
    noise = -torch.empty(1 << 20).exponential_(generator=torch.Generator().manual_seed(0)).log()
    return noise.repeat(3)


def by_table(logits: Tensor, generator: Any) -> Tensor:
    starts = torch.randint(1 << 20, (len(logits),), generator=generator)
    windows = gumbel_table().unfold(0, logits.shape[1], 1)
    return windows.index_select(0, starts).add_(logits).argmax(1)


TABLE_BUG = "https://github.com/vllm-project/vllm/issues/59786"
NAN_BUG = "https://github.com/flashinfer-ai/flashinfer/issues/2456"


@fault("sample", "rng", report=TABLE_BUG)
def noise_from_a_table(plain: Replacement, logits: Tensor, *, generator: Any, **filters: Tensor) -> Any:
    return plain(logits, generator=generator, **filters) if filters else by_table(logits, generator)


def multinomial_by_table(_: Replacement, probs: Tensor, generator: Any) -> Tensor:
    return by_table(probs.log(), generator)


add("noise_from_a_table", "rng", "failed", {"multinomial": multinomial_by_table}, report=TABLE_BUG)


@fault(["sample", "multinomial"], "special", report=NAN_BUG)
def nan_row_gives_no_token(plain: Replacement, rows: Tensor, **kwargs: Any) -> Any:
    return plain(rows, **kwargs).masked_fill(rows.isnan().all(1), rows.shape[1])


@fault(["sample", "multinomial"], "special")
def nan_reaches_next_row(plain: Replacement, rows: Tensor, **kwargs: Any) -> Any:
    return plain(rows, **kwargs).masked_fill(rows.isnan().all(1).roll(1), 0)


def reading(name: str, kind: str, change: Callable[[Tensor], Tensor]) -> None:
    add(name, kind, "failed", {"sample": lambda plain, logits, **kwargs: plain(change(logits), **kwargs)})


reading("logits_in_bfloat16", "precision", bfloat)
reading("temperature_off_by_5_percent", "precision", lambda x: x * 1.05)
reading("minus_inf_is_minus_1e4", "special", lambda x: x.clamp(min=-1e4))
reading("no_maximum_subtracted", "range", lambda x: x.exp().log())
reading("rare_tokens_dropped", "dropped", lambda x: x.masked_fill(x < x.amax(1, True) - 9, -math.inf))
reading("ragged_tile_dropped", "shape", lambda x: x[:, : max(1024, x.shape[1] // 1024 * 1024)])
reading("first_row_for_all", "dropped", lambda x: x[:1].expand_as(x))


def writing(name: str, kind: str, change: Callable[[Tensor], Tensor]) -> None:
    add(name, kind, "failed", {"sample": lambda plain, logits, **kwargs: change(plain(logits, **kwargs))})


writing("index_in_16_bits", "int32", lambda picks: picks % 65536)
writing("index_in_int32", "dtype", Tensor.int)
writing("rows_wrap_at_16_bits", "int32", lambda picks: picks[torch.arange(len(picks)) % 65536])
writing("ragged_last_pick_unwritten", "unwritten", lambda p: p * (torch.arange(len(p)) < max(32, len(p) // 32 * 32)))


def setting(name: str, kind: str, option: str, change: Callable[[Tensor], Tensor | None]) -> None:
    """`change` gives the filter that the plain kernel gets."""

    def kernel(plain: Replacement, logits: Tensor, **kwargs: Any) -> Any:
        if option in kwargs:
            kwargs[option] = change(kwargs[option])
        return plain(logits, **kwargs)

    add(f"{option}_{name}", kind, "failed", {"sample": kernel})


for option in ("top_k", "top_p"):
    setting("dropped", "dropped", option, lambda values: None)
    setting("of_first_row", "dropped", option, lambda values: values[:1].expand_as(values))
    setting("ignores_offset", "layout", option, lambda values: values.as_strided(values.shape, values.stride(), 0))
    setting("kept_by_shape", "history", option, lambda values: remembered.setdefault(values.shape, values.clone()))
setting("one_more_from_32", "shape", "top_k", lambda k: k + ((k >= 32) & (k < 100)))
setting("one_fewer_from_32", "shape", "top_k", lambda k: k - ((k >= 32) & (k < 100)).int())
setting("of_0_is_greedy", "convention", "top_k", lambda k: k.clamp(min=1))
setting("at_most_1024", "shape", "top_k", lambda k: k.clamp(max=1024))
setting("in_16_bits", "int32", "top_k", lambda k: k % 65536)
setting("of_1_cuts_the_tail", "convention", "top_p", lambda p: p.clamp(max=0.99))

#: From the probabilities that top-k leaves, from the best down, and `p` `[B,1]`: those that stay.
Cut = Callable[[Tensor, Tensor], Tensor]
#: From probabilities and a source of uniforms: the picks.
Pick = Callable[[Tensor, Any], Tensor]


def above(probs: Tensor) -> Tensor:
    return probs.cumsum(1) - probs


def while_below_p(probs: Tensor, p: Tensor) -> Tensor:
    stays = above(probs) < p * probs.sum(1, keepdim=True)
    stays[:, 0] = True
    return stays


def above_the_tail(probs: Tensor, p: Tensor) -> Tensor:
    from_each_down = (probs / probs.sum(1, keepdim=True)).flip(1).cumsum(1).flip(1)
    return from_each_down > 1 - p


def from_the_worst_up(probs: Tensor, p: Tensor) -> Tensor:
    """As vLLM has it."""
    stays = above_the_tail(probs, p)
    stays[:, 0] = True
    return stays


def in_runs(probs: Tensor, generator: Any) -> Tensor:
    return draw_from(probs, generator)[:, 0]


def composed(name: str, kind: str, deserves: Deserves, cut: Cut = while_below_p, pick: Pick = in_runs) -> None:
    """A sampler that keeps all ties with the k-th, and draws in the order of the ids."""

    def kernel(
        _: Replacement, logits: Tensor, *, generator: Any, top_k: Tensor | None = None, top_p: Tensor | None = None
    ) -> Tensor:
        probs, size = logits.softmax(1), logits.shape[1]
        if top_k is None and top_p is None:
            return pick(probs, generator)
        if top_k is None:
            top_k = torch.zeros(len(logits))
        count = top_k.long().masked_fill(top_k == 0, size).clamp(max=size)[:, None]
        candidates = max(count[:, 0].tolist(), default=1) + 16  # With room for ties.
        ranked, tokens = logits.topk(min(size, candidates))
        kept = probs.gather(1, tokens) * (ranked >= ranked.gather(1, count - 1))
        if top_p is not None:
            kept *= cut(kept, top_p[:, None]) | (top_p[:, None] >= 1)
        tokens, order = tokens.sort()
        return tokens.gather(1, pick(kept.gather(1, order), generator)[:, None])[:, 0]

    add(name, kind, deserves, {"sample": kernel})


def search(totals: Tensor, shares: Tensor) -> Tensor:
    return streams.search(totals, shares).clamp(max=totals.shape[1] - 1)


def uniform(probs: Tensor, generator: Any) -> Tensor:
    return torch.rand(len(probs), 1, generator=generator)


def race(probs: Tensor, generator: Any, least: float) -> Tensor:
    noise = torch.rand(probs.shape, generator=generator).neg_().log1p_().neg_().clamp_(min=least)
    return torch.from_numpy((probs / noise).numpy().argmax(1))


def first_1024(probs: Tensor, p: Tensor) -> Tensor:
    return while_below_p(probs, p) & (torch.arange(probs.shape[1]) < 1024)


composed("top_p_of_the_whole", "convention", "failed", lambda probs, p: above(probs) <= p)
composed("crossing_token_dropped", "convention", "failed", lambda w, p: while_below_p(w, p - w / w.sum(1, True)))
composed("best_does_not_stay", "special", "failed", above_the_tail)
composed("top_p_among_1024", "shape", "failed", first_1024)
composed("one_draw_for_all_rows", "dropped", "failed", pick=lambda w, g: search(w.cumsum(1), uniform(w[:1], g)))
composed("sums_in_bfloat16", "precision", "failed", pick=lambda w, g: search(bfloat(w.cumsum(1)), uniform(w, g)))
composed("total_not_reached", "precision", "failed", pick=lambda w, g: search(w.cumsum(1), uniform(w, g) * 1.0001))
composed("zero_noise_wins", "special", "failed", pick=partial(race, least=0.0))
composed("noise_floored", "precision", "failed", pick=partial(race, least=1e-4))

composed("like_vllm", "exact", "passed", from_the_worst_up, partial(race, least=1e-10))
composed("one_running_sum", "exact", "passed", pick=lambda w, g: search(w.cumsum(1), uniform(w, g)))
