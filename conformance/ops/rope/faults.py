"""Faults and correct variants of rope."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from conformance.faults import Deserves, Replacement, add, bfloat, fault, to_bits, variant
from conformance.ops.faults import in_place, last_vector_dropped


def rope(name: str, kind: str, change: Callable[..., tuple[Any, ...]], deserves: Deserves = "failed") -> None:
    """`change(x, positions, cos, sin, interleaved)` gives what the plain kernel gets in their place."""

    def kernel(plain: Replacement, x: Tensor, *args: Tensor, interleaved: bool = False) -> Any:
        *changed, style = change(x, *args, interleaved)
        return plain(*changed, interleaved=style).to(x.dtype)

    add(name, kind, deserves, {"rope": kernel})


def padded_sines(cos: Tensor, sin: Tensor) -> Tensor:
    """From a joint table, at half the rotary size rounded up to a power of two."""
    start = 1 << (cos.shape[1] - 1).bit_length()
    return F.pad(torch.cat([cos, sin], 1), (0, start))[:, start : start + cos.shape[1]]


rope("always_halves", "dropped", lambda x, p, c, s, i: (x, p, c, s, False))
rope("turns_backwards", "convention", lambda x, p, c, s, i: (x, p, c, -s, i))
rope("pairs_turn_backwards", "convention", lambda x, p, c, s, i: (x, p, c, -s if i else s, i))
rope("counts_from_first", "dropped", lambda x, p, c, s, i: (x, (p[:1] + torch.arange(len(p))) % len(c), c, s, i))
rope("positions_in_11_bits", "precision", lambda x, p, c, s, i: (x, to_bits(p, 11, True).long(), c, s, i))
rope("positions_in_16_bits", "int32", lambda x, p, c, s, i: (x, p % 65536, c, s, i))
rope("last_position_clamped", "shape", lambda x, p, c, s, i: (x, p.clamp(max=len(c) - 2), c, s, i))
rope("sine_offset_padded", "shape", lambda x, p, c, s, i: (x, p, c, padded_sines(c, s), i))
rope("tables_in_bfloat16", "precision", lambda x, p, c, s, i: (x.float(), p, bfloat(c), bfloat(s), i))
rope("in_float32", "exact", lambda x, p, c, s, i: (x.float(), p, c.float(), s.float(), i), "passed")
fault("rope", "effects")(in_place)
fault("rope", "shape")(last_vector_dropped)


@fault("rope", "unwritten")
def rest_not_copied(plain: Replacement, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, **kwargs: Any) -> Any:
    out = plain(x, positions, cos, sin, **kwargs)
    out[..., 2 * cos.shape[1] :] = 0
    return out


@fault("rope", "shape")
def first_64_heads(plain: Replacement, x: Tensor, *args: Tensor, **kwargs: Any) -> Any:
    return torch.cat([plain(x[:, :64], *args, **kwargs), x[:, 64:]], 1)


@variant("rope")
def complex_product(
    _: Replacement, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False
) -> Tensor:
    out, half = x.clone(memory_format=torch.contiguous_format), cos.shape[1]
    a, b = (slice(0, 2 * half, 2), slice(1, 2 * half, 2)) if interleaved else (slice(half), slice(half, 2 * half))
    turn = torch.complex(cos[positions].float(), sin[positions].float())[:, None]
    turned = torch.complex(x[..., a].float(), x[..., b].float()) * turn
    out[..., a], out[..., b] = turned.real, turned.imag
    return out
