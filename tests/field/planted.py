"""Simulated cards that each get one thing wrong, and some that are right in an awkward way."""

import contextlib
import os
import random
import signal
import time
from dataclasses import replace

import torch
import torch.distributed as dist

from backends.sim import card as sim
from backends.sim.adapter import SimBackend
from backends.spec import Unsupported


class DropsTheTail(SimBackend):
    def all_reduce(self, t):
        flat = t.view(-1)
        super().all_reduce(flat[: len(flat) // 64 * 64] if len(flat) > 64 else flat)
        return t


class SumsInBfloat16(SimBackend):
    def reduce_scatter(self, t):
        return super().reduce_scatter(t.bfloat16()).to(t.dtype)


class GathersBackwards(SimBackend):
    def all_gather(self, t):
        return torch.cat(super().all_gather(t).chunk(dist.get_world_size())[::-1])


class BroadcastsFromZero(SimBackend):
    def broadcast(self, t, source):
        return super().broadcast(t, 0)


class ScattersInPlace(SimBackend):
    def reduce_scatter(self, t):
        return super().all_reduce(t).chunk(dist.get_world_size())[dist.get_rank()]


class OvertakesKernels(SimBackend):
    """A collective does not wait for the matmul that was queued before it."""

    queued = False

    def linear(self, x, weight):
        self.queued = True
        return super().linear(x, weight)

    def synchronize(self):
        self.queued = False

    def all_reduce(self, t):
        return super().all_reduce(t.zero_() if self.queued and dist.get_rank() else t)


class OneRankRaises(SimBackend):
    def all_gather(self, t):
        if dist.get_rank():
            raise RuntimeError("the link is down")
        return super().all_gather(t)


class OneRankCrashes(SimBackend):
    def all_gather(self, t):
        if dist.get_rank():
            os.kill(os.getpid(), signal.SIGSEGV)
        return super().all_gather(t)


class RefusesViews(SimBackend):
    """As NCCL does."""

    error = "Tensors must be contiguous"

    def all_reduce(self, t):
        if not t.is_contiguous():
            raise RuntimeError(self.error)
        return super().all_reduce(t)


class HasAMemoryErrorOnViews(RefusesViews):
    """An Ascend card tells of it only by a number."""

    error = "the call failed, error code is 507054"


class DeclinesABadIndex(SimBackend):
    def acquire(self, index):
        if index >= len(self.cards()):
            raise Unsupported("there is no such card")
        super().acquire(index)


class IgnoresTheDead(SimBackend):
    def all_reduce(self, t):
        with contextlib.suppress(RuntimeError):
            super().all_reduce(t)
        return t


class WaitsForTheDead(SimBackend):
    def all_reduce(self, t):
        try:
            return super().all_reduce(t)
        except RuntimeError:
            time.sleep(1000)


class WatchdogAborts(SimBackend):
    """As NCCL's does."""

    def all_reduce(self, t):
        try:
            return super().all_reduce(t)
        except RuntimeError:
            os.abort()


class BrokenByOutOfMemory(SimBackend):
    def reserve(self, size):
        self.failed_kernel = "everything"
        return super().reserve(size)


class AttachesACopy(SimBackend):
    def attach(self, handle):
        return super().attach(handle).clone()


class KeepsTheDeadsMemory(SimBackend):
    """What a neighbour once took never comes back."""

    seen = lost = 0

    def memory(self):
        reading = super().memory()
        used = reading.total - reading.free
        self.lost, self.seen = self.lost + max(0, self.seen - used), used
        return replace(reading, free=reading.free - self.lost)


class HasABusyNeighbour(SimBackend):
    def acquire(self, index):
        super().acquire(index)
        self.neighbour = random.Random(0)

    def memory(self):
        reading = super().memory()
        return replace(reading, free=reading.free - self.neighbour.randrange(1 << 30))


class WrongUnderLoad(SimBackend):
    def linear(self, x, weight):
        out = super().linear(x, weight)
        if len(x) == 8192:
            out[5000, 7] += 1
        return out


class BrakesUnderLoad(SimBackend):
    def telemetry(self, card):
        return replace(super().telemetry(card), brake=sim.watts(card.id) > 300)


class CorrectsErrorsUnderLoad(SimBackend):
    count = 0

    def telemetry(self, card):
        self.count += sim.watts(card.id) > 300
        return replace(super().telemetry(card), ecc_corrected=self.count)


class LosesDataUnderLoad(CorrectsErrorsUnderLoad):
    def telemetry(self, card):
        return replace(super().telemetry(card), ecc_corrected=0, ecc_uncorrected=self.count)


class HasNoPowerSensor(SimBackend):
    def telemetry(self, card):
        return replace(super().telemetry(card), watts=None)
