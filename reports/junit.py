"""The run as JUnit XML: one suite per card. A run that is blocked or incomplete is never all green.

It is written as text, since ElementTree takes five times as long over the tests of eight cards.
"""

import html
from collections import Counter, defaultdict

from reports import explain
from reports.outcome import gaps
from reports.record import Case, Run
from reports.text import line, plain

#: The element that marks a test of each status. The other statuses pass.
_ELEMENTS = {"failed": "failure", "unsupported": "skipped", "skipped": "skipped"}
_ELEMENTS |= dict.fromkeys(("error", "crashed", "timeout", "not-run"), "error")


def render(run: Run) -> bytes:
    suites = _suites(run)
    everything = [case for cases in suites.values() for case in cases]
    when_and_where = f'hostname="{_attribute(line(run.stack.host))}" timestamp="{_attribute(run.started[:19])}"'
    parts = ['<?xml version="1.0" encoding="utf-8"?>\n', f"<testsuites {_totals('accel-conformance', everything)}>"]
    for name, cases in suites.items():
        parts.append(f"<testsuite {_totals(name, cases)} {when_and_where}>")
        parts += [_test(name, case) for case in cases]
        parts.append("</testsuite>")
    parts.append("</testsuites>\n")
    return "".join(parts).encode()


def _suites(run: Run) -> dict[str, list[Case]]:
    suites: dict[str, list[Case]] = defaultdict(list)
    for case in run.cases:
        label = " (simulated)" if explain.simulated(run.stack, case) else ""
        suites[explain.card(case.backend, case.device) + label].append(case)
    if run.blockers:
        suites["run"].append(Case("unblocked", "", "", "run", "failed", "; ".join(run.blockers)))
    elements = {_ELEMENTS.get(case.status) for case in run.cases}
    if elements.isdisjoint({"failure", "error"}) and (missing := gaps(run)):
        suites["run"].append(Case("complete", "", "", "run", "not-run", "; ".join(missing)))
    return suites


def _totals(name: str, cases: list[Case]) -> str:
    counts = Counter([_ELEMENTS.get(case.status) for case in cases])
    seconds = sum([case.seconds for case in cases])
    return (
        f'name="{_attribute(name)}" tests="{len(cases)}" failures="{counts["failure"]}" errors="{counts["error"]}" '
        f'skipped="{counts["skipped"]}" time="{seconds:.3f}"'
    )


def _test(suite: str, case: Case) -> str:
    group, name = _attribute(f"{suite}.{case.area}"), _attribute(case.id)
    return f'<testcase classname="{group}" name="{name}" time="{case.seconds:.3f}">{_content(case)}</testcase>'


def _content(case: Case) -> str:
    if case.status == "passed":
        return _traits(case)
    if case.status == "degraded":
        return _output(f"degraded: {case.message}\n{explain.details(case)}")
    element = _ELEMENTS[case.status]
    attributes = f'type="{case.status}" message="{_attribute(case.message)}"'
    if element == "skipped":
        return f"<skipped {attributes} />{_traits(case)}"
    return f"<{element} {attributes}>{_text(explain.details(case))}</{element}>"


def _traits(case: Case) -> str:
    return _output(", ".join([f"{name}: {value}" for name, value in explain.traits(case).items()]))


def _output(text: str) -> str:
    return f"<system-out>{_text(text)}</system-out>" if text else ""


def _text(text: str) -> str:
    return html.escape(plain(text), quote=False)


def _attribute(text: str) -> str:
    """A parser would turn a bare newline or tab into a space."""
    return _text(text).replace('"', "&quot;").replace("\n", "&#10;").replace("\t", "&#09;")
