"""Layers that carry a state from token to token."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from backends.kernels.batching import alike, along_rows, runs, spans
from backends.kernels.common import Kernels, put_live
from backends.spec import Unsupported

#: Takes the state and then the tokens of sequences of one length, as `[B,L,...]`. Gives the outputs and the new state.
Layer = Callable[..., tuple[Tensor, Tensor]]
CHUNK = 64
#: With a decay per channel, each pair of a chunk's tokens needs a whole vector of factors.
CHANNEL_CHUNK = 16
#: In chunks. A lazy device would take minutes to compile a longer scan as one graph.
UNROLLED = 32


def by_length(
    layer: Layer, tokens: list[Tensor], states: Tensor, slots: Tensor, cu_seqlens: Tensor, has_state: Tensor
) -> Tensor:
    """Run a layer once for each length in the batch. The result is like the first of `tokens`."""
    out = torch.zeros(tokens[0].shape, dtype=tokens[0].dtype, device=states.device)
    sequences, places = spans(cu_seqlens), slots.tolist()
    lengths = [span.stop - span.start if slot >= 0 else 0 for span, slot in zip(sequences, places, strict=True)]
    for length, members in alike(lengths).items():
        if not length:
            continue
        numbers = torch.tensor(members).to(states.device)
        own = torch.tensor([places[member] for member in members]).to(states.device)
        rows = runs([sequences[member].start for member in members], length, states.device)
        continues = along_rows(has_state.index_select(0, numbers), states)
        state = states.index_select(0, own).masked_fill(~continues, 0)
        result, state = layer(state, *(t.index_select(0, rows).view(-1, length, *t.shape[1:]) for t in tokens))
        out.index_copy_(0, rows, result.flatten(0, 1).to(out.dtype))
        states.index_copy_(0, own, state)
    return out


def one_step(
    layer: Layer, tokens: list[Tensor], states: Tensor, slots: Tensor, cu_seqlens: Tensor, has_state: Tensor
) -> Tensor:
    """The same for a decode step, in which no sequence has more than one token, with nothing read on the host."""
    count = len(tokens[0])
    if count > len(slots):
        raise Unsupported("a recurrent prefill reads its lengths on the host, so it stays out of graphs")
    owner = (torch.arange(count, device=slots.device)[:, None] >= cu_seqlens[1:]).sum(1)
    own = slots.index_select(0, owner).long()
    continues = along_rows(has_state.index_select(0, owner), states)
    state = states.index_select(0, own.clamp(min=0)).masked_fill(~continues, 0)
    result, state = layer(state, *(t[:, None] for t in tokens))
    put_live(states, (own,), state, own >= 0)
    return result[:, 0].to(tokens[0].dtype)


def per_head(t: Tensor, heads: int) -> Tensor:
    """`[B,L,groups,D]` as float32 `[B,heads,L,D]`."""
    if t.shape[2] != heads:
        t = t.repeat_interleave(heads // t.shape[2], 2)
    return t.transpose(1, 2).float()


def unit_lower_inverse(below: Tensor) -> Tensor:
    """The inverse of the identity plus what lies below the diagonal. It doubles the blocks, with products alone."""
    index = torch.arange(below.shape[-1], device=below.device)
    apart = (index[:, None] ^ index) * (index[:, None] > index)  # Gaudi has no `tril` for integers.
    inverse = torch.eye(len(index), device=below.device) - below * (apart == 1)
    for bit in range(1, (len(index) - 1).bit_length()):
        inverse = inverse - inverse @ (below * (apart >> bit == 1)) @ inverse
    return inverse


def decayed_products(a: Tensor, k: Tensor, decay: Tensor) -> Tensor:
    """`a[i] . k[j]` up to the diagonal, under the decay `[...,i,j,1 or D]` between the two tokens."""
    if decay.shape[-1] == 1:
        return (a @ k.mT * decay[..., 0]).tril()
    return ((decay * k.unsqueeze(-3)) @ a.unsqueeze(-1))[..., 0].tril()


def scan_chunk(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, gate: Tensor, erases: bool
) -> tuple[Tensor, Tensor]:
    """A few tokens at once. With `erases`, each writes only what the state lacks of its value: the delta rule."""
    if q.shape[2] == 1:
        state = state * g.exp()
        written = gate * (v - k @ state.mT if erases else v)
        state = torch.addcmul(state, written.mT, k)
        return q @ state.mT, state
    total = g.cumsum(2)
    # Only differences go into exp: under a strong decay, the inverse of a factor overflows.
    between = (total.unsqueeze(3) - total.unsqueeze(2)).clamp(max=0).exp()
    since_start = total.exp()
    written = gate * v
    if erases:
        missing = written - (gate * k * since_start) @ state.mT
        written = unit_lower_inverse(decayed_products(gate * k, k, between)) @ missing
    out = (q * since_start) @ state.mT + decayed_products(q, k, between) @ written
    return out, state * since_start[:, :, -1:] + written.mT @ (k * between[:, :, -1])


def chunks_of(tensors: list[Tensor], size: int, flush: Callable[[], None]) -> Iterator[Sequence[Tensor]]:
    """Along the tokens. Many chunks are picked by an index on the device, so that each makes the same small graph."""
    length = tensors[0].shape[2]
    if length <= UNROLLED * size:
        yield from zip(*(t.split(size, 2) for t in tensors), strict=True)
        return
    tokens = torch.arange(size, device=tensors[0].device)
    for start in range(0, length, size):
        flush()
        yield [t.index_select(2, tokens[: length - start]) for t in tensors]
        tokens = tokens + size


def scan(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, gate: Tensor, erases: bool, flush: Callable[[], None]
) -> tuple[Tensor, Tensor]:
    """A `Layer` for both scans. The log decay and the gate have a last axis, of length 1 if they are per head."""
    size = CHUNK if g.shape[-1] == 1 else CHANNEL_CHUNK
    whole = [per_head(t, v.shape[2]) for t in (q, k, v, g, gate)]
    outs = []
    for q, k, v, g, gate in chunks_of(whole, size, flush):
        out, state = scan_chunk(state, q, k, v, g, gate, erases)
        outs.append(out)
    return torch.cat(outs, 2).transpose(1, 2), state


class RecurrentKernels(Kernels):
    def _over_batch(self, kernel: str, layer: Layer, *batch: Any) -> Tensor:
        if self.static:
            self.ran(f"gather, {kernel}, one step", fused=False)
            return one_step(layer, *batch)
        self.ran(f"gather, {kernel}, one call per length", fused=False)
        return by_length(layer, *batch)

    def causal_conv(
        self,
        x: Tensor,
        weight: Tensor,
        states: Tensor,
        slots: Tensor,
        cu_seqlens: Tensor,
        has_state: Tensor,
        *,
        bias: Tensor | None = None,
        silu: bool = True,
    ) -> Tensor:
        oldest, *others = weight.float().T.contiguous()

        def layer(state: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
            length, history = x.shape[1], torch.cat([state, x], 1)
            wide = history.float()
            total = wide[:, :length] * oldest
            for shift, tap in enumerate(others, 1):
                total.addcmul_(wide[:, shift : shift + length], tap)
            if bias is not None:
                total += bias
            return F.silu(total) if silu else total, history[:, length:]

        return self._over_batch("shifted products", layer, [x], states, slots, cu_seqlens, has_state)

    def delta_rule(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        states: Tensor,
        slots: Tensor,
        cu_seqlens: Tensor,
        has_state: Tensor,
        *,
        scale: float,
    ) -> Tensor:
        def layer(state: Tensor, v: Tensor, q: Tensor, k: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
            out, state = scan(state, q, k, v, g, beta, erases=True, flush=self.flush)
            return out * scale, state

        decay = g if g.dim() == 3 else g[..., None]
        tokens = [v, q, k, decay, beta[..., None]]
        return self._over_batch("chunked products", layer, tokens, states, slots, cu_seqlens, has_state)

    def ssm_scan(
        self,
        x: Tensor,
        dt: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        states: Tensor,
        slots: Tensor,
        cu_seqlens: Tensor,
        has_state: Tensor,
        *,
        D: Tensor | None = None,
    ) -> Tensor:
        def layer(state: Tensor, x: Tensor, dt: Tensor, B: Tensor, C: Tensor) -> tuple[Tensor, Tensor]:
            out, state = scan(state, C, B, x, dt * A[:, None], dt, erases=False, flush=self.flush)
            return out if D is None else out + D[:, None] * x, state

        tokens = [x, dt[..., None], B, C]
        return self._over_batch("chunked products", layer, tokens, states, slots, cu_seqlens, has_state)
