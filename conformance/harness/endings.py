"""From the way in which a case ended to its status, by the specification's table of verdicts.

A plain `assert` in a test breaks that test's rule, and `pytest.skip` gives `unsupported`. Any other exception, or a
worker's death, gives `not-run`.
"""

import re
import traceback
from typing import TYPE_CHECKING

from backends.diagnosis import diagnose
from backends.spec import Finding, Unsupported, dtype_name
from conformance.device import calling
from conformance.device.refusals import is_device_fault
from conformance.harness.boundary import cleaned
from conformance.harness.device import Device
from conformance.harness.errors import DeviceFault, HelperFault, HostFault
from conformance.ops.declaration import Op, declared
from conformance.ops.judge import judge
from conformance.oracle.compare import EXCUSES
from conformance.oracle.draw import Draw
from conformance.oracle.rules import RULES, Observations, Violation
from reports.record import Case, Diagnosis

if TYPE_CHECKING:
    from conformance.harness.case_run import CaseRun

MESSAGE_KEPT = 4000
#: By mode, what usually makes a kernel go wrong in it alone.
SUSPECTS = {
    "graph": "the graph was captured on other contents: suspect a value read on the host, or work that it left out",
    "compiled": "suspect a fusion, a lost write in place, or a size or scalar that the code was specialised for",
}


def by_the_table(ending: Exception | None, run: "CaseRun") -> Exception | None:
    """A kernel's clean refusal, or a test's own `assert`, as what it stands for. Any other ending stays."""
    spec = run.spec
    if isinstance(ending, AssertionError) and not isinstance(ending, Violation):
        return from_assert(ending, run)
    if isinstance(ending, HelperFault) and spec.reach == "hardening":
        return Unsupported(f"no engine makes this call, and {ending}")
    tests_only_a_should = spec.rule in EXCUSES
    if not isinstance(ending, DeviceFault) or not (tests_only_a_should or spec.reach == "hardening"):
        return ending
    if not is_clean_refusal(ending, run):
        return ending
    if tests_only_a_should:
        return Violation(spec.rule, f"the device raised {ending}")
    return Unsupported(f"the kernel refuses a call that no engine makes: {ending}")


def from_assert(error: AssertionError, run: "CaseRun") -> Exception:
    """In a test it breaks the test's rule. In the suite's machinery it is the suite's own fault."""
    test_file = run.spec.test.__code__.co_filename
    frames = zip(traceback.walk_tb(error.__traceback__), traceback.extract_tb(error.__traceback__), strict=True)
    for (frame, _), place in reversed(list(frames)):
        if place.filename == test_file:
            return Violation(run.spec.rule or "form.result", cleaned(str(error)) or f"not true: {place.line}")
        if frame.f_globals["__name__"].startswith("conformance."):
            break
    return error


def is_clean_refusal(fault: DeviceFault, run: "CaseRun") -> bool:
    """Whether the method under test raised, and left its inputs intact and the device working."""
    if not (fault.immediate and fault.op == run.spec.op and run.has_used("device")):
        return False
    device = run.device
    if is_device_fault(str(fault), device.process.output.searchable()):
        return False
    try:
        if not device.run_within(run.options.timeout, calling.left_unharmed):
            fault.args = (f"{fault} (and the call had changed its inputs)",)
            return False
    except (DeviceFault, Unsupported):
        return False
    op = declared().get(fault.op)
    if op is None:
        return True
    if serves_sample(op, run):
        device.tainted = False
        return True
    # Either the error is sticky, or the kernel would not serve that call in a new process either.
    key = run.assignment.place, op.name
    if key not in run.holder.serves_sample:
        run.holder.retire()
        run.holder.serves_sample[key] = serves_sample(op, run)
    if run.holder.serves_sample[key]:
        fault.args = (f"{fault} (and after that an ordinary call went wrong too)",)
    return not run.holder.serves_sample[key]


def serves_sample(op: Op, run: "CaseRun") -> bool:
    """Whether the card's process is right about an ordinary call, or declines it in good order."""
    card = run.cards[0]
    offered = run.holder.traits(run.installation, card).dtypes
    usable = [row for row in op.dtypes if set(map(dtype_name, row.values())) <= offered]
    device = Device(run.holder.resident(run.installation, card), Observations(), run.options.timeout)
    try:
        judge(device, op.sample(Draw(0, "sample"), **(usable or op.dtypes)[0]))
    except Unsupported:
        pass
    except (DeviceFault, Violation):
        return False
    return True


def headline(text: str) -> str:
    """The first line of an error, without the numbers that differ from case to case."""
    return re.sub(r"0x[0-9a-f]+|\b\d+(\.\d+)*\b", "N", text.strip().partition("\n")[0])[:200]


def explain(case: Case, ending: Exception, run: "CaseRun") -> None:
    """Fill in the row of a case that did not pass."""
    case.message = str(ending)[:MESSAGE_KEPT]
    if isinstance(ending, Unsupported):
        case.status = "skipped" if run.installation.state == "absent" else "unsupported"
        case.message = case.message or "the adapter declined without giving a reason"
        return
    subject, finding = case.op or case.area, None
    if isinstance(ending, Violation):
        level, summary = RULES[ending.rule]
        case.status = "failed" if level == "MUST" else "degraded"
        case.rule, case.worst, finding = ending.rule, ending.worst, ending.finding
        case.cause = f"{subject} breaks {ending.rule} ({level}: {summary})"
        if run.installation.mode in SUSPECTS:
            run.observed.notes["if it passes eagerly"] = SUSPECTS[run.installation.mode]
    elif isinstance(ending, DeviceFault):
        case.status, case.signal, case.stderr = ending.status, ending.signal, ending.stderr
        if ending.op:
            run.observed.notes["failed in"] = ending.op
        what = headline(case.message) if ending.status == "error" else case.message
        case.cause = f"{ending.op or subject}: {what}"
    else:
        if not isinstance(ending, HostFault):
            case.message = cleaned(f"the suite or host was at fault: {type(ending).__name__}: {ending}")[:MESSAGE_KEPT]
            case.stderr = cleaned("".join(traceback.format_exception(ending)))
        case.status, case.cause = "not-run", headline(case.message)
    outputs = [device.process.output for device in run.devices]
    case.stderr = case.stderr or "".join(output.shown() for output in outputs)
    if case.status != "not-run":
        finding = finding or first_finding([case.message, case.stderr, *(output.searchable() for output in outputs)])
    if finding:
        case.diagnosis, case.cause = Diagnosis(finding.id, finding.cause, finding.next_step), finding.cause


def first_finding(texts: list[str]) -> Finding | None:
    return next(iter(diagnose("\n".join(texts))), None)
