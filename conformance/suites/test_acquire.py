"""Getting a card, and giving it back.

- `preflight`: The adapter finds no error in the installation. It needs no card.
- `identity`: One process gets the card that it asked for, by visibility variable and by index.
- `release`: The card can be had again after its holder exits or is killed.
- `bad_index`: An index past the last is a prompt error.
- `visible_alone`, `visible_subset`: The visibility variables decide what a process sees.
- `start_together`: Processes that acquire at the same moment each get their card.
- `engine/way=spawn`, `engine/way=ray`: A driver takes the first card, and its workers the others.

`identity` and the two `engine` cases are the three ways in which engines start. A failure says which way broke, and
whether in the driver or in a worker. With one card, driver and worker share it; where it cannot be shared, only the
worker takes it.
"""

import pickle
import tempfile
from importlib.util import find_spec

import markers
from backends.spec import Card, Unsupported
from conformance.device.server import acquire
from conformance.harness.boundary import cleaned
from conformance.harness.catalogue import cases, rule
from conformance.harness.device import Device
from conformance.harness.errors import DeviceFault, HostFault
from conformance.harness.holder import patiently
from conformance.harness.launcher import Launcher
from conformance.harness.survey import Installation
from conformance.ops.declaration import Call
from conformance.oracle.draw import Draw
from conformance.oracle.rules import Observations
from conformance.system import programs, workers
from conformance.system.health import check_computes, check_holds, check_result, must_work, refusal, workload
from conformance.system.power import check_history

#: How long a holder may take to exit, and Ray to start.
EXIT_SECONDS, RAY_SECONDS = 60.0, 180.0
WAYS = {"spawn": "spawned workers", "ray": "Ray actors"}


@rule("acquire.install")
def test_preflight(installation: Installation, observed: Observations) -> None:
    """What the adapter saw of the installation before any kernel ran. It needs no card."""
    observed.notes |= {finding.id: f"{finding.cause} {finding.next_step}" for finding in installation.findings}
    for finding in installation.findings:
        observed.check("acquire.install", finding.severity != "error", finding.evidence or finding.cause, finding)
    check_history(installation, observed, "power.history")


@rule("acquire.identity")
@cases([{"by": "pin"}], smoke=1)
@cases([{"by": "index"}])
def test_identity(launcher: Launcher, draw: Draw, by: str) -> None:
    with must_work("acquire.identity", f"a fresh process could not get its card by {by}"):
        device = launcher.open(pinned=by == "pin", cold=by == "index")
    check_computes(launcher, device, draw, "acquire.identity")
    asked, held = launcher.card.id, device.run(programs.held).id
    launcher.check("acquire.identity", held == asked, f"asked for the card with the id {asked}, but holds {held}")


@rule("acquire.release")
@cases([{"after": "sigkill"}, {"after": "exit"}], smoke=1)
def test_release(launcher: Launcher, draw: Draw, after: str) -> None:
    holder = launcher.open(cold=after == "exit")
    check_computes(launcher, holder, draw, "acquire.release")
    holder.keep(programs.allocate, 16 * markers.MiB)
    if after == "exit":
        exited = holder.process.exit(EXIT_SECONDS)
        launcher.check("acquire.release", exited, f"the holder did not exit in {EXIT_SECONDS:g} s")
        code = holder.process.exit_code
        launcher.check("acquire.release", code == 0, f"the holder ended with status {code} as it released the card")
    holder.process.kill()
    seconds = launcher.installation.release_seconds
    with must_work("acquire.release", f"the card was not back {seconds:g} s after its holder's {after}"):
        successor = launcher.open()
    check_holds(successor, launcher.card, "acquire.release")
    check_computes(launcher, successor, draw, "acquire.release", "the next holder")


@rule("acquire.bad-index")
@markers.devices(1)
@cases([{"index": "past-the-last"}, {"index": "far"}], smoke=1)
def test_bad_index(launcher: Launcher, index: str) -> None:
    """With every card leased, since a runtime that gets this wrong takes whichever is free."""
    count = len(launcher.installation.visible)
    bad = count if index == "past-the-last" else 99
    error = refusal(launcher, launcher.spawn(), bad, "acquire.bad-index", f"index {bad} of {count} cards")
    launcher.observed.notes["error"] = error
    _, _, message = error.partition(": ")
    launcher.check("acquire.bad-index", message.strip(), f"the error says nothing: {error}")


@rule("acquire.visibility")
@markers.capability("visibility")
def test_visible_alone(launcher: Launcher) -> None:
    variables, _ = launcher.installation.pinned(launcher.card)
    device, own = launcher.spawn(variables), launcher.card.id
    seen = [card.id for card in device.run(programs.cards)]
    launcher.check("acquire.visibility", seen == [own], f"confined to {own}, a process sees {seen}")
    refusal(launcher, device, 1, "acquire.visibility", "index 1, with one card visible,")


@rule("acquire.visibility")
@markers.capability("visibility")
@markers.devices(2)
@cases()
def test_visible_subset(launcher: Launcher, draw: Draw) -> None:
    chosen = launcher.cards[-2:]
    variables = launcher.spawn().run(programs.pin, chosen)
    shown = cleaned(str(variables))
    seen = [card.id for card in launcher.spawn(variables).run(programs.cards)]
    launcher.check("acquire.visibility", seen == [card.id for card in chosen], f"under {shown}, a process sees {seen}")
    with must_work("acquire.visibility", f"under {shown}, a visible card could not be had"):
        devices = launcher.open_all([(variables, 0), (variables, 1)])
    for device, card in zip(devices, chosen, strict=True):
        check_holds(device, card, "acquire.visibility")
        check_computes(launcher, device, draw, "acquire.visibility")


@rule("acquire.concurrent")
@markers.devices(1)
@cases()
def test_start_together(launcher: Launcher, draw: Draw) -> None:
    """One process for each card, and where cards are shared at least three."""
    count = max(len(launcher.cards), 3 if "shared" in launcher.traits.capabilities else 1)
    cards = [launcher.cards[number % len(launcher.cards)] for number in range(count)]
    with must_work("acquire.concurrent", f"{count} processes could not start together, though one process can"):
        devices = launcher.open_all([launcher.installation.pinned(card) for card in cards])
    for device, card in zip(devices, cards, strict=True):
        check_holds(device, card, "acquire.concurrent")
        check_computes(launcher, device, draw, "acquire.concurrent", f"the worker on card {card.index}")


def start_ray(launcher: Launcher, driver: Device) -> None:
    driver.submit(workers.start_ray, tempfile.mkdtemp(dir=launcher.scratch), allowance=RAY_SECONDS)
    try:
        launcher.observed.notes["ray"] = driver.result()
    except DeviceFault as fault:
        raise HostFault(f"Ray itself did not start: {fault}") from None


def check_worker(launcher: Launcher, call: Call, card: Card, report: workers.Report) -> None:
    who = f"the worker for card {card.index}"
    message = f"{who}, with the id {card.id}, holds {report.held}"
    launcher.check("acquire.engine", report.held in (None, card.id), message)
    check_result(call, pickle.loads(report.result), "acquire.engine", who)


def judge_engine(launcher: Launcher, draw: Draw, way: str) -> None:
    """The driver loads the plugin and takes the first card, and a worker each of the others.

    A lone card is shared, or else the worker's.
    """
    if way == "ray" and not find_spec("ray"):
        raise Unsupported("Ray is not installed: add this project's `ray` extra to test acquiring from Ray actors")
    installation, call = launcher.installation, workload(launcher, draw)
    places = list(zip(launcher.cards, launcher.places(launcher.cards), strict=True))
    card, (variables, index) = places[0]
    others = places[1:] or places
    driver_works = len(places) > 1 or "shared" in launcher.traits.capabilities
    jobs = [workers.Job(installation.name, *place, pickle.dumps(call)) for _, place in others]

    def attempt() -> tuple[Device, list[workers.Report]]:
        driver, who = launcher.spawn(variables), "the driver"
        try:
            if way == "ray":
                start_ray(launcher, driver)
            if driver_works:
                driver.run_within(installation.acquire_seconds, acquire, index)
            who = "a worker"
            program = workers.actors if way == "ray" else workers.spawn
            driver.submit(program, jobs, allowance=installation.acquire_seconds + launcher.seconds)
            reports: list[workers.Report] = driver.result()
            for (theirs, _), report in zip(others, reports, strict=True):
                if report.error:
                    who = f"the worker for card {theirs.index}"
                    raise DeviceFault("error", report.error, stderr=driver.process.output.shown())
        except DeviceFault as fault:
            driver.process.kill()
            fault.args = (f"in {who}, {fault}",)
            raise
        return driver, reports

    driver, reports = patiently(installation, attempt)
    for (theirs, _), report in zip(others, reports, strict=True):
        check_worker(launcher, call, theirs, report)
    if driver_works:
        check_holds(driver, card, "acquire.engine")
        check_computes(launcher, driver, draw, "acquire.engine", "the driver")


@rule("acquire.engine")
@markers.devices(1)
@cases([{"way": way} for way in WAYS])
def test_engine(launcher: Launcher, draw: Draw, way: str) -> None:
    """The third way, one process, is `identity`; and no case starts before one process has had each card."""
    with must_work("acquire.engine", f"a driver with {WAYS[way]} could not get its cards, though one process can"):
        judge_engine(launcher, draw, way)
