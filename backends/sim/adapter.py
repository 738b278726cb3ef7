"""The `sim` and `sim-exclusive` backends. Each fault words its error as the stack in the field did.

Both run the CPU's kernels and gloo, and keep ownership, memory and power draw across real processes. Each fault has the
id of the diagnosis that it gets.

- `hpu-acquire-failed` fails `acquire/engine/*`: acquiring gives status 26.
- `no-device-generator` fails `generator/stock_generator/*` and `weights/stock_load/*`: `torch.Generator(device=...)`
  raises, while the adapter's own generator works.
- `memory-charged-to-neighbour` fails `sharing/budget/*`: a process's own memory reads as all that is used on the card.
- `npu-kernels-missing` fails `acquire/preflight` and every case that runs a kernel, under one cause. A kernel's error
  arrives at the next synchronize.
- `power-supply-trip` fails `power/ramp/*`, given two cards: the host goes down when a group draws over 70% of what all
  cards can.

A simulated card draws 60 W idle and up to 350 W. Its host's power loss kills only the group's processes.
"""

import math
import multiprocessing
import os
import signal
import sys
import weakref
from dataclasses import replace

import torch
from torch import Tensor

from backends.cpu import CpuBackend
from backends.sim import card as sim
from backends.sim.config import IDS, Machine
from backends.spec import Card, Finding, Memory, MiB, Reading, Traits

NAME = "simulated card"
#: A matmul over this many tokens draws the card's limit.
FULL_TOKENS = 8192
#: Under `power-supply-trip`, the supplies carry this share of what all cards draw at their limit.
SUPPLY_SHARE = 0.7


def ways() -> set[str]:
    """How this process came to be."""
    found = {"process"}
    if multiprocessing.parent_process():
        found.add("spawn")
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        found.add("ray")
    return found


class SimBackend(CpuBackend):
    """Cards that several processes can share, as CUDA's are."""

    device_type = "sim"
    visibility_variable = "SIM_VISIBLE_DEVICES"
    simulated = True
    is_host = False
    exclusive = False
    release_seconds = 2.0
    acquire_seconds = 120.0
    serving_modes = ("graph",)
    #: The first kernel that has failed since the last synchronize.
    failed_kernel = ""
    #: The simulated host's boot, as it was when this process joined a group.
    boot: float | None = None

    @classmethod
    def traces(cls) -> list[str]:
        return ["the simulator is configured with cards"] if Machine.read().cards else []

    @property
    def machine(self) -> Machine:
        return Machine.read()

    def cards(self) -> list[Card]:
        fitted = IDS[: self.machine.cards]
        visible = os.environ.get("SIM_VISIBLE_DEVICES", ",".join(fitted)).split(",")
        seen = [card_id for card_id in visible if card_id in fitted]
        return [Card(index, card_id, NAME) for index, card_id in enumerate(seen)]

    def stack(self) -> dict[str, str]:
        return {"driver": "simulated", "mode": "exclusive" if self.exclusive else "shared"}

    def preflight(self) -> list[Finding]:
        if "npu-kernels-missing" not in self.machine.fault:
            return []
        from backends.diagnosis import finding

        return [finding("npu-kernels-missing", f"no installed kernels package serves the {NAME}")]

    def acquire(self, index: int) -> None:
        self.check_index(index)
        cards, machine = self.cards(), self.machine
        if "hpu-acquire-failed" in machine.fault and ways() & set(machine.way):
            raise RuntimeError("synStatus=26 [Generic failure] Device acquire failed.")
        self.holding = sim.Holding(cards[index].id, machine.memory * MiB, self.exclusive, machine.delay)

    def held(self) -> str:
        return self.holding.id

    def traits(self) -> Traits:
        traits = super().traits()
        if self.exclusive:
            return replace(traits, capabilities=traits.capabilities - {"shared", "ipc"} | {"exclusive"})
        return traits

    def memory(self) -> Memory:
        used = sim.used(self.holding.id)
        own = used if "memory-charged-to-neighbour" in self.machine.fault else self.holding.account.memory
        return Memory(own, self.holding.total - used, self.holding.total)

    def release_cache(self) -> None:
        pass

    def telemetry(self, card: Card) -> Reading:
        watts = sim.watts(card.id)
        return Reading(
            watts=watts,
            limit_watts=sim.LIMIT_WATTS,
            celsius=25 + watts / 7,
            memory_used=sim.used(card.id),
            memory_total=self.machine.memory * MiB,
            brake=False,
            brake_count=0,
            ecc_corrected=0,
            ecc_uncorrected=0,
            errors=0,
        )

    def to_device(self, t: Tensor) -> Tensor:
        self.holding.book(t.nbytes)
        return self.until_freed(super().to_device(t))

    def reserve(self, size: int) -> Tensor:
        self.holding.book(size)
        return self.until_freed(super().reserve(size))

    def until_freed(self, t: Tensor) -> Tensor:
        weakref.finalize(t.untyped_storage(), self.holding.book, -t.nbytes)
        return t

    def stock_generator(self) -> torch.Generator:
        if "no-device-generator" in self.machine.fault:
            raise RuntimeError("Device type SIM is not supported for torch.Generator() api.")
        return super().stock_generator()

    def ran(self, kernel: str, *, fused: bool) -> None:
        super().ran(kernel, fused=fused)
        if "npu-kernels-missing" in self.machine.fault:
            self.failed_kernel = self.failed_kernel or kernel

    def synchronize(self) -> None:
        kernel, self.failed_kernel = self.failed_kernel, ""
        if kernel:
            raise RuntimeError(
                f"call {kernel} failed, detail:EZ1001: [PID: {os.getpid()}] Get path and read "
                "binary_info_config.json failed, please check if the opp_kernel package is installed!"
            )

    def join(self, rank: int, world: int, store: str, seconds: float) -> None:
        super().join(rank, world, store, seconds)
        self.boot = sim.boot()

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        self.holding.work(min(1.0, math.sqrt(math.prod(x.shape[:-1]) / FULL_TOKENS)))
        # Only cards that work in step trip the supplies, so that no other area does by chance.
        if self.boot is not None and "power-supply-trip" in self.machine.fault:
            fitted = IDS[: self.machine.cards]
            if sum(map(sim.watts, fitted)) > SUPPLY_SHARE * len(fitted) * sim.LIMIT_WATTS:
                sim.lose_power()
            if sim.boot() != self.boot:
                os.kill(os.getpid(), signal.SIGKILL)
        return super().linear(x, weight)


class ExclusiveSimBackend(SimBackend):
    """Cards that belong to one process at a time, as Gaudi's do."""

    exclusive = True
