"""Faults that show only in a replayed graph or in compiled code. Called eagerly, each of these kernels is right."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from backends.cpu import CpuBackend
from backends.recording import mapped
from conformance.faults import Replacement, T, fault, remembered, variant

RECURRENT = ["causal_conv", "delta_rule", "ssm_scan"]
PAGED = ["paged_attention", "latent_attention"]
#: Device memory that the host writes through NumPy, which no graph records.
WORKSPACE = torch.zeros(1, dtype=torch.int64)


class Uncompiled(CpuBackend):
    """What the faults of a compiler are planted in, since a real one takes seconds for each shape."""

    def compile(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        return self.statically(fn)


def in_graphs(ops: str | list[str], **where: Any) -> Callable[[T], T]:
    return fault(ops, "graph", mode="graph", **where)


def in_the_compiler(area: str) -> Callable[[T], T]:
    return fault("compile", "compiled", mode="compiled", area=area, base=f"{__name__}:Uncompiled")


def via_the_host(t: Tensor) -> Tensor:
    return t.cpu().to(t.device)


@in_graphs(PAGED)
def sized_for_the_longest_at_capture(plain: Replacement, *args: Tensor, **options: Any) -> Any:
    *others, lengths = args
    block = args[1].shape[1]
    blocks = math.ceil(max(lengths.tolist(), default=0) / block)
    return plain(*others, lengths.clamp(max=blocks * block), **options)


@in_graphs(PAGED)
def no_mask_if_full_at_capture(plain: Replacement, *args: Tensor, **options: Any) -> Any:
    q, *caches, table, lengths = args
    capacity = table.shape[1] * caches[0].shape[1]
    is_full = bool((lengths == capacity).all())
    return plain(q, *caches, table, torch.full_like(lengths, capacity) if is_full else lengths, **options)


@in_graphs([*PAGED, "index_scores"])
def table_frozen(plain: Replacement, *args: Tensor, **options: Any) -> Any:
    *others, table, lengths = args
    return plain(*others, via_the_host(table), lengths, **options)


@in_graphs(["paged_attention", "index_scores", "write_kv_cache", "experts"])
def last_argument_frozen(plain: Replacement, *args: Tensor, **options: Any) -> Any:
    return plain(*args[:-1], via_the_host(args[-1]), **options)


@in_graphs("write_kv_cache")
def no_check_for_padding_if_none_at_capture(plain: Replacement, *args: Tensor, **options: Any) -> Any:
    k, v, k_cache, v_cache, slots = args
    if not (slots < 0).any():
        slots = slots % math.prod(k_cache.shape[:2])
    return plain(k, v, k_cache, v_cache, slots, **options)


@in_graphs(RECURRENT)
def skipped_if_all_padding_at_capture(plain: Replacement, *args: Tensor, **options: Any) -> Any:
    *tokens, states, slots, totals, has_state = args
    is_idle = bool((slots < 0).all())
    return plain(*tokens, states.clone() if is_idle else states, slots, totals, has_state, **options)


@in_graphs(RECURRENT)
def fresh_sequences_frozen(plain: Replacement, *args: Tensor, **options: Any) -> Any:
    return plain(*args[:-1], via_the_host(args[-1]), **options)


@in_graphs("rope")
def table_cut_at_capture(plain: Replacement, x: Tensor, positions: Tensor, *tables: Tensor, **options: Any) -> Any:
    return plain(x, positions.clamp(max=int(positions.max()) if positions.numel() else 0), *tables, **options)


@in_graphs("quantize")
def zeros_at_capture_take_a_short_cut(plain: Replacement, x: Tensor, *args: Any, **options: Any) -> Any:
    return plain(x if x.any() else torch.zeros_like(x), *args, **options)


@in_graphs("sample", area="sampling")
def settings_frozen(plain: Replacement, logits: Tensor, *, generator: Any, **filters: Tensor) -> Any:
    return plain(logits, generator=generator, **{name: via_the_host(t) for name, t in filters.items()})


@in_graphs(["linear", "rms_norm"])
def counter_cleared_outside_the_graph(plain: Replacement, *args: Any, **options: Any) -> Any:
    """Split sums count their parts, and the last to arrive writes the result."""
    WORKSPACE.numpy()[0] = 0
    arrived = WORKSPACE.add_(1)
    return torch.where(arrived[0] <= 2, plain(*args, **options), 0.0)


@in_graphs(["paged_attention", "experts"])
def plan_shared_by_all_graphs(plain: Replacement, first: Tensor, *args: Any, **options: Any) -> Any:
    """The host writes the number of rows into one buffer. The next capture changes it under the earlier graph."""
    WORKSPACE.numpy()[0] = len(first)
    out = plain(first, *args, **options)
    is_planned = torch.arange(len(first)) < WORKSPACE
    return torch.where(is_planned.view(-1, *[1] * (out.dim() - 1)), out, 0.0)


@in_graphs("paged_attention", area="model")
def cache_copied_at_capture(plain: Replacement, q: Tensor, k: Tensor, v: Tensor, *args: Any, **options: Any) -> Any:
    return plain(q, via_the_host(k), via_the_host(v), *args, **options)


@in_graphs("capture", area="swiglu")
def never_runs_again(plain: Replacement, fn: Callable[[], Any]) -> Any:
    outputs = fn()
    return lambda: outputs


@in_graphs("capture", area="norm")
def read_before_the_replay_ends(plain: Replacement, fn: Callable[[], Any]) -> Any:
    """Only from the second replay on, when the outputs still hold the one before."""
    replay = plain(fn)
    results = []

    def late() -> Any:
        results.append(replay())
        return results[-2] if len(results) > 1 else results[0]

    return late


@in_graphs("capture", area="generator")
def stream_position_frozen(plain: Replacement, fn: Callable[[], Any]) -> Any:
    state, replay = torch.get_rng_state(), plain(fn)

    def rewound() -> Any:
        torch.set_rng_state(state)
        return replay()

    return rewound


@in_graphs("capture", area="rope")
def newest_graph_only(plain: Replacement, fn: Callable[[], Any]) -> Any:
    remembered["graph"] = plain(fn)
    return lambda: remembered["graph"]()


@variant("capture", mode="graph", area="recurrent")
def records_thrice_and_reuses_outputs(plain: Replacement, fn: Callable[[], Any]) -> Any:
    plain(fn)
    plain(fn)
    replay, outputs = plain(fn), fn()
    return lambda: outputs.copy_(replay())


@variant("dequant_linear", mode="graph")
def packs_its_weight_at_capture(plain: Replacement, x: Tensor, codes: Tensor, *args: Any, **options: Any) -> Any:
    return plain(x, via_the_host(codes), *args, **options)


@in_the_compiler("attention")
def loses_writes_in_place(plain: Replacement, fn: Callable[..., Any]) -> Any:
    compiled = plain(fn)
    return lambda *args, **kwargs: compiled(*mapped(args, Tensor.clone), **kwargs)


@in_the_compiler("attention")
def no_guard_on_scalars(plain: Replacement, fn: Callable[..., Any]) -> Any:
    compiled = plain(fn)
    constants: dict[str, float] = {}

    def specialised(*args: Any, **kwargs: Any) -> Any:
        for name, value in kwargs.items():
            if isinstance(value, float):
                kwargs[name] = constants.setdefault(name, value)
        return compiled(*args, **kwargs)

    return specialised


@in_the_compiler("swiglu")
def grid_of_the_first_batch(plain: Replacement, fn: Callable[..., Any]) -> Any:
    compiled = plain(fn)
    rows: list[int] = []

    def specialised(*args: Any, **kwargs: Any) -> Any:
        out = compiled(*args, **kwargs)
        rows.append(len(out))
        out[rows[0] :] = 0
        return out

    return specialised


@in_the_compiler("generator")
def noise_folded_into_a_constant(plain: Replacement, fn: Callable[..., Any]) -> Any:
    compiled = plain(fn)

    def folded(*args: Any, **kwargs: Any) -> Any:
        with torch.random.fork_rng(devices=[]):
            return compiled(*args, **kwargs)

    return folded


def rewriting(plain: Replacement, fn: Callable[..., Any], rewrite: Callable[..., Any]) -> Any:
    """A compiler with one pass: `rewrite(earlier, func, *args, **kwargs)` runs each torch function.

    `earlier` lists the functions that have run so far in this call.
    """
    compiled = plain(fn)

    class Pass(TorchFunctionMode):
        def __init__(self) -> None:
            self.earlier: list[Any] = []

        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = rewrite(self.earlier, func, *args, **kwargs or {})
            self.earlier.append(func)
            return result

    def rewritten(*args: Any, **kwargs: Any) -> Any:
        with Pass():
            return compiled(*args, **kwargs)

    return rewritten


@in_the_compiler("model")
def fused_epilogue_is_gelu(plain: Replacement, fn: Callable[..., Any]) -> Any:
    def rewrite(earlier: list[Any], func: Any, *args: Any, **kwargs: Any) -> Any:
        return F.gelu(args[0]) if func is F.silu and F.linear in earlier else func(*args, **kwargs)

    return rewriting(plain, fn, rewrite)


@in_the_compiler("model")
def cache_write_moves_after_its_reader(plain: Replacement, fn: Callable[..., Any]) -> Any:
    def rewrite(earlier: list[Any], func: Any, *args: Any, **kwargs: Any) -> Any:
        if func is Tensor.__setitem__ and F.linear in earlier and isinstance(args[1], tuple):
            return remembered.setdefault("late", []).append(args)
        if func is torch.add:
            while remembered.get("late"):
                Tensor.__setitem__(*remembered["late"].pop())
        return func(*args, **kwargs)

    return rewriting(plain, fn, rewrite)


@in_the_compiler("sampling")
def where_on_integers_takes_the_first(plain: Replacement, fn: Callable[..., Any]) -> Any:
    def rewrite(earlier: list[Any], func: Any, *args: Any, **kwargs: Any) -> Any:
        return args[1] if func is torch.where and not args[1].is_floating_point() else func(*args, **kwargs)

    return rewriting(plain, fn, rewrite)
