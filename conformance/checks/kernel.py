"""Judge a kernel on a device: its values, and what it does besides."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from conformance.checks.elements import check_close
from conformance.harness.device import Device, Judged
from conformance.harness.verdict import DeviceFault, Violation
from conformance.inputs.call import Call
from conformance.programs import kernels
from conformance.reference.rounding import roundoff
from conformance.rules import RULES

#: In roundoffs. Rounding to nearest averages 0 with a spread under 0.03 here; truncation averages 0.72.
BIAS_LIMIT = 0.2
#: Past 1,024, where a counter or a ring of buffers is likely to wrap.
REPEATS = 1100


@contextlib.contextmanager
def forgiving(rule: str) -> Iterator[None]:
    """Where only a SHOULD is at stake, an error from the device breaks no more than that."""
    try:
        yield
    except DeviceFault as fault:
        if fault.status == "error" and RULES[rule].level == "SHOULD":
            raise Violation(rule, f"the device raised {fault}") from None
        raise


def judge(device: Device, call: Call, rule: str = "precision.bound") -> Tensor:
    """Run one call and check its values, its inputs and its repeat. Gives the output."""
    device.judged.append(Judged(call, partial(judge, rule=rule)))
    with forgiving(rule):
        outcome: kernels.Outcome = device.run(kernels.exercise, call.op, call.args, call.kwargs, call.layouts)
    check_results(device, call, list(enumerate(outcome.results)), rule)
    device.check(
        "effects.memory", not outcome.changed, f"the call changed {', '.join(outcome.changed)} or memory by it"
    )
    return outcome.results[0]


def check_results(device: Device, call: Call, results: list[tuple[int, Tensor]], rule: str) -> None:
    """Each distinct result of one call must be right, and there should be only one."""
    expected = call.expected()
    if len(results) > 1:
        expected = replace(expected, parts=list(expected.parts))
    wrong: list[Violation] = []
    for turn, result in results:
        try:
            check_close(device.verdict, result, expected, rule, f"on call {turn + 1}, " if turn else "")
        except Violation as violation:
            wrong.append(violation)
    if 0 < len(wrong) < len(results):
        device.verdict.flaky = True
        raise Violation("effects.history", f"the same call was both right and wrong: {wrong[0]}", wrong[0].worst)
    if wrong:
        raise wrong[0]
    device.check("effects.repeat", len(results) == 1, f"the same call gave {len(results)} different results")


def judge_layout(device: Device, call: Call, argument: str, layout: str) -> None:
    judge(device, call.viewing(argument, layout), "layout.any" if "unaligned" in layout else "layout.aligned")


def judge_history(device: Device, first: Call, other: Call) -> None:
    """Follow a call with others of its shape that differ in everything, or in just one argument, many times over."""
    names = [name for name, value in (first.args | first.kwargs).items() if isinstance(value, Tensor | float)]
    calls = [first, other]
    for name in names:
        calls += [first, first.given(**{name: other[name]})]
    device.judged += [Judged(first, judge), *map(Judged, calls[1:])]
    # What wears out with use does so in the serving dtypes too.
    repeats = REPEATS // 8 if first[names[0]].dtype in (torch.float16, torch.float32) else REPEATS
    seen, intact = device.run(kernels.alternate, first.op, [(call.args, call.kwargs) for call in calls], repeats)
    for number, (call, results) in enumerate(zip(calls, seen, strict=True)):
        check_results(device, call, results, "effects.history" if number else "precision.bound")
    device.check("effects.memory", intact, "a later call changed the result of an earlier one")


def judge_bias(device: Device, call: Call) -> None:
    """For inputs whose terms do not cancel, and results of both signs."""
    got, expected = judge(device, call), call.expected()
    sums = torch.zeros(3, dtype=torch.float64)
    for part in expected.parts:
        error = got.reshape(expected.grouped)[part.where].double() - part.want
        sums += torch.stack([(error * part.want.sign()).sum(), error.sum(), part.want.abs().sum()])
    outward, upward = (sums[:2] / sums[2] / roundoff(expected.dtype)).tolist()
    device.verdict.notes["bias"] = f"{outward:+.3f} roundoffs away from zero, {upward:+.3f} upward"
    message = f"the mean error is {device.verdict.notes['bias']}; rounding to nearest stays within {BIAS_LIMIT}"
    device.check("precision.bias", max(abs(outward), abs(upward)) <= BIAS_LIMIT, message)


def judge_speed(device: Device, call: Call) -> None:
    """A serving-sized call, judged and then timed for sign-off to compare."""
    judge(device, call)
    device.verdict.timings = device.run(kernels.stopwatch, call.op, call.args, call.kwargs, 7)
