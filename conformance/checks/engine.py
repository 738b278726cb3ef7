"""Start an engine's processes as the engine does: the driver loads the plugin first, and its workers inherit that."""

import pickle
import tempfile
from importlib.util import find_spec

from backends.spec import Card, Unsupported
from conformance.checks.health import check_computes, check_holds, check_result, workload
from conformance.harness.bench import acquire, patiently
from conformance.harness.device import Device
from conformance.harness.lab import Lab
from conformance.harness.verdict import DeviceFault, HostFault
from conformance.inputs.draw import Draw
from conformance.programs import engine

RULE = "acquire.engine"
RAY_SECONDS = 180.0


def start_ray(lab: Lab, driver: Device) -> None:
    driver.submit(engine.start_ray, tempfile.mkdtemp(dir=lab.bench.scratch), allowance=RAY_SECONDS)
    try:
        lab.verdict.notes["ray"] = driver.result()
    except DeviceFault as fault:
        raise HostFault(f"Ray itself did not start: {fault}") from None


def judge_engine(lab: Lab, draw: Draw, way: str) -> None:
    """The driver takes the first card, and a worker each of the others. A lone card is shared, or else the worker's."""
    if way == "ray" and not find_spec("ray"):
        raise Unsupported("Ray is not installed: add this project's `ray` extra to test acquiring from Ray actors")
    places: list[tuple[Card, tuple[dict[str, str], int]]] = list(zip(lab.cards, lab.places(lab.cards), strict=True))
    card, (variables, index) = places[0]
    others, call = places[1:] or places, workload(lab, draw)
    driver_works = len(places) > 1 or "shared" in lab.traits.capabilities
    jobs = [engine.Job(lab.site.name, *place, pickle.dumps((call.op, call.args, call.kwargs))) for _, place in others]

    def attempt() -> tuple[Device, list[engine.Report]]:
        driver, who = lab.spawn(variables), "the driver"
        try:
            if way == "ray":
                start_ray(lab, driver)
            if driver_works:
                driver.submit(acquire, index, allowance=lab.site.acquire_seconds)
                driver.result()
            who = "a worker"
            program = engine.actors if way == "ray" else engine.spawn
            driver.submit(program, jobs, allowance=lab.site.acquire_seconds + lab.seconds)
            reports: list[engine.Report] = driver.result()
            for (theirs, _), report in zip(others, reports, strict=True):
                if report.error:
                    who = f"the worker for card {theirs.index}"
                    raise DeviceFault("error", report.error, stderr=driver.process.output())
        except DeviceFault as fault:
            driver.process.kill()
            fault.args = (f"in {who}, {fault}",)
            raise
        return driver, reports

    driver, reports = patiently(lab.site, attempt)
    for (theirs, _), report in zip(others, reports, strict=True):
        who = f"the worker for card {theirs.index}"
        lab.check(RULE, report.held in (None, theirs.id), f"{who}, with the id {theirs.id}, holds {report.held}")
        check_result(call, pickle.loads(report.result), RULE, who)
    if driver_works:
        check_holds(driver, card, RULE)
        check_computes(lab, driver, draw, RULE, "the driver")
