"""Judge a kernel on a device: its values, and what it does besides."""

from functools import partial

import torch
from torch import Tensor

from conformance.device import calling
from conformance.device.calling import Outputs
from conformance.harness.device import Device, Judged
from conformance.ops import axes, steps
from conformance.ops.declaration import Call
from conformance.oracle.compare import EXCUSES, check_close, check_same
from conformance.oracle.rounding import Expected, roundoff
from conformance.oracle.rules import Observations, Violation
from conformance.oracle.tensors import bits, dense

#: In roundoffs. Rounding to nearest averages 0 with a spread under 0.03 here; truncation averages 0.72.
#: On at least 16,384 outputs, the mean error away from zero and the mean error upward are divided by the roundoff times
#: the mean size of the output. float32 has no bias case, because the error that exp is allowed exceeds its roundoff.
BIAS_LIMIT = 0.2
#: Past 1,024, where a counter or a ring of buffers is likely to wrap.
REPEATS = 1100
#: Past 2,048: a step of a model with a hundred layers launches about so many kernels before it waits.
QUEUED = 2100


def judge(device: Device, call: Call, rule: str = "", program: calling.Exercise = calling.exercise) -> Outputs:
    """Run one call and check its values, its inputs and its repeat. A wrong value breaks `rule`, or else the op's."""
    device.judged.append(Judged(call, partial(judge, rule=rule, program=program)))
    outcome: calling.Outcome = device.run(program, call)
    rule = rule or call.op.rule
    check_results(device, call, list(enumerate(outcome.results)), rule)
    if outcome.from_long is not None:
        context = "from a graph that was captured on the longest sequences and other values, "
        check_outputs(device.observed, call, outcome.from_long, rule, context)
    changed = ", ".join(outcome.changed)
    device.check("effects.memory", not changed, f"the call changed {changed} or memory by it")
    return outcome.results[0]


def check_outputs(observed: Observations, call: Call, outputs: Outputs, rule: str, context: str = "") -> None:
    for name, answer in call.answers(outputs, observed).items():
        where = f"{context}in {name}, " if len(outputs) > 1 else context
        if isinstance(answer, Expected):
            got = dense(outputs[name]) if answer.blocks is None else outputs[name][answer.blocks]
            check_close(observed, got, answer, rule, where)
        else:
            # A copy has no error that a SHOULD could excuse.
            check_same(outputs[name], answer, call.op.rule if rule in EXCUSES else rule, where, any_nan=True)


def check_results(device: Device, call: Call, results: calling.Distinct, rule: str) -> None:
    """Each distinct result of one call must be right, and there should be only one."""
    wrong: list[Violation] = []
    for turn, outputs in results:
        try:
            check_outputs(device.observed, call, outputs, rule, f"on call {turn + 1}, " if turn else "")
        except Violation as violation:
            wrong.append(violation)
    if 0 < len(wrong) < len(results):
        device.observed.flaky = True
        raise Violation("effects.history", f"the same call was both right and wrong: {wrong[0]}", wrong[0].worst)
    if wrong:
        raise wrong[0]
    is_repeated = all(agree(call, results[0][1], outputs) for _, outputs in results[1:])
    device.check("effects.repeat", is_repeated, f"the same call gave {len(results)} different results")


def agree(call: Call, first: Outputs, other: Outputs) -> bool:
    """Whether two results have the same bits in every element that is judged."""
    for name, answer in call.answers(first).items():
        differs = bits(dense(first[name])) != bits(dense(other[name]))
        if isinstance(answer, Expected):
            differs = differs.reshape(answer.grouped)
            for part in answer.parts:
                if part.unjudged is not None:
                    differs[part.where] &= ~part.unjudged
        if differs.any():
            return False
    return True


def layout_rule(layout: str) -> str:
    return "layout.any" if "unaligned" in layout else "layout.aligned"


def judge_history(device: Device, first: Call, other: Call, *, repeats: int = REPEATS) -> None:
    """Follow a call with others of its shape that differ in everything, or in just one argument, many times over."""
    calls = [first, other]
    for name, value in (first.args | first.kwargs).items():
        if isinstance(value, Tensor | float):
            calls += [first, first.given(**{name: other[name]})]
    device.judged += [Judged(first, judge), *map(Judged, calls[1:])]
    if first[first.op.first].dtype in (torch.float16, torch.float32):
        repeats //= 8  # What wears out with use does so in the serving dtypes too.
    seen, intact = device.run(calling.alternate, calls, repeats)
    for number, (call, results) in enumerate(zip(calls, seen, strict=True)):
        check_results(device, call, results, "effects.history" if number else call.op.rule)
    device.check("effects.memory", intact, "a later call changed the result of an earlier one")


def judge_steps(device: Device, first: Call, other: Call) -> None:
    """Batches of two sizes, each through its own steps: longer and shorter sequences, and padding."""
    whole = [first, steps.next_step(first, other), steps.with_padding(first), first]
    axis = axes.batch_axis(first)
    half_size = (axes.sizes(first)[axis] + 1) // 2
    half = [axes.cut(call, axis, 0, half_size) for call in whole]
    other_half = axes.cut(other, axis, 0, half_size)
    # One graph is captured before a larger one, and one before a smaller. The last has other weights and scalars.
    batches = [half, whole, [other_half]]
    device.judged += [Judged(call, judge) for batch in batches for call in batch]
    for batch, results in zip(batches, device.run(calling.in_steps, batches), strict=True):
        for turn, (call, outputs) in enumerate(zip(batch, results, strict=True)):
            context = f"in step {turn + 1} of a batch of {axes.sizes(call)[axis]}, "
            check_outputs(device.observed, call, outputs, "effects.history" if turn else call.op.rule, context)


def judge_queue(device: Device, calls: list[Call]) -> None:
    device.judged += [Judged(calls[0], judge), *map(Judged, calls[1:])]
    for call, results in zip(calls, device.run(calling.queue, calls, QUEUED), strict=True):
        check_results(device, call, results, "effects.history")


def judge_bias(device: Device, call: Call) -> None:
    """For inputs whose terms do not cancel, and results of both signs."""
    got = dense(judge(device, call)[call.op.outputs[0]])
    want = call.expected().values()
    error = got.double() - want
    unit = float(want.abs().sum()) * roundoff(got.dtype)
    outward = float((error * want.sign()).sum()) / unit
    upward = float(error.sum()) / unit
    bias = device.observed.notes["bias"] = f"{outward:+.3f} roundoffs away from zero, {upward:+.3f} upward"
    message = f"the mean error is {bias}; rounding to nearest stays within {BIAS_LIMIT}"
    device.check("precision.bias", max(abs(outward), abs(upward)) <= BIAS_LIMIT, message)


def judge_speed(device: Device, call: Call) -> None:
    """A serving-sized call, judged and then timed for sign-off to compare."""
    judge(device, call)
    device.observed.timings = device.run(calling.stopwatch, call, 7)
