"""Judge a cache write, which is a copy and so has no bound."""

import torch

from conformance.checks.kernel import forgiving
from conformance.harness.device import Device, Judged
from conformance.inputs.call import Call
from conformance.inputs.draw import bits
from conformance.programs import kernels
from conformance.programs.layouts import same_bits
from conformance.reference.cache import write_kv_cache


def judge_write(
    device: Device,
    args: kernels.Arguments,
    rule: str = "cache.write",
    layouts: dict[str, str] | None = None,
    each: int = 0,
) -> None:
    call = Call("write_kv_cache", write_kv_cache, args, {}, layouts or {})
    device.judged.append(Judged(call, lambda device, call: judge_write(device, call.args, rule, call.layouts)))
    with forgiving(rule):
        written, changed = device.run(kernels.write_cache, args, layouts or {}, each)
    slots, order = args["slots"].long().sort()
    slots, order = slots[slots >= 0], order[slots >= 0]
    for name, found in zip("kv", written, strict=True):
        if not torch.equal(found.slots, slots):
            asked, got = set(slots.tolist()), set(found.slots.tolist())
            missed, stray = sorted(asked - got), sorted(got - asked)
            message = f"{len(missed)} slots were not written {missed[:5]}, and {len(stray)} others were {stray[:5]}"
            device.check(rule, False, f"{name}_cache: {message}")
            continue
        if not same_bits(found.content, tokens := args[name].index_select(0, order)):
            wrong = slots[(bits(found.content) != bits(tokens)).flatten(1).any(1)].tolist()
            device.check(rule, False, f"{name}_cache: {len(wrong)} slots hold other bits than their token {wrong[:5]}")
        device.check("effects.memory", found.guard_intact, f"the call wrote outside the view that is {name}_cache")
    device.check("effects.memory", not changed, f"the call changed {', '.join(changed)} or memory by it")
