"""Climb the ramp: each step on disk first, within the budget, and with results and counters checked after it.

- A step starts only if its forecast fits: the highest draw measured for that load on each active card, plus the others'
  idle draw. A load not yet measured counts at the card's limit, or 1,000 W where it reports none. A reading over the
  budget ends the step at once. Either way the case passes, and its notes say how far it got. If not even the first step
  fits, or a card reports no draw, it is `unsupported`.
- The last result of each burst is judged. A power brake or an uncorrected ECC error fails the case, and corrected ECC
  or link errors degrade it.
"""

import select
import time

from torch import Tensor

from backends.spec import Reading, Unsupported
from conformance.device.server import Handle
from conformance.harness.device import Device
from conformance.harness.errors import DeviceFault, HostFault
from conformance.harness.launcher import Launcher
from conformance.harness.lockstep import gather
from conformance.harness.survey import Installation
from conformance.ops.declaration import Call
from conformance.oracle.draw import Draw
from conformance.oracle.rules import Observations, Violation
from conformance.oracle.tensors import same_bits
from conformance.system import ledger, programs, ramp
from conformance.system.health import check_result, narrow_dtype
from conformance.system.ramp import DECODE_TOKENS, Budget, Step, draw_of, group_sizes, steps

WIDTH, SIMULATED_WIDTH = 8192, 64
SAMPLE_SECONDS = 0.02
#: Some sensors give the mean of the last second.
SENSOR_SECONDS = 2.0
BMC = "Read the BMC's event log (`ipmitool sel elist`)"
COUNTERS = {
    "brake_count": ("power.brake", "the power brake's counter"),
    "ecc_uncorrected": ("power.errors", "the count of uncorrected ECC errors"),
    "ecc_corrected": ("power.corrected", "the count of corrected ECC errors"),
    "errors": ("power.corrected", "the count of link errors"),
}


def check_history(installation: Installation, observed: Observations, rule: str) -> None:
    for trip in ledger.findings(installation.device_type):
        observed.notes[trip.id] = trip.evidence
        observed.breach(Violation(rule, trip.evidence, finding=trip))


def end(ranks: list[Device]) -> None:
    for rank in ranks:
        rank.process.kill()


class Ramp:
    def __init__(self, launcher: Launcher, draw: Draw, watts: float, seconds: float) -> None:
        self.launcher, self.seconds = launcher, seconds
        self.installation, self.notes = launcher.installation, launcher.observed.notes
        self.monitor = launcher.spawn()
        # The supplies feed every card of the host, not only those of this run.
        self.cards = self.installation.visible
        start = time.monotonic()
        self.budget = Budget(watts, self.sample())
        # The forecasts rest on the steady steps, so each must outlast the sensor's mean and then a whole sample.
        self.steady_seconds = SENSOR_SECONDS + 2 * (time.monotonic() - start)
        width, dtype = WIDTH, narrow_dtype(launcher)
        if self.installation.simulated:
            self.steady_seconds, width = 0.0, SIMULATED_WIDTH
        elif ledger.is_volatile():
            raise HostFault(f"{ledger.directory()} would not survive a power loss: set CONFORMANCE_STATE_DIR to a disk")
        # Dense random operands, since zeros switch few transistors and draw little.
        x = draw.normal((DECODE_TOKENS, width), dtype)
        weight = draw.normal((width, width), dtype, width**-0.5)
        self.call = Call("linear", {"x": x, "weight": weight})
        #: Results that were judged already.
        self.right: list[Tensor] = []
        #: The readings that the counters of the next step are compared with.
        self.last = self.budget.idle
        self.peak = 0.0
        self.has_climbed = False

    def sample(self) -> list[Reading]:
        readings: list[Reading] = self.monitor.run_within(self.launcher.seconds, ramp.sample, self.cards)
        if any(reading.watts is None for reading in readings):
            raise Unsupported("a card reports no power draw, so the budget could not be kept")
        return readings

    def climb(self, frequencies: tuple[float, ...]) -> None:
        with ledger.opened(self.installation.device_type, self.installation.simulated) as book:
            for size in group_sizes(len(self.launcher.cards)):
                if not self.climb_on(size, frequencies, book):
                    return

    def climb_on(self, size: int, frequencies: tuple[float, ...], book: ledger.Ledger) -> bool:
        """The steps on this many cards. Gives whether the budget let them all through."""
        active = [self.cards.index(card) for card in self.launcher.group_cards(size)]
        ranks: list[Device] = []
        for step in steps(size, frequencies):
            forecast = self.budget.forecast(step, active)
            if forecast > self.budget.watts:
                self.stop(f"before {step}, which could draw {forecast:.0f} W")
                return False
            if not ranks:
                ranks = self.launcher.open_group(size, loose=True)
                layers = [rank.keep(programs.place, *self.call.args.values()) for rank in ranks]
            with book.step(f"{step}, forecast to draw up to {forecast:.0f} W"):
                samples = self.take(step, ranks, layers)
            self.has_climbed = True
            self.budget.learn(step, active, samples)
            self.peak = max(self.peak, *map(draw_of, samples))
            self.notes |= {"reached": str(step), "peak": f"{self.peak:.0f} W, which is only what sensors saw"}
            self.check_counters(step, samples)
            if self.peak > self.budget.watts:
                self.stop(f"during {step}, which drew {self.peak:.0f} W")
                return False
        end(ranks)
        return True

    def stop(self, where: str) -> None:
        self.notes["stopped"] = f"the budget of {self.budget.watts:g} W stopped the ramp {where}"
        if not self.has_climbed:
            raise Unsupported(self.notes["stopped"])

    def watch(self, ranks: list[Device], seconds: float) -> list[list[Reading]]:
        """Samples until a rank answers, or up to the first that is over the budget."""
        connections = [rank.process.wire.connection for rank in ranks]
        deadline = time.monotonic() + seconds
        samples = [self.sample()]
        while draw_of(samples[-1]) <= self.budget.watts and time.monotonic() < deadline:
            done, _, _ = select.select(connections, [], [], SAMPLE_SECONDS)
            samples.append(self.sample())
            if done:
                break
        return samples

    def take(self, step: Step, ranks: list[Device], layers: list[Handle]) -> list[list[Reading]]:
        seconds = max(self.seconds, 1 / step.hertz if step.hertz else self.steady_seconds)
        try:
            for rank, layer in zip(ranks, layers, strict=True):
                rank.submit(ramp.bursts, layer, step, seconds, allowance=self.launcher.seconds)
            samples = self.watch(ranks, seconds + self.launcher.seconds)
            if draw_of(samples[-1]) > self.budget.watts:
                end(ranks)
                return samples
            results = gather(ranks, self.launcher.seconds)
        except Exception as ending:
            end(ranks)
            if isinstance(ending, DeviceFault):
                # Only the simulator's host can go down and leave this process to tell of it.
                check_history(self.installation, self.launcher.observed, "power.supply")
                ending.args = (f"under {step}: {ending}",)
            raise
        self.check_results(step, results)
        return samples

    def check_results(self, step: Step, results: list[list[Tensor]]) -> None:
        for number, outputs in enumerate(results):
            for out in outputs:
                if not any(same_bits(out, known) for known in self.right):
                    check_result(self.call, {"out": out}, "power.results", f"rank {number} under {step}")
                    self.right.append(out)

    def check_counters(self, step: Step, samples: list[list[Reading]]) -> None:
        for index, card in enumerate(self.cards):
            where = f"on card {card.index} under {step}"
            braked = any(sample[index].brake for sample in samples)
            self.launcher.check("power.brake", not braked, f"the power brake came on {where}. {BMC}")
            for name, (rule, what) in COUNTERS.items():
                old, new = getattr(self.last[index], name), getattr(samples[-1][index], name)
                if old is not None and new is not None:
                    self.launcher.check(rule, new <= old, f"{what} rose from {old} to {new} {where}. {BMC}")
        self.last = samples[-1]
        names = "brake", *COUNTERS
        if silent := [name for name in names if any(getattr(reading, name) is None for reading in self.last)]:
            self.notes["not reported"] = ", ".join(silent)
