"""The run as JUnit XML: one suite per card. A run that is blocked or incomplete is never all green."""

from collections import defaultdict
from xml.etree.ElementTree import Element, SubElement, tostring

from reports import explain
from reports.outcome import gaps
from reports.record import Case, Run
from reports.text import line, plain

_ELEMENTS = {"failed": "failure", "unsupported": "skipped", "skipped": "skipped"}
_ELEMENTS |= dict.fromkeys(("error", "crashed", "timeout", "not-run"), "error")


def render(run: Run) -> bytes:
    suites: dict[str, list[Case]] = defaultdict(list)
    for case in run.cases:
        label = " (simulated)" if explain.simulated(run.stack, case) else ""
        suites[explain.card(case.backend, case.device) + label].append(case)
    if run.blockers:
        suites["run"].append(Case("unblocked", "", "", "run", "failed", "; ".join(run.blockers)))
    is_red = any(_ELEMENTS.get(case.status) in ("failure", "error") for case in run.cases)
    if not is_red and (missing := gaps(run)):
        suites["run"].append(Case("complete", "", "", "run", "not-run", "; ".join(missing)))
    everything = [case for cases in suites.values() for case in cases]
    root = Element("testsuites", _totals("accel-conformance", everything))
    for name, cases in suites.items():
        suite = SubElement(root, "testsuite", _totals(name, cases), hostname=line(run.stack.host))
        suite.set("timestamp", run.started[:19])
        suite.extend([_test(name, case) for case in cases])
    return b'<?xml version="1.0" encoding="utf-8"?>\n' + tostring(root, "unicode").encode() + b"\n"


def _test(suite: str, case: Case) -> Element:
    test = Element("testcase", classname=plain(f"{suite}.{case.area}"), name=plain(case.id))
    test.set("time", f"{case.seconds:.3f}")
    if tag := _ELEMENTS.get(case.status):
        outcome = SubElement(test, tag, type=case.status, message=plain(case.message))
        if tag != "skipped":
            outcome.text = explain.details(case)
            return test
    if case.status == "degraded":
        SubElement(test, "system-out").text = f"degraded: {plain(case.message)}\n{explain.details(case)}"
    elif traits := explain.traits(case):
        SubElement(test, "system-out").text = ", ".join(f"{name}: {value}" for name, value in traits.items())
    return test


def _totals(name: str, cases: list[Case]) -> dict[str, str]:
    tags = [_ELEMENTS.get(case.status) for case in cases]
    return {
        "name": plain(name),
        "tests": str(len(cases)),
        "failures": str(tags.count("failure")),
        "errors": str(tags.count("error")),
        "skipped": str(tags.count("skipped")),
        "time": f"{sum(case.seconds for case in cases):.3f}",
    }
