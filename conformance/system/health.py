"""Short proofs, for the cases about processes, that one holds the right card and computes on it."""

import contextlib
from collections.abc import Iterator

import torch

from backends.diagnosis import diagnose
from backends.spec import Card, Unsupported
from conformance.device import calling
from conformance.device.calling import Outputs
from conformance.device.server import acquire, describe
from conformance.harness.device import Device
from conformance.harness.errors import DeviceFault
from conformance.harness.launcher import Launcher
from conformance.ops.declaration import Call
from conformance.ops.judge import check_outputs
from conformance.ops.matmul import inputs
from conformance.oracle.draw import Draw
from conformance.oracle.grids import serving_dtype
from conformance.oracle.rules import Observations, Violation
from conformance.system import programs

#: A refusal that takes longer than this, beyond what a card needs to come back, looks like a hang to an engine.
PROMPT_SECONDS = 15.0


def narrow_dtype(launcher: Launcher) -> torch.dtype:
    return serving_dtype(launcher.traits)


def workload(launcher: Launcher, draw: Draw) -> Call:
    return inputs.linear(draw, narrow_dtype(launcher), "owned", m=64, k=1024)


def check_result(call: Call, outputs: Outputs, rule: str, who: str) -> None:
    """Only the MUST bound: precision is another area's business."""
    check_outputs(Observations(), call, outputs, rule, f"in {who}, ")


def check_computes(launcher: Launcher, device: Device, draw: Draw, rule: str, who: str = "the process") -> None:
    call = workload(launcher, draw)
    check_result(call, device.run(calling.exercise, call).results[0], rule, who)


def check_holds(device: Device, card: Card, rule: str) -> None:
    """Where the runtime cannot say which card it holds, the identity case says so and the others go on."""
    with contextlib.suppress(Unsupported):
        held = device.run(programs.held).id
        device.check(rule, held == card.id, f"asked for card {card.index} with the id {card.id}, but holds {held}")


@contextlib.contextmanager
def must_work(rule: str, what: str) -> Iterator[None]:
    """An error from the device here is exactly what `rule` forbids."""
    try:
        yield
    except DeviceFault as fault:
        if fault.status != "error":
            raise
        found = diagnose(f"{fault}\n{fault.stderr}")
        raise Violation(rule, f"{what}: {fault}", finding=found[0] if found else None) from None


def refusal(launcher: Launcher, device: Device, index: int, rule: str, what: str) -> str:
    """Try for a card that must be refused, promptly and with an error. Gives that error, as `Type: message`."""
    seconds = min(launcher.seconds, PROMPT_SECONDS + launcher.installation.release_seconds)
    try:
        device.run_within(seconds, acquire, index)
    except Unsupported as declined:
        return describe(declined)
    except DeviceFault as fault:
        if fault.status != "error":
            raise
        return str(fault)
    raise Violation(rule, f"{what} was not refused")
