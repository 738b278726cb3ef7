"""Two real processes on one card."""

from collections.abc import Callable

import markers
from backends.spec import Unsupported
from conformance.device import calling
from conformance.harness.catalogue import cases, rule
from conformance.harness.device import Device
from conformance.harness.launcher import Launcher
from conformance.oracle.compare import check_same
from conformance.oracle.draw import Draw
from conformance.system import programs, sharing
from conformance.system.health import check_computes, check_result, must_work, narrow_dtype, refusal, workload

SHARED = markers.capability("shared")
WHO = ("the first process", "the second process")


def pair(launcher: Launcher, broken: str, cold: bool = False) -> tuple[Device, Device]:
    first = launcher.open(cold=cold)
    with must_work(broken, "a second process could not join the card"):
        return first, launcher.open()


@rule("sharing.compute")
@SHARED
def test_side_by_side(launcher: Launcher, draw: Draw) -> None:
    devices, calls = pair(launcher, "sharing.compute"), [workload(launcher, draw) for _ in range(2)]
    for device, call in zip(devices, calls, strict=True):
        device.submit(calling.alternate, [call], 300)
    for device, call, who in zip(devices, calls, WHO, strict=True):
        for _, result in device.result()[0][0]:
            check_result(call, result, "sharing.compute", who)


@rule("sharing.survive")
@SHARED
@cases([{"killed": "first"}, {"killed": "second"}], smoke=1)
def test_neighbour_dies(launcher: Launcher, draw: Draw, killed: str) -> None:
    first, second = pair(launcher, "sharing.survive")
    victim, survivor = (first, second) if killed == "first" else (second, first)
    call = workload(launcher, draw)
    resident = survivor.keep(calling.PlacedCall, call)
    victim.run(calling.exercise, call)
    victim.submit(calling.alternate, [call], 10**9)
    check_computes(launcher, survivor, draw, "sharing.compute", "a process beside a busy one")
    victim.process.kill()
    with must_work("sharing.survive", "after its neighbour was killed, a process failed"):
        check_result(call, survivor.run(calling.resume, resident), "sharing.survive", "the survivor's old tensors")
        check_computes(launcher, survivor, draw, "sharing.survive", "the survivor")


@rule("sharing.refuse")
@markers.capability("exclusive")
def test_second_is_refused(launcher: Launcher, draw: Draw) -> None:
    holder, call = launcher.open(), workload(launcher, draw)
    resident = holder.keep(calling.PlacedCall, call)
    variables, index = launcher.installation.pinned(launcher.card)
    second = launcher.spawn(variables)
    error = refusal(launcher, second, index, "sharing.refuse", "a second process on an exclusive card")
    launcher.observed.notes["error"] = error
    second.process.kill()
    with must_work("sharing.refuse", "after a second process was refused, the first failed"):
        check_result(call, holder.run(calling.resume, resident), "sharing.refuse", "the first process")


@rule("sharing.memory")
@SHARED
@markers.memory(2 * sharing.BUDGET + 2 * sharing.SWING)
@cases([{"neighbour": "grows"}, {"neighbour": "steady"}, {"neighbour": "shrinks"}], smoke=1)
def test_budget(launcher: Launcher, draw: Draw, neighbour: str) -> None:
    """A second server sizes its cache while the first is serving. Only own memory is judged: others move the rest."""
    devices = pair(launcher, "sharing.memory")
    first, second = (sharing.Instance(launcher, d, draw, name) for d, name in zip(devices, WHO, strict=True))
    first.start()
    spare = first.allocate(sharing.SWING) if neighbour == "shrinks" else None
    moves: dict[str, Callable[[], object]] = {
        "steady": lambda: None,
        "grows": lambda: first.allocate(sharing.SWING),
        "shrinks": lambda: (first.device.run(programs.free, spare), first.read()),
    }
    notes, share = launcher.observed.notes, sharing.BUDGET / launcher.traits.memory
    notes["budget"] = f"{sharing.BUDGET >> 20} MiB each, {share:.2%} of the card"
    for method, cache in second.start(moves[neighbour]).items():
        outcome = "" if cache > 0 else ", so the server would not start"
        notes[f"cache by {method}"] = f"{cache >> 20} MiB{outcome}"
    for device, who in zip(devices, WHO, strict=True):
        check_computes(launcher, device, draw, "sharing.compute", f"{who}, with both budgets spent")


@rule("sharing.out-of-memory")
@SHARED
@cases()
def test_out_of_memory(launcher: Launcher, draw: Draw) -> None:
    """A host may promise more than it has, so there the request is beyond any address space."""
    devices, call = pair(launcher, "sharing.out-of-memory"), workload(launcher, draw)
    residents = [device.keep(calling.PlacedCall, call) for device in devices]
    too_much = 1 << 60 if launcher.installation.is_host else 2 * launcher.traits.memory
    error = devices[1].run(programs.overreach, too_much)
    if error is None:
        raise Unsupported("the allocator grants more than the card has, so it cannot run out without being filled")
    launcher.observed.notes["error"] = error[:300]
    with must_work("sharing.out-of-memory", "after the second process ran out of memory, one failed"):
        for device, resident, who in zip(devices, residents, WHO, strict=True):
            check_result(call, device.run(calling.resume, resident), "sharing.out-of-memory", f"{who}'s old tensors")
            check_computes(launcher, device, draw, "sharing.out-of-memory", who)


@rule("sharing.return")
@SHARED
@markers.memory(sharing.ROUNDS * sharing.LOST)
@cases()
def test_memory_returns(launcher: Launcher) -> None:
    if launcher.installation.is_host:
        raise Unsupported("every program moves the host's free memory, so one process's part cannot be seen in it")
    sharing.judge_return(launcher, launcher.open())


@rule("sharing.ipc")
@markers.capability("shared", "ipc")
@cases()
def test_shared_tensor(launcher: Launcher, draw: Draw) -> None:
    owner, guest = pair(launcher, "sharing.ipc", cold=True)
    contents = [draw.normal((256, 1024), narrow_dtype(launcher)) for _ in range(3)]
    original = owner.keep(programs.place, contents[0])
    with must_work("sharing.ipc", "a tensor could not be shared with another process"):
        mapped = guest.keep(programs.attach, owner.run(programs.share, original, str(launcher.scratch)))
        check_same(guest.run(programs.read, mapped), contents[0], "sharing.ipc", "as the receiver first reads it, ")
        owner.run(programs.write, original, contents[1])
        check_same(guest.run(programs.read, mapped), contents[1], "sharing.ipc", "after the sender wrote to it, ")
        guest.run(programs.write, mapped, contents[2])
        guest.run(programs.free, mapped)
        guest.process.kill()
        left = owner.run(programs.read, original)
        check_same(left, contents[2], "sharing.ipc", "after the receiver wrote and died, ")
    # A sender that is killed leaves its reference counts behind in /dev/shm.
    owner.run(programs.free, original)
    owner.process.exit(launcher.seconds)
