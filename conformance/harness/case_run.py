"""One case on one backend, from the markers to its row in the record. pytest, selftest and repro all run cases so."""

import shlex
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property

import msgspec

import markers
from backends.spec import Card, Unsupported
from conformance.harness import endings
from conformance.harness.catalogue import CaseSpec
from conformance.harness.device import Device
from conformance.harness.errors import AdapterFault, DeviceFault, HostFault
from conformance.harness.holder import CardHolder
from conformance.harness.launcher import Launcher
from conformance.harness.lease import host_memory
from conformance.harness.options import Options
from conformance.harness.survey import Installation
from conformance.oracle.draw import Draw
from conformance.oracle.rules import Observations, Violation
from reports.record import Case

#: From the weakest claim to the strongest. A case whose calls differ has the weakest.
ORIGINS = ("inherited", "composed", "own")


@dataclass(frozen=True)
class Assignment:
    """A case, and the cards that it runs on: none where the backend is absent or broken."""

    spec: CaseSpec
    installation: Installation
    cards: tuple[Card, ...]

    def __repr__(self) -> str:
        return f"{self.spec.id} on {self.place}"

    @property
    def place(self) -> str:
        indices = "+".join(str(card.index) for card in self.cards)
        return f"{self.installation.name}:{indices}".rstrip(":")

    def blank(self) -> Case:
        return self.spec.blank(self.installation.name, self.installation.simulated)

    def rows(self, case: Case) -> list[Case]:
        """A case that takes several cards at once is recorded for each of them."""
        return [msgspec.structs.replace(case, device=str(card.index)) for card in self.cards] or [case]


def assignments(spec: CaseSpec, installation: Installation) -> list[Assignment]:
    if spec.needs.devices is not None or not installation.cards:
        return [Assignment(spec, installation, tuple(installation.cards))]
    return [Assignment(spec, installation, (card,)) for card in installation.cards]


class CaseRun:
    """Its attributes `device`, `launcher`, `draw`, `options`, `installation` and `observed` are the fixtures."""

    def __init__(self, assignment: Assignment, holder: CardHolder, options: Options) -> None:
        self.assignment, self.holder, self.options = assignment, holder, options
        self.installation, self.cards = assignment.installation, assignment.cards
        self.observed = Observations()
        #: The rows of the case that was asked for, where its twin runs in its place.
        self.replaced: list[Case] = []
        self._started = time.monotonic()
        self._held = ExitStack()

    @property
    def spec(self) -> CaseSpec:
        return self.assignment.spec

    @cached_property
    def draw(self) -> Draw:
        return Draw(self.options.seed, self.spec.id)

    @cached_property
    def device(self) -> Device:
        return Device(self.holder.resident(self.installation, self.cards[0]), self.observed, self.options.timeout)

    @cached_property
    def launcher(self) -> Launcher:
        launcher = Launcher(self.holder, self.installation, list(self.cards), self.observed, self.options.timeout)
        self._held.callback(launcher.close)
        return launcher

    @property
    def devices(self) -> list[Device]:
        """Those that the case has used."""
        used = [self.device] if self.has_used("device") else []
        if self.has_used("launcher"):
            used += self.launcher.devices
        return used

    def has_used(self, fixture: str) -> bool:
        """Asking for the fixture itself would make it."""
        return fixture in vars(self)

    def run(self, body: Callable[[Device], object] | None = None) -> Case:
        """The whole case, outside pytest. With a `body`, that runs in the test's place."""
        try:
            self.begin(self.spec.fixtures)
            if body:
                body(self.device)
            else:
                self.spec.test(**{name: getattr(self, name) for name in self.spec.fixtures}, **self.spec.arguments)
        except Exception as ending:
            return self.end(ending)
        return self.end(None)

    def begin(self, fixtures: Collection[str]) -> None:
        """Raises whatever keeps the case from running here."""
        installation = self.installation
        if installation.state == "absent":
            raise Unsupported(markers.absence(installation.name))
        if installation.state == "broken":
            message = f"the backend is there but unusable: {installation.reason}"
            raise DeviceFault("error", message, op="load", stderr=installation.stderr)
        if self.spec.area == "engine" and installation.no_engine:
            raise Unsupported(installation.no_engine)
        # What needs no card must be able to say why none can be had.
        needs_card = "device" in fixtures or "launcher" in fixtures
        if needs_card and (reason := self._unmet(self.spec)):
            self._turn_to_twin(reason)
        if reason := self.holder.streaks.reason_to_give_up(self.assignment.place, self.assignment.blank()):
            raise HostFault(reason)
        self._held.enter_context(host_memory(self.holder.scratch, self.spec.needs.memory, installation.is_host))

    def _unmet(self, spec: CaseSpec) -> str | None:
        for card in self.cards:
            traits = self.holder.traits(self.installation, card)
            if reason := spec.needs.unmet(self.installation.device_type, len(self.cards), traits):
                return reason
        return None

    def _turn_to_twin(self, reason: str) -> None:
        """Go on with the same case in a dtype that the cards have, unless the run has that case anyway."""
        twin = next((twin for twin in self.spec.twins() if not self._unmet(twin)), None)
        if twin is None:
            raise Unsupported(reason)
        is_collected = twin.id in twin.siblings or twin.id in self.options.case
        if is_collected and twin.is_selected(self.options) and twin.runs_in(self.installation.mode):
            raise Unsupported(reason)
        declined = msgspec.structs.replace(self.assignment.blank(), status="unsupported", message=reason)
        self.replaced = self.assignment.rows(declined)
        self.assignment = replace(self.assignment, spec=twin)

    def end(self, ending: Exception | None) -> Case:
        """The case's row, given what the test raised."""
        case, observed = self.assignment.blank(), self.observed
        with self._held:
            if ending := self._settle(ending):
                endings.explain(case, ending, self)
            else:
                case.status, case.message = "passed", ""
        if self.has_used("device") and not self._keeps_process(case, ending):
            self.holder.retire()
        if case.cause:
            case.repeat = self._repeat_command()
        case.seconds = round(time.monotonic() - self._started, 4)
        case.ratio = None if observed.ratio is None else float(f"{observed.ratio:.4g}")
        case.kernels, case.flaky = observed.kernels, observed.flaky
        case.also_broken = sorted({shortfall.rule for shortfall in observed.shortfalls} - {case.rule})
        case.notes, case.timings = observed.notes, observed.timings
        origins = [origin for method, origin in observed.methods if method == case.op]
        case.origin = min(origins, key=ORIGINS.index, default="")
        return case

    def _settle(self, ending: Exception | None) -> Exception | None:
        """What the case amounts to once its processes have finished, which may raise what was queued."""
        try:
            ending = endings.by_the_table(ending, self)
            if ending is None or isinstance(ending, Violation | Unsupported):
                for device in self.devices:
                    if device.holds_card and not device.tainted and not device.process.ended:
                        device.finish()
        except HostFault as fault:
            return ending if isinstance(ending, Violation) else fault
        except Exception as later:
            return later
        if self.observed.shortfalls and (ending is None or isinstance(ending, Unsupported)):
            return self.observed.shortfalls[0]
        return ending

    def _keeps_process(self, case: Case, ending: Exception | None) -> bool:
        if self.device.tainted:
            return False
        if case.status == "failed":
            # A wrong answer may come from corrupted state, so where a new process costs nothing it gets one.
            return not self.installation.restarts_at_once
        return case.status in ("passed", "degraded", "unsupported") or isinstance(ending, AdapterFault)

    def _repeat_command(self) -> str:
        takes_cards = self.cards and not self.installation.is_host
        inherited = ("seed", "timeout", "model", "tp", "expert_parallel", "power_budget")
        options = Options(
            backend=[self.installation.name],
            area=["power"] if self.spec.area == "power" else [],
            case=[self.spec.id],
            depth="full" if self.spec.depth == "full" else "standard",
            devices=[card.index for card in self.cards] if takes_cards else None,
            **{name: getattr(self.options, name) for name in inherited},
        )
        return shlex.join(["conformance", "run", *options.words()])
