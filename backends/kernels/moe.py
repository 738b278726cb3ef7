"""Routing, experts, and products with 4-bit weights."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from backends.kernels.common import Kernels, gathered, in_pieces, two_to_the
from backends.kernels.paging import read_blocks

#: Rows and columns that share a scale in the 8-bit formats.
BLOCK = 128
#: A weight is widened to float32 about this many elements at a time.
SLICE = 1 << 19


def scores_of(logits: Tensor, scoring: str) -> Tensor:
    if scoring == "softmax":
        return logits.softmax(-1)
    if scoring == "sigmoid":
        return logits.sigmoid()
    return F.softplus(logits).sqrt()


def in_best_groups(ranks: Tensor, groups: int, top_groups: int, counted: int) -> Tensor:
    """-inf outside the groups whose best `counted` experts have the largest sums."""
    grouped = ranks.unflatten(1, (groups, -1))
    totals = grouped.topk(counted).values.sum(-1)
    penalty = torch.full_like(totals, -math.inf).scatter(1, totals.topk(top_groups).indices, 0.0)
    return (grouped + penalty[:, :, None]).flatten(1)


def repeated(t: Tensor, times: int) -> Tensor:
    """Each column so many times in a row."""
    return t[:, :, None].expand(-1, -1, times).flatten(1)


def e2m1_values(device: torch.device) -> Tensor:
    """0, 0.5, 1, 1.5, 2, 3, 4, 6 and their negatives. Made on the device, since a graph takes no copy from the host."""
    half_steps = torch.arange(8, dtype=torch.float32, device=device) / 2
    sizes = torch.maximum(half_steps, torch.maximum(2 * half_steps - 2, 4 * half_steps - 8))
    return torch.cat([sizes, -sizes])


def dequantized(codes: Tensor, format: str | None, scales: Tensor | None, zeros: Tensor | None) -> Tensor:
    """`[N,K]` in float32, from scales that have N rows."""
    if scales is None:
        return codes.float()
    scales = scales.float()
    if format in ("int8", "fp8"):
        if scales.shape[1] > 1:
            scales = repeated(scales, BLOCK)[:, : codes.shape[1]]
        return codes.float() * scales
    groups = *scales.shape, -1
    if format == "int4":
        values = codes.float().reshape(groups) - (8 if zeros is None else zeros.float()[:, :, None])
    else:
        values = e2m1_values(codes.device).index_select(0, codes.int().flatten()).view(groups)
    if format == "mxfp4":
        scales = two_to_the(scales - 127)
    return (values * scales[:, :, None]).flatten(1)


def project(
    x: Tensor, weight: Tensor, format: str | None = None, scales: Tensor | None = None, zeros: Tensor | None = None
) -> Tensor:
    """`x @ W.T` in float32."""
    height, depth = weight.shape
    if scales is not None and len(scales) != height:
        scales = repeated(scales.T, BLOCK).T[:height]
    step = max(1, SLICE // depth)
    if height <= step:
        return F.linear(x, dequantized(weight, format, scales, zeros))
    slices = [slice(start, start + step) for start in range(0, height, step)]
    return torch.cat([project(x, weight[rows], format, pick(scales, rows), pick(zeros, rows)) for rows in slices], 1)


def pick(t: Tensor | None, index: int | slice | Tensor) -> Any:
    """`t[index]`, where a tensor holds one index that stays on the device."""
    if t is None:
        return None
    return read_blocks(t, index, None, t.dtype)[0] if isinstance(index, Tensor) else t[index]


def activated(hidden: Tensor, activation: str, limit: float | None, alpha: float, beta: float) -> Tensor:
    if activation == "relu2":
        return hidden.relu().square()
    gate, up = hidden.chunk(2, -1)
    if activation == "gelu_tanh":
        return F.gelu(gate, approximate="tanh") * up
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if alpha == 1 and beta == 0:
        return F.silu(gate) * up
    return gate * torch.sigmoid(alpha * gate) * (up + beta)


def mix_masked(weighted: Callable[..., Tensor], x: Tensor, weights: Tensor, ids: Tensor, experts: int) -> Tensor:
    """With no id read on the host: each expert on every token or, if that takes more steps, each choice alone."""
    out = torch.zeros(x.shape, dtype=torch.float32, device=x.device)
    if experts <= ids.numel():
        for expert in range(experts):
            is_chosen = ids == expert
            shares = weights.masked_fill(~is_chosen, 0.0).sum(1, keepdim=True)
            out += weighted(expert, x, shares).masked_fill(~is_chosen.any(1, keepdim=True), 0.0)
        return out
    for token in range(len(x)):
        for choice, share in zip(ids[token].split(1), weights[token].split(1), strict=True):
            out[token] += weighted(choice.clamp(min=0), x[token, None], share)[0].masked_fill(choice < 0, 0.0)
    return out


def mix_sorted(weighted: Callable[..., Tensor], x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    """Each expert on its own tokens. They are sorted on the host, which needs each expert's count anyway."""
    out = torch.zeros(x.shape, dtype=torch.float32, device=x.device)
    chosen = ids.cpu().flatten()
    order = chosen.sort(stable=True).indices.to(x.device)
    tokens = order // ids.shape[1]
    shares = weights.reshape(-1, 1).index_select(0, order)
    end = 0
    for expert, count in sorted(Counter(chosen.tolist()).items()):
        start, end = end, end + count
        if expert >= 0:
            own = tokens[start:end]
            out.index_add_(0, own, weighted(expert, x.index_select(0, own), shares[start:end]))
    return out


class MoeKernels(Kernels):
    def route(
        self,
        logits: Tensor,
        *,
        top_k: int,
        scoring: str = "softmax",
        renormalize: bool = False,
        bias: Tensor | None = None,
        groups: int | None = None,
        top_groups: int | None = None,
        scale: float = 1.0,
    ) -> tuple[Tensor, Tensor]:
        self.ran(f"{scoring}, topk, gather", fused=False)
        scores = scores_of(logits.float(), scoring)
        ranks = scores if bias is None else scores + bias
        if groups and top_groups:
            ranks = in_best_groups(ranks, groups, top_groups, 1 if bias is None else 2)
        ids = ranks.topk(top_k).indices
        weights = gathered(scores, ids)
        if renormalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return weights * scale, ids.int()

    def experts(
        self,
        x: Tensor,
        w_in: Tensor,
        w_out: Tensor,
        weights: Tensor,
        ids: Tensor,
        *,
        activation: str = "silu",
        limit: float | None = None,
        alpha: float = 1.0,
        beta: float = 0.0,
        b_in: Tensor | None = None,
        b_out: Tensor | None = None,
        weight_input: bool = False,
        format: str | None = None,
        s_in: Tensor | None = None,
        s_out: Tensor | None = None,
        zeros: tuple[Tensor, Tensor] | None = None,
        global_scales: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        def layer(side: int, expert: int | Tensor, rows: Tensor) -> Tensor:
            weight, scales, bias = [(w_in, s_in, b_in), (w_out, s_out, b_out)][side]
            zero = None if zeros is None else pick(zeros[side], expert)
            result = project(rows, pick(weight, expert), format, pick(scales, expert), zero)
            if global_scales is not None:
                result = result * pick(global_scales[side], expert)
            return result if bias is None else result + pick(bias, expert)

        def weighted(expert: int | Tensor, rows: Tensor, shares: Tensor) -> Tensor:
            hidden = activated(layer(0, expert, rows), activation, limit, alpha, beta)
            result = layer(1, expert, hidden)
            return result if weight_input else result * shares

        wide = x.float() * weights if weight_input else x.float()
        if self.static:
            self.ran("float32 matmul per expert, with a mask", fused=False)
            return mix_masked(weighted, wide, weights, ids, len(w_in)).to(x.dtype)
        self.ran("sort, float32 matmul per expert, index_add", fused=False)
        return mix_sorted(weighted, wide, weights, ids).to(x.dtype)

    @in_pieces(0, result_width=lambda x, codes, *_: len(codes))
    def dequant_linear(
        self,
        x: Tensor,
        codes: Tensor,
        scales: Tensor,
        *,
        format: str,
        zeros: Tensor | None = None,
        global_scale: float = 1.0,
    ) -> Tensor:
        self.ran("dequantize, float32 matmul", fused=False)
        return (project(x.float(), codes, format, scales, zeros) * global_scale).to(x.dtype)
