"""Examine a machine from supervised processes, because a broken torch or driver can crash or hang its caller."""

import importlib
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from backends import machine, registry
from backends.diagnosis import diagnose
from backends.rocm.build import not_cuda
from backends.spec import Finding, Unsupported
from conformance.device import server
from conformance.device.watched import Watched
from conformance.harness.boundary import cleaned
from conformance.harness.device import Device
from conformance.harness.errors import DeviceFault
from conformance.harness.process import Process
from conformance.harness.supervisor import Supervisor
from conformance.harness.survey import asking, import_torch, read_class, read_machine

#: The packages that have a torch-free `host` module.
VENDORS = ("cuda", "rocm", "hpu", "npu")
#: A first import of torch from a cold network disk is slow.
SECONDS = 60.0

#: What it means when a process stops at each stage, and what to try.
HOST = Finding(
    "host-check-failed", "Asking the driver about its cards failed.", "Read the kernel log; try the vendor's tool."
)
TORCH = Finding("torch-import-failed", "`import torch` failed.", "Restore the torch that came with the vendor's stack.")
BACKEND = Finding(
    "backend-start-failed", "Loading the backend and listing its cards failed.", "Check the plugin and driver."
)


@dataclass
class Examination:
    """What was found out about one backend."""

    versions: dict[str, str] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    absent: bool = False
    simulated: bool = False

    def add(self, findings: list[Finding]) -> None:
        # The adapter's preflight repeats the host's checks. An error still outranks a warning with the same id.
        seen = {(finding.id, finding.severity) for finding in self.findings}
        self.findings += [finding for finding in findings if (finding.id, finding.severity) not in seen]

    def stopped(self, stage: Finding, fault: Exception) -> None:
        """The known causes in what a process wrote, then the plain fact that it did not get through."""
        causes = diagnose(f"{getattr(fault, 'stderr', '')}\n{fault}")
        failure = replace(stage, evidence=str(fault).rpartition("\ncaused by ")[2])
        if causes:
            failure = replace(failure, next_step="Deal with the causes above first.")
        self.add([*causes, failure])


def vendor_of(name: str) -> str | None:
    module = registry.locate(name).partition(":")[0]
    return next((vendor for vendor in VENDORS if f"{module}.".startswith(f"backends.{vendor}.")), None)


def host(vendor: str) -> Any:
    return importlib.import_module(f"backends.{vendor}.host")


def present_vendors() -> list[str]:
    return [vendor for vendor in VENDORS if host(vendor).traces()]


def ask_host(_: Watched, vendor: str, question: str) -> Any:
    return getattr(host(vendor), question)()


def preflight(backend: Watched) -> list[Finding]:
    return backend.preflight()


def examine(name: str, seconds: float = SECONDS) -> Examination:
    """Check a backend without acquiring a card."""
    vendor = vendor_of(name)
    if vendor == "cuda" and (why := not_cuda(name)):
        raise registry.UnknownBackend(why)
    if vendor and not host(vendor).traces():
        return Examination(absent=True)
    result = Examination(simulated=machine.is_stand_in())
    supervisor = Supervisor(preloaded=[])
    with closing(supervisor), asking(Process(supervisor.scratch, {}, plugins=True), seconds) as device:
        # It imports torch while the host is examined.
        device.submit(import_torch)
        if vendor:
            examine_host(result, supervisor.scratch, vendor, seconds)
        examine_backend(result, supervisor.scratch, device, name)
    return cleaned(result)


def examine_host(result: Examination, scratch: Path, vendor: str, seconds: float) -> None:
    with asking(Process(scratch, {}, plugins=True), seconds) as device:
        try:
            result.versions |= device.run(ask_host, vendor, "versions")
            result.add(device.run(ask_host, vendor, "findings"))
        except DeviceFault as fault:
            result.stopped(HOST, fault)


def examine_backend(result: Examination, scratch: Path, device: Device, name: str) -> None:
    stage = TORCH
    try:
        result.versions["torch"] = device.result()
        stage = BACKEND
        found = device.run(read_class, name)
        result.absent = found.state == "absent"
        result.simulated |= found.simulated
        if result.absent:
            return
        with ExitStack() as stack:
            if found.environment:
                # Variables such as a mode are read when torch is imported, which takes a new process.
                device = stack.enter_context(asking(Process(scratch, found.environment, plugins=True), device.limit))
            device.run(server.build, name, 1)
            result.add(device.run(preflight))
            result.versions |= device.run(read_machine, found).versions
    except (DeviceFault, Unsupported) as fault:
        result.stopped(stage, fault)
