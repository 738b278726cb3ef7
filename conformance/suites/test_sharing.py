"""Two real processes on one card."""

from collections.abc import Callable

import markers
from backends.spec import Unsupported
from conformance.checks import budget, leaks
from conformance.checks.collectives import check_copy
from conformance.checks.health import check_computes, check_result, must_work, narrow_dtype, refusal, workload
from conformance.harness.catalogue import cases, rule
from conformance.harness.device import Device
from conformance.harness.lab import Lab
from conformance.inputs.draw import Draw
from conformance.programs import kernels, lifecycle

SHARED = markers.capability("shared")
WHO = ("the first process", "the second process")


def pair(lab: Lab, broken: str, cold: bool = False) -> tuple[Device, Device]:
    first = lab.open(cold=cold)
    with must_work(broken, "a second process could not join the card"):
        return first, lab.open()


@rule("sharing.compute")
@SHARED
def test_side_by_side(lab: Lab, draw: Draw) -> None:
    devices, calls = pair(lab, "sharing.compute"), [workload(lab, draw) for _ in range(2)]
    for device, call in zip(devices, calls, strict=True):
        device.submit(kernels.alternate, call.op, [(call.args, call.kwargs)], 300)
    for device, call, who in zip(devices, calls, WHO, strict=True):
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
    variables, index = lab.site.pinned(lab.card)
    second = lab.spawn(variables)
    lab.verdict.notes["error"] = refusal(lab, second, index, "sharing.refuse", "a second process on an exclusive card")
    second.process.kill()
    with must_work("sharing.refuse", "after a second process was refused, the first failed"):
        check_result(call, holder.run(kernels.resume, resident), "sharing.refuse", "the first process")


@rule("sharing.memory")
@SHARED
@markers.memory(2 * budget.BUDGET + 2 * budget.SWING)
@cases([{"neighbour": "grows"}, {"neighbour": "steady"}, {"neighbour": "shrinks"}], smoke=1)
def test_budget(lab: Lab, draw: Draw, neighbour: str) -> None:
    """A second server sizes its cache while the first is serving. Only own memory is judged: others move the rest."""
    devices = pair(lab, "sharing.memory")
    first, second = (budget.Instance(lab, d, draw, name) for d, name in zip(devices, WHO, strict=True))
    first.start()
    spare = first.allocate(budget.SWING) if neighbour == "shrinks" else None
    moves: dict[str, Callable[[], object]] = {
        "steady": lambda: None,
        "grows": lambda: first.allocate(budget.SWING),
        "shrinks": lambda: (first.device.run(lifecycle.free, spare), first.read()),
    }
    lab.verdict.notes["budget"] = f"{budget.BUDGET >> 20} MiB each, {budget.BUDGET / lab.traits.memory:.2%} of the card"
    for method, cache in second.start(moves[neighbour]).items():
        lab.verdict.notes[f"cache by {method}"] = f"{cache >> 20} MiB" + ", so the server would not start" * (
            cache <= 0
        )
    for device, who in zip(devices, WHO, strict=True):
        check_computes(lab, device, draw, "sharing.compute", f"{who}, with both budgets spent")


@rule("sharing.out-of-memory")
@SHARED
@cases()
def test_out_of_memory(lab: Lab, draw: Draw) -> None:
    """A host may promise more than it has, so there the request is beyond any address space."""
    devices, call = pair(lab, "sharing.out-of-memory"), workload(lab, draw)
    residents = [device.keep(kernels.Bound, call.op, call.args, call.kwargs, {}) for device in devices]
    error = devices[1].run(lifecycle.overreach, 1 << 60 if lab.site.is_host else 2 * lab.traits.memory)
    if error is None:
        raise Unsupported("the allocator grants more than the card has, so it cannot run out without being filled")
    lab.verdict.notes["error"] = error[:300]
    with must_work("sharing.out-of-memory", "after the second process ran out of memory, one failed"):
        for device, resident, who in zip(devices, residents, WHO, strict=True):
            check_result(call, device.run(kernels.resume, resident), "sharing.out-of-memory", f"{who}'s old tensors")
            check_computes(lab, device, draw, "sharing.out-of-memory", who)


@rule("sharing.return")
@SHARED
@markers.memory(leaks.ROUNDS * leaks.LOST)
@cases()
def test_memory_returns(lab: Lab) -> None:
    if lab.site.is_host:
        raise Unsupported("every program moves the host's free memory, so one process's part cannot be seen in it")
    leaks.judge_return(lab, lab.open())


@rule("sharing.ipc")
@markers.capability("shared", "ipc")
@cases()
def test_shared_tensor(lab: Lab, draw: Draw) -> None:
    owner, guest = pair(lab, "sharing.ipc", cold=True)
    contents = [draw.normal((256, 1024), narrow_dtype(lab)) for _ in range(3)]
    original = owner.keep(lifecycle.place, contents[0])
    with must_work("sharing.ipc", "a tensor could not be shared with another process"):
        mapped = guest.keep(lifecycle.attach, owner.run(lifecycle.share, original, str(lab.bench.scratch)))
        check_copy(guest.run(lifecycle.read, mapped), contents[0], "sharing.ipc", "as the receiver first reads it, ")
        owner.run(lifecycle.write, original, contents[1])
        check_copy(guest.run(lifecycle.read, mapped), contents[1], "sharing.ipc", "after the sender wrote to it, ")
        guest.run(lifecycle.write, mapped, contents[2])
        guest.run(lifecycle.free, mapped)
        guest.process.kill()
        check_copy(
            owner.run(lifecycle.read, original), contents[2], "sharing.ipc", "after the receiver wrote and died, "
        )
    # A sender that is killed leaves its reference counts behind in /dev/shm.
    owner.run(lifecycle.free, original)
    owner.process.exit(lab.seconds)
