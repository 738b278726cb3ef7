"""Climb the ramp: each step on disk first, within the budget, and with results and counters checked after it."""

import select
import time

from torch import Tensor

from backends.spec import Reading, Unsupported
from conformance.checks.health import check_result, narrow_dtype
from conformance.harness.device import Device
from conformance.harness.lab import Lab, gather
from conformance.harness.server import Handle
from conformance.harness.survey import Site
from conformance.harness.verdict import DeviceFault, HostFault, Verdict, Violation
from conformance.inputs.call import Call
from conformance.inputs.draw import Draw
from conformance.power import ledger
from conformance.power.ramp import DECODE_TOKENS, Budget, Step, draw_of, group_sizes, steps
from conformance.programs import power
from conformance.programs.layouts import same_bits
from conformance.reference import matmul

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


def check_history(site: Site, verdict: Verdict, rule: str) -> None:
    for trip in ledger.findings(site.device_type):
        verdict.notes[trip.id] = trip.evidence
        verdict.breach(Violation(rule, trip.evidence, finding=trip))


def end(ranks: list[Device]) -> None:
    for rank in ranks:
        rank.process.kill()


class Ramp:
    def __init__(self, lab: Lab, draw: Draw, watts: float, seconds: float) -> None:
        self.lab, self.seconds, self.notes = lab, seconds, lab.verdict.notes
        # The supplies feed every card of the host, not only those of this run.
        self.cards, self.monitor = lab.site.visible, lab.spawn()
        start = time.monotonic()
        self.budget = Budget(watts, self.sample())
        # The forecasts rest on the steady steps, so each must outlast the sensor's mean and then a whole sample.
        self.steady_seconds = 0.0 if lab.site.simulated else SENSOR_SECONDS + 2 * (time.monotonic() - start)
        if not lab.site.simulated and ledger.is_volatile():
            raise HostFault(f"{ledger.directory()} would not survive a power loss: set CONFORMANCE_STATE_DIR to a disk")
        width, dtype = SIMULATED_WIDTH if lab.site.simulated else WIDTH, narrow_dtype(lab)
        # Dense random operands, since zeros switch few transistors and draw little.
        x, weight = draw.normal((DECODE_TOKENS, width), dtype), draw.normal((width, width), dtype, width**-0.5)
        self.call = Call("linear", matmul.linear, {"x": x, "weight": weight})
        self.right: list[Tensor] = []
        self.last, self.peak, self.climbed = self.budget.idle, 0.0, 0

    def sample(self) -> list[Reading]:
        self.monitor.submit(power.sample, self.cards, allowance=self.lab.seconds)
        readings: list[Reading] = self.monitor.result()
        if any(reading.watts is None for reading in readings):
            raise Unsupported("a card reports no power draw, so the budget could not be kept")
        return readings

    def climb(self, frequencies: tuple[float, ...]) -> None:
        with ledger.opened(self.lab.site.device_type, self.lab.site.simulated) as book:
            for size in group_sizes(len(self.lab.cards)):
                active = [self.cards.index(card) for card in self.lab.group_cards(size)]
                ranks: list[Device] = []
                for step in steps(size, frequencies):
                    if (forecast := self.budget.forecast(step, active)) > self.budget.watts:
                        return self.stop(f"before {step}, which could draw {forecast:.0f} W")
                    if not ranks:
                        ranks = self.lab.open_group(size, loose=True)
                        layers = [rank.keep(power.Layer, *self.call.args.values()) for rank in ranks]
                    with book.step(f"{step}, forecast to draw up to {forecast:.0f} W"):
                        samples = self.take(step, ranks, layers)
                    self.climbed += 1
                    self.budget.learn(step, active, samples)
                    self.peak = max(self.peak, *map(draw_of, samples))
                    self.notes |= {"reached": str(step), "peak": f"{self.peak:.0f} W, which is only what sensors saw"}
                    self.check_counters(step, samples)
                    if self.peak > self.budget.watts:
                        return self.stop(f"during {step}, which drew {self.peak:.0f} W")
                end(ranks)
        return None

    def stop(self, where: str) -> None:
        self.notes["stopped"] = f"the budget of {self.budget.watts:g} W stopped the ramp {where}"
        if not self.climbed:
            raise Unsupported(self.notes["stopped"])

    def watch(self, ranks: list[Device], seconds: float) -> list[list[Reading]]:
        """Samples until a rank answers, or up to the first that is over the budget."""
        deadline, samples = time.monotonic() + seconds, [self.sample()]
        while draw_of(samples[-1]) <= self.budget.watts and time.monotonic() < deadline:
            done = select.select([rank.process.wire.connection for rank in ranks], [], [], SAMPLE_SECONDS)[0]
            samples.append(self.sample())
            if done:
                break
        return samples

    def take(self, step: Step, ranks: list[Device], layers: list[Handle]) -> list[list[Reading]]:
        seconds = max(self.seconds, 1 / step.hertz if step.hertz else self.steady_seconds)
        try:
            for rank, layer in zip(ranks, layers, strict=True):
                rank.submit(power.bursts, layer, step, seconds, allowance=self.lab.seconds)
            samples = self.watch(ranks, seconds + self.lab.seconds)
            if draw_of(samples[-1]) > self.budget.watts:
                end(ranks)
                return samples
            results = gather(ranks, self.lab.seconds)
        except Exception as ending:
            end(ranks)
            if isinstance(ending, DeviceFault):
                # Only the simulator's host can go down and leave this process to tell of it.
                check_history(self.lab.site, self.lab.verdict, "power.supply")
                ending.args = (f"under {step}: {ending}",)
            raise
        for number, result in ((number, t) for number, group in enumerate(results) for t in group):
            if not any(same_bits(result, known) for known in self.right):
                check_result(self.call, result, "power.results", f"rank {number} under {step}")
                self.right.append(result)
        return samples

    def check_counters(self, step: Step, samples: list[list[Reading]]) -> None:
        for index, card in enumerate(self.cards):
            where = f"on card {card.index} under {step}"
            braked = any(sample[index].brake for sample in samples)
            self.lab.check("power.brake", not braked, f"the power brake came on {where}. {BMC}")
            for name, (rule, what) in COUNTERS.items():
                old, new = getattr(self.last[index], name), getattr(samples[-1][index], name)
                if old is not None and new is not None:
                    self.lab.check(rule, new <= old, f"{what} rose from {old} to {new} {where}. {BMC}")
        self.last = samples[-1]
        if silent := [name for name in ("brake", *COUNTERS) if any(getattr(r, name) is None for r in self.last)]:
            self.notes["not reported"] = ", ".join(silent)
