"""The process that starts, reaps and, whatever becomes of the run, ends all device processes.

It sits in a session of its own, out of reach of signals sent to the run. Each connection to it stands for one device
process, which is killed with its descendants when the connection closes; all are when its own standard input does.
It imports torch without plugins and computes nothing, so a fork of it is a sound and instant start for a backend that
needs no plugin. Every other process is a new interpreter in the user's own environment.
"""

import contextlib
import ctypes
import json
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from typing import NoReturn

SOCKET = "nursery"
NO_PLUGINS = {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
#: For processes that compute on the host: huge pages, and no thread that spins while the other side works.
HOST_ENVIRONMENT = NO_PLUGINS | {"THP_MEM_ALLOC_ENABLE": "1", "OPENBLAS_NUM_THREADS": "1", "OMP_WAIT_POLICY": "PASSIVE"}


def die_with_parent(number: int = signal.SIGKILL) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(1, int(number))  # PR_SET_PDEATHSIG


def reuse_memory() -> None:
    """Have glibc keep freed memory for the next tensor, instead of faulting its pages in afresh each time."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(-1, 128 << 20)  # M_TRIM_THRESHOLD
        mallopt(-3, 32 << 20)  # M_MMAP_THRESHOLD


def python_command(module: str, *args: str) -> list[str]:
    """Run a module's `main` with this process's import path, so that no file of the user's shadows ours."""
    path = [os.path.abspath(entry) for entry in sys.path]
    return [sys.executable, "-c", f"import sys; sys.path[:] = {path!a}; from {module} import main; main()", *args]


class Nursery:
    """The run's handle on that process, and the scratch folder that the process removes at its end."""

    def __init__(self) -> None:
        # A socket's path may be only about 100 bytes long.
        self.scratch = Path(
            tempfile.mkdtemp(prefix="conformance-", dir=None if len(tempfile.gettempdir()) < 64 else "/tmp")
        )
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(self.scratch / SOCKET))
            listener.listen(128)
            self.process = subprocess.Popen(
                python_command(__name__, str(listener.fileno()), str(self.scratch)),
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )

    def close(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.communicate(timeout=30)


def become_device(environment: dict[str, str], warm: bool, data: int, log: int) -> NoReturn:
    try:
        os.setpgid(0, 0)
        die_with_parent()
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.closerange(3, data)
        os.closerange(data + 1, 4096)
        if not warm:
            os.set_inheritable(data, True)
            os.execve(sys.executable, python_command("conformance.harness.server", str(data)), environment)
        os.environ.clear()
        os.environ.update(environment)
        from conformance.harness.server import serve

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
    while children and (ended := os.waitpid(-1, os.WNOHANG))[0]:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(ended[0], signal.SIGKILL)
        if line := children.pop(ended[0], None):
            with line, contextlib.suppress(OSError):
                line.sendall(b"%d\n" % os.waitstatus_to_exitcode(ended[1]))


def preload() -> None:
    os.environ.update(HOST_ENVIRONMENT)
    reuse_memory()
    # If this fails, a child meets the same error and reports it.
    with contextlib.suppress(Exception):
        import gc

        import backends.cpu  # noqa: F401
        import conformance.harness.bench
        import conformance.programs.sampling
        import conformance.programs.weights  # noqa: F401

        gc.freeze()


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
        preload()
        while True:
            doomed &= set(children.values())
            ready = select.select([sys.stdin, wake, listener, *set(children.values()) - doomed], [], [])[0]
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
                line = listener.accept()[0]
                message, descriptors, _, _ = socket.recv_fds(line, 1 << 16, 2)
                if not message:
                    continue
                variables, warm = json.loads(message)
                if not (pid := os.fork()):
                    become_device(user_environment | variables, warm, *descriptors)
                children[pid] = line
                for descriptor in descriptors:
                    os.close(descriptor)
                with contextlib.suppress(OSError):
                    line.sendall(b"%d\n" % pid)
    finally:
        for pid in children:
            kill_group(pid)
        shutil.rmtree(scratch, ignore_errors=True)
        for pid in children:
            os.waitpid(pid, 0)
        os._exit(0)
