"""Methods that stay out of a compiled region, as an engine's attention does: the compiler sees one op for each."""

from collections.abc import Callable, Collection
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from backends.base import Backend
from backends.compiling import compile_whole

SOFTMAX = "float scale, int? window=None, float? softcap=None, Tensor? sinks=None"
PAGES = "Tensor block_table, Tensor seq_lens, *, Tensor? cu_seqlens_q=None"
SCALES = "float? k_scale=None, float? v_scale=None"
#: The signature of each method that can be kept out, and its result as the compiler is told of it.
SIGNATURES: dict[str, tuple[str, Callable[..., Tensor | None]]] = {
    "attention": (
        f"(Tensor q, Tensor k, Tensor v, *, {SOFTMAX}, bool causal=False, Tensor? mask=None) -> Tensor",
        lambda q, k, v, **_: q.new_empty(*q.shape[:3], v.shape[3]),
    ),
    "paged_attention": (
        f"(Tensor q, Tensor k_cache, Tensor v_cache, {PAGES}, {SOFTMAX}, {SCALES}) -> Tensor",
        lambda q, *_, **__: q.new_empty(q.shape),
    ),
    "latent_attention": (
        f"(Tensor q, Tensor cache, {PAGES}, float scale, int value_size, Tensor? indices=None) -> Tensor",
        lambda q, *_, value_size, **__: q.new_empty(*q.shape[:2], value_size),
    ),
    "write_kv_cache": (
        f"(Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor slots, *, {SCALES}) -> ()",
        lambda *_, **__: None,
    ),
}
#: The methods behind the ops, while compiled code runs. An op can take no adapter as an argument.
serving: dict[str, Callable[..., Tensor | None]] = {}


def serve(name: str, *args: Any, **kwargs: Any) -> Tensor | None:
    result = serving[name](*args, **kwargs)
    return None if result is None else result.contiguous()


@cache
def library() -> torch.library.Library:
    """The ops exist for as long as this object does."""
    ops = torch.library.Library("conformance", "DEF")
    for name, (signature, result) in SIGNATURES.items():
        ops.define(name + signature)
        ops.impl(name, partial(serve, name), "CompositeExplicitAutograd")
        ops.impl(name, result, "Meta")
    return ops


def compile_around(
    backend: Backend, kept_out: Collection[str], fn: Callable[..., Any], /, **settings: Any
) -> Callable[..., Any]:
    """`compile_whole`, but for these methods of the backend, which run as they are."""
    library()
    methods = {name: getattr(backend, name) for name in kept_out}
    ops = {name: getattr(torch.ops.conformance, name).default for name in kept_out}
    # `fn` may itself be one of these methods, bound before the ops take their place.
    traced = next((ops[name] for name in kept_out if methods[name] == fn), fn)
    compiled = compile_whole(traced, **settings)

    def call(*args: Any, **kwargs: Any) -> Any:
        own = vars(backend)
        hidden = {name: own[name] for name in kept_out if name in own}
        own.update(ops)
        serving.update(methods)
        try:
            return compiled(*args, **kwargs)
        finally:
            serving.clear()
            for name in kept_out:
                del own[name]
            own.update(hidden)

    return backend.statically(call)
