"""A decoder composed of a backend's own ops, as an engine composes them."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from conformance.device.placing import fetch
from conformance.device.watched import Watched
from conformance.models.decoder.inputs import Job, Parameter, Shape, Weights
from conformance.oracle.tensors import poison, same_bits

#: The plain torch ops between the kernels.
GLUE: dict[str, Callable[..., Tensor]] = {"add": torch.add, "index_select": lambda t, index: t.index_select(0, index)}


class Place(NamedTuple):
    step: str
    layer: int | None
    name: str
    op: str

    def __str__(self) -> str:
        layer = "" if self.layer is None else f"layer {self.layer}, "
        return f"{self.step}, {layer}{self.name} ({self.op})"


#: Called as `perform(place, *args, **kwargs)`: on the device it runs the op, and on the host it judges it.
Perform = Callable[..., Any]
Mode = Literal["stepwise", "queued", "kept"]


def attend(run: Perform, shape: Shape, w: Weights, given: Weights, q: Tensor, k: Tensor, v: Tensor) -> Any:
    options = {"scale": shape.head**-0.5}
    if shape.window:
        options["window"] = shape.window
    caches = w["k_cache"], w["v_cache"]
    if "slots" in given:
        run("cache write", "write_kv_cache", k, v, *caches, given["slots"])
    if "block_table" in given:
        return run("attention", "paged_attention", q, *caches, given["block_table"], given["seq_lens"], **options)
    if "context" in given:
        k, v = (run("cache read", "index_select", cache.flatten(0, 1), given["context"]) for cache in caches)
    totals = given["cu_seqlens_q"], given["cu_seqlens_k"]
    return run("attention", "varlen_attention", q, k, v, *totals, causal=True, **options)


def forward(perform: Perform, shape: Shape, world: int, held: Weights, step: str, given: Weights) -> Any:
    """One step's logits; on several ranks, each rank's share of the vocabulary after the other's."""

    def at(layer: int | None, name: str, op: str, *args: Any, **kwargs: Any) -> Any:
        return perform(Place(step, layer, name, op), *args, **kwargs)

    def project_back(run: Perform, name: str, t: Tensor, weight: Tensor, residual: Tensor) -> Any:
        t = run(name, "linear", t, weight)
        if world > 1:
            t = run(name, "all_reduce", t)
        return run(f"residual after {name}", "add", residual, t)

    qkv = shape.share(world).qkv
    x = at(None, "embedding", "index_select", held["embedding"], given["tokens"])
    for layer in range(shape.layers):
        run, prefix = partial(at, layer), f"{layer}."
        w = {name.removeprefix(prefix): t for name, t in held.items() if name.startswith(prefix)}
        t = run("input_norm", "rms_norm", x, w["input_norm"], eps=shape.eps)
        t = run("qkv_proj", "linear", t, w["qkv_proj"])
        if shape.qkv_bias:
            t = run("qkv_bias", "add", t, w["qkv_bias"])
        # Copies, since an adapter may decline strided views; each area tests those by itself.
        q, k, v = (part.contiguous().view(len(t), -1, shape.head) for part in t.split(qkv, -1))
        if shape.qk_norm:
            q = run("q_norm", "rms_norm", q, w["q_norm"], eps=shape.eps)
            k = run("k_norm", "rms_norm", k, w["k_norm"], eps=shape.eps)
        rope = given["positions"], held["cos"], held["sin"]
        # Unnamed, so that they are freed straight after their use, and a kernel that reads freed memory shows.
        t = attend(run, shape, w, given, run("rope of q", "rope", q, *rope), run("rope of k", "rope", k, *rope), v)
        x = project_back(run, "o_proj", t.flatten(1), w["o_proj"], x)
        t = run("post_attention_norm", "rms_norm", x, w["post_attention_norm"], eps=shape.eps)
        t = run("activation", "swiglu", run("gate_up_proj", "linear", t, w["gate_up_proj"]))
        x = project_back(run, "down_proj", t, w["down_proj"], x)
    t = at(None, "final_norm", "rms_norm", x, held["final_norm"], eps=shape.eps)
    logits = at(None, "lm_head", "linear", t, held["lm_head"])
    return at(None, "lm_head", "all_gather", logits) if world > 1 else logits


def dummy_load(backend: Watched, wanted: dict[str, Parameter], dtype: torch.dtype, seed: int, rank: int) -> Weights:
    """A weight that is not split gets the same seed in every rank."""
    loaded = {}
    for number, (name, p) in enumerate(wanted.items()):
        generator = backend.generator()
        generator.manual_seed(seed + number + (0 if p.axis is None else rank * len(wanted)))
        loaded[name] = backend.to_device(poison(p.shape, dtype))
        backend.uniform_(loaded[name], p.middle - p.reach, p.middle + p.reach, generator=generator)
    return loaded


def upload(backend: Watched, tensors: Weights) -> Weights:
    return {name: backend.to_device(t) for name, t in tensors.items()}


def download(backend: Watched, tensors: Weights) -> Weights:
    return {name: fetch(backend, t) for name, t in tensors.items()}


class Served(NamedTuple):
    logits: list[Tensor]  #: By step.
    results: list[Tensor]  #: Of each op in turn; for a cache write, both caches.
    overwritten: Place | None  #: The first op whose result changed after it had been read.


def serve(backend: Watched, weights: Weights, job: Job, world: int, mode: Mode) -> Served:
    """`stepwise` waits for each op and reads its result. `queued` runs as an engine does, and reads only the logits.

    `kept` waits for nothing either, but holds on to each result and reads them all at the end.
    """
    kernels = backend if mode == "stepwise" else backend.raw
    held = weights | upload(backend, job.state(world))
    steps = [(step.name, upload(backend, step.inputs)) for step in job.steps]
    results: list[Tensor] = []
    watched: list[tuple[Place, Tensor, Tensor]] = []

    def perform(place: Place, *args: Any, **kwargs: Any) -> Any:
        if place.op == "all_reduce" and mode != "queued":
            args = (args[0].clone(),)  # It works in place, on the result of the op before.
        try:
            out = (GLUE.get(place.op) or getattr(kernels, place.op))(*args, **kwargs)
        except Exception as error:
            error.args = (f"{error}\n(in {place})",)
            raise
        if mode == "queued":
            return out
        result = torch.stack(args[2:4]) if place.op == "write_kv_cache" else out
        if mode == "stepwise":
            results.append(fetch(backend, result))
            watched.append((place, result, results[-1]))
        else:
            results.append(result)
        return out

    logits = [forward(perform, job.shape, world, held, name, given) for name, given in steps]
    changed = (place for place, result, read in watched if not same_bits(fetch(backend, result), read))
    if mode == "kept":
        results = [fetch(backend, t) for t in results]
    return Served([fetch(backend, t) for t in logits], results, next(changed, None))
