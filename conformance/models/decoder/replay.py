"""Judge each op of a decoder on the inputs that the device gave it."""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from conformance.models.answer import OP
from conformance.models.decoder.forward import Place, forward
from conformance.models.decoder.glue import reference_of
from conformance.models.decoder.inputs import BLOCK, Job, Weights
from conformance.models.decoder.programs import RECURRENT, STATES, Results, Served
from conformance.ops.declaration import Call, declared
from conformance.ops.judge import check_outputs
from conformance.oracle.compare import check_close, check_form, check_same
from conformance.oracle.rounding import Expected
from conformance.oracle.rules import Observations, Violation
from conformance.system.collectives import total


@dataclass
class Replayed:
    place: Place
    got: Results
    want: Expected | Tensor | Call  #: A tensor where the op only copies, and the call where it has several results.
    rule: str

    def check(self, observed: Observations) -> None:
        if isinstance(self.want, Call):
            check_outputs(observed, self.want, dict(zip(self.want.outputs, self.got, strict=True)), self.rule)
        elif isinstance(self.want, Tensor):
            check_same(self.got[0], self.want, self.rule, "")
        else:
            check_close(observed, self.got[0], self.want, self.rule)


def call_of(op: str, args: tuple[Tensor, ...], kwargs: dict[str, Any]) -> Call:
    return Call(op, dict(zip(declared()[op].arguments, args, strict=False)), kwargs)


def written_caches(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> Tensor:
    """Writes the host's caches, and gives both."""
    k_cache.flatten(0, 1)[slots.long()] = k
    v_cache.flatten(0, 1)[slots.long()] = v
    return torch.stack([k_cache, v_cache])


def kept_from_writes(t: Tensor) -> Tensor:
    """References are lazy, and later steps write to the caches."""
    is_cache = t.dim() > 1 and t.shape[1] == BLOCK
    return t.clone() if is_cache else t


def replay(job: Job, weights: Weights, results: list[list[Results]], rank: int) -> list[Replayed]:
    """Walk through one rank's decoder, with each op given what the device's earlier ops gave.

    Nothing is taken from the device but results, so an input that it spoiled on the way shows in the op that read it.
    """
    world = len(results)
    held = weights | {name: t.clone() for name, t in job.state(world).items()}
    found: list[Replayed] = []

    def of_every_rank() -> list[Tensor]:
        """What the op before gave."""
        return [each[len(found) - 1][0] for each in results]

    def perform(place: Place, *args: Any, **kwargs: Any) -> Any:
        got, rule = results[rank][len(found)], "precision.bound"
        want: Expected | Tensor | Call
        match place.op:
            case "all_reduce":
                want, rule = total(of_every_rank()), "collectives.sum"
            case "all_gather":
                want, rule = torch.cat(of_every_rank()), "collectives.copy"
            case "index_select":
                table, index = args
                want, rule = table[index.long()], "model.lookup"
            case "write_kv_cache":
                want, rule = written_caches(*args), "cache.write"
            case op if op in RECURRENT:
                out, states = got
                want = call_of(op, args, kwargs).given(states=args[STATES].clone())
                found.append(Replayed(place, got, want, rule))
                args[STATES].copy_(states)
                check_form(out, want["v" if op == "delta_rule" else "x"])
                return out
            case "route" | "add_rms_norm":
                want = call_of(place.op, args, kwargs)
                found.append(Replayed(place, got, want, rule))
                for result, answer in zip(got, want.answers().values(), strict=True):
                    check_form(result, answer)
                return got
            case op:
                want = reference_of(op)(*map(kept_from_writes, args), **kwargs)
        found.append(Replayed(place, got, want, rule))
        check_form(got[0], want)
        return got[0]

    # A result of the wrong form ends the walk, and is reported in its turn.
    with contextlib.suppress(Violation):
        for step in job.steps:
            forward(perform, job.shape, world, held, step.name, step.inputs)
    return found


def check_op(observed: Observations, op: Replayed, context: str) -> None:
    """Whatever it breaks is told with the `context` first, and the op is noted for the answer."""
    before = len(observed.shortfalls)
    try:
        op.check(observed)
    except Violation as violation:
        violation.args = (f"{context}{violation}",)
        observed.notes[OP] = op.place.op
        raise
    for shortfall in observed.shortfalls[before:]:
        shortfall.args = (f"{context}{shortfall}",)
        observed.notes.setdefault(OP, op.place.op)


def check_ops(observed: Observations, job: Job, shares: list[Weights], served: list[Served], how: str = "") -> None:
    results = [rank.results for rank in served]
    walks = [replay(job, weights, results, rank) for rank, weights in enumerate(shares)]
    for turn in zip(*walks, strict=False):
        for rank, op in enumerate(turn):
            where = f"{op.place} on rank {rank}" if len(turn) > 1 else op.place
            check_op(observed, op, f"{how}first divergence in {where}: ")
    for place in filter(None, (rank.overwritten for rank in served)):
        observed.notes[OP] = place.op
        observed.check("effects.memory", False, f"first divergence in {place}: a later op changed its result")
