"""The core of every attention reference: a softmax in float64, with how far rounding may move what comes of it.

For one query with n visible keys, let s be the scores, p the probabilities, o the output, m the number of nonzero
channels of the query, and `A = scale * |q| @ |K|ᵀ`. A score is off by at most

    SHOULD   e = (m + 8) ε A  +  (6 + 4 |log p|) ε
    MUST     e + c (3A + 3|s| + 2 (max s - s))

The first term is the dot product, and the second is exp. MUST adds the rounding of both factors and their product; of
the score before and after scaling, and of the scale; and of the score's distance from the maximum.

Errors multiply each weight by some w between exp(-e) and exp(e), which moves the output by
`Σ p (w - 1)(v - o) / Σ p w`. That is at most

    moved = Σ p (exp(e) - 1) (|v| + |o|)  /  Σ p exp(-e)

Softmax ignores a common shift. So where the top key's e exceeds 1/4, errors are measured from that key, which keeps the
bound small when it dominates. `moved` is then also capped by the distance from o to the furthest value in its channel,
since any weights give an average of the values. This is why a row of zeros fails even at scores of 10^5. In all:

    SHOULD   moved + u (p @ |V|) + 2u |o| + (n + 32) ε (p @ |V| + |o|) + t (1 + Σ|V| + n |o|)
    MUST     the same with 6c, 4c and 2t, plus n t

The terms in u are the rounding of each probability, of the same probabilities in the denominator, and of the output.
MUST's six roundings are exp, the normalization, the product with v, and a block's partial output, rescaling factor and
rescaled output. In the bound, every key has a weight of at least 10^-20, because a fast exp need not reach zero. The
bound's own arithmetic is in float32.

The options change the bound:

- Soft cap: The dot product's error, to which MUST adds 5c of the raw score, passes through the steepest slope of tanh
  within it. A tanh made from exp adds `8ε softcap`. The later terms are for the capped score.
- Sink: It is a key with no value, and with `8ε` of its size for the dot product's error.
- Quantized cache: Each key and value may be rounded to q's dtype: `u A` more in e, and u more on `p @ V`'s terms, or 2c
  under MUST.

A log-sum-exp L moves by at most `log Σ p exp(e)`. One of -inf must be exact.

    SHOULD   log Σ p exp(e)  +  u + (n + 32) ε + n t + 8ε |L|
    MUST     the same with MUST's e, 4c and 2t, plus c (|L| + L - max s)

docs/bounds.md defines u, c, t and ε.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from conformance.oracle.rounding import U32, Part, chunks, coarse_roundoff, exp_error, roundoff, underflow

#: The bound gives every key, hidden ones too, at least this weight: a fast exp's smallest result need not be zero.
LIGHTEST = 1e-20
#: Up to this error in a score, the softmax is close enough to linear.
LINEAR = 0.25
#: The largest arguments of exp in float64 and of cosh in float32, which keep sums and squares of them finite.
EXP_LIMIT, COSH_LIMIT = 300, 20


@dataclass(frozen=True)
class Extras:
    """What a call asks for beyond a plain softmax."""

    softcap: float | None = None
    sinks: Tensor | None = None  #: `[Hq]` for a whole call, and `[N,G,1,1]` for `attend`.
    dequantized: bool = False  #: A kernel may round each key and value to q's dtype.
    lse: bool = False  #: The answer is the log-sum-exp, as an output of one channel.


PLAIN = Extras()


def sizes(t: Tensor) -> Tensor:
    """Keys or values as the bound takes them."""
    return t.abs().float()


def runs_of_keys(t: Tensor) -> Iterator[slice]:
    """Over k or v `[N,Sk,D]`, so few at a time that they stay in cache when they are widened."""
    return chunks(t.shape[1], len(t) * t.shape[2])


def against(q: Tensor, k: Tensor, read: Callable[[Tensor], Tensor] = Tensor.double) -> Tensor:
    """`[N,G,Sq,D]` times the transposed keys, as `read` gives them."""
    rows = q.flatten(1, 2)
    products = [rows @ read(k[:, keys]).mT for keys in runs_of_keys(k)]
    whole = torch.cat(products, -1) if len(products) > 1 else products[0]
    return whole.unflatten(1, q.shape[1:3])


def weighted(p: Tensor, v: Tensor, read: Callable[[Tensor], Tensor] = Tensor.double) -> Tensor:
    """`[N,G,Sq,Sk]` times the values, as `read` gives them. A further column, which is the sink's, has none."""
    rows = p.flatten(1, 2)
    products = (rows[..., keys] @ read(v[:, keys]) for keys in runs_of_keys(v))
    return reduce(Tensor.add_, products).unflatten(1, p.shape[1:3])


def large_score_effect(scores: Tensor, error: Tensor, v: Tensor, want: Tensor) -> Tensor:
    """How far the output can move when each score is off by at most `error`, however large."""
    log_p = scores.log_softmax(-1)
    # Softmax ignores a common shift. Measuring from the top key keeps the bound small where that key dominates.
    top = log_p.argmax(-1, keepdim=True)
    anchor = error.gather(-1, top)
    error = torch.where(anchor > LINEAR, (error + anchor).scatter_(-1, top, 0.0), error)
    weights = (log_p + error).clamp_(max=EXP_LIMIT).exp_().sub_(log_p.exp()).clamp_(min=0)
    weights /= (log_p - error).exp_().sum(-1, keepdim=True)
    moved = weighted(weights, v.abs()) + weights.sum(-1, keepdim=True) * want.abs()
    # However wrong the weights are, the output stays between the values.
    low, high = v.amin(1)[:, None, None], v.amax(1)[:, None, None]  # Many times quicker than `aminmax`.
    has_sink = scores.shape[-1] > v.shape[1]
    if has_sink:
        low, high = low.clamp(max=0), high.clamp(min=0)
    return torch.minimum(moved, torch.maximum(high - want, want - low))


def through_cap(error: Tensor, raw: Tensor, softcap: float) -> Tensor:
    """What a soft cap leaves of an error in the raw scores, by its steepest slope within that error."""
    nearest_zero = (raw.abs().float() - error).clamp_(min=0)
    slope = (nearest_zero / softcap).clamp_(max=COSH_LIMIT).cosh_().pow_(-2)
    return (error * slope).clamp_(max=2 * softcap)


def with_column(t: Tensor, column: Tensor) -> Tensor:
    return torch.cat([t, column.to(t.dtype).expand(*t.shape[:-1], 1)], -1)


@dataclass
class Softmax:
    """Each is `[N,G,Sq,Sk]`, with one more column for a sink."""

    scores: Tensor
    p: Tensor
    weight: Tensor  #: p as the bound takes it.
    error: Tensor  #: Of each score, under SHOULD.
    coarse_error: Callable[[], Tensor]  #: The same under MUST.
    count: Tensor | int  #: The keys that each query sees.
    keyless: Tensor | None  #: The queries that see none, if there are any. Their other fields mean nothing.


def softmax(q: Tensor, k: Tensor, visible: Tensor | None, scale: float, extras: Extras) -> Softmax:
    softcap, sinks = extras.softcap, extras.sinks
    raw = against(q.double() * scale, k)
    scores = (raw / softcap).tanh_().mul_(softcap) if softcap else raw
    keyless: Tensor | None = None
    count: Tensor | int = k.shape[1]
    if visible is not None:
        count = visible.sum(-1, keepdim=True)
        if not count.all():
            keyless = count == 0
            visible = visible | keyless
        scores.masked_fill_(~visible, -math.inf)
    if sinks is not None:
        scores = with_column(scores, sinks)
    p = scores.softmax(-1)
    weight = p.float().clamp_(min=LIGHTEST)
    q_size = sizes(q)
    terms = against(q_size * abs(scale), k, sizes)
    # Adding zero is exact, so only a query's other channels count.
    channels = q_size.sign().sum(-1, keepdim=True)
    of_terms = (channels + 8) * U32 + (roundoff(q.dtype) if extras.dequantized else 0.0)
    # -log p is at least the gap to the maximum.
    of_exp = exp_error(weight.log())

    def error_with(of_terms: Tensor, of_raw: float) -> Tensor:
        error = terms * of_terms
        if softcap:
            # A tanh that is made from exp has an absolute error.
            error = through_cap(error + of_raw * raw.abs().float(), raw, softcap) + 8 * U32 * softcap
        if sinks is not None:
            error = with_column(error, 8 * U32 * sinks.abs())
        return error.add_(of_exp).nan_to_num_(0.0)

    error = error_with(of_terms, 0.0)

    def coarse_error() -> Tensor:
        c = coarse_roundoff(q.dtype)
        # Both factors and their product. With a cap, also the five roundings that lead to the argument of tanh.
        rounded = error_with(of_terms + 3 * c, 5 * c)
        # The score before and after scaling, and the scale, or else tanh, the cap and their product; then its gap
        # to the maximum. A hidden key has none of these.
        later = (3 * scores.abs() + 2 * (scores.amax(-1, keepdim=True) - scores)).mul_(c).float()
        return torch.where(later.isfinite(), rounded + later, error)

    return Softmax(scores, p, weight, error, coarse_error, count, keyless)


def output(soft: Softmax, v: Tensor, dtype: torch.dtype, dequantized: bool) -> Part:
    u, c, tiny = roundoff(dtype), coarse_roundoff(dtype), underflow(dtype)
    weight, count, keyless = soft.weight, soft.count, soft.keyless
    want = weighted(soft.p, v)
    size = want.abs()
    summing = (count + 32) * U32

    def total(error: Tensor, of_p: float, of_want: float, of_tiny: float) -> Tensor:
        """The bound, for these errors of the scores and roundings of each probability, the output and near zero."""
        relative = of_want + summing + count * of_tiny
        if (worst := float(error.max())) > LINEAR:
            moved = large_score_effect(soft.scores, error.double(), v, want) * (1 + of_p + of_want)
            return moved + relative * size + weighted(weight * (of_p + summing) + of_tiny, v, sizes) + of_tiny
        # exp(e) - 1, over a denominator of at least exp(-worst), is below e * (1 + 2 worst).
        effect = (error * weight).mul_(1 + 2 * worst)
        relative = effect.sum(-1, keepdim=True).double() + relative
        effect.addcmul_(weight, torch.as_tensor(of_p + summing)).add_(of_tiny)
        return weighted(effect, v, sizes).add_(of_tiny).double().addcmul_(relative, size)

    # Each probability is rounded once, in the weighted sum and perhaps in the denominator; then the output is.
    value_roundings = int(dequantized)
    bound = total(soft.error, u * (1 + value_roundings + 2 * u), 2 * u, tiny)

    def coarse() -> Tensor:
        must = total(soft.coarse_error(), (6 + 2 * value_roundings) * c, 4 * c, 2 * tiny) + count * tiny
        return (must - bound).clamp_(min=0)

    if keyless is None:
        return Part((), want, bound, coarse)
    want, bound = want.masked_fill(keyless, 0.0), bound.masked_fill(keyless, 0.0)
    return Part((), want, bound, coarse, keyless=keyless.expand_as(want))


def log_sum_of_no_key(q: Tensor, sinks: Tensor | None) -> Part:
    want = torch.tensor(-math.inf) if sinks is None else sinks
    want = want.double().expand(*q.shape[:-1], 1)
    size = want.abs().nan_to_num(posinf=0.0)
    return Part((), want, (8 * size + 32) * U32, lambda: 2 * coarse_roundoff(q.dtype) * size)


def log_sum(soft: Softmax, q: Tensor, sinks: Tensor | None) -> Part:
    u, c, tiny = roundoff(q.dtype), coarse_roundoff(q.dtype), underflow(q.dtype)
    want = soft.scores.logsumexp(-1, keepdim=True)
    log_p = soft.scores - want

    def total(error: Tensor, of_sum: float, of_tiny: float) -> Tensor:
        moved = (log_p + error).logsumexp(-1, keepdim=True)
        return moved + of_sum + (soft.count + 32) * U32 + soft.count * of_tiny + 8 * U32 * want.abs()

    bound = total(soft.error, u * (1 + 2 * u), tiny)

    def coarse() -> Tensor:
        # MUST also rounds the logarithm of the sum, and the result.
        rounded = c * (want.abs() - log_p.amax(-1, keepdim=True))
        return total(soft.coarse_error(), 4 * c, 2 * tiny) + rounded - bound

    if (keyless := soft.keyless) is None:
        return Part((), want, bound, coarse)
    alone = log_sum_of_no_key(q, sinks)
    return Part(
        (),
        alone.want.where(keyless, want),
        alone.bound.where(keyless, bound),
        lambda: alone.coarse().where(keyless, coarse()),
    )


def output_of_no_key(*shape: int) -> Part:
    zeros = torch.zeros(shape, dtype=torch.float64)
    return Part((), zeros, zeros, lambda: zeros, keyless=zeros == 0)


def attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, scale: float, extras: Extras = PLAIN) -> Part:
    """q `[N,G,Sq,D]` over k `[N,Sk,D]` and v `[N,Sk,Dv]`. `visible` broadcasts to `[N,G,Sq,Sk]`."""
    if not k.shape[1]:
        return log_sum_of_no_key(q, extras.sinks) if extras.lse else output_of_no_key(*q.shape[:-1], v.shape[-1])
    soft = softmax(q, k, visible, scale, extras)
    return log_sum(soft, q, extras.sinks) if extras.lse else output(soft, v, q.dtype, extras.dequantized)
