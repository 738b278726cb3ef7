"""Faults of copies between host and device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from conformance.faults import Replacement, add, fault, remembered
from conformance.oracle.tensors import bits

COPIES = ["to_device", "to_host"]


def copying(name: str, kind: str, change: Callable[[Tensor], Tensor], ops: list[str] = COPIES) -> None:
    for op in ops:
        add(name, kind, "failed", {op: lambda plain, t: plain(change(t))}, area="weights")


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


@fault(COPIES, "effects", area="weights")
def aliases(plain: Replacement, t: Tensor) -> Any:
    return t if t.is_contiguous() else plain(t)


@fault("to_host", "race", area="weights")
def overtakes_last_write(plain: Replacement, t: Tensor) -> Any:
    """Gives what the tensor held at the copy before, as a copy on the wrong queue would."""
    last, stale = remembered.get("last", (None, None))
    remembered["last"] = t, plain(t)
    return stale if last is t else plain(t)


def deferred_copy(plain: Replacement, t: Tensor) -> Any:
    out = plain(t)
    remembered.setdefault("queue", []).append((out, t))
    return out


def drain(plain: Replacement, *args: Tensor) -> Any:
    for out, t in remembered.pop("queue", []):
        out.copy_(t)
    return plain(*args)


deferring: dict[str, Replacement] = {"to_device": deferred_copy, "synchronize": drain, "to_host": drain}
add("reads_source_late", "race", "failed", deferring, area="weights")
