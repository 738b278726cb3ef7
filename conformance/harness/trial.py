"""One case on one backend, from the markers to its row in the record."""

import re
import shlex
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec

import markers
from backends.diagnosis import diagnose
from backends.spec import Card, Finding, Unsupported
from conformance.harness.bench import Bench
from conformance.harness.catalogue import Spec
from conformance.harness.device import Device
from conformance.harness.fingerprint import fingerprint
from conformance.harness.lab import Lab
from conformance.harness.lease import host_memory
from conformance.harness.options import Options
from conformance.harness.survey import Site
from conformance.harness.verdict import DeviceFault, HostFault, Verdict, Violation
from conformance.inputs.draw import Draw
from conformance.rules import RULES
from reports.record import Case, Diagnosis

MESSAGE_KEPT = 4000


@dataclass(frozen=True)
class Slot:
    """A case, and the cards that it runs on: none where the backend is absent or broken."""

    spec: Spec
    site: Site
    cards: tuple[Card, ...]

    def __repr__(self) -> str:
        return f"{self.spec.id} on {self.place}"

    @property
    def place(self) -> str:
        return f"{self.site.name}:{'+'.join(str(card.index) for card in self.cards)}".rstrip(":")

    def rows(self, case: Case) -> list[Case]:
        """A case that takes several cards at once is recorded for each of them."""
        return [msgspec.structs.replace(case, device=str(card.index)) for card in self.cards] or [case]

    def blank(self) -> Case:
        spec, site = self.spec, self.site
        message = "the run ended before this case"
        return Case(
            spec.id, site.name, "", spec.area, "not-run", message, spec.rule, spec.op, spec.dtype, site.simulated
        )


def slots(spec: Spec, site: Site) -> list[Slot]:
    together = spec.needs.devices is not None or not site.cards
    return [Slot(spec, site, tuple(site.cards))] if together else [Slot(spec, site, (card,)) for card in site.cards]


def headline(text: str) -> str:
    """The first line of an error, without the numbers that differ from case to case."""
    return re.sub(r"0x[0-9a-f]+|\b\d+(\.\d+)*\b", "N", text.strip().partition("\n")[0])[:200]


def tidy(text: str) -> str:
    """Text from a device can hold lone surrogates, which no encoding writes."""
    return text.encode(errors="backslashreplace").decode()


class Trial:
    """Supplies the test's fixtures, runs it, and turns its ending into a status."""

    def __init__(self, slot: Slot, bench: Bench, options: Options) -> None:
        self.slot, self.bench, self.options = slot, bench, options
        self.site, self.verdict = slot.site, Verdict()
        self.draw = Draw(options.seed, slot.spec.id)

    @cached_property
    def device(self) -> Device:
        return Device(self.bench.resident(self.slot.site, self.slot.cards[0]), self.verdict, self.options.timeout)

    @cached_property
    def lab(self) -> Lab:
        return Lab(self.bench, self.slot.site, list(self.slot.cards), self.verdict, self.options.timeout)

    def run(self, body: Callable[[Device], object] | None = None) -> Case:
        """With a `body`, that runs in the test's place."""
        case, start = self.slot.blank(), time.monotonic()
        try:
            self._attempt(case, body)
            case.status, case.message = "passed", ""
            if self.verdict.shortfalls:
                raise self.verdict.shortfalls[0]
        except Exception as ending:
            self._explain(case, ending)
        finally:
            self._clean_up(case)
        case.seconds = round(time.monotonic() - start, 4)
        case.fingerprint = fingerprint(self.slot.spec, self.options.seed)
        case.ratio = None if self.verdict.ratio is None else float(f"{self.verdict.ratio:.4g}")
        case.kernels, case.flaky = self.verdict.kernels, self.verdict.flaky
        case.notes, case.timings = self.verdict.notes, self.verdict.timings
        if not body:
            self.bench.setbacks.note(self.slot.place, case)
        return case

    def _attempt(self, case: Case, body: Callable[[Device], object] | None) -> None:
        spec, site, cards = self.slot.spec, self.slot.site, self.slot.cards
        if site.state == "absent":
            raise Unsupported(markers.absence(site.name))
        if site.state == "broken":
            raise DeviceFault(
                "error", f"the backend is there but unusable: {site.reason}", op="load", stderr=site.stderr
            )
        if reason := self.bench.setbacks.reason_to_give_up(self.slot.place, case):
            raise HostFault(reason)
        # What needs no card must be able to say why none can be had.
        for card in cards if {"device", "lab"} & set(spec.fixtures) else ():
            if reason := spec.needs.unmet(site.device_type, len(cards), self.bench.traits(site, card)):
                raise Unsupported(reason)
        fixtures: dict[str, Any] = {name: getattr(self, name) for name in spec.fixtures}
        try:
            with host_memory(self.bench.scratch, spec.needs.memory):
                body(self.device) if body else spec.test(**fixtures, **spec.arguments)
        except (Violation, Unsupported):
            self._finish()
            raise
        self._finish()

    def _devices(self) -> list[Device]:
        return [*([self.device] if "device" in vars(self) else []), *(self.lab.devices if "lab" in vars(self) else [])]

    def _finish(self) -> None:
        for device in self._devices():
            if device.holds_card and not device.tainted and not device.process.ended:
                device.finish()

    def _explain(self, case: Case, ending: Exception) -> None:
        finding: Finding | None = None
        subject = case.op or case.area
        case.message = str(ending)
        if isinstance(ending, Unsupported):
            if self.verdict.shortfalls:
                return self._explain(case, self.verdict.shortfalls[0])
            case.status = "skipped" if self.slot.site.state == "absent" else "unsupported"
            case.message = tidy(case.message)[:MESSAGE_KEPT] or "the adapter declined without giving a reason"
            return None
        if isinstance(ending, Violation):
            level, summary = RULES[ending.rule]
            case.status = "failed" if level == "MUST" else "degraded"
            case.rule, case.worst, finding = ending.rule, ending.worst, ending.finding
            case.cause = f"{subject} breaks {ending.rule} ({level}: {summary})"
        elif isinstance(ending, DeviceFault):
            case.status, case.signal, case.stderr = ending.status, ending.signal, ending.stderr
            self.verdict.notes |= {"failed in": ending.op} if ending.op else {}
            case.cause = f"{ending.op or subject}: {headline(case.message) if ending.status == 'error' else ending}"
        else:
            case.status = "not-run"
            if not isinstance(ending, HostFault):
                case.message = f"the suite or host was at fault: {type(ending).__name__}: {ending}"
                case.stderr = "".join(traceback.format_exception(ending))
            case.cause = headline(case.message)
        case.stderr = tidy(case.stderr or "".join(device.process.output() for device in self._devices()))
        if case.status != "not-run":
            finding = finding or next(iter(diagnose(f"{case.message}\n{case.stderr}")), None)
        if finding:
            case.diagnosis, case.cause = Diagnosis(finding.id, finding.cause, finding.next_step), finding.cause
        case.message, case.cause = tidy(case.message)[:MESSAGE_KEPT], tidy(case.cause)
        case.repeat = self._repeat_command()
        return None

    def _clean_up(self, case: Case) -> None:
        if "lab" in vars(self):
            self.lab.close()
        # A wrong answer may come from corrupted state, so where a new process is free it gets one too.
        is_free = self.site.forkable and (self.site.is_host or self.site.simulated)
        sound = ("passed", "degraded", "unsupported", *(() if is_free else ("failed",)))
        if "device" in vars(self) and (self.device.tainted or case.status not in sound):
            self.bench.retire()

    def _repeat_command(self) -> str:
        spec, site, cards, given = self.slot.spec, self.site, self.slot.cards, self.options
        options = Options(
            backend=[site.name],
            area=["power"] if spec.area == "power" else [],
            case=[spec.id],
            depth="full" if spec.depth == "full" else "standard",
            devices=[card.index for card in cards] if cards and not site.is_host else None,
            **{name: getattr(given, name) for name in ("seed", "timeout", "model", "tp", "power_budget")},
        )
        return shlex.join(["conformance", "run", *options.words()])
