"""Ask child processes what each backend is and which cards it has, without taking one."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from backends import machine, registry
from backends.rocm.build import not_cuda
from backends.spec import Card, Finding, Unsupported
from backends.vllm.builds import why_no_engine
from conformance.device import server
from conformance.device.answers import AdapterSlip, ask
from conformance.device.server import Variables
from conformance.device.watched import Watched
from conformance.harness.device import Device
from conformance.harness.errors import AdapterFault, DeviceFault, HostFault
from conformance.harness.options import Options
from conformance.harness.process import Process
from conformance.oracle.rules import Observations
from reports import text
from reports.outcome import UsageError
from reports.record import MODES, STACK_KEYS, Mode, split_mode, with_mode

IMPORT_SECONDS = 120.0
BEHIND_ATTEND = {"attention", "varlen_attention", "paged_attention"}


@dataclass(frozen=True)
class Installation:
    """One backend on this machine."""

    name: str
    state: Literal["present", "absent", "broken"]
    device_type: str = ""
    reason: str = ""  #: For a broken one, the real error.
    stderr: str = ""
    traces: list[str] = field(default_factory=list)
    modes: list[str] = field(default_factory=list)
    serving_modes: tuple[Mode, ...] = ()
    revision: int = 1
    simulated: bool = False
    is_host: bool = False
    forkable: bool = False
    acquire_seconds: float = 0.0
    release_seconds: float = 0.0
    environment: Variables = field(default_factory=Variables)
    overridden: set[str] = field(default_factory=set)
    visible: list[Card] = field(default_factory=list)
    cards: list[Card] = field(default_factory=list)  #: Those of `visible` that the run may use.
    pins: dict[int, Variables] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    no_engine: str = "the backend is not usable"  #: Why no installed engine serves its cards; empty if one does.

    @property
    def mode(self) -> Mode:
        return split_mode(self.name)[1]

    @property
    def forks(self) -> bool:
        # A fork has imported torch already, which is too late for the backend's own variables.
        return self.forkable and not self.environment

    @property
    def restarts_at_once(self) -> bool:
        return self.forks and (self.is_host or self.simulated)

    def pinned(self, card: Card) -> tuple[dict[str, str], int]:
        """The variables for a process that is to hold this card, and the index that it has under them."""
        pin = self.pins[card.index]
        return pin, 0 if pin else card.index

    def start(self, scratch: Path, variables: dict[str, str], cold: bool = False) -> Process:
        return Process(scratch, self.environment | variables, plugins=not self.forkable, cold=cold or not self.forks)


def read_class(_: Watched, name: str) -> Installation:
    cls = registry.load(name)
    if not cls.device_type:
        raise AdapterSlip("the adapter sets no `device_type`, so the host would be tested in its card's place")
    found = Installation(name, "absent", ask(cls, "device_type"), simulated=ask(cls, "simulated"))
    if not (traces := ask(cls, "traces")()):
        return found
    settings = ("revision", "is_host", "forkable", "acquire_seconds", "release_seconds")
    return replace(
        found,
        state="present",
        traces=traces,
        modes=ask(cls, "modes")(),
        simulated=found.simulated or machine.is_stand_in(),
        environment=Variables(ask(cls, "environment")()),
        **{setting: ask(cls, setting) for setting in settings},
    )


def read_machine(backend: Watched, found: Installation) -> Installation:
    import torch

    if not (cards := backend.cards()):
        raise RuntimeError(f"no {found.device_type} device is usable, although {' and '.join(found.traces)}")
    if len({card.id for card in cards}) < len(cards) or len({card.index for card in cards}) < len(cards):
        raise AdapterSlip("the adapter's `cards` is wrong: two cards have the same id or index")
    versions = {"torch": torch.__version__} | backend.stack()
    simulated = found.simulated or backend.simulated or machine.is_stand_in()
    return replace(
        found,
        simulated=simulated,
        no_engine="no engine serves a simulated card" if simulated else why_no_engine(found.device_type, found.is_host),
        overridden=backend.overridden | (BEHIND_ATTEND if "attend" in backend.overridden else set()),
        serving_modes=ask(backend.raw, "serving_modes"),
        visible=cards,
        cards=cards,
        pins={card.index: Variables(backend.pin([card])) for card in cards},
        versions={key: str(versions[key]) for key in STACK_KEYS if key in versions},
        findings=backend.preflight(),
    )


@contextlib.contextmanager
def asking(process: Process, seconds: float) -> Iterator[Device]:
    """A process for a few questions about a backend, whose name or adapter may be the user's mistake."""
    try:
        with contextlib.closing(process):
            yield Device(process, Observations(), seconds)
    except (registry.UnknownBackend, AdapterFault) as mistake:
        raise UsageError(text.line(str(mistake), 1000)) from None


def look_at(scratch: Path, name: str, all_modes: bool) -> list[Installation]:
    found = Installation(name, "broken")
    try:
        with asking(Process(scratch, {}, plugins=False), IMPORT_SECONDS) as device:
            found = device.run(read_class, name)
        if all_modes and found.modes:
            return [each for mode in found.modes for each in look_at(scratch, mode, False)]
        if found.state == "present":
            with asking(found.start(scratch, {}), found.acquire_seconds) as device:
                device.run(server.build, name, 1)
                found = device.run(read_machine, found)
    except (DeviceFault, Unsupported) as fault:
        found = replace(found, state="broken", reason=str(fault), stderr=getattr(fault, "stderr", ""))
    # As the user gave it: on its way back it may have been taken for a secret.
    return [replace(found, name=name)]


def in_modes(scratch: Path, name: str, options: Options) -> list[Installation]:
    """A mode in the name stands in for `--mode`."""
    backend, _, suffix = name.partition("+")
    if name != backend and suffix.lower() not in MODES:
        raise UsageError(f"backend {name!r}: what follows + is a mode, one of {', '.join(MODES)}")
    asked = {suffix.lower()} if suffix else set(options.mode or ["eager"])
    installations = []
    for found in look_at(scratch, backend, options.all_modes):
        modes = asked.union(found.serving_modes) if options.all_modes else asked
        installations += [replace(found, name=with_mode(found.name, mode)) for mode in MODES if mode in modes]
    return installations


def import_torch(_: Watched) -> str:
    import torch

    return str(torch.__version__)


def require_torch(scratch: Path) -> None:
    """Without it there is no reference, and not even a list of cases."""
    try:
        with asking(Process(scratch, {}, plugins=False), IMPORT_SECONDS) as device:
            device.run(import_torch)
    except DeviceFault as fault:
        raise HostFault(f"torch cannot be imported: {text.line(str(fault))}; try `conformance doctor`") from None


def survey(scratch: Path, options: Options) -> list[Installation]:
    """The backends that were asked for, or else all that left a trace."""
    names = dict.fromkeys(options.backend or registry.HARDWARE)
    by_name = {found.name: found for name in names for found in in_modes(scratch, name, options)}
    chosen = list(by_name.values())
    if all(found.state == "broken" for found in chosen):
        require_torch(scratch)
    for found in chosen:
        lacks_cuda = found.device_type == "cuda" and found.state == "absent"
        if options.backend and lacks_cuda and (why := not_cuda(found.name)):
            raise UsageError(why)
    if not options.backend:
        traced = [found for found in chosen if found.state != "absent"]
        # Where an accelerator is required and none is there, each is missing.
        if not (options.require and all(found.is_host for found in traced)):
            chosen = traced
    if options.devices is None:
        return chosen
    # Beside accelerators, the indices are theirs and not the host's.
    only_hosts = all(found.is_host for found in chosen)
    return [select_cards(found, options.devices) if found.is_host == only_hosts else found for found in chosen]


def select_cards(found: Installation, indices: list[int]) -> Installation:
    known = [card.index for card in found.visible]
    if found.state == "present" and (missing := set(indices) - set(known)):
        raise UsageError(f"--devices: {found.name} has no card {min(missing)}, only {','.join(map(str, known))}")
    return replace(found, cards=[card for card in found.visible if card.index in indices])
