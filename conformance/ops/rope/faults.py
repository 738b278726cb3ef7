"""Faults and correct variants of rope."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from conformance.faults import Deserves, Replacement, add, bfloat, fault, to_bits, variant
from conformance.ops.faults import in_place, last_vector_dropped, row_offset_wraps_at_32_bits, with_options


def rope(name: str, kind: str, change: Callable[..., dict[str, Any]], deserves: Deserves = "failed") -> None:
    """`change` takes the arguments by name, and gives those that the plain kernel gets otherwise."""

    def kernel(
        plain: Replacement, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False
    ) -> Any:
        given = {"x": x, "positions": positions, "cos": cos, "sin": sin, "interleaved": interleaved}
        *tensors, style = (given | change(**given)).values()
        return plain(*tensors, interleaved=style).to(x.dtype)

    add(name, kind, deserves, {"rope": kernel})


def positioning(name: str, kind: str, change: Callable[[Tensor, int], Tensor]) -> None:
    """`change(positions, the tables' length)` gives the positions that the plain kernel gets."""
    rope(name, kind, lambda positions, cos, **_: {"positions": change(positions, len(cos))})


def with_tables(convert: Callable[[Tensor], Tensor]) -> Callable[..., dict[str, Any]]:
    """A change to float32 throughout, with tables that `convert` gives."""
    return lambda x, cos, sin, **_: {"x": x.float(), "cos": convert(cos), "sin": convert(sin)}


def padded_sines(cos: Tensor, sin: Tensor) -> Tensor:
    """From a joint table, at half the rotary size rounded up to a power of two."""
    start = 1 << (cos.shape[1] - 1).bit_length()
    return F.pad(torch.cat([cos, sin], 1), (0, start))[:, start : start + cos.shape[1]]


rope("always_halves", "dropped", lambda **_: {"interleaved": False})
rope("turns_backwards", "convention", lambda sin, **_: {"sin": -sin})
rope("pairs_turn_backwards", "convention", lambda sin, interleaved, **_: {"sin": -sin if interleaved else sin})
rope("sine_offset_padded", "shape", lambda cos, sin, **_: {"sin": padded_sines(cos, sin)})
rope("tables_in_bfloat16", "precision", with_tables(bfloat))
rope("in_float32", "exact", with_tables(Tensor.float), "passed")
positioning("counts_from_first", "dropped", lambda at, length: (at[:1] + torch.arange(len(at))) % length)
positioning("positions_in_11_bits", "precision", lambda at, _: to_bits(at, 11, truncate=True).long())
positioning("positions_in_16_bits", "int32", lambda at, _: at % 2**16)
positioning("positions_in_19_bits", "int32", lambda at, _: at % 2**19)
positioning("last_position_clamped", "shape", lambda at, length: at.clamp(max=length - 2))
fault("rope", "effects")(in_place)
fault("rope", "shape")(last_vector_dropped)
fault("rope", "int32")(row_offset_wraps_at_32_bits)
with_options("rope", "sections_always_in_runs", lambda **_: {"sections_interleaved": False})
with_options("rope", "sections_turn_only_halves", lambda sections=None, **_: {"interleaved": False} if sections else {})
with_options("rope", "one_flag_for_both", lambda interleaved=False, **_: {"sections_interleaved": interleaved})


@fault("rope", "unwritten")
def rest_not_copied(plain: Replacement, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, **kwargs: Any) -> Any:
    out = plain(x, positions, cos, sin, **kwargs)
    out[..., 2 * cos.shape[1] :] = 0
    return out


@fault("rope", "shape")
def first_64_heads(plain: Replacement, x: Tensor, *args: Tensor, **kwargs: Any) -> Any:
    return torch.cat([plain(x[:, :64], *args, **kwargs), x[:, 64:]], 1)


@fault("rope", "shape")
def first_256_channels(plain: Replacement, x: Tensor, *args: Tensor, **kwargs: Any) -> Any:
    return torch.cat([plain(x, *args, **kwargs)[..., :256], x[..., 256:]], -1)


def mrope(name: str, kind: str, change: Callable[[Tensor, Any], tuple[Tensor, Any]]) -> None:
    """`change(positions, sections)` gives what the plain kernel gets in their place."""

    def kernel(plain: Replacement, x: Tensor, positions: Tensor, *tables: Tensor, **kwargs: Any) -> Any:
        if "sections" in kwargs:
            positions, kwargs["sections"] = change(positions, kwargs["sections"])
        return plain(x, positions, *tables, **kwargs)

    add(name, kind, "failed", {"rope": kernel})


mrope("time_for_all_axes", "dropped", lambda p, s: (p[[0, 0, 0]], s))
mrope("height_and_width_swapped", "convention", lambda p, s: (p[[0, 2, 1]], s))
mrope("height_count_for_width", "convention", lambda p, s: (p, (s[0], s[1], s[1])))
mrope("sections_take_turns_to_the_end", "shape", lambda p, s: (p, (s[0], s[1], sum(s))))
mrope("text_judged_by_first_token", "dropped", lambda p, s: (p[[0, 0, 0]] if p[0, :1].equal(p[1, :1]) else p, s))
mrope("position_rows_assumed_adjacent", "layout", lambda p, s: (p.as_strided(p.shape, (p.shape[1], 1)), s))
mrope("image_positions_in_17_bits", "int32", lambda p, s: (torch.cat([p[:1], p[1:] % 2**17]), s))


@variant("rope")
def one_table_row_per_token(plain: Replacement, x: Tensor, positions: Tensor, *tables: Tensor, **kwargs: Any) -> Any:
    """As engines compose mrope: the three axes are merged first, and ordinary rope follows in float32."""
    sections = kwargs.get("sections")
    merged = []
    for table in tables:
        rows = table[positions].float()
        if sections and kwargs.get("sections_interleaved"):
            for axis in (1, 2):
                own = slice(axis, 3 * sections[axis], 3)
                rows[0, :, own] = rows[axis, :, own]
            rows = rows[0]
        elif sections:
            rows = torch.cat([part[axis] for axis, part in enumerate(rows.split(sections, -1))], -1)
        merged.append(rows)
    return plain(x.float(), torch.arange(len(x)), *merged, interleaved=kwargs.get("interleaved", False)).to(x.dtype)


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
