"""In a device process: loading a decoder, and serving a job with it in each mode."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from conformance.device import modes
from conformance.device.placing import fetch
from conformance.device.watched import Watched
from conformance.models.decoder.forward import Layer, Place, Stream, after_mixing, before_mixing, forward, whole_layer
from conformance.models.decoder.glue import GLUE
from conformance.models.decoder.inputs import Job, Shape, Weights
from conformance.models.decoder.mixers import Mixer, Perform, is_decode
from conformance.models.decoder.weights import Parameter
from conformance.oracle.tensors import poison, same_bits

#: Takes a step's name and inputs, and gives its logits.
StepRunner = Callable[[str, Weights], Any]
Pace = Literal["stepwise", "queued", "kept"]
#: What one op gave: its results, and then what it wrote in place.
Results = tuple[Tensor, ...]
#: The arguments of these ops end in their pool of states, the slots, the totals and `has_state`.
RECURRENT = "causal_conv", "delta_rule", "ssm_scan"
#: The pool's place among those arguments.
STATES = -4


def compiled_layer(backend: Watched) -> Layer:
    """A decode step is compiled whole. As in an engine, a prefill's mixing stays between two compiled pieces."""

    def run_plainly(name: str, op: str, *args: Any, **kwargs: Any) -> Any:
        return (GLUE.get(op) or getattr(kernels, op))(*args, **kwargs)

    kernels = backend.raw
    pieces = whole_layer, before_mixing, after_mixing
    whole, before, after = (modes.compiled(backend, partial(piece, run_plainly)) for piece in pieces)

    def layer(run: Perform, mixer: Mixer, shape: Shape, world: int, w: Weights, given: Weights, stream: Stream) -> Any:
        if is_decode(given):
            return whole(mixer, shape, world, w, given, stream)
        if shape.is_hybrid and "slots" not in given:
            # With two kinds of layer, a second size of prefill would pass torch's limit of eight graphs.
            return whole_layer(run, mixer, shape, world, w, given, stream)
        mixed = mixer.mix(run, shape, w, given, *before(mixer, shape, w, given, stream))
        return after(shape, world, w, stream[0], mixed)

    return layer


def replaying(backend: Watched, run_step: StepRunner, like: Weights) -> StepRunner:
    """Decode steps from one graph, which is captured on a batch of padding as an engine's is."""
    static = {name: torch.zeros_like(t) for name, t in like.items()}
    static["slots"] -= 1
    static["seq_lens"] += 1
    has_states = "state_slots" in like
    if has_states:
        static["state_slots"] -= 1
        static["ends"].copy_(like["ends"])
    whole_step = partial(run_step, "the captured decode step", static)

    @cache
    def graph() -> modes.Step:
        backend.raw.statically(whole_step)()
        return modes.captured(backend, whole_step)

    # With states, the capture waits for the first decode step: only then does it show if padding touches one.
    if not has_states:
        graph()

    def step(name: str, given: Weights) -> Any:
        if not is_decode(given):
            return run_step(name, given)
        replay = graph()
        for key, t in given.items():
            static[key].copy_(t)
        return replay()

    return step


def dummy_load(backend: Watched, wanted: dict[str, Parameter], dtype: torch.dtype, seed: int, rank: int) -> Weights:
    """A weight that is not split gets the same seed in every rank."""
    loaded = {}
    for number, (name, parameter) in enumerate(wanted.items()):
        generator = backend.generator()
        of_rank = 0 if parameter.axis is None else rank * len(wanted)
        generator.manual_seed(seed + number + of_rank)
        loaded[name] = backend.to_device(poison(parameter.shape, dtype))
        backend.uniform_(loaded[name], *parameter.limits, generator=generator)
    return loaded


def upload(backend: Watched, tensors: Weights) -> Weights:
    return {name: backend.to_device(t) for name, t in tensors.items()}


def download(backend: Watched, tensors: Weights) -> Weights:
    return {name: fetch(backend, t) for name, t in tensors.items()}


def results_of(op: str, args: tuple[Tensor, ...], out: Any) -> Results:
    """Pools are copied, since later steps write to them."""
    if op == "write_kv_cache":
        _, _, k_cache, v_cache, _ = args
        return (torch.stack([k_cache, v_cache]),)
    if op in RECURRENT:
        return out, args[STATES].clone()
    return tuple(out) if isinstance(out, tuple | list) else (out,)


class Served(NamedTuple):
    logits: list[Tensor]  #: By step.
    results: list[Results]  #: Of each op in turn.
    overwritten: Place | None  #: The first op whose result changed after it had been read.


def serve(backend: Watched, weights: Weights, job: Job, world: int, pace: Pace) -> Served:
    """`stepwise` waits for each op and reads its result. `kept` waits for nothing, and reads each result at the end.

    `queued` runs as an engine does, in the backend's mode, and reads only the logits.
    """
    kernels = backend if pace == "stepwise" else backend.raw
    held = weights | upload(backend, job.state(world))
    steps = [(step.name, upload(backend, step.inputs)) for step in job.steps]
    results: list[Results] = []
    watched: list[tuple[Place, Tensor, Tensor]] = []

    def perform(place: Place, *args: Any, **kwargs: Any) -> Any:
        if place.op == "all_reduce" and pace != "queued":
            args = (args[0].clone(),)  # It works in place, on the result of the op before.
        try:
            out = (GLUE.get(place.op) or getattr(kernels, place.op))(*args, **kwargs)
        except Exception as error:
            error.args = (f"{error}\n(in {place})",)
            raise
        if pace == "queued":
            return out
        found = results_of(place.op, args, out)
        if pace == "stepwise":
            results.append(tuple(fetch(backend, t) for t in found))
            watched.extend((place, t, read) for t, read in zip(found, results[-1], strict=True))
        else:
            results.append(found)
        return out

    mode = backend.mode if pace == "queued" else "eager"
    layer = compiled_layer(backend) if mode == "compiled" else whole_layer
    run_step: StepRunner = partial(forward, perform, job.shape, world, held, layer=layer)
    if mode == "graph":
        run_step = replaying(backend, run_step, steps[-1][1])
    logits = [run_step(name, given) for name, given in steps]
    changed = (place for place, result, read in watched if not same_bits(fetch(backend, result), read))
    if pace == "kept":
        results = [tuple(fetch(backend, t) for t in found) for found in results]
    return Served([fetch(backend, t) for t in logits], results, next(changed, None))
