"""A specimen is a plain backend with some methods replaced, and the verdict that it deserves."""

import importlib
import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, TypeVar

from backends import registry
from conformance import faults

#: A replacement for one method. It gets the plain method first, then the call's arguments.
Replacement = Callable[..., Any]
T = TypeVar("T", bound=Replacement)
#: `raises` is for a fault that is itself an error or a crash; from any other, those are accidents and catch nothing.
Deserves = Literal["failed", "degraded", "raises", "passed", "passed-or-degraded"]

AREA_OF = {
    **dict.fromkeys(("attention", "varlen_attention", "paged_attention", "write_kv_cache"), "attention"),
    **dict.fromkeys(("linear", "scaled_matmul", "cast"), "matmul"),
    **dict.fromkeys(("to_device", "to_host"), "weights"),
    **dict.fromkeys(("acquire", "pin", "cards"), "acquire"),
    **dict.fromkeys(("all_reduce", "all_gather", "reduce_scatter", "broadcast"), "collectives"),
    "swiglu": "swiglu",
    "rms_norm": "norm",
    "rope": "rope",
    "memory": "sharing",
}
_known: dict[str, "Specimen"] = {}


class Planted(RuntimeError):
    """What a fault raises on purpose."""


@dataclass(frozen=True)
class Specimen:
    name: str
    kind: str
    deserves: Deserves
    replacements: dict[str, Replacement]
    base: str = "cpu"
    only_in: str = ""

    @property
    def area(self) -> str:
        return self.only_in or AREA_OF.get(next(iter(self.replacements)), "generator")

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


def add(name: str, kind: str, deserves: Deserves, replacements: dict[str, Replacement], **where: str) -> None:
    name = f"{next(iter(replacements)).rstrip('_')}__{name}"
    assert name not in _known, name
    _known[name] = Specimen(name, kind, deserves, replacements, **where)


def fault(ops: str | Iterable[str], kind: str, deserves: Deserves = "failed", **where: str) -> Callable[[T], T]:
    """One specimen for each of these methods, named `METHOD__FUNCTION`."""

    def register(replacement: T) -> T:
        for op in [ops] if isinstance(ops, str) else ops:
            add(replacement.__name__, kind, deserves, {op: replacement}, **where)
        return replacement

    return register


def variant(ops: str | Iterable[str], only_must: bool = False) -> Callable[[T], T]:
    """A correct kernel. With `only_must` it is known to fall short of a SHOULD, and may be `degraded`."""
    return fault(ops, "MUST only" if only_must else "exact", "passed-or-degraded" if only_must else "passed")


@cache
def specimens() -> dict[str, Specimen]:
    for module in pkgutil.iter_modules(faults.__path__, f"{faults.__name__}."):
        importlib.import_module(module.name)
    return _known
