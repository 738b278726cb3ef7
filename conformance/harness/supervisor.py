"""The process that starts, reaps and, whatever becomes of the run, ends all device processes.

It sits in a session of its own, out of reach of signals sent to the run. Each connection to it stands for one child,
which is killed with its descendants when the connection closes; all are when its own standard input does. A connection
brings descriptors and a line of JSON, and gets back a line with the child's id and later one with its exit status.
It imports torch without plugins and computes nothing, so a fork of it is a sound and instant start for a backend that
needs no plugin. Every other process is a new interpreter in the user's own environment.

A new interpreter serves a backend with a plugin or with variables of its own, the cases about a process's start or
exit, `doctor`, and every device process if importing torch has started a thread, as a driver would.
"""

import contextlib
import json
import os
import pkgutil
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from conformance.harness.runtime import HOST_ENVIRONMENT, die_with_parent, for_keeps, python_command, reuse_memory

SOCKET = "supervisor"
CAN_FORK = sys.platform == "linux"
#: What most device processes would otherwise do for themselves: modules to import, and functions to call.
PRELOADED = (
    *("backends.cpu", "psutil", "conformance.device.server", "conformance.system.ranks"),
    *("conformance.ops.generator.programs", "conformance.models.decoder.programs"),
    "conformance.ops.declaration:declared",
)


class Supervisor:
    """The run's handle on that process, and the scratch folder that the process removes at its end."""

    def __init__(self, preloaded: Sequence[str] = PRELOADED) -> None:
        """With nothing `preloaded` it imports no torch, and so works where torch does not."""
        # A socket's path may be only about 100 bytes long.
        parent = None if len(tempfile.gettempdir()) < 64 else "/tmp"
        self.scratch = Path(tempfile.mkdtemp(prefix="conformance-", dir=parent))
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(self.scratch / SOCKET))
            listener.listen(128)
            self.process = subprocess.Popen(
                python_command(__name__, str(listener.fileno()), str(self.scratch), *preloaded),
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )

    def close(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.communicate(timeout=30)


def become_device(environment: dict[str, str], warm: bool, data: int, output: int) -> NoReturn:
    """In a fork: leave the supervisor's group, signals and descriptors behind, and serve."""
    try:
        os.setpgid(0, 0)
        die_with_parent()
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        for standard, descriptor in enumerate([os.open(os.devnull, os.O_RDONLY), output, output]):
            os.dup2(descriptor, standard)
        os.closerange(3, data)
        os.closerange(data + 1, 4096)
        if not warm:
            os.set_inheritable(data, True)
            os.execve(sys.executable, python_command("conformance.device.server", str(data)), environment)
        os.environ.clear()
        os.environ.update(environment)
        from conformance.device.server import serve

        serve(data)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def kill_group(pid: int) -> None:
    for kill in (os.kill, os.killpg):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)


def reap(children: dict[int, socket.socket]) -> None:
    while children:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if not pid:
            return
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)
        if line := children.pop(pid, None):
            with line, contextlib.suppress(OSError):
                line.sendall(b"%d\n" % os.waitstatus_to_exitcode(status))


def start(line: socket.socket, children: dict[int, socket.socket], user_environment: dict[str, str]) -> None:
    descriptors = socket.recv_fds(line, 1, 2)[1]
    with line.makefile("rb") as stream:
        request = stream.readline()
    # Half a line is from a client that was killed meanwhile.
    if request.endswith(b"\n"):
        # Another thread is the mark of a driver that something started on import, and no driver survives a fork.
        alone = CAN_FORK and len(os.listdir("/proc/self/task")) == 1
        if not (pid := os.fork()):
            wanted = json.loads(request)
            become_device(user_environment | wanted["variables"], wanted["warm"] and alone, *descriptors)
        children[pid] = line
        with contextlib.suppress(OSError):
            line.sendall(b"%d\n" % pid)
    for descriptor in descriptors:
        os.close(descriptor)


def preload(names: list[str]) -> None:
    os.environ.update(HOST_ENVIRONMENT)
    reuse_memory()
    # If this fails, a child meets the same error and reports it.
    with for_keeps(), contextlib.suppress(Exception):
        import torch

        torch.empty(1)  # The allocator reads its variables at first use, and a child gets the user's back.
        for name in names:
            if callable(found := pkgutil.resolve_name(name)):
                found()


def main() -> None:
    listener, scratch = socket.socket(fileno=int(sys.argv[1])), sys.argv[2]
    user_environment = dict(os.environ)
    children: dict[int, socket.socket] = {}
    doomed: set[socket.socket] = set()
    wake, waker = socket.socketpair()
    waker.setblocking(False)
    signal.set_wakeup_fd(waker.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        if names := sys.argv[3:]:
            preload(names)
        while True:
            doomed &= set(children.values())
            living = set(children.values()) - doomed
            ready, _, _ = select.select([sys.stdin, wake, listener, *living], [], [])
            if sys.stdin in ready:
                return
            for pid, line in children.items():
                if line in ready:
                    kill_group(pid)
                    doomed.add(line)
            if wake in ready:
                wake.recv(4096)
                reap(children)
            if listener in ready:
                start(listener.accept()[0], children, user_environment)
    finally:
        for pid in children:
            kill_group(pid)
        shutil.rmtree(scratch, ignore_errors=True)
        for pid in children:
            os.waitpid(pid, 0)
        os._exit(0)
