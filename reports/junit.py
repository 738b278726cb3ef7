"""The run as JUnit XML: one suite per card. An incomplete run is never all green."""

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
    if (missing := gaps(run)) and not any(_ELEMENTS.get(case.status) in ("failure", "error") for case in run.cases):
        suites["run"].append(Case("complete", "", "", "run", "not-run", "; ".join(missing)))
    root = Element("testsuites", _totals("accel-conformance", [case for cases in suites.values() for case in cases]))
    for name, cases in suites.items():
        suite = SubElement(root, "testsuite", _totals(name, cases), hostname=line(run.stack.host))
        suite.set("timestamp", run.started[:19])
        for case in cases:
            names = {"classname": plain(f"{name}.{case.area}"), "name": plain(case.id), "time": f"{case.seconds:.3f}"}
            test = SubElement(suite, "testcase", names)
            if tag := _ELEMENTS.get(case.status):
                outcome = SubElement(test, tag, type=case.status, message=plain(case.message))
                outcome.text = None if tag == "skipped" else explain.details(case)
            elif case.status == "degraded":
                SubElement(test, "system-out").text = f"degraded: {plain(case.message)}\n{explain.details(case)}"
    return b'<?xml version="1.0" encoding="utf-8"?>\n' + tostring(root, "unicode").encode() + b"\n"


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
