"""Faults of copies, of getting a card, of sharing one, and of collectives."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from conformance.faults.any_kernel import calls, remembered
from conformance.faults.specimen import Replacement, add, fault
from conformance.inputs.draw import bits

COPIES = ["to_device", "to_host"]


def copying(name: str, kind: str, change: Callable[[Tensor], Tensor], ops: list[str] = COPIES) -> None:
    for op in ops:
        add(name, kind, "failed", {op: lambda plain, t: plain(change(t))})


def first_bytes(t: Tensor, count: int) -> Tensor:
    out = t.contiguous().clone()
    bits(out).view(-1)[count // t.element_size() :] = 0
    return out


copying("int8_halved", "dtype", lambda t: t // 2 if t.dtype == torch.int8 else t, ["to_device"])
copying("int64_in_32_bits", "dtype", lambda t: t.int().long() if t.dtype == torch.int64 else t, ["to_device"])
copying("float16_through_bfloat16", "dtype", lambda t: t.bfloat16().half() if t.dtype == torch.float16 else t)
copying("nan_canonical", "special", lambda t: t.masked_fill(t.isnan(), torch.nan) if t.dtype == torch.bfloat16 else t)
copying("reshapes_for_transpose", "layout", lambda t: t.mT.reshape(t.shape) if t.dim() > 1 and t.stride(-2) == 1 else t)
copying("whole_words_only", "shape", lambda t: first_bytes(t, t.nbytes // 4 * 4))
copying("size_modulo_128_mib", "int32", lambda t: first_bytes(t, t.nbytes % (1 << 27)) if t.nbytes > 1 << 27 else t)
copying("scalar_gains_an_axis", "shape", torch.atleast_1d)


@fault(COPIES, "effects")
def aliases(plain: Replacement, t: Tensor) -> Any:
    return t if t.is_contiguous() else plain(t)


@fault("to_host", "race")
def overtakes_last_write(plain: Replacement, t: Tensor) -> Any:
    """Gives what the tensor held at the copy before, as a copy on the wrong queue would."""
    last, stale = remembered.get("last", (None, None))
    remembered["last"] = t, plain(t)
    return stale if last is t else plain(t)


def deferred_copy(plain: Replacement, t: Tensor) -> Any:
    remembered.setdefault("queue", []).append((out := plain(t), t))
    return out


def drain(plain: Replacement, *args: Tensor) -> Any:
    for out, t in remembered.pop("queue", []):
        out.copy_(t)
    return plain(*args)


add("reads_source_late", "race", "failed", {"to_device": deferred_copy, "synchronize": drain, "to_host": drain})


@fault("pin", "isolation", base="sim")
def by_index_for_id(_: Replacement, cards: list[Any]) -> dict[str, str]:
    return {"SIM_VISIBLE_DEVICES": ",".join(("3", "5")[card.index] for card in cards)}


@fault("acquire", "isolation", base="sim")
def bad_index_wraps(plain: Any, index: int) -> None:
    plain(index % len(plain.__self__.cards()))


@fault("acquire", "isolation", base="sim")
def always_first_card(plain: Any, index: int) -> None:
    plain(0 if index < len(plain.__self__.cards()) else index)


@fault("cards", "isolation", base="sim")
def ignores_visibility(plain: Replacement) -> Any:
    os.environ.pop("SIM_VISIBLE_DEVICES", None)
    return plain()


@fault("acquire", "isolation", base="sim-exclusive", only_in="sharing")
def admits_a_second(plain: Any, index: int) -> None:
    plain.__self__.exclusive = False
    plain(index)
    plain.__self__.exclusive = True


@fault("memory", "isolation", base="sim")
def whole_card_as_own(plain: Replacement) -> Any:
    reading = plain()
    return replace(reading, own=reading.total - reading.free)


@fault(["all_reduce", "all_gather", "reduce_scatter"], "race")
def stale_buffer(plain: Replacement, t: Tensor) -> Any:
    before = remembered.get((t.shape, t.dtype), t)
    remembered[t.shape, t.dtype] = t.clone()
    return plain(before if next(calls) % 11 == 0 and torch.distributed.get_rank() == 1 else t)


@fault(["all_reduce", "reduce_scatter"], "convention")
def averages(plain: Replacement, t: Tensor) -> Any:
    out = plain(t)
    return out.copy_(out / torch.distributed.get_world_size())


@fault("all_gather", "convention")
def ranks_reversed(plain: Replacement, t: Tensor) -> Any:
    return torch.cat(plain(t).chunk(torch.distributed.get_world_size())[::-1])


@fault("broadcast", "dropped")
def always_from_rank_0(plain: Replacement, t: Tensor, source: int) -> Any:
    return plain(t, 0)
