"""Judge a decoder: each op on the inputs that the device gave it, and then the logits."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from conformance.checks.collectives import check_copy
from conformance.checks.elements import check_close, check_form
from conformance.checks.sampling import Stream, check_distribution, check_same, sampler_for
from conformance.harness.device import Device
from conformance.harness.lab import together
from conformance.harness.server import Handle
from conformance.harness.verdict import DeviceFault, Verdict, Violation
from conformance.inputs.decoder import Job, Weights, joined, parameters
from conformance.inputs.draw import Draw
from conformance.models.answer import OP
from conformance.programs import decoder, sampling
from conformance.programs.decoder import Place, Served
from conformance.reference.collectives import total
from conformance.reference.decoder import REFERENCES, logits_and_limit
from conformance.reference.rounding import Expected

TOP_K = 8


@dataclass
class Replayed:
    place: Place
    got: Tensor
    want: Expected | Tensor  #: A tensor where the op only copies.
    rule: str


def replay(job: Job, weights: Weights, results: list[list[Tensor]], rank: int) -> list[Replayed]:
    """Walk through one rank's decoder, with each op given what the device's earlier ops gave.

    Nothing is taken from the device but results, so an input that it spoiled on the way shows in the op that read it.
    """
    world, found = len(results), list[Replayed]()
    held = weights | {name: t.clone() for name, t in job.state(world).items()}

    def perform(place: Place, *args: Any, **kwargs: Any) -> Tensor:
        got, rule = results[rank][len(found)], "precision.bound"
        want: Expected | Tensor
        match place.op:
            case "all_reduce":
                want, rule = total([each[len(found) - 1] for each in results]), "collectives.sum"
            case "all_gather":
                want, rule = torch.cat([each[len(found) - 1] for each in results]), "collectives.copy"
            case "index_select":
                want, rule = args[0][args[1].long()], "model.lookup"
            case "write_kv_cache":
                for tokens, cache in zip(args[:2], args[2:4], strict=True):
                    cache.flatten(0, 1)[args[4].long()] = tokens
                want, rule = torch.stack(args[2:4]), "cache.write"
            case op:
                # References are lazy, and later steps write to the caches.
                want = REFERENCES[op](*(t.clone() if t.dim() == 4 else t for t in args), **kwargs)
        found.append(Replayed(place, got, want, rule))
        check_form(got, tuple(want.shape), want.dtype)
        return got

    # A result of the wrong form ends the walk, and is reported in its turn.
    with contextlib.suppress(Violation):
        for step in job.steps:
            decoder.forward(perform, job.shape, world, held, step.name, step.inputs)
    return found


def check_ops(verdict: Verdict, job: Job, shares: list[Weights], served: list[Served], how: str = "") -> None:
    results = [rank.results for rank in served]
    walks = [replay(job, weights, results, rank) for rank, weights in enumerate(shares)]
    for turn in zip(*walks, strict=False):
        for rank, op in enumerate(turn):
            context = f"{how}first divergence in {op.place}{f' on rank {rank}' * (len(turn) > 1)}: "
            try:
                if isinstance(op.want, Tensor):
                    check_copy(op.got, op.want, op.rule, "")
                else:
                    before = len(verdict.shortfalls)
                    check_close(verdict, op.got, op.want, op.rule)
                    for shortfall in verdict.shortfalls[before:]:
                        shortfall.args = (f"{context}{shortfall}",)
                        verdict.notes.setdefault(OP, op.place.op)
            except Violation as violation:
                violation.args, verdict.notes[OP] = (f"{context}{violation}",), op.place.op
                raise
    for place in filter(None, (rank.overwritten for rank in served)):
        verdict.notes[OP] = place.op
        verdict.check("effects.memory", False, f"first divergence in {place}: a later op changed its result")


def gathered(job: Job, served: list[Served]) -> Tensor:
    """`[rank, way, token, vocabulary]`, where the two ways are one-shot, and in chunks and decode steps."""
    out = torch.empty(len(served), 2, len(job.steps[0].rows), job.shape.vocabulary, dtype=torch.float64)
    for rank, answer in enumerate(served):
        for number, (step, logits) in enumerate(zip(job.steps, answer.logits, strict=True)):
            check_form(logits, (len(served) * len(step.rows), job.shape.vocabulary // len(served)), job.shape.dtype)
            out[rank, min(number, 1), step.rows] = torch.cat(logits.chunk(len(served)), 1).double()
    return out


def largest(error: Tensor) -> float:
    return float(error.abs().nan_to_num(torch.inf, torch.inf).max())


def first_over(job: Job, error: Tensor, limit: float) -> str:
    """The first step in which `[rank, way, token, vocabulary]` is over the limit, or nothing."""
    for number, step in enumerate(job.steps):
        if (size := largest(error[:, min(number, 1), step.rows])) > limit:
            return f"in {step.name}, by up to {size:.3g} where {limit:.3g} is allowed"
    return ""


@contextlib.contextmanager
def blaming(verdict: Verdict, op: str = "") -> Iterator[None]:
    """Note for the answer which op went wrong: the one that raised, or else the one that this stage tests."""
    before = len(verdict.shortfalls)
    try:
        yield
    except (Violation, DeviceFault) as ending:
        verdict.notes[OP] = getattr(ending, "op", "") or op
        raise
    if len(verdict.shortfalls) > before:
        verdict.notes.setdefault(OP, op)


def judge_decoder(ranks: list[Device], draw: Draw, job: Job, handles: list[Handle]) -> Tensor:
    """For ranks that hold their weights. Gives the logits of the chunks and decode steps."""
    verdict, world = ranks[0].verdict, len(ranks)

    def serve(mode: str) -> list[Served]:
        each = [(handle, job, world, mode) for handle in handles]
        with blaming(verdict):
            return together(ranks, decoder.serve, each) if world > 1 else [ranks[0].run(decoder.serve, *each[0])]

    shares = [rank.run(decoder.download, handle) for rank, handle in zip(ranks, handles, strict=True)]
    stepwise = serve("stepwise")
    check_ops(verdict, job, shares, stepwise)
    want, limit = logits_and_limit(job.shape, joined(job.shape, shares), job.sequences, draw)
    drift = gathered(job, stepwise) - want
    over = first_over(job, drift, limit)
    verdict.check("model.drift", not over, f"each op is within its bound, but the logits leave the reference {over}")
    # Every op was just found within the contract, so error of the size that they add up to is no fault.
    allowed = max(limit, 2 * largest(drift))
    got = gathered(job, serve("queued"))
    verdict.notes["logits"] = f"within {largest(got - want):.3g} of the reference; rounding explains {limit:.3g}"
    off, apart = first_over(job, got - want, allowed), first_over(job, got - got[:, :1], allowed)
    if off or apart:
        how = "with no wait between ops, "
        check_ops(verdict, job, shares, serve("kept"), how)
        elusive = "; each op is right when its result is kept or waited for, so suspect ordering, reuse or fusion"
        verdict.check("model.logits", not off, f"{how}the logits leave the reference {off}{elusive}")
        verdict.check("model.agreement", not apart, f"{how}the logits leave one-shot prefill's {apart}{elusive}")
    return got[0, 1]


def dummy_weights(ranks: list[Device], draw: Draw, job: Job) -> list[Handle]:
    """Load on the device. Weights that are constant, or differ between ranks, would leave nothing to judge."""
    wanted, dtype, seed = parameters(job.shape, len(ranks)), job.shape.dtype, draw.seed()
    handles = [rank.keep(decoder.dummy_load, wanted, dtype, seed, number) for number, rank in enumerate(ranks)]
    shares = [rank.run(decoder.download, handle) for rank, handle in zip(ranks, handles, strict=True)]
    for rank, share in zip(ranks, shares, strict=True):
        for name, p in wanted.items():
            sampler = sampler_for("uniform_", dtype, (p.middle - p.reach, p.middle + p.reach))
            check_distribution(rank, sampler, share[name], "weights.dummy")
            if p.axis is None:
                check_same(rank, "weights.replay", shares[0][name], share[name], f"{name} on two ranks")
    return handles


def judge_sampling(device: Device, draw: Draw, logits: Tensor) -> None:
    """Top-k sampling: each pick is one of the k, and the same seed picks it again."""
    top = logits.float().topk(min(TOP_K, logits.shape[1]))
    probs = torch.zeros(logits.shape).scatter_(1, top.indices, top.values.softmax(1))
    stream = Stream(device, sampler_for("multinomial"), seed := draw.seed())
    picks = device.run(sampling.choose, stream.generator, probs)
    wrong = int((picks[:, None] != top.indices).all(1).sum())
    device.check("random.zero-class", not wrong, f"{wrong} of {len(picks)} sampled tokens are outside the top {TOP_K}")
    again = device.run(sampling.choose, stream.seed(seed).generator, probs)
    check_same(device, "random.replay", picks, again, "tokens sampled again from the same seed")


def judge_serving(ranks: list[Device], draw: Draw, job: Job) -> None:
    """Load dummy weights, prefill, decode and sample."""
    with blaming(ranks[0].verdict, "uniform_"):
        handles = dummy_weights(ranks, draw, job)
    logits = judge_decoder(ranks, draw, job, handles)
    with blaming(ranks[0].verdict, "multinomial"):
        judge_sampling(ranks[0], draw, logits)
