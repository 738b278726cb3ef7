"""`sample`, and what `multinomial` shares with it in an engine: a real vocabulary and padded batches."""

from typing import Any

import torch

from conformance.device.placing import UNALIGNED
from conformance.harness.catalogue import cases, rule
from conformance.harness.device import Device
from conformance.ops.declaration import Call
from conformance.ops.generator.checks import check_each_other, check_own_past
from conformance.ops.judge import REPEATS, layout_rule
from conformance.ops.sampling import inputs, programs
from conformance.ops.sampling.checks import Tokens, check_picks
from conformance.oracle.draw import Draw
from conformance.oracle.grids import grid
from conformance.oracle.sizes import VOCABULARY
from reports.record import MODES

QWEN, HUGE_K = 151936, 2**31 - 1
#: The settings that the rows of a batch have in turn.
FILTERS: dict[str, dict[str, Any]] = {
    "none": {},
    "top-k": {"top_k": (3, 2, 1, 0, 7, 50, HUGE_K)},
    "top-p": {"top_p": (0.3, 0.1, 1e-8, 1.0, 0.5, 0.7, 0.95)},
    "both": {"top_k": (5, 0, 4, 1, 20, 0, 1000), "top_p": (0.5, 0.4, 1.0, 0.9, 0.8, 1.0, 0.6)},
    "usual": {"top_k": (20, 3, 64), "top_p": (0.8, 1.0, 0.95)},
    "two": {"top_k": (20, 4), "top_p": (0.5, 0.9)},
    "around-v": {"top_k": (6, 7, 8)},
    "usual-k": {"top_k": (50, 64, 40)},
    "k-256": {"top_k": (256,)},
    "p-0": {"top_p": (0.0, 0.5, 0.0)},
    "large-k": {"top_k": (4096,)},
    "huge-k": {"top_k": (65536 + 5,)},
    "k-off": {"top_k": (0,), "top_p": (1.0,)},
    "narrow-p": {"top_p": (0.2,)},
    "wide-p": {"top_p": (0.9,)},
}
EACH_FILTER = ["none", "top-k", "top-p", "both"]
SAMPLERS = ["sample", "multinomial"]


def judge_draws(
    device: Device, draw: Draw, kinds: Call, rows: int, calls: int = 1, op: str = "sample", rule: str = ""
) -> None:
    call = inputs.in_rows(inputs.for_method(kinds, op), rows)
    check_picks(device, kinds, Tokens(device, draw.seed()).picks(call, calls), rule)


@rule("random.distribution", "sample")
@cases(grid(filters=["both", "none"], vocabulary=33, rows=4099), smoke=2)
@cases(grid(filters=EACH_FILTER, vocabulary=67, rows=16411))
@cases(grid(filters="around-v", vocabulary=[1, 2, 7], rows=4099))
@cases(grid(filters=["none", "both"], recipe=["ties", "high", "low", "steep"], vocabulary=33, rows=4099))
@cases(grid(filters="usual-k", vocabulary=72, rows=16411))
@cases(grid(filters="k-256", vocabulary=264, rows=4099))
@cases(grid(filters="p-0", vocabulary=33, rows=1025), reach="hardening")
@cases(grid(filters=["none", "k-off"], recipe="rare", vocabulary=13, rows=65536 + 4099))
@cases(grid(filters="none", vocabulary=7, rows=131072 + 5))
@cases(grid(filters=["none", "usual"], vocabulary=[1025, 4099], rows=1025, calls=2))
@cases(grid(filters=["none", "usual"], vocabulary=[50257, VOCABULARY], rows=33, calls=6))
@cases(grid(filters="k-256", vocabulary=65536, rows=1, calls=REPEATS))
@cases(grid(filters="large-k", vocabulary=32000, rows=48))
@cases(grid(filters="wide-p", vocabulary=8200, rows=96))
@cases(grid(filters=["huge-k", "k-off", "wide-p"], recipe="ties", vocabulary=QWEN, rows=8, calls=7))
@cases(grid(filters="narrow-p", vocabulary=VOCABULARY, rows=4))
def test_sample(
    device: Device, draw: Draw, filters: str, vocabulary: int, rows: int, calls: int = 1, recipe: str = "ladder"
) -> None:
    judge_draws(device, draw, inputs.sample(draw, vocabulary, recipe, **FILTERS[filters]), rows, calls)


@rule("random.zero-class", "sample")
@cases(grid(filters=EACH_FILTER, vocabulary=129, rows=2051), smoke=1)
@cases(grid(filters="none", vocabulary=4, rows=131072))
@cases(grid(filters="usual", vocabulary=QWEN, rows=33))
@cases(grid(filters="none", vocabulary=VOCABULARY, rows=6, calls=72))
def test_sample_masked(device: Device, draw: Draw, filters: str, vocabulary: int, rows: int, calls: int = 1) -> None:
    """Noise that is 0 once in 2^24 draws picks a token of -inf, so the last case has over 10^8 of those."""
    judge_draws(device, draw, inputs.sample(draw, vocabulary, "masked", **FILTERS[filters]), rows, calls)


@rule("random.distribution")
@cases(grid(op="sample", vocabulary=QWEN, mass=[0.95, 0.5], draws=2048))
@cases(grid(op=SAMPLERS, vocabulary=QWEN, mass=[0.95, 0.5], draws=4096), depth="full")
def test_flat_tail(device: Device, draw: Draw, op: str, vocabulary: int, mass: float, draws: int) -> None:
    judge_draws(device, draw, inputs.heavy_token(vocabulary, mass), 8, draws // 8, op)


@rule("random.distribution")
@cases(grid(op=SAMPLERS, distance=1 << 20), reach="hardening")
@cases(grid(op="sample", distance=1 << 17))
def test_far_pair(device: Device, draw: Draw, op: str, distance: int) -> None:
    """Noise that repeats along a row at any power of two up to this distance."""
    judge_draws(device, draw, inputs.far_pair(distance), 2, 19, op)


@rule("edges.nan-row")
@cases(grid(op="sample", filters=EACH_FILTER, vocabulary=129, rows=1025))
@cases(grid(op="multinomial", vocabulary=129, rows=1025))
@cases(grid(op=SAMPLERS, vocabulary=QWEN, rows=5))
@cases(grid(op="sample", filters="both", vocabulary=50257, rows=7))
def test_padded(device: Device, draw: Draw, op: str, vocabulary: int, rows: int, filters: str = "none") -> None:
    kinds = inputs.with_nan_rows(inputs.sample(draw, vocabulary, "masked", kinds=5, **FILTERS[filters]))
    judge_draws(device, draw, kinds, rows, op=op, rule="edges.nan-row")


@rule("edges.empty", "sample")
@cases(grid(filters=EACH_FILTER))
def test_sample_empty(device: Device, draw: Draw, filters: str) -> None:
    judge_draws(device, draw, inputs.sample(draw, 1000, **FILTERS[filters]), 0)


@rule("layout.aligned", "sample")
@cases(grid(filters=["none", "both"], argument="logits", layout=["offset", "rows", "steps"]))
@cases(grid(filters="both", argument=["top_k", "top_p"], layout="offset"))
@cases(grid(filters="wide-p", argument="all", layout="expanded"), reach="hardening")
@cases(grid(filters=["none", "both"], argument="logits", layout=["columns", "transposed"]), reach="hardening")
@cases(grid(filters="both", argument=["top_k", "top_p"], layout="steps"), reach="hardening")
def test_sample_view(device: Device, draw: Draw, filters: str, argument: str, layout: str) -> None:
    kinds = inputs.sample(draw, 40, **FILTERS[filters])
    call = inputs.in_rows(kinds, 1025).viewing(argument, layout)
    check_picks(device, kinds, Tokens(device, draw.seed()).picks(call), layout_rule(layout))


@rule("layout.any", "sample")
@cases(grid(filters=["none", "both"], layout=UNALIGNED), reach="hardening")
def test_sample_unaligned(device: Device, draw: Draw, filters: str, layout: str) -> None:
    test_sample_view(device, draw, filters, "all", layout)


@rule("effects.history", "sample")
@cases([{"filters": "none", "recipe": "masked"}, {"filters": "two", "recipe": "ladder"}])
def test_sample_history(device: Device, draw: Draw, filters: str, recipe: str) -> None:
    """A call, and others of its shape that differ from it in one argument."""
    first = inputs.sample(draw, 72, recipe, **FILTERS[filters])
    kinds = [first, *(first.given(**{name: first[name].roll(1, 0)}) for name in first.tensors)]
    calls = [inputs.in_rows(call, 8) for call in kinds]
    found = device.run(programs.alternate, Tokens(device, draw.seed()).generator, calls, REPEATS)
    for call, picks in zip(kinds, found, strict=True):
        check_picks(device, call, picks, "effects.history")


@rule("effects.history", "sample")
@cases(grid(filters=["two", "none"]), smoke=1, modes=MODES)
def test_sample_steps(device: Device, draw: Draw, filters: str) -> None:
    """A step with other logits and settings, and then the first again, which has to draw afresh."""
    Tokens(device, draw.seed(), default=True)  # Seeds the default stream.
    first = inputs.sample(draw, 72, "ladder", **FILTERS[filters])
    kinds = [first, first.given(**{name: first[name].roll(1, 0) for name in first.tensors}), first]
    found = device.run(programs.in_steps, [inputs.in_rows(call, 1024) for call in kinds])
    for call, picks in zip(kinds, found, strict=True):
        check_picks(device, call, picks[None], "effects.history")
    device.check("random.independent", not torch.equal(found[0], found[-1]), "two steps drew the same 1,024 tokens")


@rule("random.replay", "sample")
@cases(grid(filters=[False, True], stream=["own", "default"]), smoke=1)
def test_sample_replay(device: Device, draw: Draw, filters: bool, stream: str) -> None:
    seed = draw.seed()
    tokens = Tokens(device, seed, stream == "default", filters)
    first = tokens.draw(67, calls=3)
    device.check("random.replay", torch.equal(tokens.seed(seed).draw(67, calls=3), first), "a seed did not replay")
    if stream == "own":
        state, second = tokens.state(), tokens.draw(67, calls=3)
        other = Tokens(device, seed + 1, filters=filters)
        other.restore(state)
        device.check("random.replay", torch.equal(other.draw(67, calls=3), second), "a restored state did not replay")


@rule("random.independent", "sample")
@cases(grid(filters=[False, True], rows=8192, calls=4))
@cases(grid(filters=False, rows=[1, 3], calls=512))
def test_sample_independent(device: Device, draw: Draw, filters: bool, rows: int, calls: int) -> None:
    seed, default_seed = draw.seed(), draw.seed()
    default = Tokens(device, default_seed, default=True)
    undisturbed = default.draw(64)
    default.seed(default_seed)
    a, b = (Tokens(device, seed + n, filters=filters).draw(rows, calls=calls) for n in range(2))
    device.check("random.independent", torch.equal(default.draw(64), undisturbed), "the default stream moved")
    check_own_past(device, default.sampler, a, calls)
    check_each_other(device, default.sampler, a, b, "neighbouring seeds")
