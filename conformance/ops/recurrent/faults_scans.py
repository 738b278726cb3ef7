"""Faults and correct variants of the delta rule and of Mamba-2's scan."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from backends.kernels.recurrent import by_length, decayed_products, per_head
from conformance.faults import Deserves, Replacement, add, bfloat, through, to_bits
from conformance.ops.declaration import declared
from conformance.ops.faults import EXCEPTIONS, with_options
from conformance.ops.recurrent.faults import SCANS, Launch, launch_fault

Change = Callable[[Tensor], Tensor]

# The fault clamps the first argument, and a query has unit length.
EXCEPTIONS["delta_rule", "bfloat16_saturates_like_float16"] = None


def misreading(name: str, kind: str, op: str, deserves: Deserves = "failed", **changes: Change) -> None:
    """The plain kernel, with a change to some arguments."""

    def kernel(plain: Replacement, *args: Tensor, **options: Any) -> Tensor:
        given = zip(declared()[op].arguments, args, strict=False)
        return plain(*(changes[name](t) if name in changes else t for name, t in given), **options)

    add(name, kind, deserves, {op: kernel})


def unit(t: Tensor) -> Tensor:
    return F.normalize(t.float(), dim=-1).to(t.dtype)


def per_channel(change: Change) -> Change:
    return lambda g: change(g) if g.dim() == 3 else g


def first_128(t: Tensor) -> Tensor:
    return t * (torch.arange(t.shape[-1]) < 128)


def saturated(t: Tensor) -> Tensor:
    return t.clamp(-65504, 65504)


misreading("decay_in_base_2", "convention", "delta_rule", g=lambda g: g * 0.693)
misreading("decay_one_token_late", "convention", "delta_rule", g=lambda g: g.roll(1, 0))
misreading("decay_clamped", "range", "delta_rule", g=lambda g: g.clamp(min=-3))
misreading("slow_decay_lost", "precision", "delta_rule", "degraded", g=lambda g: g * (g < -1e-4))
misreading("channels_share_a_decay", "dropped", "delta_rule", g=per_channel(lambda g: g.mean(-1)))
misreading("decay_of_the_next_channel", "convention", "delta_rule", g=per_channel(lambda g: g.roll(1, -1)))
misreading("beta_through_sigmoid_again", "convention", "delta_rule", beta=torch.sigmoid)
misreading("divides_by_beta", "special", "delta_rule", beta=lambda beta: beta * beta / beta)
misreading("first_128_key_channels", "shape", "delta_rule", q=first_128)
misreading("values_saturate_like_float16", "range", "delta_rule", "degraded", v=saturated)
misreading("first_128_state_channels", "shape", "ssm_scan", C=first_128)
misreading("softplus_again", "convention", "ssm_scan", dt=F.softplus)
misreading("step_has_a_floor", "range", "ssm_scan", dt=lambda dt: dt.clamp(min=1e-3))
misreading("step_has_a_ceiling", "range", "ssm_scan", dt=lambda dt: dt.clamp(max=20))
misreading("rate_of_the_next_head", "convention", "ssm_scan", A=lambda A: A.roll(1))
misreading("normalises_b", "convention", "ssm_scan", B=unit)
misreading("one_group", "dropped", "ssm_scan", C=lambda C: C[:, :1].expand_as(C))
with_options("ssm_scan", "skip_dropped", lambda **_: {"D": None})


@launch_fault(["delta_rule"], "dropped")
def default_scale(call: Launch) -> Tensor:
    return call(options={"scale": call.tensors[0].shape[-1] ** -0.5})


@launch_fault(["delta_rule"], "convention")
def scale_follows_the_value_size(call: Launch) -> Tensor:
    q, _, v, *_ = call.tensors
    return call(options={"scale": call.options["scale"] * (q.shape[-1] / v.shape[-1]) ** 0.5})


@launch_fault(["ssm_scan"], "convention")
def skip_of_the_first_head(call: Launch) -> Tensor:
    return call(options={name: D[:1].expand_as(D) for name, D in call.options.items()})


@launch_fault(SCANS, "convention")
def square_state_transposed(call: Launch) -> Tensor:
    if call.states.shape[-1] == call.states.shape[-2]:
        live = call.slots[call.slots >= 0].long()
        call.states[live] = call.states[live].mT
    return call()


@launch_fault(SCANS, "convention")
def groups_interleaved(call: Launch) -> Tensor:
    heads = call.states.shape[1]
    return call(tensors=[t.repeat(1, heads // t.shape[1], 1) if t.dim() == 3 else t for t in call.tensors])


def same(t: Tensor) -> Tensor:
    return t


@dataclass(frozen=True)
class Chunked:
    """A scan in the style of the Triton kernels, which round each matrix operand to the inputs' dtype."""

    chunk: int = 64
    rounds_operands: bool = True
    renormalises: bool = False
    stepwise_to: int = 1  #: Sequences up to this length go token by token.
    # Hooks for faults: on the state after each chunk or token, on the running sum of the log decay, on what the
    # state takes in, and on the matrix of what each token erases of the others.
    carried: Change = same
    summed: Change = same
    taken_in: Change = same
    erased: Change = same
    erases_before_decay: bool = False
    divides_decays: bool = False

    def step(self, state: Tensor, tokens: tuple[Tensor, ...], erases: bool) -> tuple[Tensor, Tensor]:
        q, k, v, g, gate = tokens
        decayed = state * g.exp()
        if erases:
            v = v - k @ (state if self.erases_before_decay else decayed).mT
        state = decayed + (gate * v).mT * k
        return q @ state.mT, state

    def block(self, state: Tensor, tokens: tuple[Tensor, ...], erases: bool, stored: Change) -> tuple[Tensor, Tensor]:
        q, k, v, g, gate = tokens
        total = self.summed(g.cumsum(2))
        kept = total.exp()
        if self.divides_decays:
            between = kept.unsqueeze(3) / kept.unsqueeze(2)
        else:
            between = (total.unsqueeze(3) - total.unsqueeze(2)).clamp(max=0).exp()
        old, written = stored(state).mT, stored(gate * v)
        if erases:
            below = self.erased(decayed_products(stored(gate * k), k, between).tril(-1))
            eye = torch.eye(q.shape[2]).expand_as(below)
            inverse = stored(torch.linalg.solve_triangular(below, eye, upper=False, unitriangular=True))
            written = stored(stored(inverse @ written) - stored(inverse @ stored(gate * k * kept)) @ old)
        out = stored(q * kept) @ old + stored(decayed_products(q, k, between)) @ written
        return out, state * kept[:, :, -1:] + self.taken_in(written).mT @ stored(k * between[:, :, -1])

    def scan(self, state: Tensor, tokens: list[Tensor], erases: bool) -> tuple[Tensor, Tensor]:
        """`tokens` are q, k, v, the log decay and the gate."""
        _, _, v, g, _ = tokens
        stored: Change = (lambda t: through(t, v.dtype)) if self.rounds_operands else same
        is_stepwise = v.shape[1] <= self.stepwise_to
        # A decay per channel makes a chunk's matrix as many times larger.
        size = self.chunk if g.shape[-1] == 1 else 16
        pieces = (per_head(t, v.shape[2]).split(1 if is_stepwise else size, 2) for t in tokens)
        outs = []
        for piece in zip(*pieces, strict=True):
            out, state = self.step(state, piece, erases) if is_stepwise else self.block(state, piece, erases, stored)
            state = self.carried(state)
            outs.append(out)
        return torch.cat(outs, 2).transpose(1, 2), state

    def plant(self, name: str, kind: str, deserves: Deserves = "failed", ops: list[str] = SCANS) -> None:
        def delta_rule(_: Replacement, *args: Tensor, scale: float) -> Tensor:
            def layer(state: Tensor, v: Tensor, q: Tensor, k: Tensor, *gates: Tensor) -> tuple[Tensor, Tensor]:
                if self.renormalises:
                    q, k = unit(q), unit(k)
                out, state = self.scan(state, [q, k, v, *gates], erases=True)
                return out * scale, state

            q, k, v, g, beta, *rest = args
            return by_length(layer, [v, q, k, torch.atleast_3d(g), beta[..., None]], *rest)

        def ssm_scan(_: Replacement, *args: Tensor, D: Tensor | None = None) -> Tensor:
            def layer(state: Tensor, x: Tensor, dt: Tensor, B: Tensor, C: Tensor) -> tuple[Tensor, Tensor]:
                out, state = self.scan(state, [C, B, x, dt * A[:, None], dt], erases=False)
                if D is not None:
                    out = out + D[:, None] * x
                return out, state

            x, dt, A, B, C, *rest = args
            return by_length(layer, [x, dt[..., None], B, C], *rest)

        kernels: dict[str, Replacement] = {"delta_rule": delta_rule, "ssm_scan": ssm_scan}
        for op in ops:
            add(name, kind, deserves, {op: kernels[op]})


def without_token_63(written: Tensor) -> Tensor:
    return written * (torch.arange(written.shape[2]) != 63)[:, None]


def within_blocks_of_16(below: Tensor) -> Tensor:
    block = torch.arange(below.shape[-1]) // 16
    return below * (block[:, None] == block)


def ragged_chunk_dropped(written: Tensor) -> Tensor:
    return written * (written.shape[2] % 16 == 0)


DELTA = ["delta_rule"]
Chunked(chunk=128, renormalises=True).plant("operands_rounded", "exact", "passed")
Chunked(rounds_operands=False, stepwise_to=130).plant("token_by_token", "exact", "passed")
Chunked(carried=bfloat, stepwise_to=130).plant("narrow_state", "MUST only", "passed-or-degraded")
Chunked(carried=bfloat).plant("state_in_bfloat16", "precision", "degraded")
Chunked(carried=lambda state: to_bits(state, 11)).plant("state_in_11_bits", "precision", "degraded")
Chunked(carried=lambda state: to_bits(state, 4)).plant("state_in_4_bits", "precision")
Chunked(carried=lambda state: state.clamp(-448, 448)).plant("state_saturates", "range")
Chunked(summed=bfloat).plant("decay_summed_in_bfloat16", "precision")
Chunked(taken_in=without_token_63).plant("last_token_of_a_chunk_not_carried", "shape")
Chunked(taken_in=ragged_chunk_dropped).plant("ragged_chunk_not_carried", "shape")
Chunked(divides_decays=True).plant("divides_decays", "range")
Chunked(erased=torch.zeros_like).plant("no_erasing_within_a_chunk", "dropped", ops=DELTA)
Chunked(erased=within_blocks_of_16).plant("inverts_only_diagonal_blocks", "shape", ops=DELTA)
Chunked(erases_before_decay=True).plant("decode_erases_before_decay", "convention", ops=DELTA)
