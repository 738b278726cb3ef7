"""The references of the delta rule and of Mamba-2's scan, with their calibrated limit.

Both decay a state, add a value times a key, and read with a query. The delta rule first erases what the key held.
Each row of a state evolves alone, and errors are measured against that row's length.

A worst-case bound over a long recurrence would admit wrong kernels, so this limit is calibrated. A row's length R
starts as that of the initial row, and follows a scalar scan; a decay per channel counts by its slowest one. For
Mamba-2, R is a root mean square, q is C, and |o| includes |D x|.

    delta    R² = exp(2g) R² + beta / (2 - beta) v²         Mamba-2   R² = exp(2 dt A) R² + (dt x |B|)²

    SHOULD   output  8u (|q| R + |o|)                       state  8u (R + |S|)
    MUST     output  8c (|q| R + |o|) + |q| (8 (b - c) R' + d R)     state  (8b + d) (R + |S|)

|q| is the scaled query's length, and u is at least 2^-16. Each limit has a floor of 2^-30 of the row's largest value,
or 2^-22 in float16. The terms in b and d are what `state.float32` excuses. b is bfloat16's roundoff and R' the length
before the token. d is `exp(G) - 1`, where G sums the log decays under 2^-7, which a 16-bit state may lose or double.
Only the cases for that rule have such decays. They also have channels that no key reaches. There R drops out of the
state's limit, and SHOULD allows only float32's error: `(8n + (n + 5) G) ε |S|` after n tokens.

The largest error over the MUST limit, measured on the CPU:

    right   chunks of 64 to 256 with 16-bit operands           0.25, or 0.36 where keys are alike
            the state rounded to bfloat16 after every token    0.69
    wrong   one token left out of the carried state            over 11
            the state transposed, or the wrong key head        over 11
            the running sum of the decay in bfloat16           over 2.4
            a decode that erases before it decays              over 1.8

No false-alarm rate is proved. The inputs make each token count: it writes one value channel, and queries read it back 1
and 67 tokens later. Heads decay by about 1/64 to 1 a token. An initial state leans toward its first key, so that one
decode step shows, and slots without a state hold values near 1,000.

docs/bounds.md defines u, c, t and ε.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from conformance.ops.recurrent.sequences import Sequences
from conformance.oracle.rounding import U32, Expected, Part, coarse_roundoff, roundoff
from conformance.oracle.tensors import Sparse

#: In roundoffs of a row's length. The measured margins are above.
LIMIT = 8
#: The roundoff under SHOULD for float32 inputs, where the errors of exp and of running sums add up over many tokens.
FLOAT32_ROUNDOFF = 2.0**-16
#: MUST lets a state be carried in bfloat16, beside inputs of any dtype.
CARRIED = LIMIT * roundoff(torch.bfloat16)
#: The limit's floor, as a share of the largest value that a row has been given.
FLOOR, FLOAT16_FLOOR = 2.0**-30, 2.0**-22
#: A log decay nearer to 0 than this is less than one step of a bfloat16 state, which may stall or overshoot.
SLOW = 2.0**-7
#: A stronger log decay leaves less than the floor, too.
STRONGEST = -40.0
#: A chunk has at most so many tokens, and so much log decay that exp of twice as much still fits float64.
CHUNK, CHUNK_DECAY = 48, 300


@dataclass(frozen=True)
class Steps:
    """The tokens of sequences of one length, as float64 `[S,H,L,...]`. A value per head has a last axis of 1."""

    q: Tensor
    k: Tensor
    v: Tensor
    log_decay: Tensor
    gate: Tensor  #: beta or dt.
    erases: bool

    def energy(self) -> Tensor:
        """What each token adds to the square of a row's length: at most under the delta rule, or else on average."""
        if self.erases:
            return self.gate / (2 - self.gate) * self.v.square()
        return (self.gate * self.k.norm(dim=-1, keepdim=True) * self.v).square()


def heads_first(t: Tensor, rows: Tensor, heads: int) -> Tensor:
    """These rows of `[T,H]` or `[T,groups,D]`, for each head."""
    picked = t[rows].double().view(*rows.shape, t.shape[1], -1).transpose(1, 2)
    return picked.repeat_interleave(heads // t.shape[1], 1)


def run(steps: Steps, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's output, the length of each row after each token, and the last state."""
    log_decay = steps.log_decay.clamp(min=STRONGEST)
    strongest = -float(log_decay.nan_to_num().min())
    size = min(CHUNK, int(CHUNK_DECAY / max(strongest, 1.0)))
    squares = state.square().sum(-1)[:, :, None]
    outs, lengths = [], []
    tokens = steps.q, steps.k, steps.gate * steps.k, steps.gate * steps.v, log_decay, steps.energy()
    for q, k, eraser, written, decay, energy in zip(*(t.split(size, 2) for t in tokens), strict=True):
        # With each key taken back to the chunk's start, the decay between two tokens is part of their product.
        kept = decay.cumsum(2).exp()
        q, k = q * kept, k / kept
        if steps.erases:
            eraser = eraser * kept
            missing = written - eraser @ state.mT
            written = torch.linalg.solve_triangular(eraser @ k.mT, missing, upper=False, unitriangular=True)
        outs.append(q @ state.mT + (q @ k.mT).tril_() @ written)
        state = (written.mT @ k).add_(state).mul_(kept[:, :, -1:])
        # The scalar scan of the rows' squared lengths, in the same way.
        slowest = decay.amax(-1, keepdim=True).cumsum(2).mul_(2).exp_()
        squares = (energy / slowest).cumsum(2).add_(squares[:, :, -1:]).mul_(slowest)
        lengths.append(squares.sqrt())
    return torch.cat(outs, 2), torch.cat(lengths, 2), state


def drift(log_decay: Tensor) -> Tensor:
    """By what share a state that is carried in 16 bits may have strayed, after each token."""
    slow = (-log_decay).masked_fill_(log_decay <= -SLOW, 0.0)
    return slow.amax(-1, keepdim=True).cumsum(2).expm1()


def parts(steps: Steps, start: Tensor, dtype: torch.dtype, skip: Tensor | None = None) -> tuple[Part, Part]:
    """The outputs and the last state. `skip` is added to the outputs."""
    out, lengths, state = run(steps, start)
    fine = LIMIT * max(roundoff(dtype), FLOAT32_ROUNDOFF)
    rough = LIMIT * coarse_roundoff(dtype)
    largest = steps.v.abs().amax(2) + lengths.amax(2)
    floor = (1 + largest) * (FLOAT16_FLOOR if dtype == torch.float16 else FLOOR)

    query = steps.q.norm(dim=-1, keepdim=True)
    size = out.abs().addcmul_(query, lengths)
    if skip is not None:
        out += skip
        size += skip.abs()
    bound = (size * fine).addcmul_(1 + query, floor[:, :, None])

    def coarse() -> Tensor:
        before = torch.cat([start.norm(dim=-1)[:, :, None], lengths[:, :, :-1]], 2)
        carried = (CARRIED - rough) * before + drift(steps.log_decay) * lengths
        return ((rough - fine) * size + query * carried).transpose(1, 2)

    outputs = Part((), out.transpose(1, 2), bound.transpose(1, 2), coarse)
    if largest.isnan().any():
        # A chunk's products carry a NaN back to the earlier tokens of its row.
        outputs.unjudged = (largest.isnan()[:, :, None] & ~lengths.isnan()).transpose(1, 2)
    last_lengths = lengths[:, :, -1, :, None]
    return outputs, state_part(steps, state, last_lengths, floor[..., None], fine)


def state_part(steps: Steps, state: Tensor, length: Tensor, floor: Tensor, fine: float) -> Part:
    bound = state.abs().add_(length).mul_(fine).add_(floor)
    # A channel that no key reaches only decays. No operand's rounding enters it, so it shows how the state is carried.
    quiet = (steps.k == 0).all(2, keepdim=True)
    if quiet.any():
        count, total = steps.k.shape[2], -steps.log_decay.sum(2, keepdim=True)
        bound = torch.where(quiet, state.abs() * (8 * count + (count + 5) * total) * U32 + floor, bound)

    def coarse() -> Tensor:
        size = state.abs() + length * ~quiet
        return ((CARRIED + drift(steps.log_decay)[:, :, -1:]) * size + floor - bound).clamp(min=0)

    return Part((), state, bound, coarse)


def naming_the_should(out: Expected, states: Expected) -> tuple[Expected, Expected]:
    """Beside 16-bit inputs, the two limits differ only by how the state is carried."""
    if out.dtype == torch.float32:
        return out, states
    return replace(out, should="state.float32"), replace(states, should="state.float32")


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    states: Tensor | Sparse,
    slots: Tensor,
    cu_seqlens: Tensor,
    has_state: Tensor,
    *,
    scale: float,
) -> tuple[Expected, Expected]:
    def layer(rows: Tensor, state: Tensor) -> tuple[Part, Part]:
        query, key, value, log_decay, gate = (heads_first(t, rows, v.shape[1]) for t in (q, k, v, g, beta))
        return parts(Steps(query * scale, key, value, log_decay, gate, erases=True), state, q.dtype)

    return naming_the_should(*Sequences(states, slots, cu_seqlens, has_state).expected(layer, v))


def ssm_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    states: Tensor | Sparse,
    slots: Tensor,
    cu_seqlens: Tensor,
    has_state: Tensor,
    *,
    D: Tensor | None = None,
) -> tuple[Expected, Expected]:
    def layer(rows: Tensor, state: Tensor) -> tuple[Part, Part]:
        query, key, value, step = (heads_first(t, rows, x.shape[1]) for t in (C, B, x, dt))
        steps = Steps(query, key, value, step * A[:, None, None], step, erases=False)
        return parts(steps, state, x.dtype, None if D is None else value * D[:, None, None])

    return naming_the_should(*Sequences(states, slots, cu_seqlens, has_state).expected(layer, x))
