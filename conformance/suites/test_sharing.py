"""Two real processes on one card.

- `side_by_side`, `neighbour_dies`: Two processes compute correctly, and one survives the other's death.
- `second_is_refused`: An exclusive card refuses a second process promptly, and the first is unharmed.
- `budget`: Two servers size their caches correctly beside a neighbour that is steady, grows or shrinks.
- `out_of_memory`: After one process asks for twice the card, which is refused whole, both still work.
- `memory_returns`: A killed process's memory comes back.
- `shared_tensor`: A tensor sent as `torch.multiprocessing` sends it is the same memory in both processes.

Beyond what each process's runtime needs to start, `budget` takes 272 MiB. `memory_returns` takes 256 MiB, and up to
2 GiB on a card that leaks. The others take a few MiB.

In `budget`, each server has 112 MiB, loads 48 MiB of weights and gives the rest to its cache. Only its own memory is
judged, to within 16 MiB, so no other program can change the verdict. The notes show the cache that the second server
finds by each method. On the simulator:

- By its own memory: 64 MiB, whatever the neighbour does.
- By the whole device, as in vLLM 0.8: it does not start.
- By the whole device from a baseline, as in later vLLM: 64 MiB beside a steady neighbour, 16 MiB beside one that grows
  by 48 MiB, and 112 MiB, which is over its share, beside one that shrinks by 48 MiB.

`memory_returns` has to read the card's free memory. It fails only if the same amount stays lost three times running,
and is `unsupported` if eight rounds show neither that nor a return. It is always `unsupported` on the CPU.
"""

import time
from collections.abc import Callable

import markers
from backends.diagnosis import finding
from backends.spec import Memory, MiB, Unsupported
from conformance.device import calling
from conformance.device.server import Handle
from conformance.harness.catalogue import cases, rule
from conformance.harness.device import Device
from conformance.harness.launcher import Launcher
from conformance.oracle.compare import check_same
from conformance.oracle.draw import Draw
from conformance.oracle.rules import Violation
from conformance.system import programs
from conformance.system.health import check_computes, check_result, must_work, narrow_dtype, refusal, workload

SHARED = markers.capability("shared")
WHO = ("the first process", "the second process")
#: One instance's share, beyond what a process needs to start at all. Every block is too large for malloc to keep.
BUDGET, WEIGHTS, SWING = 112 * MiB, 48 * MiB, 48 * MiB
#: Allocators round, and a process has small needs of its own.
SLACK = 16 * MiB
#: A leak must show in this many rounds running, of at most `ROUNDS`, before it counts as one.
LEAKS, ROUNDS = 3, 8
#: What a process holds when it is killed.
LOST = 256 * MiB
#: How far other programs may move the readings meanwhile.
NOISE = LOST // 4
#: The least time that a dead process's memory gets to come back.
RETURN_SECONDS = 2.0


def pair(launcher: Launcher, broken: str, cold: bool = False) -> tuple[Device, Device]:
    first = launcher.open(cold=cold)
    with must_work(broken, "a second process could not join the card"):
        return first, launcher.open()


@rule("sharing.compute")
@SHARED
def test_side_by_side(launcher: Launcher, draw: Draw) -> None:
    devices = pair(launcher, "sharing.compute")
    calls = [workload(launcher, draw) for _ in devices]
    for device, call in zip(devices, calls, strict=True):
        device.submit(calling.alternate, [call], 300)
    for device, call, who in zip(devices, calls, WHO, strict=True):
        (results,), _ = device.result()
        for _, result in results:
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


class Instance:
    """A server sizing its KV cache: read the memory, load weights, profile, read again, and take what is left."""

    def __init__(self, launcher: Launcher, device: Device, draw: Draw, name: str) -> None:
        self.launcher, self.device, self.draw, self.name = launcher, device, draw, name
        check_computes(launcher, device, draw, "sharing.compute", name)
        self.idle = self.read().own

    def read(self) -> Memory:
        return self.device.run(programs.memory)

    def allocate(self, size: int) -> Handle:
        return self.device.keep(programs.allocate, size)

    def start(self, meanwhile: Callable[[], object] = lambda: None) -> dict[str, int]:
        """Gives the cache that each way of accounting finds room for."""
        before = self.read()
        self.allocate(WEIGHTS)
        meanwhile()
        check_computes(self.launcher, self.device, self.draw, "sharing.compute", self.name)
        after = self.read()
        cache = BUDGET - self.check_own(after, WEIGHTS)
        self.allocate(cache)
        self.check_own(self.read(), WEIGHTS + cache)
        return {
            "own memory": cache,
            "whole-device accounting": BUDGET - (after.total - after.free),
            "whole-device accounting from a baseline": BUDGET - (before.free - after.free),
        }

    def check_own(self, reading: Memory, held: int) -> int:
        own = reading.own - self.idle
        message = (
            f"{self.name} holds {held >> 20} MiB, but the device charges it {own >> 20} MiB: "
            f"that leaves {(BUDGET - own) >> 20} MiB of its {BUDGET >> 20} MiB, not {(BUDGET - held) >> 20}"
        )
        blame = finding("memory-charged-to-neighbour") if own > held else None
        self.launcher.check("sharing.memory", abs(own - held) < SLACK, message, blame)
        return int(own)


@rule("sharing.memory")
@SHARED
@markers.memory(2 * BUDGET + 2 * SWING)
@cases([{"neighbour": "grows"}, {"neighbour": "steady"}, {"neighbour": "shrinks"}], smoke=1)
def test_budget(launcher: Launcher, draw: Draw, neighbour: str) -> None:
    """A second server sizes its cache while the first is serving. Only own memory is judged: others move the rest."""
    devices = pair(launcher, "sharing.memory")
    first, second = (Instance(launcher, device, draw, name) for device, name in zip(devices, WHO, strict=True))
    first.start()
    spare = first.allocate(SWING) if neighbour == "shrinks" else None
    moves: dict[str, Callable[[], object]] = {
        "steady": lambda: None,
        "grows": lambda: first.allocate(SWING),
        "shrinks": lambda: (first.device.run(programs.free, spare), first.read()),
    }
    notes, share = launcher.observed.notes, BUDGET / launcher.traits.memory
    notes["budget"] = f"{BUDGET >> 20} MiB each, {share:.2%} of the card"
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


def free(watcher: Device) -> int:
    return watcher.run(programs.memory).free


def kill_a_holder(launcher: Launcher, watcher: Device, seconds: float) -> int | None:
    """How much stays lost. None where the readings did not follow the victim, or did not come to rest."""
    start = free(watcher)
    victim = launcher.open()
    before = free(watcher)
    victim.keep(programs.allocate, LOST)
    taken = before - free(watcher)
    victim.process.kill()
    deadline = time.monotonic() + seconds
    missing = [start - free(watcher)]
    while missing[-1] > NOISE and time.monotonic() < deadline:
        time.sleep(0.05)
        missing.append(start - free(watcher))
    if missing[-1] <= NOISE:
        return 0 if taken > LOST - NOISE else None
    later_half = missing[len(missing) // 2 :]
    at_rest = max(later_half) - min(later_half) < SLACK
    return missing[-1] if at_rest and abs(taken - LOST) < SLACK else None


@rule("sharing.return")
@SHARED
@markers.memory(ROUNDS * LOST)
@cases()
def test_memory_returns(launcher: Launcher) -> None:
    """A leak loses the same amount round after round, which a busy neighbour does not imitate."""
    if launcher.installation.is_host:
        raise Unsupported("every program moves the host's free memory, so one process's part cannot be seen in it")
    watcher = launcher.open()
    seconds = max(RETURN_SECONDS, launcher.installation.release_seconds)
    leaks: list[int] = []
    for _ in range(ROUNDS):
        lost = kill_a_holder(launcher, watcher, seconds)
        if lost == 0:
            return
        if lost is None:
            leaks = []
            continue
        leaks = [known for known in leaks if abs(known - lost) < SLACK] + [lost]
        if len(leaks) == LEAKS:
            when = f"{seconds:g} s after a holder of {LOST >> 20} MiB was killed"
            raise Violation("sharing.return", f"{when}, {lost >> 20} MiB were not back, and so {LEAKS} times running")
    raise Unsupported("the card's free memory does not follow what its processes take: stop the other programs on it")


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
