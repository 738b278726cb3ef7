"""The reference for `experts`. It works on pairs of a token and one of its experts.

`ops/formats/product.py` derives the bound. On dense random inputs this bound hides every fault. So a token has about
four nonzero channels, and an output has one term from each of about four of the token's experts, or two with a format.

With 4 of 8 experts in bfloat16, the token that shows a lost expert least is 7 times over the MUST bound. In the loosest
format, fp8 in blocks, that figure is about 1. In the recipe `alone` an output has one term of one expert, which makes
it 2.2: the MUST there is 46% of the term.

A kernel that rounds every intermediate and quantizes its inputs reaches 0.96 of SHOULD, as half a step of int8 does
occur.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from conformance.ops.formats.product import Level, Product, quantizes_exactly, true_columns
from conformance.ops.formats.weight import Weight
from conformance.oracle.rounding import U32, Expected, Part, chunks
from conformance.oracle.tensors import Sparse, same_bits

#: A longer batch repeats after this many tokens, which no tile divides. The reference then computes them once.
PERIOD = 251
#: Where silu and GELU are least.
SILU_DIP, GELU_DIP = -1.2784645, -0.7524614


@dataclass(frozen=True)
class Activation:
    name: str
    limit: float
    alpha: float
    beta: float

    def of_gate(self, gate: Tensor) -> Tensor:
        if self.name == "relu2":
            return gate.clamp(min=0) ** 2
        if self.name == "gelu_tanh":
            return gate * torch.sigmoid(math.sqrt(8 / math.pi) * (gate + 0.044715 * gate**3))
        gate = gate.clamp(max=self.limit)
        return gate * torch.sigmoid(self.alpha * gate)

    def of(self, hidden: Tensor) -> Tensor:
        if self.name == "relu2":
            return self.of_gate(hidden)
        gate, up = hidden.chunk(2, -1)
        return self.of_gate(gate) * (up.clamp(-self.limit, self.limit) + self.beta)

    def gated_error(self, gate: Tensor, gate_error: Tensor, gated: Tensor, level: Level) -> Tensor:
        """How far `gated`, which is `of_gate(gate)`, may move."""
        argument = 8 * U32  # The relative error of the sigmoid's argument.
        cancelled = 4 * U32  # The absolute error of a sigmoid that comes from 1 + tanh.
        if self.alpha != 1:
            argument += 2 * level.c
        if self.name == "gelu_tanh" and level.is_must:
            argument += 3 * level.c
            cancelled = level.c / 2
        # An error in the sigmoid's argument acts as one of the gate, which the gate outside the sigmoid lacks.
        gate_error = gate_error + argument * gate.abs()
        low, high = gate - gate_error, gate + gate_error
        # The largest change over the interval is at one of its ends, or at the dip.
        least_at = GELU_DIP if self.name == "gelu_tanh" else SILU_DIP / self.alpha
        dip = low.clamp(min=least_at).minimum(high)
        moved = (self.of_gate(torch.stack([low, high, dip])) - gated).abs_().amax(0)
        # A sigmoid may also be subnormal.
        return moved + (argument * (gated.abs() + moved) + (cancelled + level.tiny) * gate.abs() + level.tiny)

    def error(self, hidden: Tensor, hidden_error: Tensor, level: Level) -> Tensor:
        c, tiny = level.c, level.tiny
        if self.name == "relu2":
            return self.of_gate(hidden + hidden_error) * (1 + c) - self.of_gate(hidden) + tiny
        gate, up = hidden.chunk(2, -1)
        gate_error, up_error = hidden_error.chunk(2, -1)
        gated = self.of_gate(gate)
        moved = self.gated_error(gate, gate_error, gated, level)
        factor = (up.clamp(-self.limit, self.limit) + self.beta).abs()
        largest = (gated.abs() + moved) * (factor + up_error)
        # exp, its sum with 1, the reciprocal, the sum with beta and two products are rounded.
        return largest * ((1 + c) ** 6 + 8 * U32) - gated.abs() * factor + tiny


@dataclass(frozen=True)
class Mixture:
    """The experts of one call."""

    first: Weight
    second: Weight
    b_in: Tensor | None
    b_out: Tensor | None
    activation: Activation
    weight_input: bool

    def parts(self, x: Tensor, weights: Tensor, ids: Tensor) -> Iterator[tuple[slice, Part]]:
        first_terms, second_terms = true_columns(x != 0), true_columns(self.second.nonzero())
        per_pair = self.first.codes.shape[1] * first_terms.shape[1] + second_terms[0].numel()
        for rows in chunks(len(x), per_pair * ids.shape[1]):
            token, slot = (ids[rows] >= 0).nonzero().unbind(1)
            chosen = ids[rows][token, slot].long()
            first = Product(self.first, chosen, first_terms[rows][token, None], self.b_in)
            second = Product(self.second, chosen, second_terms[chosen], self.b_out)
            yield rows, self.part(x[rows], weights[rows], token, slot, first, second)

    def part(self, x: Tensor, weights: Tensor, token: Tensor, slot: Tensor, first: Product, second: Product) -> Part:
        """Each pair is the expert in one `slot` of one `token`."""

        def summed(pairs: Tensor) -> Tensor:
            return torch.zeros(x.shape, dtype=torch.float64).index_add_(0, token, pairs)

        inputs, shares = x.double()[token], weights.double()[token, slot, None]
        if self.weight_input:
            inputs, shares = inputs * shares, torch.ones_like(shares)
        hidden = first.of(inputs)
        activated = self.activation.of(hidden)
        outputs = second.of(activated)

        def bound(is_must: bool) -> Tensor:
            level, top_k = Level(x.dtype, is_must), weights.shape[1]
            error, is_exact = torch.zeros(()), None
            if self.weight_input:
                error = (2 * level.c * inputs.abs() + level.tiny) * (inputs != 0)
            if self.first.format:
                is_exact = quantizes_exactly(inputs)
            error = first.error(inputs, error, level, is_exact)
            error = self.activation.error(hidden, error, level)
            # The weight may be applied before the second product, where the activation may then underflow.
            error = second.error(activated, error + level.tiny / shares.abs().clamp(min=2.0**-20), level)
            # The weight, its product and each partial sum are rounded.
            error += (outputs.abs() + error) * ((1 + level.c) ** (top_k + 2) - 1)
            return summed(error * shares.abs() + level.tiny * outputs.abs()) + 2 * top_k * level.tiny

        want, should = summed(outputs * shares), bound(False)
        has_nan = x.isnan().any(-1)
        want[has_nan] = math.nan
        # Without an expert nothing depends on a NaN, yet a kernel may multiply it by a weight of zero.
        unused = torch.ones_like(weights, dtype=torch.bool)
        unused[token, slot] = False
        is_padding = (has_nan & unused.all(-1)) | (weights.isnan() & unused).any(-1)
        return Part((), want, should, lambda: bound(True) - should, unjudged=is_padding[:, None].expand_as(want))


def held(t: Tensor | Sparse | None) -> Tensor | None:
    return t.content if isinstance(t, Sparse) else t


def experts(
    x: Tensor,
    w_in: Tensor | Sparse,
    w_out: Tensor | Sparse,
    weights: Tensor,
    ids: Tensor,
    *,
    activation: str = "silu",
    limit: float | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    b_in: Tensor | Sparse | None = None,
    b_out: Tensor | Sparse | None = None,
    weight_input: bool = False,
    format: str | None = None,
    s_in: Tensor | Sparse | None = None,
    s_out: Tensor | Sparse | None = None,
    zeros: tuple[Tensor | Sparse, Tensor | Sparse] | None = None,
    global_scales: tuple[Tensor | Sparse, Tensor | Sparse] | None = None,
) -> Expected:
    """If one of the experts' tensors is sparse, they all are, and hold the same experts."""

    def weight(side: int, codes: Tensor | Sparse, scales: Tensor | Sparse | None) -> Weight:
        return Weight(
            codes.content if isinstance(codes, Sparse) else codes,
            format,
            held(scales),
            held(zeros[side]) if zeros else None,
            held(global_scales[side]) if global_scales else None,
        )

    if isinstance(w_in, Sparse):
        ids = torch.where(ids < 0, -1, torch.searchsorted(w_in.ids, ids.long()))
    gate = Activation(activation, math.inf if limit is None else limit, alpha, beta)
    mixture = Mixture(weight(0, w_in, s_in), weight(1, w_out, s_out), held(b_in), held(b_out), gate, weight_input)

    def parts() -> Iterator[Part]:
        batch = x, weights, ids
        repeats = all(same_bits(t[PERIOD:], t[:-PERIOD]) for t in batch)
        period = PERIOD if repeats else len(x)
        for rows, part in mixture.parts(*(t[:period] for t in batch)):
            # Each of these rows stands for all its repeats. The last period may be cut short, and then has doubles.
            starts = torch.arange(0, len(x), period)[:, None]
            own = torch.arange(rows.start, rows.stop)
            for some in chunks(len(starts), part.want.numel()):
                places = starts[some] + own
                yield replace(part, where=(torch.where(places < len(x), places, own),))

    return Expected(tuple(x.shape), x.dtype, tuple(x.shape), parts())
