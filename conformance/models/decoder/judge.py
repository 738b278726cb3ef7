"""Judge a decoder: its weights, its logits, and the tokens sampled from them.

First every result is read back. The host walks through the same decoder and judges each op, with that op's usual bound,
on what the device's earlier ops gave. Errors therefore do not pile up, and the first wrong op is named:

    first divergence in decode step 1, layer 0, attention (paged_attention): ...

Then the decoder runs as in an engine, with no wait between ops, which is where faults of ordering, memory reuse and
fusion show.

The rules hold when:

- `model.drift`: The first run's logits are within the limit of the float64 decoder's.
- `model.logits`: The second run's are too.
- `model.agreement`: In the second run, chunks and decode steps are within the limit of one-shot prefill.
- `model.lookup`: Rows read from the embedding or the cache keep their bits.
"""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from conformance.device.server import Handle
from conformance.harness.device import Device
from conformance.harness.errors import DeviceFault
from conformance.harness.lockstep import together
from conformance.models.answer import OP
from conformance.models.decoder import programs
from conformance.models.decoder.inputs import Job, Weights
from conformance.models.decoder.programs import Served
from conformance.models.decoder.reference import logits_and_limit
from conformance.models.decoder.replay import check_ops
from conformance.models.decoder.weights import joined, parameters, with_routers
from conformance.ops.generator.checks import Stream, check_distribution, sampler_for
from conformance.ops.generator.programs import choose
from conformance.oracle.compare import check_form, check_same
from conformance.oracle.draw import Draw
from conformance.oracle.rules import Observations, Violation

#: Tokens are sampled from so many of the largest logits.
TOP_K = 8


def way_of(step_number: int) -> int:
    """0 for the one-shot prefill, and 1 for the chunks and decode steps after it."""
    return min(step_number, 1)


def gathered(job: Job, served: list[Served]) -> Tensor:
    """The logits, as `[rank, way, token, vocabulary]`."""
    out = torch.empty(len(served), 2, len(job.steps[0].rows), job.shape.vocabulary, dtype=torch.float64)
    for rank, answer in enumerate(served):
        for number, (step, logits) in enumerate(zip(job.steps, answer.logits, strict=True)):
            shape = len(served) * len(step.rows), job.shape.vocabulary // len(served)
            check_form(logits, torch.empty(shape, dtype=job.shape.dtype, device="meta"))
            out[rank, way_of(number), step.rows] = torch.cat(logits.chunk(len(served)), 1).double()
    return out


def largest(error: Tensor) -> float:
    return float(error.abs().nan_to_num(torch.inf, torch.inf).max())


def first_over(job: Job, error: Tensor, limit: float) -> str:
    """The first step in which `[rank, way, token, vocabulary]` is over the limit, or nothing."""
    for number, step in enumerate(job.steps):
        if (size := largest(error[:, way_of(number), step.rows])) > limit:
            return f"in {step.name}, by up to {size:.3g} where {limit:.3g} is allowed"
    return ""


@contextlib.contextmanager
def blaming(observed: Observations, op: str = "") -> Iterator[None]:
    """Note for the answer which op went wrong: the one that raised, or else the one that this stage tests."""
    before = len(observed.shortfalls)
    try:
        yield
    except (Violation, DeviceFault) as ending:
        observed.notes[OP] = getattr(ending, "op", "") or op
        raise
    if len(observed.shortfalls) > before:
        observed.notes.setdefault(OP, op)


def download(ranks: list[Device], handles: list[Handle]) -> list[Weights]:
    return [rank.run(programs.download, handle) for rank, handle in zip(ranks, handles, strict=True)]


def judge_decoder(ranks: list[Device], draw: Draw, job: Job, handles: list[Handle]) -> Tensor:
    """For ranks that hold their weights. Gives the logits of the chunks and decode steps."""
    observed, world = ranks[0].observed, len(ranks)

    def serve(pace: programs.Pace) -> list[Served]:
        each = [(handle, job, world, pace) for handle in handles]
        with blaming(observed):
            if world == 1:
                return [ranks[0].run(programs.serve, *each[0])]
            return together(ranks, programs.serve, each)

    shares = download(ranks, handles)
    stepwise = serve("stepwise")
    check_ops(observed, job, shares, stepwise)
    want, limit = logits_and_limit(job.shape, joined(job.shape, shares), job.sequences, draw)
    drift = gathered(job, stepwise) - want
    over = first_over(job, drift, limit)
    observed.check("model.drift", not over, f"each op is within its bound, but the logits leave the reference {over}")
    # Every op was just found within the contract, so error of the size that they add up to is no fault.
    allowed = max(limit, 2 * largest(drift))
    got = gathered(job, serve("queued"))
    observed.notes["logits"] = f"within {largest(got - want):.3g} of the reference; rounding explains {limit:.3g}"
    one_shot = got[:, :1]
    off = first_over(job, got - want, allowed)
    apart = first_over(job, got - one_shot, allowed)
    if off or apart:
        how = "with no wait between ops, "
        check_ops(observed, job, shares, serve("kept"), how)
        elusive = "; each op is right when its result is kept or waited for, so suspect ordering, reuse or fusion"
        observed.check("model.logits", not off, f"{how}the logits leave the reference {off}{elusive}")
        observed.check("model.agreement", not apart, f"{how}the logits leave one-shot prefill's {apart}{elusive}")
    return got[0, 1]


def dummy_weights(ranks: list[Device], draw: Draw, job: Job) -> list[Handle]:
    """Load on the device. Weights that are constant, or differ between ranks, would leave nothing to judge."""
    wanted = parameters(job.shape, len(ranks))
    dtype, seed = job.shape.dtype, draw.seed()
    handles = [rank.keep(programs.dummy_load, wanted, dtype, seed, number) for number, rank in enumerate(ranks)]
    shares = download(ranks, handles)
    for rank, share in zip(ranks, shares, strict=True):
        for name, parameter in wanted.items():
            sampler = sampler_for("uniform_", dtype, parameter.limits)
            check_distribution(rank, sampler, share[name], "weights.dummy")
            if parameter.axis is None:
                check_same(share[name], shares[0][name], "weights.replay", f"{name} on two ranks: ")
    if job.shape.mlp == "experts":
        return [ranks[0].keep(programs.upload, with_routers(draw, job.shape, shares[0]))]
    return handles


def judge_sampling(device: Device, draw: Draw, logits: Tensor) -> None:
    """Top-k sampling: each pick is one of the k, and the same seed picks it again."""
    top = logits.float().topk(min(TOP_K, logits.shape[1]))
    probs = torch.zeros(logits.shape).scatter_(1, top.indices, top.values.softmax(1))
    seed = draw.seed()
    stream = Stream(device, sampler_for("multinomial"), seed)
    picks = device.run(choose, stream.generator, probs)
    wrong = int((picks[:, None] != top.indices).all(1).sum())
    device.check("random.zero-class", not wrong, f"{wrong} of {len(picks)} sampled tokens are outside the top {TOP_K}")
    again = device.run(choose, stream.seed(seed).generator, probs)
    check_same(again, picks, "random.replay", "tokens sampled again from the same seed: ")


def judge_serving(ranks: list[Device], draw: Draw, job: Job) -> None:
    """Load dummy weights, prefill, decode and sample."""
    with blaming(ranks[0].observed, "uniform_"):
        handles = dummy_weights(ranks, draw, job)
    logits = judge_decoder(ranks, draw, job, handles)
    with blaming(ranks[0].observed, "multinomial"):
        judge_sampling(ranks[0], draw, logits)
