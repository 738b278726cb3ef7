import re

import pytest
import torch

from backends.cpu import CpuBackend
from backends.spec import Unsupported
from conformance.faults import remembered, specimens
from conformance.models.decoder import glue, inputs, judge, reference, weights
from conformance.models.decoder.sizes import TOP_K
from conformance.ops.faults_modes import Uncompiled
from conformance.oracle.draw import Draw
from conformance.oracle.grids import BF16, FP16, FP32
from conformance.oracle.rules import Violation
from tests.model import kernels
from tests.model.local import serve

EVERYTHING = {"window": 100, "qk_norm": True, "qkv_bias": True, "rotary": 16}
DEEPSEEK, DELTA, SSM = {"mixer": "latent", "mlp": "experts", "heads": (2, 1)}, {"mixer": "delta"}, {"mixer": "ssm"}


def share_of_limit(observed):
    error, limit = map(float, re.fullmatch(r"within (\S+) of .* explains (\S+)", observed.notes["logits"]).groups())
    return error / limit


@pytest.mark.parametrize(
    ("backend", "dtype", "shape"),
    [(CpuBackend, BF16, EVERYTHING), (CpuBackend, FP16, {}), (CpuBackend, FP32, {}), (kernels.RoundsOnce, BF16, {})],
)
def test_right_kernels_pass(backend, dtype, shape):
    observed = serve(backend, dtype, **shape)
    assert not observed.shortfalls
    assert share_of_limit(observed) < 0.5


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("backend", [kernels.RoundsEverything, kernels.Truncates, kernels.RoundsOtherwiseUnwatched])
def test_coarse_kernels_stay_within_the_logits_limit(backend, seed):
    observed = serve(backend, BF16, seed, **EVERYTHING if seed % 2 else {})
    assert {shortfall.rule for shortfall in observed.shortfalls} <= {"precision.float32"}
    assert share_of_limit(observed) < 1


def test_reduced_precision_names_its_first_op():
    observed = serve(kernels.RoundsEverything, BF16)
    assert "one-shot prefill, layer 0, input_norm (rms_norm)" in str(observed.shortfalls[0])


@pytest.mark.parametrize(
    ("backend", "rule", "where"),
    [
        (kernels.SwappedHalves, "precision.bound", "one-shot prefill, layer 0, activation (swiglu)"),
        (kernels.TopLeftMask, "precision.bound", "prefill chunk 2, layer 0, attention (varlen_attention)"),
        (kernels.First64KeysOnly, "precision.bound", "decode step 1, layer 0, attention (paged_attention)"),
        (kernels.DropsSmallWrites, "cache.write", "decode step 1, layer 0, cache write (write_kv_cache)"),
        (kernels.PositionsFromZero, "precision.bound", "prefill chunk 2, layer 0, rope of q (rope)"),
        (kernels.RemembersWeight, "precision.bound", "one-shot prefill, layer 1, qkv_proj (linear)"),
        (kernels.ReusesOutput, "effects.memory", "one-shot prefill, layer 0, activation (swiglu)"),
        (kernels.WrongForm, "form.result", "decode step 1, layer 0, attention (paged_attention)"),
        (kernels.ReadsTooEarly, "precision.bound", "no wait between ops, first divergence in decode step 1, layer 0"),
        (kernels.UsesFreedMemory, "model.logits", "the logits leave the reference in one-shot prefill"),
        (kernels.ConstantWeights, "weights.dummy", "draws"),
        (kernels.SamplesAnything, "random.zero-class", "outside the top 8"),
    ],
)
def test_a_fault_is_caught_and_placed(backend, rule, where):
    with pytest.raises(Violation, match=re.escape(where)) as caught:
        serve(backend, BF16, intermediate=192, vocabulary=64, hidden=96)
    assert caught.value.rule == rule


@pytest.mark.parametrize("backend", [kernels.SwappedHalves, kernels.TopLeftMask, kernels.First64KeysOnly])
def test_the_logits_alone_show_a_fault(backend, monkeypatch):
    monkeypatch.setattr(judge, "check_ops", lambda *_: None)
    assert [shortfall.rule for shortfall in serve(backend, BF16).shortfalls] == ["model.drift"]


def test_a_lookup_that_changes_its_rows_is_caught(monkeypatch):
    monkeypatch.setitem(glue.GLUE, "index_select", lambda t, index: t.index_select(0, index) * 1.01)
    with pytest.raises(Violation, match="embedding") as caught:
        serve(CpuBackend, BF16)
    assert caught.value.rule == "model.lookup"


def test_ways_that_are_each_near_the_reference_must_also_agree(monkeypatch):
    gathered, reference = judge.gathered, judge.logits_and_limit
    shifts = iter([0.0, torch.tensor([0.8, -0.8])[:, None, None]])
    monkeypatch.setattr(judge, "logits_and_limit", lambda *args: (reference(*args)[0], 1.0))
    monkeypatch.setattr(judge, "gathered", lambda *args: gathered(*args) + next(shifts))
    with pytest.raises(Violation) as caught:
        serve(CpuBackend, BF16)
    assert caught.value.rule == "model.agreement"


@pytest.mark.parametrize(("shape", "mode"), [(DEEPSEEK, "graph"), (DELTA, "compiled"), (SSM, "graph")])
def test_right_layers_pass_in_a_mode(shape, mode):
    observed = serve(Uncompiled, BF16, mode=mode, **shape)
    assert not observed.shortfalls
    assert share_of_limit(observed) < 0.5


@pytest.mark.parametrize(
    ("name", "shape", "where"),
    [
        ("delta_rule__state_stored_only_at_a_wait", DELTA, "layer 0, recurrence (delta_rule): in states"),
        ("causal_conv__prefill_starts_afresh", SSM, "prefill chunk 2, layer 0, convolution (causal_conv)"),
        ("ssm_scan__capture_takes_slot_0_as_scratch", SSM, "leave the reference in decode step 1"),
        ("latent_attention__cache_copied_at_capture", DEEPSEEK, "leave the reference in decode step 1"),
        ("compile__fused_router_counts_within_the_group", DEEPSEEK, "leave the reference in one-shot prefill"),
    ],
)
def test_a_fault_of_a_layer_is_caught_and_placed(name, shape, where):
    specimen = specimens()[name]
    with pytest.raises(Violation, match=re.escape(where)):
        serve(specimen.backend(), BF16, mode=specimen.mode, **shape)
    remembered.clear()


@pytest.mark.parametrize(
    ("backend", "where"),
    [
        (kernels.LosesAnExpert, "layer 0, routed experts (experts)"),
        (kernels.IgnoresScoring, "layer 0, routing (route)"),
    ],
)
def test_the_bounds_of_an_expert_layer_hide_no_fault(backend, where):
    with pytest.raises(Violation, match=re.escape(where)):
        serve(backend, BF16, **DEEPSEEK)


def test_a_declined_op_declines_the_decoder():
    with pytest.raises(Unsupported, match="ssm_scan"):
        serve(kernels.LacksScan, BF16, **SSM)


def test_a_router_is_far_from_a_tie(monkeypatch):
    draw, seen = Draw(0, "router"), []
    shape = inputs.Shape(BF16, layers=4, hidden=128, mlp="experts")
    wanted = weights.parameters(shape, 1).items()
    loaded = {name: draw.uniform(parameter.shape, BF16, *parameter.limits) for name, parameter in wanted}
    route = reference.route
    monkeypatch.setattr(reference, "route", lambda logits, **options: seen.append(logits) or route(logits, **options))
    reference.logits(shape, weights.with_routers(draw, shape, loaded), [torch.arange(64)], draw)
    logits = torch.cat(seen)
    assert ((logits > 0).sum(1) == TOP_K).all()
    assert logits.abs().min() > 0.25


def test_a_broken_all_reduce_is_placed(cli):
    broken = "tests.model.kernels:ReducesNothingLarge"
    done = cli.run("--case", "model/tensor_parallel/*", "--backend", broken, "--", "-n0")
    (parallel,) = done.cases
    assert (done.status, done.run.answers) == (1, [])
    assert (parallel.status, parallel.rule) == ("failed", "collectives.sum")
    assert "decode step 1, layer 0, o_proj (all_reduce) on rank 0" in parallel.message


def test_tensor_parallel_on_two_cards(cli):
    done = cli.run("--case", "model/tensor_parallel/*", "--backend", "sim", "--", "-n0", CONFORMANCE_SIM="cards=2")
    assert [(case.device, case.status) for case in done.cases] == [("0", "passed"), ("1", "passed")]
