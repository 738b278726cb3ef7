"""What `expected.pt` holds."""

import torch
from torch import Tensor

from conformance.device.tracing import Trace
from conformance.ops.declaration import Answer, Call
from conformance.ops.judge import check_outputs
from conformance.oracle.rounding import Expected
from conformance.oracle.rules import Observations, Violation
from conformance.oracle.tensors import Sparse, dense
from reports.record import Case


def expected_values(answer: Answer, case: Case) -> dict[str, Tensor]:
    """With the bound that the case broke."""
    like = torch.empty(0, dtype=answer.dtype)
    if isinstance(answer, Sparse) and answer.fill is None:
        return {"want": answer.content.clone(), "blocks": answer.ids.clone(), "like": like}
    if not isinstance(answer, Expected):
        return {"want": dense(answer).clone(), "like": like}
    want, bound = (torch.zeros(answer.grouped, dtype=torch.float64) for _ in range(2))
    for part in answer.parts:
        limit = part.bound if case.status == "degraded" else part.bound + part.coarse()
        if part.keyless is not None and case.rule != "edges.no-key":
            limit = limit.masked_fill(part.keyless, torch.inf)
        if part.unjudged is not None:
            limit = torch.where(part.unjudged, torch.inf, limit)
        want[part.where], bound[part.where] = part.want, limit
    values = {"want": want.view(answer.shape), "bound": bound.view(answer.shape), "like": like}
    return values if answer.blocks is None else values | {"blocks": answer.blocks}


def expectations(call: Call, trace: Trace, case: Case) -> dict[str, dict[str, Tensor]]:
    """By output. Where several results are right only the suite can judge one, so the script gets the wrong one."""
    if not call.op.for_choice:
        return {name: expected_values(answer, case) for name, answer in call.answers().items()}
    if trace.results.keys() == set(call.outputs) and is_wrong(call, trace.results):
        return {name: {"wrong": result} for name, result in trace.results.items()}
    return {name: {} for name in call.outputs}


def is_wrong(call: Call, results: dict[str, Tensor]) -> bool:
    observed = Observations()
    try:
        check_outputs(observed, call, {**results}, call.op.rule)
    except Violation:
        return True
    return bool(observed.shortfalls)
