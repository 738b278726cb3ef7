"""Start an engine's processes as the engine does: the driver loads the plugin first, and its workers inherit that."""

import pickle
import tempfile
from importlib.util import find_spec

from backends.spec import Card, Unsupported
from conformance.device.server import acquire
from conformance.harness.device import Device
from conformance.harness.errors import DeviceFault, HostFault
from conformance.harness.holder import patiently
from conformance.harness.launcher import Launcher
from conformance.oracle.draw import Draw
from conformance.system import workers
from conformance.system.health import check_computes, check_holds, check_result, workload

RULE = "acquire.engine"
RAY_SECONDS = 180.0


def start_ray(launcher: Launcher, driver: Device) -> None:
    driver.submit(workers.start_ray, tempfile.mkdtemp(dir=launcher.scratch), allowance=RAY_SECONDS)
    try:
        launcher.observed.notes["ray"] = driver.result()
    except DeviceFault as fault:
        raise HostFault(f"Ray itself did not start: {fault}") from None


def judge_engine(launcher: Launcher, draw: Draw, way: str) -> None:
    """The driver takes the first card, and a worker each of the others. A lone card is shared, or else the worker's."""
    if way == "ray" and not find_spec("ray"):
        raise Unsupported("Ray is not installed: add this project's `ray` extra to test acquiring from Ray actors")
    places: list[tuple[Card, tuple[dict[str, str], int]]] = list(
        zip(launcher.cards, launcher.places(launcher.cards), strict=True)
    )
    card, (variables, index) = places[0]
    others, call = places[1:] or places, workload(launcher, draw)
    driver_works = len(places) > 1 or "shared" in launcher.traits.capabilities
    jobs = [workers.Job(launcher.installation.name, *place, pickle.dumps(call)) for _, place in others]

    def attempt() -> tuple[Device, list[workers.Report]]:
        driver, who = launcher.spawn(variables), "the driver"
        try:
            if way == "ray":
                start_ray(launcher, driver)
            if driver_works:
                driver.run_within(launcher.installation.acquire_seconds, acquire, index)
            who = "a worker"
            program = workers.actors if way == "ray" else workers.spawn
            driver.submit(program, jobs, allowance=launcher.installation.acquire_seconds + launcher.seconds)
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

    driver, reports = patiently(launcher.installation, attempt)
    for (theirs, _), report in zip(others, reports, strict=True):
        who = f"the worker for card {theirs.index}"
        launcher.check(RULE, report.held in (None, theirs.id), f"{who}, with the id {theirs.id}, holds {report.held}")
        check_result(call, pickle.loads(report.result), RULE, who)
    if driver_works:
        check_holds(driver, card, RULE)
        check_computes(launcher, driver, draw, RULE, "the driver")
