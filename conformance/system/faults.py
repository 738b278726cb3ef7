"""Faults of getting a card, of sharing one, and of collectives."""

import os
from dataclasses import replace
from itertools import takewhile
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from conformance.faults import Planted, Replacement, calls, fault, remembered


@fault("pin", "isolation", base="sim", area="acquire")
def by_index_for_id(_: Replacement, cards: list[Any]) -> dict[str, str]:
    return {"SIM_VISIBLE_DEVICES": ",".join(("3", "5")[card.index] for card in cards)}


@fault("acquire", "isolation", base="sim", area="acquire")
def bad_index_wraps(plain: Any, index: int) -> None:
    plain(index % len(plain.__self__.cards()))


@fault("acquire", "isolation", base="sim", area="acquire")
def always_first_card(plain: Any, index: int) -> None:
    plain(0 if index < len(plain.__self__.cards()) else index)


@fault("cards", "isolation", base="sim", area="acquire")
def ignores_visibility(plain: Replacement) -> Any:
    os.environ.pop("SIM_VISIBLE_DEVICES", None)
    return plain()


@fault("acquire", "isolation", base="sim-exclusive", area="sharing")
def admits_a_second(plain: Any, index: int) -> None:
    plain.__self__.exclusive = False
    plain(index)
    plain.__self__.exclusive = True


@fault("memory", "isolation", base="sim", area="sharing")
def whole_card_as_own(plain: Replacement) -> Any:
    reading = plain()
    return replace(reading, own=reading.total - reading.free)


@fault(["all_reduce", "all_gather", "reduce_scatter"], "race", area="collectives")
def stale_buffer(plain: Replacement, t: Tensor, **options: Any) -> Any:
    before = remembered.get((t.shape, t.dtype), t)
    remembered[t.shape, t.dtype] = t.clone()
    is_stale = next(calls) % 11 == 0 and dist.get_rank() == 1
    return plain(before if is_stale else t, **options)


@fault(["all_reduce", "reduce_scatter"], "convention", area="collectives")
def averages(plain: Replacement, t: Tensor, **options: Any) -> Any:
    out = plain(t, **options)
    return out.copy_(out / dist.get_world_size())


@fault("all_gather", "convention", area="collectives")
def ranks_reversed(plain: Replacement, t: Tensor, **options: Any) -> Any:
    return torch.cat(plain(t, **options).chunk(dist.get_world_size())[::-1])


@fault("broadcast", "dropped", area="collectives")
def always_from_rank_0(plain: Replacement, t: Tensor, source: int, *, group: Any = None) -> Any:
    return plain(t, 0 if group is None else source, group=group)


@fault(["all_reduce", "all_gather", "reduce_scatter"], "dropped", area="collectives")
def ignores_subgroup(plain: Replacement, t: Tensor, *, group: Any = None) -> Any:
    return plain(t)


@fault("all_reduce", "history", area="collectives")
def keeps_subgroup_by_size(plain: Replacement, t: Tensor, *, group: Any = None) -> Any:
    return plain(t, group=remembered.setdefault(dist.get_world_size(group), group))


@fault("broadcast", "convention", area="collectives")
def source_counts_within_subgroup(plain: Replacement, t: Tensor, source: int, *, group: Any = None) -> Any:
    members = dist.get_process_group_ranks(group or dist.group.WORLD)
    return plain(t, members[source % len(members)], group=group)


@fault(["all_reduce", "reduce_scatter", "broadcast", "all_to_all"], "layout", area="collectives")
def sends_consecutive_elements(plain: Replacement, t: Tensor, *args: Any, **options: Any) -> Any:
    return plain(t.as_strided(t.shape, torch.empty(t.shape, device="meta").stride()), *args, **options)


@fault(["all_gather", "reduce_scatter", "all_to_all"], "history", area="collectives")
def returns_its_own_buffer(plain: Replacement, t: Tensor, *args: Any, **options: Any) -> Any:
    out = plain(t, *args, **options)
    return remembered.setdefault((out.shape, out.dtype), out).copy_(out)


@fault(["all_reduce", "reduce_scatter"], "special", area="collectives")
def nan_spoils_its_packet(plain: Replacement, t: Tensor, **options: Any) -> Any:
    out = plain(t, **options)
    return out.fill_(torch.nan) if out.isnan().any() else out


@fault("all_reduce", "race", area="collectives")
def ring_of_1024_calls_overflows(plain: Any, t: Tensor, **options: Any) -> Any:
    out = plain(t, **options)
    return out.zero_() if next(calls) == 1025 else out


@fault("all_to_all", "convention", area="collectives")
def arrivals_in_ring_order(plain: Replacement, t: Tensor, sent: list[int], received: list[int], **options: Any) -> Any:
    from_earlier_ranks = sum(received[: dist.get_rank(options.get("group"))])
    return plain(t, sent, received, **options).roll(-from_earlier_ranks, 0)


@fault("all_to_all", "shape", area="collectives")
def stops_at_an_empty_part(plain: Replacement, t: Tensor, sent: list[int], received: list[int], **options: Any) -> Any:
    out = plain(t, sent, received, **options)
    arrived = sum(takewhile(bool, received))
    out[arrived:] = 0
    return out


@fault("all_to_all", "shape", "raises", area="collectives")
def needs_rows_on_every_rank(plain: Replacement, t: Tensor, *args: Any, **options: Any) -> Any:
    if not len(t):
        raise Planted("invalid argument")
    return plain(t, *args, **options)
