"""Short proofs, for the cases about processes, that one holds the right card and computes on it."""

import contextlib
from collections.abc import Iterator

import torch

from backends.diagnosis import diagnose
from backends.spec import Card, Unsupported, dtype_name
from conformance.checks.elements import check_close
from conformance.harness.bench import acquire
from conformance.harness.device import Device
from conformance.harness.lab import Lab
from conformance.harness.verdict import DeviceFault, Verdict, Violation
from conformance.inputs import matmul
from conformance.inputs.call import Call
from conformance.inputs.draw import Draw
from conformance.programs import kernels, lifecycle

#: A refusal that takes longer than this, beyond what a card needs to come back, looks like a hang to an engine.
PROMPT_SECONDS = 15.0


def narrow_dtype(lab: Lab) -> torch.dtype:
    """The dtype that an engine would serve in."""
    return next(t for t in (torch.bfloat16, torch.float16, torch.float32) if dtype_name(t) in lab.traits.dtypes)


def workload(lab: Lab, draw: Draw) -> Call:
    return matmul.linear(draw, narrow_dtype(lab), "owned", m=64, k=1024)


def check_result(call: Call, result: torch.Tensor, rule: str, who: str) -> None:
    """Only the MUST bound: precision is another area's business."""
    check_close(Verdict(), result, call.expected(), rule, f"in {who}, ")


def check_computes(lab: Lab, device: Device, draw: Draw, rule: str, who: str = "the process") -> None:
    call = workload(lab, draw)
    check_result(call, device.run(kernels.exercise, call.op, call.args, call.kwargs, {}).results[0], rule, who)


def check_holds(device: Device, card: Card, rule: str) -> None:
    """Where the runtime cannot say which card it holds, the identity case says so and the others go on."""
    with contextlib.suppress(Unsupported):
        held = device.run(lifecycle.held)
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


def refusal(lab: Lab, device: Device, index: int, rule: str, what: str) -> str:
    """Try for a card that must be refused, promptly and with an error. Gives that error."""
    seconds = min(lab.seconds, PROMPT_SECONDS + lab.site.release_seconds)
    device.submit(acquire, index, allowance=seconds)
    try:
        device.result()
    except (DeviceFault, Unsupported) as fault:
        if isinstance(fault, DeviceFault) and fault.status != "error":
            raise
        return str(fault)
    raise Violation(rule, f"{what} was not refused")
