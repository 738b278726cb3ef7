import copy
import json

import pytest
from msgspec import structs

from conformance.models.answer import TOO_SMALL, add_answers
from conformance.models.config import parse
from conformance.models.plan import OPS, plans
from conformance.models.presets import FP8, PRESETS, W8A8
from reports.outcome import exit_status
from reports.record import BackendInfo, Case, Run, Settings, Stack
from tests.model.configs import GEMMA3, LLAMA, TINY

MODEL = parse("m", LLAMA, 2)


def passing(model=MODEL, devices="0"):
    cases = [
        Case(name, "box", device, "model", "passed", "", op=OPS.get(test, ""), dtype=row.get("dtype", ""))
        for name, (test, row) in plans((model,))[0].items()
        for device in devices
    ]
    cases += [Case(model.probe, "box", "0", "engine", "passed", "")] if model.probe else []
    stack = Stack(backends={"box": BackendInfo("present")})
    return Run(id="", started="", finished="", settings=Settings(), stack=stack, cases=cases)


def passing_all(models):
    run = passing()
    run.cases = list({case.id: case for model in models for case in passing(model).cases}.values())
    return run


def answer(run, model=MODEL):
    run = copy.deepcopy(run)
    add_answers((model,), run, {})
    (text,) = run.answers
    return text.partition(" on box: ")[2]


def last(run, test):
    return [case for case in run.cases if f"rank_{test}/" in case.id][-1]


@pytest.mark.parametrize("preset", ["llama-3.1-8b", "deepseek-v3", "mistral-large-fp8", None])
def test_works_when_every_case_passes(preset):
    model = parse("m", PRESETS[preset] if preset else TINY | {"max_position_embeddings": 16}, 2)
    assert answer(passing(model), model) == "works"


def test_each_model_is_judged_by_its_own_cases():
    models = MODEL, parse("moe", PRESETS["qwen3-30b-a3b"], 2)
    run = passing_all(models)
    last(run, "experts").status = "failed"
    add_answers(models, run, {})
    assert [(each.verdict, each.ops) for each in run.models] == [("works", []), ("blocked", ["experts"])]


def two_dtypes():
    """A run of a bfloat16 model and of the same in float16, whose cases have the ids of the first one's twins."""
    models = MODEL, parse("half", LLAMA | {"torch_dtype": "float16"}, 2)
    return models, passing_all(models)


def test_twins_stand_for_the_cases_of_a_dtype_that_the_card_lacks_whatever_their_message():
    models, run = two_dtypes()
    for case in run.cases:
        if case.dtype == "bfloat16":
            case.status = "unsupported"
    add_answers(models, run, {})
    assert [each.verdict for each in run.models] == ["partly-tested", "works"]
    assert "tested in float16" in run.models[0].reasons[0]


def test_another_models_case_does_not_stand_for_one_that_a_kernel_declined():
    models, run = two_dtypes()
    rope = next(case for case in run.cases if (case.op, case.dtype) == ("rope", "bfloat16"))
    rope.status, rope.message = "unsupported", "the kernel has no bfloat16: serve in another dtype"
    add_answers(models, run, {})
    assert [(each.verdict, each.ops) for each in run.models] == [("blocked", ["rope"]), ("works", [])]


def test_the_probe_counts_only_where_there_is_an_engine():
    run = passing()
    run.cases[-1].status, run.cases[-1].message = "unsupported", "transformers is not installed"
    assert answer(run).startswith("partly tested\n  - engine: unsupported: transformers is not installed")
    run.cases[-1].message = "vLLM refuses it on this platform"
    assert answer(run).startswith("blocked by engine")
    add_answers((MODEL,), run, {"box": "no vLLM"})
    assert (run.models[0].verdict, run.models[0].reasons) == ("works", ["no engine was tried: no vLLM"])
    model = parse("m", PRESETS["phi-4"])
    assert answer(passing(model), model).endswith("the family phi3 has no probe")


@pytest.mark.parametrize(
    ("test", "status", "notes", "verdict"),
    [
        ("decoder", "failed", {}, "blocked"),
        ("decoder", "unsupported", {}, "partly-tested"),
        ("memory", "unsupported", {TOO_SMALL: "the weights take 600 GiB"}, "does-not-fit"),
    ],
)
def test_a_mode_is_judged_by_itself(test, status, notes, verdict):
    run = passing()
    run.stack.backends["box+graph"] = BackendInfo("present")
    run.cases += [structs.replace(last(run, name), backend="box+graph") for name in ("memory", "decoder")]
    last(run, test).status, last(run, test).notes = status, notes
    add_answers((MODEL,), run, {})
    assert [each.verdict for each in run.models] == ["works", verdict]


@pytest.mark.parametrize(
    ("status", "verdict"),
    [
        ("degraded", "works with reduced precision"),
        *((status, "blocked by rope") for status in ("failed", "error", "crashed", "timeout", "unsupported")),
        *((status, "no answer, because some of its cases did not run") for status in ("not-run", "skipped")),
    ],
)
def test_one_case_on_one_card_decides(status, verdict):
    run = passing(devices="01")
    case = last(run, "rope")
    case.status, case.message = status, "the \x1b[2Jreason"
    headline, detail = answer(run).split("\n")
    assert headline == verdict
    assert "rope" in detail
    assert "the reason" in detail


@pytest.mark.parametrize(("status", "code"), [("passed", 0), ("degraded", 0), ("unsupported", 1), ("skipped", 3)])
def test_the_answer_decides_the_exit_status(status, code):
    run = passing()
    last(run, "rope").status = status
    add_answers((MODEL,), run, {})
    assert exit_status(run) == code


def test_no_case_can_be_left_out():
    run = passing()
    cases = run.cases
    for case in cases[::7]:
        run.cases = [other for other in cases if other is not case]
        assert answer(run).startswith("no answer")


def test_absent_hardware():
    run = passing()
    run.stack.backends["box"].state = "absent"
    assert answer(run).startswith("no answer, because the hardware is absent")


def test_reservations():
    run = passing()
    run.stack.backends["box"].simulated, run.problems = True, ["interrupted"]
    few = last(run, "collectives")
    few.status, few.message, few.notes = "unsupported", "needs 2 cards", {TOO_SMALL: "needs 2 cards"}
    run.cases += [
        Case("norm/range", "box", "0", "norm", "failed", "", op="rms_norm", dtype="bfloat16"),
        Case("rope/range", "box", "0", "rope", "failed", "", op="rope", dtype="float16"),
        Case("matmul/bias", "box", "0", "matmul", "degraded", "", "precision.bias", "linear", "bfloat16"),
        Case("matmul/cast", "box", "0", "matmul", "failed", "", op="cast", dtype="bfloat16"),
    ]
    assert answer(run).split("\n  - ") == [
        "partly tested",
        "machine too small: needs 2 cards",
        "other cases of this run fail in what it relies on: rms_norm",
        "other cases of this run find reduced precision in linear",
        "the backend is simulated, so this says nothing of any hardware",
        "the run is incomplete: interrupted",
    ]


def test_untested_needs_are_named():
    model = parse("m", GEMMA3)
    assert answer(passing(model), model).split("\n  - ") == [
        "partly tested",
        "not tested: an image encoder (vision_config)",
    ]


def run_model(cli, config, *words, **env):
    (cli.folder / "config.json").write_text(json.dumps(config))
    return cli.run("--model", ".", "--case", "model/rank_*", *words, "--", "-n0", **env)


def test_faults_at_the_models_own_shapes_block_it(cli):
    backends = [f"--backend=tests.model.kernels:{name}" for name in ("OddWidths", "MissingKernels")]
    config = TINY | {"num_attention_heads": 3, "num_key_value_heads": 1, "intermediate_size": 88}
    done = run_model(cli, config | {"quantization_config": W8A8}, *backends)
    odd, missing = (text.partition("\n")[0].rpartition(": ")[2] for text in done.run.answers)
    assert (done.status, odd, missing) == (
        1,
        "blocked by paged_attention, swiglu",
        "blocked by stock_generator, swiglu",
    )
    stopped = [case for case in done.cases if "decoder" in case.id and case.status == "error"]
    assert ["layer 0, activation (swiglu)" in case.message for case in stopped] == [True]


def test_a_small_simulated_machine(cli):
    config = TINY | {"num_hidden_layers": 8000, "head_dim": 8, "sliding_window": 100, "quantization_config": FP8}
    done = run_model(cli, config, "--backend", "sim", "--tp", 2, CONFORMANCE_SIM="cards=1,memory=256")
    verdict, *lines = done.run.answers[0].split("\n")
    assert (done.status, verdict.rpartition("sim: ")[2]) == (1, "blocked, because its weights do not fit")
    assert all(text in "".join(lines) for text in ("the weights take", "needs 2 cards", "simulated"))
