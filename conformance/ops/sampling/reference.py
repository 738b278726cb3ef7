"""What `sample` may draw from one row: the tokens that surely stay, and those that ties and rounding let stay.

Any other token must never come. A token may go either way if it ties across an edge, or if the mass above it is within
`2 (n + 32) ε + 10^-5` of `top_p`, for n tokens. That gives a range for the chance of any set of tokens, widened by
10^-5. Chernoff's bound then tests ranges of tokens by rank, by id and by id modulo 8: three of a case's 34 tests for
each kind of row.
"""

import math
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from conformance.oracle.rounding import U32
from conformance.oracle.statistics import Array

#: What rounding may move the probability of any set of tokens by.
SLACK = 1e-5


@dataclass(frozen=True)
class Nucleus:
    tokens: Array  #: All that may be drawn, from the best down.
    weights: Array  #: Theirs, not normalised.
    is_sure: Array  #: Whether each must stay.

    def chance_below(self, order: Array, edges: Array) -> tuple[Array, Array]:
        """The least and greatest chance that a draw is among the first `edges` tokens, taken in this order."""
        most = self.weights[order]
        least = most * self.is_sure[order]
        return share(least, most, edges, 0.0) - SLACK, share(most, least, edges, 1.0) + SLACK


def share(inside: Array, outside: Array, edges: Array, of_nothing: float) -> Array:
    """The share of the tokens before each edge, if they have the weights `inside` and the rest those `outside`."""
    before = inside.cumsum()[edges - 1]
    from_each_on = outside[::-1].cumsum()[::-1]
    total = before + from_each_on[edges]
    return np.asarray(np.divide(before, total, out=np.full(len(edges), of_nothing), where=total > 0))


def nucleus(logits: Tensor, top_k: int = 0, top_p: float = 1.0) -> Nucleus:
    values = logits.double().numpy()
    k = top_k if 0 < top_k < len(values) else len(values)
    kth = np.partition(values, -k)[-k]
    tokens = np.flatnonzero((values >= kth) & (values > -math.inf))
    tokens = tokens[np.argsort(-values[tokens], kind="stable")]
    ranked = values[tokens]
    weights = np.exp(ranked - ranked[0])
    # Each token's rank, if all its ties come after it and if they all come before.
    first = np.searchsorted(-ranked, -ranked, "left")
    last = np.searchsorted(-ranked, -ranked, "right") - 1
    is_sure = last < k
    may_stay = np.ones(len(tokens), dtype=bool)
    if top_p < 1:
        above = np.concatenate([[0.0], weights.cumsum()])
        # A float32 sum of the tokens, in any order, for both the mass above and the total.
        rounding = 2 * (len(tokens) + 32) * U32 + SLACK
        may_stay = (first == 0) | (above[first] < (top_p + rounding) * weights.sum())
        is_sure &= (last == 0) | (above[last] < (top_p - rounding) * weights[is_sure].sum())
    return Nucleus(tokens[may_stay], weights[may_stay], is_sure[may_stay])
