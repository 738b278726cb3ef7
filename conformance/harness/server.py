"""Inside a device process: run each program that arrives, and answer with its result or its error."""

import faulthandler
import os
import resource
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from backends import registry
from backends.spec import Unsupported
from conformance.harness.verdict import Violation
from conformance.harness.wire import Wire

#: The contract's methods and the collectives. Each is followed by a synchronize, so a late error blames its own op.
METHODS = frozenset(
    {"to_device", "to_host", "swiglu", "attention", "varlen_attention", "paged_attention", "write_kv_cache"}
    | {"rms_norm", "rope", "linear", "cast", "scaled_matmul"}
    | {"generator", "stock_generator", "manual_seed", "uniform_", "normal_", "exponential_", "random_", "multinomial"}
    | {"all_reduce", "all_gather", "reduce_scatter", "broadcast"}
)

#: What a test keeps in this process, by handle, until its case ends.
kept: dict[int, Any] = {}


def resolve(number: int) -> Any:
    return kept[number]


@dataclass(frozen=True)
class Handle:
    """Stands for an object in a device process, and turns into it on arrival there."""

    number: int

    def __reduce__(self) -> tuple[Any, ...]:
        return resolve, (self.number,)


@dataclass
class Reply:
    kind: Literal["value", "unsupported", "violation", "unknown", "error"]
    value: Any
    trace: str = ""
    op: str = ""  #: The backend method that raised.
    methods: set[str] = field(default_factory=set)
    kernels: dict[str, bool] = field(default_factory=dict)


class Watched:
    """The backend as programs see it: notes which methods run, and waits for each. `raw` does neither."""

    def __init__(self) -> None:
        self.raw: Any = None
        self.op = ""
        self.methods: set[str] = set()
        self.kernels: dict[str, bool] = {}

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.raw, name)
        if name not in METHODS:
            return found

        def call(*args: Any, **kwargs: Any) -> Any:
            self.op = name
            self.methods.add(name)
            if not (getattr(found, "__module__", None) or "").startswith("backends."):
                self.kernels.setdefault(getattr(found, "__qualname__", name), False)
            result = found(*args, **kwargs)
            self.raw.synchronize()
            self.op = ""
            return result

        return call


def build(backend: Watched, name: str, threads: int) -> None:
    backend.raw = registry.load(name)()
    backend.raw.load()
    sys.modules["torch"].set_num_threads(threads)


def finish(backend: Watched, stderr: str) -> list[str]:
    """End a case: surface its late errors, drop what it kept, and say what fell back to the host."""
    backend.synchronize()
    kept.clear()
    return list(backend.host_fallbacks(stderr))


def describe(error: BaseException) -> str:
    """The error and its causes, since some plugins raise an empty one on top of the real one."""
    lines: list[str] = []
    link: BaseException | None = error
    while link is not None and len(lines) < 5:
        lines.append(f"{type(link).__name__}: {link}".strip())
        link = link.__cause__
    return "\ncaused by ".join(lines)


def answer(backend: Watched, program: Callable[..., Any], args: Any, kwargs: Any, keep: int | None) -> Reply:
    try:
        value = program(backend, *args, **kwargs)
    except Unsupported as limit:
        return Reply("unsupported", str(limit))
    except Violation as violation:
        return Reply("violation", (violation.rule, str(violation)))
    except registry.UnknownBackend as error:
        return Reply("unknown", str(error))
    except BaseException as error:
        if backend.raw and isinstance(error, Exception) and (reason := backend.raw.documented_limit(error)):
            return Reply("unsupported", reason)
        return Reply("error", describe(error), traceback.format_exc())
    if keep is not None:
        kept[keep], value = value, None
    return Reply("value", value)


def serve(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    # A planted or real crash must not fill the disk, or stall the run, with a core of the whole card's mappings.
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    # Last, so that `--backend module:Class` finds the user's module and nothing of theirs shadows ours.
    sys.path.append(os.getcwd())
    wire, backend = Wire(socket.socket(fileno=descriptor)), Watched()
    while True:
        try:
            request = wire.receive()
        except ConnectionError:
            return
        backend.op, backend.methods, backend.kernels = "", set(), {}
        reply = answer(backend, *request)
        reply.op, reply.methods, reply.kernels = backend.op, backend.methods, backend.kernels
        reply.kernels |= vars(backend.raw).pop("kernels_run", {}) if backend.raw else {}
        sys.stdout.flush()
        sys.stderr.flush()
        wire.send(reply)
        del request, reply


def main() -> None:
    serve(int(sys.argv[1]))
