"""Examine a machine from child processes, because a broken torch or driver can crash or hang whoever calls it."""

import contextlib
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from backends import machine, registry
from backends.diagnosis import diagnose_stream
from backends.spec import Finding

#: The packages that have a torch-free `host` module.
VENDORS = ("cuda", "hpu", "npu")
#: A first import of torch from a cold network disk is slow.
SECONDS = 60.0
# The working directory comes last: it may hold a user's adapter, but also a folder named like one of ours.
START = "import os, sys; sys.path[:] = sys.argv[1].split(os.pathsep); from backends.probe import serve; serve()"

#: What it means when a child stops at each stage, and what to try.
STAGES = {
    "host": ("host-check-failed", "Asking the driver about its cards", "Read the kernel log; try the vendor's tool."),
    "torch": ("torch-import-failed", "`import torch`", "Restore the torch that came with the vendor's stack."),
    "backend": ("backend-start-failed", "Loading the backend and listing its cards", "Check the plugin and driver."),
}


@dataclass
class Examination:
    """What was found out about one backend."""

    versions: dict[str, str] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    absent: bool = False
    simulated: bool = False


def vendor_of(name: str) -> str | None:
    module = registry.locate(name).partition(":")[0]
    return next((vendor for vendor in VENDORS if f"{module}.".startswith(f"backends.{vendor}.")), None)


def host(vendor: str) -> Any:
    return importlib.import_module(f"backends.{vendor}.host")


def present_vendors() -> list[str]:
    return [vendor for vendor in VENDORS if host(vendor).traces()]


def examine(name: str, seconds: float = SECONDS) -> Examination:
    """Check a backend without acquiring a card."""
    vendor = vendor_of(name)
    if vendor and not host(vendor).traces():
        return Examination(absent=True)
    result = Examination(simulated=machine.is_stand_in())
    jobs = [("host", vendor)] if vendor else []
    deadline = time.monotonic() + seconds
    with contextlib.ExitStack() as stack:
        for process, folder in [stack.enter_context(child(*job)) for job in [*jobs, ("torch", name)]]:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(0.0, deadline - time.monotonic()))
            collect(result, process.returncode, folder, seconds)
    return result


@contextlib.contextmanager
def child(stage: str, name: str) -> Iterator[tuple["subprocess.Popen[bytes]", Path]]:
    with tempfile.TemporaryDirectory(prefix="conformance-doctor-") as temporary:
        folder = Path(temporary)
        (folder / "answer").write_text(json.dumps({"stage": stage}))
        search = os.pathsep.join([str(Path(__file__).parents[1]), *filter(None, sys.path), os.getcwd()])
        with (folder / "output").open("wb") as output:
            command = [sys.executable, "-c", START, search, temporary, stage, name]
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
            )
        try:
            yield process, folder
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            # A process stuck in the driver does not even die.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)


def collect(result: Examination, status: int | None, folder: Path, seconds: float) -> None:
    answer = json.loads((folder / "answer").read_text())
    if "unknown" in answer:
        raise registry.UnknownBackend(answer["unknown"])
    result.absent |= answer.get("absent", False)
    result.simulated |= answer.get("simulated", False)
    result.versions |= answer.get("versions", {})
    found = [Finding(**finding) for finding in answer.get("findings", [])]
    if answer["stage"] is not None:
        found += stopped(answer["stage"], answer.get("error"), status, folder / "output", seconds)
    # The adapter's preflight repeats the host's checks. An error still outranks a warning with the same id.
    seen = {(finding.id, finding.severity) for finding in result.findings}
    result.findings += [finding for finding in found if (finding.id, finding.severity) not in seen]


def stopped(stage: str, error: str | None, status: int | None, output: Path, seconds: float) -> list[Finding]:
    """The known causes in what a child wrote, then the plain fact that it did not get through."""
    if status is None:
        error = f"no answer within {seconds:g} s"
    elif error is None:
        error = f"killed by signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exit status {status}"
    id, step, advice = STAGES[stage]
    with output.open("rb") as stream:
        causes = diagnose_stream(stream)
    failure = Finding(id, f"{step} failed.", advice, error)
    return [*causes, replace(failure, next_step="Deal with the causes above first.") if causes else failure]


def serve() -> None:
    """The child. It saves its answer before each stage, so that a crash leaves the stage's name behind."""
    folder, stage, name = Path(sys.argv[2]), sys.argv[3], sys.argv[4]
    answer: dict[str, Any] = {"stage": stage}
    signal.alarm(int(2 * SECONDS))  # In case the parent is killed while this process hangs.

    def note(**facts: object) -> None:
        answer.update(facts)
        (folder / "draft").write_text(json.dumps(answer))
        (folder / "draft").replace(folder / "answer")

    try:
        if stage == "host":
            note(versions=host(name).versions())
            note(findings=[asdict(finding) for finding in host(name).findings()])
        else:
            for facts in start_backend(name):
                note(**facts)
        note(stage=None)
    except registry.UnknownBackend as error:
        note(unknown=str(error))
    except Exception as error:
        import traceback

        traceback.print_exc()
        root: BaseException = error
        while root.__cause__ is not None:
            root = root.__cause__
        note(error=f"{type(root).__name__}: {root}")
    # Some runtimes hang in their exit handlers.
    sys.stderr.flush()
    os._exit(0)


def start_backend(name: str) -> Iterator[dict[str, Any]]:
    import torch

    versions = {"torch": str(torch.__version__)}
    yield {"stage": "backend", "versions": versions}
    cls = registry.load(name)
    wanted = cls.environment()
    # Variables such as a mode are read when torch is imported, which takes a new process.
    if any(os.environ.get(key) != value for key, value in wanted.items()) and "restarted" not in sys.argv[5:]:
        os.execve(sys.executable, [sys.executable, "-c", START, *sys.argv[1:], "restarted"], os.environ | wanted)
    traces = cls.traces()
    yield {"absent": not traces, "simulated": cls.simulated}
    if traces:
        backend = cls()
        backend.load()
        yield {"findings": [asdict(finding) for finding in backend.preflight()]}
        if not backend.cards():
            raise RuntimeError("torch counts no card")
        yield {"versions": versions | backend.stack()}
