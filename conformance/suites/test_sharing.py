"""Two real processes on one card."""

import markers
from backends.diagnosis import finding
from conformance.checks.health import check_computes, check_result, must_work, refusal, workload
from conformance.harness.catalogue import cases, rule
from conformance.harness.device import Device
from conformance.harness.lab import Lab
from conformance.inputs.draw import Draw
from conformance.programs import kernels, lifecycle

SHARED = markers.capability("shared")
BLOCK = 256 * markers.MiB


def pair(lab: Lab, broken: str) -> tuple[Device, Device]:
    first = lab.open()
    with must_work(broken, "a second process could not join the card"):
        return first, lab.open()


@rule("sharing.compute")
@SHARED
def test_side_by_side(lab: Lab, draw: Draw) -> None:
    devices, calls = pair(lab, "sharing.compute"), [workload(lab, draw) for _ in range(2)]
    for device, call in zip(devices, calls, strict=True):
        device.submit(kernels.alternate, call.op, [(call.args, call.kwargs)], 300)
    for device, call, who in zip(devices, calls, ("the first process", "the second process"), strict=True):
        for _, result in device.result()[0][0]:
            check_result(call, result, "sharing.compute", who)


@rule("sharing.survive")
@SHARED
@cases([{"killed": "first"}, {"killed": "second"}], smoke=1)
def test_neighbour_dies(lab: Lab, draw: Draw, killed: str) -> None:
    victim, survivor = pair(lab, "sharing.survive")[:: 1 if killed == "first" else -1]
    call = workload(lab, draw)
    resident = survivor.keep(kernels.Bound, call.op, call.args, call.kwargs, {})
    victim.run(kernels.exercise, call.op, call.args, call.kwargs, {})
    victim.submit(kernels.alternate, call.op, [(call.args, call.kwargs)], 10**9)
    check_computes(lab, survivor, draw, "sharing.compute", "a process beside a busy one")
    victim.process.kill()
    with must_work("sharing.survive", "after its neighbour was killed, a process failed"):
        check_result(call, survivor.run(kernels.resume, resident), "sharing.survive", "the survivor's old tensors")
        check_computes(lab, survivor, draw, "sharing.survive", "the survivor")


@rule("sharing.refuse")
@markers.capability("exclusive")
def test_second_is_refused(lab: Lab, draw: Draw) -> None:
    holder, call = lab.open(), workload(lab, draw)
    resident = holder.keep(kernels.Bound, call.op, call.args, call.kwargs, {})
    variables, index = lab.pinned(lab.card)
    second = lab.spawn(variables)
    lab.verdict.notes["error"] = refusal(lab, second, index, "sharing.refuse", "a second process on an exclusive card")
    second.process.kill()
    with must_work("sharing.refuse", "after a second process was refused, the first failed"):
        check_result(call, holder.run(kernels.resume, resident), "sharing.refuse", "the first process")


@rule("sharing.memory")
@SHARED
@markers.memory(2 * BLOCK)
def test_own_memory(lab: Lab) -> None:
    mine, neighbour = pair(lab, "sharing.memory")
    readings = [mine.run(lifecycle.memory).own]
    for device in (neighbour, mine):
        device.keep(lifecycle.allocate, BLOCK)
        readings.append(mine.run(lifecycle.memory).own)
    theirs, ours = readings[1] - readings[0], readings[2] - readings[1]
    grew = f"a process's own memory grew by %d MiB when %s took {BLOCK >> 20} MiB"
    lab.check(
        "sharing.memory",
        abs(theirs) < BLOCK / 4,
        grew % (theirs >> 20, "its neighbour"),
        finding("memory-charged-to-neighbour"),
    )
    lab.check("sharing.memory", abs(ours - BLOCK) < BLOCK / 4, grew % (ours >> 20, "it"))
