"""Statistical tests that a right generator fails with a probability of at most `ALPHA` each.

Each returns None, or what it found in words. Device draws are never compared with the CPU's.

A case makes at most 34 of them, so a run on eight cards stays under 1 false alarm in 10,000.

Test          What it looks at                                                        Its limit
distribution  the count between every two of about 95 edges, to 2^-22 in both tails   Chernoff's bound
tails         the same on 2^26 draws, to 5 standard deviations (exponential: 15)      Chernoff's bound
classes       each class's count, ranges of classes, and classes modulo 4             Chernoff's bound
correlation   every lag, of the draws and of their distance from the middle           the normal tail at 10^-12
tuples        pairs and triples on a grid of 16 cells a side                          the chi-square tail at 10^-12
echoes        draws that equal an earlier one, at short and power-of-two lags         Chernoff's bound at 10^-12
periods       any 16 values that come twice; in large tensors, a return of the start  112 bits or more must coincide

The expected counts allow for resolution. An edge may move by 1.5 steps of the dtype, and its probability by the dtype's
epsilon, since the underlying uniform may have no more digits than that. Under MUST, float32 gets float16's allowance in
probability, so that missing tails are `degraded`.

Normal draws may echo by 1.5 times the dtype's epsilon, as Box-Muller pairs from such a uniform do. Some devices start
each call from a 32-bit seed, so a case of 16 calls or more excuses two that coincide.

A fault that shows once in 2^24 draws, such as an exact 0, is seen with a probability of 98% by the 2^26 draws of a tail
case. Rarer ones can be missed.
"""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

#: Small enough to keep a whole run on eight cards under 1 false alarm in 10,000.
ALPHA = 5e-10
#: Where a limit rests on a large-sample approximation, it is set for this, to spare.
ALPHA_APPROXIMATE = 1e-12

Array = NDArray[Any]


def surprise(count: Array, total: int, low: Array | float, high: Array | float) -> Array:
    """Chernoff's bound: minus the log of the chance of a count this far out, for any probability in `[low, high]`."""
    share = count / total
    p = np.clip(share, np.clip(low, 0, 1), np.clip(high, 0, 1))
    with np.errstate(divide="ignore", invalid="ignore"):
        inside = np.where(share > 0, share * np.log(share / p), 0.0)
        outside = np.where(share < 1, (1 - share) * np.log((1 - share) / (1 - p)), 0.0)
    return np.asarray(total * (inside + outside))


def odd_interval(edges: Array, below: Array, total: int, low: Array, high: Array) -> str | None:
    """Test the count between every two edges, given the count below each and the range of its true probability."""
    edges = np.concatenate([[-math.inf], edges, [math.inf]])
    below = np.concatenate([[0], below, [total]])
    low, high = np.concatenate([[0], low, [1]]), np.concatenate([[0], high, [1]])
    i, j = np.triu_indices(len(edges), 1)
    scores = surprise(below[j] - below[i], total, low[j] - high[i], high[j] - low[i])
    if scores.max() <= math.log(2 * len(scores) / ALPHA):
        return None
    a, b = i[scores.argmax()], j[scores.argmax()]
    expected = f"{max(0, low[b] - high[a]) * total:.0f} to {min(1, high[b] - low[a]) * total:.0f}"
    return f"{below[b] - below[a]:.0f} of {total} draws are in [{edges[a]:.6g}, {edges[b]:.6g}), not about {expected}"


def odd_class(counts: Array, p: Array) -> str | None:
    """Test each class's count by itself."""
    total = int(counts.sum())
    scores = surprise(counts, total, p * (1 - 1e-4), p * (1 + 1e-4))
    worst = int(scores.argmax())
    if scores[worst] <= math.log(2 * len(scores) / ALPHA):
        return None
    return f"class {worst} came {counts[worst]} times in {total}, not about {p[worst] * total:.0f}"


def spectra(shares: Tensor) -> Tensor:
    """Of two standardized features of draws mapped to [0, 1]: the draw, and its distance from the middle."""
    features = torch.stack([shares, (shares - 0.5).abs()]).float()
    features -= features.mean(1, keepdim=True)
    spread = features.square().mean(1, keepdim=True).sqrt()
    return torch.fft.rfft(features / spread.clamp(min=1e-9))


def correlation(a: Tensor, b: Tensor | None = None) -> str | None:
    """Test every lag at once, within one stream or between two of one length."""
    count, left = len(a), spectra(a)
    right = left if b is None else spectra(b)
    limit = math.sqrt(2 * math.log(8 * count / ALPHA_APPROXIMATE))
    features = [(0, 0), (1, 1), (0, 1)]
    if b is not None:
        features.append((1, 0))
    for i, j in features:
        scores = torch.fft.irfft(left[i].conj() * right[j], count).abs_() / math.sqrt(count)
        if b is None:
            scores[0] = 0
            scores[count // 2] /= math.sqrt(2)  # Each pair at this lag counts twice.
        if scores.max() > limit:
            lag = int(scores.argmax())
            found, chance = float(scores[lag]) / math.sqrt(count), limit / math.sqrt(count)
            return f"draws {min(lag, count - lag)} apart correlate by {found:.3g}; chance stays under {chance:.2g}"
    return None


def dependence(*columns: Tensor, cells: int = 16) -> str | None:
    """Pearson's test that the tuples fill a grid as the product of their own margins would."""
    index = torch.zeros(len(columns[0]), dtype=torch.int64)
    expected = torch.tensor([float(len(index))], dtype=torch.float64)
    for column in columns:
        cell = (column * cells).long().clamp_(0, cells - 1)
        index = index * cells + cell
        expected = torch.outer(expected, torch.bincount(cell, minlength=cells) / len(cell)).flatten()
    usable = expected >= 20
    excess = torch.bincount(index, minlength=len(expected)) - expected
    score = float((excess[usable] ** 2 / expected[usable]).sum())
    freedom, x = int(usable.sum()), -math.log(ALPHA_APPROXIMATE)
    limit = freedom + 2 * math.sqrt(freedom * x) + 2 * x  # Laurent and Massart's tail bound.
    if score <= limit:
        return None
    return f"{len(columns)}-tuples are not independent: chi-square {score:.0f}, over {limit:.0f}"


def echoes(values: Array, allowance: float = 0.0) -> str | None:
    """Test for draws that equal an earlier one at a short or power-of-two lag, against how often any two are equal."""
    lags = sorted({3, 5, 6, 7, *(1 << bit for bit in range(len(values).bit_length() - 3))})
    counts = np.unique(values, return_counts=True)[1].astype(np.float64)
    chance = (counts * (counts - 1)).sum() / len(values) / (len(values) - 1)
    for lag in lags:
        # Disjoint pairs, so that the count is binomial.
        usable = len(values) - len(values) % (2 * lag)
        pairs = values[:usable].reshape(-1, 2, lag)
        equal, total = np.count_nonzero(pairs[:, 0] == pairs[:, 1]), pairs.size // 2
        score = surprise(np.array(equal), total, 0.0, 1.05 * chance + allowance + 1e-9)
        if score > math.log(len(lags) / ALPHA_APPROXIMATE):
            return f"{equal} of {total} draws equal the one {lag} before, not about {chance * total:.1f}"
    return None


def repeated_run(values: Array, length: int, excused: int = 0) -> tuple[int, int] | None:
    """Two places where the same `length` values, a power of two, stand in a row, if more than `excused` do."""
    digest, width = values.astype(np.uint64), 1
    while width < length:
        mixed = digest[:-width] * np.uint64(0x9E3779B97F4A7C15 + 2 * width)
        mixed ^= mixed >> np.uint64(29)
        digest, width = mixed + digest[width:], 2 * width
    ordered = np.sort(digest)
    twins = ordered[1:][ordered[1:] == ordered[:-1]]
    if len(twins) <= excused:
        return None
    for twin in twins[:8]:
        a, b = np.flatnonzero(digest == twin)[:2]
        if np.array_equal(values[a : a + length], values[b : b + length]):
            return int(a), int(b)
    return None
