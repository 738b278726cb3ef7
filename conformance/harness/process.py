"""One supervised device process, seen from the test's side."""

import contextlib
import json
import os
import re
import signal
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from conformance.device.server import Program, Reply
from conformance.device.wire import Wire
from conformance.harness.boundary import cleaned
from conformance.harness.errors import DeviceFault, HostFault
from conformance.harness.output import Output
from conformance.harness.runtime import NO_PLUGINS
from conformance.harness.supervisor import SOCKET

#: A process in uninterruptible driver sleep outlives SIGKILL; the run goes on without it.
REAP_SECONDS = 30.0


def out_of_memory_kills() -> int:
    """How many processes the host's kernel has killed for want of memory."""
    counters = Path("/proc/vmstat")
    found = re.search(r"^oom_kill (\d+)", counters.read_text(), re.MULTILINE) if counters.exists() else None
    return int(found[1]) if found else 0


class Process:
    def __init__(self, scratch: Path, variables: dict[str, str], *, plugins: bool, cold: bool = False) -> None:
        """`plugins` keeps the user's plugin autoload; without it, and unless `cold`, the start is a quick fork."""
        if not plugins:
            variables = NO_PLUGINS | variables
        request = {"variables": variables, "warm": not plugins and not cold}
        try:
            self.line = socket.socket(socket.AF_UNIX)
            ours, theirs = socket.socketpair()
            for end in (ours, theirs):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 22)
            self.wire, self.output = Wire(ours), Output()
            with theirs, open(self.output.descriptor, "wb") as output:
                self.line.connect(str(scratch / SOCKET))
                socket.send_fds(self.line, [b" "], [theirs.fileno(), output.fileno()])
            self.line.sendall(json.dumps(request).encode() + b"\n")
            self.news = self.line.makefile("rb", buffering=0)
            self.pid = int(self.news.readline())
        except (OSError, ValueError) as error:
            raise HostFault(f"could not start a device process: {error}") from error
        self.ended, self.kills_before = False, out_of_memory_kills()
        self.exit_code: int | None = None

    def wait(self, seconds: float) -> bool:
        """Whether the process has ended within that time."""
        if not self.ended:
            self.line.settimeout(seconds)
            try:
                news = self.line.recv(64)
            except (TimeoutError, BlockingIOError):
                return False
            except ConnectionError:
                news = b""
            self.ended, self.exit_code = True, int(news) if news else None
        return True

    def kill(self) -> None:
        if not self.ended:
            with contextlib.suppress(OSError):
                self.line.shutdown(socket.SHUT_WR)
            self.wait(REAP_SECONDS)
            self.ended = True

    def exit(self, seconds: float) -> bool:
        """Let the process return from its main function, and say whether it did in time."""
        with contextlib.suppress(OSError):
            self.wire.connection.shutdown(socket.SHUT_WR)
        return self.wait(seconds)

    def close(self) -> None:
        self.kill()
        for resource in (self.news, self.line, self.wire.connection, self.output):
            resource.close()

    def send(self, seconds: float, program: Program, args: Any, kwargs: Any, keep: int | None) -> None:
        with self._supervised(seconds):
            self.wire.send((program, args, kwargs, keep))

    def receive(self, seconds: float) -> Reply:
        with self._supervised(seconds):
            reply: Reply = cleaned(self.wire.receive())
        return reply

    @contextlib.contextmanager
    def _supervised(self, seconds: float) -> Iterator[None]:
        self.wire.deadline = time.monotonic() + seconds
        try:
            yield
        except TimeoutError:
            # faulthandler prints where the process hangs, even while native code holds the GIL.
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGUSR1)
            self.wait(0.1)
            self.kill()
            raise DeviceFault("timeout", "the device did not answer in time", stderr=self.output.shown()) from None
        except ConnectionError:
            self.wait(5)
            self.kill()
            raise self._death() from None

    def _death(self) -> Exception:
        if self.exit_code is None:
            return HostFault("the process that supervises device processes is gone")
        if self.exit_code == -signal.SIGKILL and out_of_memory_kills() > self.kills_before:
            return HostFault("the host ran out of memory and killed the device process")
        stderr = self.output.shown()
        if self.exit_code >= 0:
            return DeviceFault("crashed", f"the device process exited with status {self.exit_code}", stderr=stderr)
        names = {known.value: known.name for known in signal.Signals}
        name = names.get(-self.exit_code, f"signal {-self.exit_code}")
        return DeviceFault("crashed", f"the device process died of {name}", signal=name, stderr=stderr)
