"""A specimen is a plain backend with some methods replaced, and the verdict that it deserves.

Each family's `faults.py` adds its own. Every one is also a backend: `--backend conformance.faults:NAME`.

Some faults of 32-bit indices use a smaller limit, so that they show without gigabytes of memory. For the faults of
compiled code, a plain function stands in for the compiler.
"""

import importlib
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from backends import registry
from conformance.ops.declaration import declared
from conformance.oracle.tensors import INTEGERS
from reports.record import Mode

#: A replacement for one method. It gets the plain method first, then the call's arguments.
Replacement = Callable[..., Any]
T = TypeVar("T", bound=Replacement)
#: `raises` is for a fault that is itself an error or a crash; from any other, those are accidents and catch nothing.
Deserves = Literal["failed", "degraded", "raises", "passed", "passed-or-degraded"]

_known: dict[str, "Specimen"] = {}
# A device process is new for each specimen, so each has these to itself.
calls = itertools.count(1)
remembered: dict[object, Any] = {}


class Planted(RuntimeError):
    """What a fault raises on purpose."""


@dataclass(frozen=True)
class Specimen:
    name: str
    kind: str
    deserves: Deserves
    replacements: dict[str, Replacement]
    area: str
    base: str = "cpu"
    report: str = ""  #: The link to the public bug report that it imitates.
    depth: str = "standard"  #: `full` if its trigger needs gigabytes written, which no default case can afford.
    mode: Mode = "eager"

    @property
    def is_fault(self) -> bool:
        return not self.deserves.startswith("passed")

    def backend(self) -> type:
        base = registry.load(self.base)

        def method(op: str) -> Callable[..., Any]:
            def replaced(backend: Any, *args: Any, **kwargs: Any) -> Any:
                return self.replacements[op](getattr(base, op).__get__(backend), *args, **kwargs)

            replaced.__qualname__ = self.name
            return replaced

        return type(self.name, (base,), {op: method(op) for op in self.replacements} | {"simulated": True})


def add(name: str, kind: str, deserves: Deserves, replacements: dict[str, Replacement], **where: Any) -> None:
    """`where` has the `area`, unless the first method is a declared op, and any later field of `Specimen`."""
    method = next(iter(replacements))
    name = f"{method.rstrip('_')}__{name}"
    assert name not in _known, name
    area = where.pop("area", None) or declared()[method].area
    _known[name] = Specimen(name, kind, deserves, replacements, area, **where)


def fault(ops: str | Iterable[str], kind: str, deserves: Deserves = "failed", **where: str) -> Callable[[T], T]:
    """One specimen for each of these methods, named `METHOD__FUNCTION`."""

    def register(replacement: T) -> T:
        for op in [ops] if isinstance(ops, str) else ops:
            add(replacement.__name__, kind, deserves, {op: replacement}, **where)
        return replacement

    return register


def variant(ops: str | Iterable[str], only_must: bool = False, **where: str) -> Callable[[T], T]:
    """A correct kernel. With `only_must` it is known to fall short of a SHOULD, and may be `degraded`."""
    if only_must:
        return fault(ops, "MUST only", "passed-or-degraded", **where)
    return fault(ops, "exact", "passed", **where)


@cache
def specimens() -> dict[str, Specimen]:
    from conformance.ops.faults import plant_in_every_op

    package = Path(__file__).parent
    for path in sorted(package.glob("*/**/faults*.py")):
        module = path.relative_to(package.parent).with_suffix("")
        importlib.import_module(".".join(module.parts))
    plant_in_every_op()
    return _known


def __getattr__(name: str) -> type:
    """What makes each specimen a backend of this module."""
    if not name.startswith("_") and "__" in name and name in specimens():
        return specimens()[name].backend()
    raise AttributeError(name)


def to_bits(t: Tensor, bits: int, truncate: bool = False) -> Tensor:
    """float32 with only this many significant bits, as TF32 keeps 11."""
    wide = t.float()
    dropped = 24 - bits
    words = wide.contiguous().view(torch.int32)
    if not truncate:
        words = words + (1 << (dropped - 1))  # Half of the last bit that stays.
    rounded = ((words >> dropped) << dropped).view(torch.float32)
    return torch.where(wide.isfinite(), rounded, wide)


def truncated(t: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounded toward zero."""
    nearest = t.to(dtype)
    codes = nearest.view(INTEGERS[dtype.itemsize])
    went_outward = nearest.float().abs() > t.float().abs()
    return (codes - went_outward.to(codes.dtype)).view(dtype)


def through(t: Tensor, dtype: torch.dtype) -> Tensor:
    """float32 that has been stored in `dtype`."""
    return t.to(dtype).float()


def bfloat(t: Tensor) -> Tensor:
    return through(t, torch.bfloat16)


def stored_as(dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """How a kernel for `dtype` may round an intermediate under the MUST rule."""
    if dtype == torch.float32:
        return lambda t: to_bits(t, 11)
    return lambda t: through(t, dtype)
