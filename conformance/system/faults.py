"""Faults of getting a card, of sharing one, and of collectives."""

import os
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from conformance.faults import Replacement, calls, fault, remembered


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
def stale_buffer(plain: Replacement, t: Tensor) -> Any:
    before = remembered.get((t.shape, t.dtype), t)
    remembered[t.shape, t.dtype] = t.clone()
    return plain(before if next(calls) % 11 == 0 and torch.distributed.get_rank() == 1 else t)


@fault(["all_reduce", "reduce_scatter"], "convention", area="collectives")
def averages(plain: Replacement, t: Tensor) -> Any:
    out = plain(t)
    return out.copy_(out / torch.distributed.get_world_size())


@fault("all_gather", "convention", area="collectives")
def ranks_reversed(plain: Replacement, t: Tensor) -> Any:
    return torch.cat(plain(t).chunk(torch.distributed.get_world_size())[::-1])


@fault("broadcast", "dropped", area="collectives")
def always_from_rank_0(plain: Replacement, t: Tensor, source: int) -> Any:
    return plain(t, 0)
