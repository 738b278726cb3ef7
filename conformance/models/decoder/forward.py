"""A decoder composed of a backend's own ops, as an engine composes them."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from conformance.models.decoder.inputs import Shape, Weights
from conformance.models.decoder.mixers import MIXERS, Mixer, Perform

#: What a layer hands to the next: the residual, and the same normalized. In Llama's, each layer normalizes for itself.
Stream = tuple[Tensor, ...]
Layer = Callable[[Perform, Mixer, Shape, int, Weights, Weights, Stream], Stream]


class Place(NamedTuple):
    step: str
    layer: int | None
    name: str
    op: str

    def __str__(self) -> str:
        layer = "" if self.layer is None else f"layer {self.layer}, "
        return f"{self.step}, {layer}{self.name} ({self.op})"


def before_mixing(run: Perform, mixer: Mixer, shape: Shape, w: Weights, given: Weights, stream: Stream) -> Stream:
    """`shape` is one rank's share, and `w` has the layer's weights and pools, and what all layers share."""
    if shape.is_llama:
        return mixer.before(
            run, shape, w, given, run("input_norm", "rms_norm", *stream, w["input_norm"], eps=shape.eps)
        )
    return mixer.before(run, shape, w, given, stream[1])


def after_mixing(run: Perform, shape: Shape, world: int, w: Weights, x: Tensor, mixed: Tensor) -> Stream:
    def project_back(name: str, t: Tensor) -> Any:
        t = run(name, "linear", t, w[name])
        return run(name, "all_reduce", t) if world > 1 else t

    def dense(t: Tensor) -> Any:
        t = run("activation", "swiglu", run("gate_up_proj", "linear", t, w["gate_up_proj"]))
        return project_back("down_proj", t)

    t = project_back("o_proj", mixed.flatten(1))
    if shape.is_llama:
        x = run("residual after o_proj", "add", x, t)
        t = run("post_attention_norm", "rms_norm", x, w["post_attention_norm"], eps=shape.eps)
        return (run("residual after down_proj", "add", x, dense(t)),)
    t, x = run("post_attention_norm", "add_rms_norm", t, x, w["post_attention_norm"], eps=shape.eps)
    out = dense(t)
    if shape.mlp == "experts":
        choice = run("routing", "route", run("router", "linear", t, w["router"]), **shape.routing(w))
        routed = run("routed experts", "experts", t, w["w_in"], w["w_out"], *choice)
        out = run("sum with the shared expert", "add", routed, out)
    t, x = run("norm after the layer", "add_rms_norm", out, x, w["next_norm"], eps=shape.eps)
    return x, t


def whole_layer(
    run: Perform, mixer: Mixer, shape: Shape, world: int, w: Weights, given: Weights, stream: Stream
) -> Stream:
    # q and k are unnamed, so that they are freed straight after their use, and a kernel that reads freed memory shows.
    mixed = mixer.mix(run, shape, w, given, *before_mixing(run, mixer, shape, w, given, stream))
    return after_mixing(run, shape, world, w, stream[0], mixed)


def of_layer(held: Weights, number: int) -> Weights:
    """Its own under their short names, and whatever belongs to no layer."""
    prefix = f"{number}."
    w = {name.removeprefix(prefix): t for name, t in held.items() if name.startswith(prefix) or "." not in name}
    return w | {"next_norm": held.get(f"{number + 1}.input_norm", held["final_norm"])}


def forward(
    perform: Perform, shape: Shape, world: int, held: Weights, step: str, given: Weights, layer: Layer = whole_layer
) -> Any:
    """One step's logits; on several ranks, each rank's share of the vocabulary after the other's."""

    def at(number: int | None, name: str, op: str, *args: Any, **kwargs: Any) -> Any:
        return perform(Place(step, number, name, op), *args, **kwargs)

    stream: Stream = (at(None, "embedding", "index_select", held["embedding"], given["tokens"]),)
    if not shape.is_llama:
        stream += (at(0, "input_norm", "rms_norm", *stream, held["0.input_norm"], eps=shape.eps),)
    for number, mixer in enumerate(shape.mixers):
        run = partial(at, number)
        stream = layer(run, MIXERS[mixer], shape.share(world), world, of_layer(held, number), given, stream)
    t = stream[-1]
    if shape.is_llama:
        t = at(None, "final_norm", "rms_norm", t, held["final_norm"], eps=shape.eps)
    logits = at(None, "lm_head", "linear", t, held["lm_head"])
    return at(None, "lm_head", "all_gather", logits) if world > 1 else logits
