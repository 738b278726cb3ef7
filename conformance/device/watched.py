"""The one way from the suite to an adapter. It checks answers, waits for each method, and notes whose kernel ran."""

import inspect
import re
import sys
import traceback
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING, Any

from backends import registry
from backends.spec import Unsupported
from conformance.device.answers import ANSWERS, AdapterSlip, ask
from reports.record import Mode, Origin

if TYPE_CHECKING:
    from backends.base import Backend as LikeBackend
    from conformance.device.placing import Placed
else:
    LikeBackend = object  # Importing the class would import torch, which must wait for a process's variables.

UNKNOWN_KEYWORD = re.compile(r"(\S+)\(\) got an unexpected keyword argument '(\w+)'")


def name_no_kernel(kernel: str, *, fused: bool) -> None:
    pass


class Watched(LikeBackend):
    """The backend as programs see it: each method is noted and waited for. Through `raw`, neither happens."""

    raw: LikeBackend

    def __init__(self) -> None:
        self.watched: frozenset[str] = frozenset()
        self.mode: Mode = "eager"
        self.placed_before_error: list[Placed] = []
        self.forget()

    def forget(self) -> None:
        """Start on the next program."""
        #: The method under way, and whether it raised at its first call, as one does that checks its arguments.
        self.op, self.refused = "", False
        self._returned: set[str] = set()
        self.methods: set[tuple[str, Origin]] = set()
        self.kernels: dict[str, bool] = {}
        self.placed: list[Placed] = []
        self.compiled: dict[str, Callable[..., Any]] = {}
        self._origins: list[Origin] = []

    def watch(self, raw: LikeBackend) -> None:
        from backends.base import METHODS

        self.raw, self.watched = raw, METHODS
        self.overridden = registry.overridden(type(raw)) | (METHODS & vars(raw).keys())
        self._inherited_modules = {cls.__module__ for cls in registry.inherited(type(raw))}
        vars(raw)["ran"] = self._ran
        if "attend" in self.overridden:
            vars(raw)["attend"] = partial(self._call_override, raw.attend)

    def note(self, *methods: str) -> None:
        """For a program that calls these through `raw`."""
        self.methods |= {(name, "own" if name in self.overridden else "inherited") for name in methods}

    def unwatched(self, op: str, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run `fn` with nothing noted, since a compiler would trace the noting too. An error is blamed on `op`."""
        own = vars(self.raw)
        hooks: dict[str, Any] = {name: own.pop(name) for name in ("ran", "attend") if name in own}
        self.op, own["ran"] = op, name_no_kernel
        try:
            result = fn(*args, **kwargs)
        finally:
            own.update(hooks)
        self.op = ""
        return result

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name in self.watched:
                return partial(self._call, name)
            return ask(self.raw, name) if name in ANSWERS else getattr(self.raw, name)

    def _call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        method = getattr(self.raw, name)
        self.op, self.refused, self._origins = name, False, []
        try:
            if name in self.overridden:
                result = self._call_override(method, *args, **kwargs)
            else:
                result = method(*args, **kwargs)
        except Exception as error:
            self.refused = name not in self._returned
            if isinstance(error, TypeError):
                decline_if_new_option(self.raw, name, kwargs, error)
            raise
        finally:
            origins = set(self._origins) or {"inherited"}
            self.methods.add((name, origins.pop() if len(origins) == 1 else "composed"))
        self._returned.add(name)
        # So that a late error is blamed on its own op.
        self.raw.synchronize()
        self.op = ""
        return result

    def _call_override(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """An override that names no kernel, and hands on to none, is itself the kernel."""
        named_before = len(self._origins)
        try:
            return method(*args, **kwargs)
        finally:
            if len(self._origins) == named_before:
                self._origins.append("own")
                self.kernels[getattr(method, "__qualname__", self.op)] = True

    def _is_inherited(self, frame: FrameType) -> bool:
        return frame.f_globals.get("__name__") in self._inherited_modules

    def _ran(self, kernel: str, *, fused: bool) -> None:
        if not isinstance(kernel, str) or not isinstance(fused, bool):
            given = f"{type(kernel).__name__} and {type(fused).__name__}"
            raise AdapterSlip(f"the adapter's call of `ran` is wrong: it takes a str and a bool, not {given}")
        self.kernels[str.__str__(kernel)] = fused
        caller = sys._getframe(1)
        inherited = (frame for frame, _ in traceback.walk_stack(caller) if self._is_inherited(frame))
        if not self._is_inherited(caller):
            self._origins.append("own" if fused else "composed")
        elif self.op in self.overridden and all(frame.f_code.co_name != self.op for frame in inherited):
            # An override that builds on another inherited method, such as `attend`.
            self._origins.append("composed")
        else:
            self._origins.append("inherited")
        type(self.raw).ran(self.raw, kernel, fused=fused)


def decline_if_new_option(adapter: object, name: str, kwargs: dict[str, Any], error: TypeError) -> None:
    """An adapter written before a method gained an option declines the cases that need it."""
    from backends.base import Backend

    found = UNKNOWN_KEYWORD.search(str(error))
    if not found:
        return
    function, keyword = found.groups()
    owners = (adapter, *type(adapter).__mro__)
    members = [vars(owner).get(each) for owner in owners for each in (name, "attend")]
    is_the_override = any(getattr(member, "__qualname__", None) == function for member in members)
    caller = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][-1]
    # An override that names the option means to serve it, so a library that then refuses it is an error.
    if not is_the_override and keyword in caller.f_code.co_varnames:
        return
    if keyword == "unequal_heads":
        raise Unsupported("the adapter's attend does not take values of another head size (`unequal_heads`)") from None
    parameters = inspect.signature(getattr(Backend, name)).parameters
    if keyword in kwargs and parameters[keyword].default is not inspect.Parameter.empty:
        raise Unsupported(f"the adapter's {name} does not take the option `{keyword}`") from None
