"""The `device` that a test talks to: a device process, for the length of one case."""

import itertools
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from backends.registry import UnknownBackend
from backends.spec import Unsupported
from conformance.device import blame, server
from conformance.device.server import Handle, Program
from conformance.harness.boundary import OWN_FRAMES, cleaned
from conformance.harness.errors import AdapterFault, DeviceFault, HelperFault, HostFault
from conformance.harness.output import SEARCHED
from conformance.harness.process import Process
from conformance.oracle.rules import Observations, Violation

#: The replies that are an exception with only a message.
RAISED = {
    "unsupported": Unsupported,
    "unknown": UnknownBackend,
    "slip": AdapterFault,
    "helper": HelperFault,
    "host": HostFault,
}


class Judged(NamedTuple):
    """A kernel call that a case made, kept for `conformance repro`."""

    call: Any
    again: Any = None  #: `again(device, call)` judges a smaller call alike; None where one call proves nothing.


class Device:
    """Runs programs, `program(backend, *args)`, within the case's time limit."""

    def __init__(self, process: Process, observed: Observations, seconds: float, holds_card: bool = True) -> None:
        self.process, self.observed, self.holds_card = process, observed, holds_card
        self.check = observed.check
        self.limit = self.seconds_left = seconds
        #: The device has raised, so only a new process is trustworthy.
        self.tainted = False
        self.judged: list[Judged] = []
        self._numbers = itertools.count()
        self._allowances: deque[float | None] = deque()

    def submit(self, program: Program, *args: Any, allowance: float | None = None, **kwargs: Any) -> None:
        """Start a program; `result` gives the answers in order. With an `allowance`, it is off the case's clock."""
        self._send(program, args, kwargs, None, allowance)

    def run_within(self, allowance: float, program: Program, *args: Any) -> Any:
        """Run a program off the case's clock."""
        self.submit(program, *args, allowance=allowance)
        return self.result()

    def run(self, program: Program, *args: Any, **kwargs: Any) -> Any:
        self.submit(program, *args, **kwargs)
        return self.result()

    def keep(self, program: Program, *args: Any, **kwargs: Any) -> Handle:
        """Run a program and leave its result in the process. Passed to a later program, the handle becomes it."""
        handle = Handle(next(self._numbers))
        self._send(program, args, kwargs, handle.number, None)
        self.result()
        return handle

    def result(self) -> Any:
        reply = self._timed(self._allowances.popleft(), self.process.receive)
        self.observed.methods |= reply.methods
        self.observed.kernels |= {cleaned(name): fused for name, fused in reply.kernels.items()}
        if reply.kind in RAISED:
            raise RAISED[reply.kind](reply.value)
        if reply.kind == "violation":
            raise Violation(reply.rule, reply.value)
        if reply.kind == "error":
            self.tainted = True
            stderr = self.process.output.shown() + OWN_FRAMES.sub("", reply.trace)
            fault = DeviceFault("error", reply.value, op=reply.op, stderr=stderr)
            fault.immediate = reply.refused
            raise fault
        return reply.value

    def finish(self) -> None:
        """End the case in the process, which may still raise what was queued."""
        while self._allowances:
            self.result()
        if fallbacks := self.run(server.finish, self.process.output.searchable()):
            # Some runtimes warn once per op and process, so a second case would hear nothing.
            self.tainted = True
            if doubt := self.run(blame.of_fallbacks, fallbacks, {method for method, _ in self.observed.methods}):
                raise HelperFault(doubt)
            raise Violation("device.no-fallback", f"ran on the host instead: {', '.join(fallbacks)}")
        if self.process.output.overflowed:
            self.tainted = True
            printed = f"the device printed over {SEARCHED >> 20} MiB of distinct lines in one case"
            raise HostFault(f"{printed}, too much to search for fallbacks: lower its log level")

    def _send(self, program: Program, args: Any, kwargs: Any, keep: int | None, allowance: float | None) -> None:
        self._timed(allowance, lambda seconds: self.process.send(seconds, program, args, kwargs, keep))
        self._allowances.append(allowance)

    def _timed(self, allowance: float | None, action: Callable[[float], Any]) -> Any:
        on_the_clock = allowance is None
        limit, seconds = (self.limit, self.seconds_left) if allowance is None else (allowance, allowance)
        start = time.monotonic()
        try:
            return action(seconds)
        except DeviceFault as fault:
            if fault.status == "timeout":
                fault.args = (f"the device did not answer within {limit:g} s",)
            raise
        finally:
            if on_the_clock:
                self.seconds_left -= time.monotonic() - start
