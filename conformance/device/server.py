"""Inside a device process: run each program that arrives, and answer with its result or its error."""

import errno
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
from backends.spec import Card, Traits, Unsupported
from conformance.device import blame
from conformance.device.answers import AdapterSlip
from conformance.device.watched import Watched
from conformance.device.wire import Wire
from conformance.oracle.rules import Violation
from reports.record import Origin, split_mode

#: Called as `program(backend, *args)` in a device process.
Program = Callable[..., Any]
#: The host's disk, descriptors or memory have run out.
HOST_EXHAUSTED = (errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.ENOMEM)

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


class Variables(dict[str, str]):
    """An environment for another process. Unlike other text from a device it stays as it is, and is never shown."""


@dataclass
class Reply:
    kind: Literal["value", "unsupported", "violation", "unknown", "slip", "helper", "host", "error"]
    value: Any
    trace: str = ""
    rule: str = ""
    op: str = ""  #: The backend method that went wrong.
    refused: bool = False  #: It raised at once, and had not served the program before.
    methods: set[tuple[str, Origin]] = field(default_factory=set)
    kernels: dict[str, bool] = field(default_factory=dict)


def build(backend: Watched, name: str, threads: int) -> None:
    backend.watch(registry.load(name)())
    backend.load()
    backend.mode = split_mode(name)[1]
    sys.modules["torch"].set_num_threads(threads)


def acquire(backend: Watched, index: int) -> Traits:
    backend.acquire(index)
    return backend.traits()


def rank_environments(backend: Watched, cards: list[Card]) -> list[Variables]:
    return [Variables(backend.rank_environment(cards, rank)) for rank in range(len(cards))]


def join(backend: Watched, rank: int, world: int, store: str, seconds: float) -> None:
    backend.join(rank, world, store, seconds)


def finish(backend: Watched, stderr: str) -> list[str]:
    """End a case: surface its late errors, drop what it kept, and say what fell back to the host."""
    backend.synchronize()
    kept.clear()
    backend.placed_before_error = []
    try:
        return backend.host_fallbacks(stderr)
    except (ArithmeticError, AttributeError, LookupError, NameError, TypeError, ValueError) as error:
        raise AdapterSlip(f"the adapter's `host_fallbacks` failed: {describe(error)}") from None


def describe(error: BaseException) -> str:
    """The error and its causes, since some plugins raise an empty one on top of the real one."""
    lines: list[str] = []
    link: BaseException | None = error
    while link is not None and len(lines) < 5:
        lines.append(f"{type(link).__name__}: {link}".strip())
        link = link.__cause__
    return "\ncaused by ".join(lines)


def explain(backend: Watched, error: BaseException) -> Reply:
    if isinstance(error, Unsupported):
        return Reply("unsupported", str(error))
    if isinstance(error, Violation):
        return Reply("violation", str(error), rule=error.rule)
    if isinstance(error, registry.UnknownBackend):
        return Reply("unknown", str(error))
    if isinstance(error, AdapterSlip):
        return Reply("slip", str(error))
    if (isinstance(error, OSError) and error.errno in HOST_EXHAUSTED) or "DefaultCPUAllocator" in str(error):
        return Reply("host", f"the host ran short: {describe(error)}")
    if backend.watched and isinstance(error, Exception):
        if doubt := blame.of_error(backend, error):
            return Reply("helper", doubt)
        if reason := backend.documented_limit(error):
            return Reply("unsupported", reason)
    backend.placed_before_error = backend.placed
    return Reply("error", describe(error), traceback.format_exc())


def answer(backend: Watched, program: Program, args: Any, kwargs: Any, keep: int | None) -> Reply:
    try:
        reply = Reply("value", program(backend, *args, **kwargs))
    except BaseException as error:
        try:
            reply = explain(backend, error)
        except Exception as slip:
            reply = Reply("slip", f"the adapter's `documented_limit` failed on {describe(error)}: {slip}")
    if reply.kind == "value" and keep is not None:
        kept[keep], reply.value = reply.value, None
    reply.op, reply.refused = backend.op, backend.refused
    reply.methods, reply.kernels = backend.methods, backend.kernels
    backend.forget()
    return reply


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
        reply = answer(backend, *request)
        sys.stdout.flush()
        sys.stderr.flush()
        wire.send(reply)
        del request, reply


def main() -> None:
    serve(int(sys.argv[1]))
