"""Ask child processes what each backend is and which cards it has, without taking one."""

import contextlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from backends import machine, registry
from backends.spec import Card, Finding, Unsupported
from conformance.harness import server
from conformance.harness.device import Device
from conformance.harness.options import Options
from conformance.harness.process import Process
from conformance.harness.verdict import DeviceFault, HostFault, Verdict
from reports import text
from reports.outcome import UsageError
from reports.record import STACK_KEYS

IMPORT_SECONDS = 120.0


@dataclass(frozen=True)
class Site:
    """One backend on this machine."""

    name: str
    state: Literal["present", "absent", "broken"]
    device_type: str = ""
    reason: str = ""  #: For a broken one, the real error.
    stderr: str = ""
    traces: list[str] = field(default_factory=list)
    modes: list[str] = field(default_factory=list)
    simulated: bool = False
    is_host: bool = False
    forkable: bool = False
    acquire_seconds: float = 0.0
    release_seconds: float = 0.0
    environment: dict[str, str] = field(default_factory=dict)
    visible: list[Card] = field(default_factory=list)
    cards: list[Card] = field(default_factory=list)  #: Those of `visible` that the run may use.
    pins: dict[int, dict[str, str]] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)

    def pinned(self, card: Card) -> tuple[dict[str, str], int]:
        """The variables for a process that is to hold this card, and the index that it has under them."""
        pin = self.pins[card.index]
        return pin, 0 if pin else card.index

    def start(self, scratch: Path, variables: dict[str, str], cold: bool = False) -> Process:
        # A fork has imported torch already, which is too late for the backend's own variables.
        cold = cold or bool(self.environment)
        return Process(scratch, self.environment | variables, plugins=not self.forkable, cold=cold)


def read_class(_: server.Watched, name: str) -> Site:
    cls = registry.load(name)
    if not (traces := cls.traces()):
        return Site(name, "absent", cls.device_type, simulated=cls.simulated)
    return Site(
        name,
        "present",
        cls.device_type,
        traces=traces,
        modes=cls.modes(),
        simulated=cls.simulated or machine.is_stand_in(),
        is_host=cls.is_host,
        forkable=cls.forkable,
        acquire_seconds=cls.acquire_seconds,
        release_seconds=cls.release_seconds,
        environment=cls.environment(),
    )


def read_machine(backend: server.Watched, site: Site) -> Site:
    import torch

    if not (cards := backend.cards()):
        raise RuntimeError(f"no {site.device_type} device is usable, although {' and '.join(site.traces)}")
    versions = {"torch": torch.__version__} | backend.stack()
    return replace(
        site,
        simulated=site.simulated or backend.simulated or machine.is_stand_in(),
        visible=cards,
        cards=cards,
        pins={card.index: backend.pin([card]) for card in cards},
        versions={key: str(versions[key]) for key in STACK_KEYS if key in versions},
        findings=backend.preflight(),
    )


def look_at(scratch: Path, name: str, all_modes: bool) -> list[Site]:
    site = Site(name, "broken")
    try:
        with contextlib.closing(Process(scratch, {}, plugins=False)) as process:
            site = Device(process, Verdict(), IMPORT_SECONDS).run(read_class, name)
        if site.state == "absent":
            return [site]
        if all_modes and site.modes:
            return [found for mode in site.modes for found in look_at(scratch, mode, False)]
        with contextlib.closing(site.start(scratch, {})) as process:
            device = Device(process, Verdict(), site.acquire_seconds)
            device.run(server.build, name, 1)
            return [device.run(read_machine, site)]
    except registry.UnknownBackend as error:
        raise UsageError(str(error)) from None
    except (DeviceFault, Unsupported) as fault:
        return [replace(site, state="broken", reason=str(fault), stderr=getattr(fault, "stderr", ""))]


def import_torch(_: server.Watched) -> None:
    import torch  # noqa: F401


def require_torch(scratch: Path) -> None:
    """Without it there is no reference, and not even a list of cases."""
    try:
        with contextlib.closing(Process(scratch, {}, plugins=False)) as process:
            Device(process, Verdict(), IMPORT_SECONDS).run(import_torch)
    except DeviceFault as fault:
        raise HostFault(f"torch cannot be imported: {text.line(str(fault))}; try `conformance doctor`") from None


def survey(scratch: Path, options: Options) -> list[Site]:
    """The backends that were asked for, or else all that left a trace."""
    names = options.backend or registry.HARDWARE
    found = {site.name: site for name in dict.fromkeys(names) for site in look_at(scratch, name, options.all_modes)}
    if all(site.state == "broken" for site in found.values()):
        require_torch(scratch)
    sites = [site for site in found.values() if options.backend or site.state != "absent"]
    if options.require and not options.backend and all(site.is_host for site in sites):
        # An accelerator is required and none is named, so each is missing.
        sites = list(found.values())
    if options.devices is None:
        return sites
    only_hosts = all(site.is_host for site in sites)
    return [
        select_cards(site, options.devices) if site.state == "present" and only_hosts == site.is_host else site
        for site in sites
    ]


def select_cards(site: Site, indices: list[int]) -> Site:
    known = [card.index for card in site.visible]
    if missing := set(indices) - set(known):
        raise UsageError(f"--devices: {site.name} has no card {min(missing)}, only {','.join(map(str, known))}")
    return replace(site, cards=[card for card in site.visible if card.index in indices])
