"""The area on vLLM's CPU engine: as it is, and with mistakes planted in it. docs/findings.md reproduces each defect."""

import os
from pathlib import Path

import psutil
import pytest

from reports import store
from reports.record import ENGINE_CASE
from tests.engine import planted
from tests.waiting import is_alive, until

pytestmark = pytest.mark.heavy("vllm")

#: vLLM reads this, and it makes a start three times as fast.
UNCOMPILED = {"TORCH_COMPILE_DISABLE": "1"}
DEFECTS = {
    "engine/config/model_type=gpt_oss,swiglu_limit=3.0": "as if swiglu_limit were 7.0, not 3.0",
    "engine/config/model_type=deepseek_v3,rope_interleave=false": "as if rope_interleave were True, not False",
    "engine/config/model_type=deepseek_v3,rope_scaling=none": "deepseek_v3 is wrong in prefill",  # Only uncompiled.
    "engine/seeded/prompt=chunked": "CPU Generator does not use offset",
}
#: vLLM has a kernel for it only on processors with AMX.
MAY_BE_REFUSED = {"engine/quantized/scheme=fp8-block"}
PLANTED = {
    "mistral": "as if the window were 25, not 24",
    "gemma2": "as if the soft cap on attention scores were ignored",
    "gpt_oss": "as if a sink were counted once per block of 128 keys in decode",
    "qwen3_next": "as if the recurrent state were lost between chunks of 256 tokens",
    "glm4_moe": "as if the groups of experts were ignored",
}


def with_plugin(cli, entry):
    site = planted.install(cli.folder / "site", entry)
    return UNCOMPILED | {"PYTHONPATH": f"{site}{os.pathsep}{cli.env['PYTHONPATH']}"}


def shared_memory():
    return {path for pattern in ("psm_*", "vllm_*") for path in Path("/dev/shm").glob(pattern)}


def test_the_area_finds_the_known_defects_and_no_others(cli):
    shared_before = shared_memory()
    process = cli.start("run", "--backend", "cpu", "--area", "engine", "--out", "run", **UNCOMPILED)
    stdout, _ = process.communicate()  # On a busy machine this outlasts the limit of `cli.run`.
    run = store.load(cli.folder / "run")
    cases = {case.id: case for case in run.cases}
    assert process.returncode == 1, stdout
    assert set(cases) == {name for name in run.catalogue if name.startswith("engine/")}
    refused = {name for name in MAY_BE_REFUSED if "vLLM refuses" in cases[name].message}
    others = {name: case.status for name, case in cases.items() if case.status != "passed" and name not in refused}
    assert others == dict.fromkeys(DEFECTS, "failed")
    assert [name for name, words in DEFECTS.items() if words not in cases[name].message] == []
    assert max(case.ratio or 0 for case in run.cases if case.status == "passed") < 0.75
    assert shared_memory() <= shared_before
    latent = cases["engine/family/model_type=deepseek_v3"].notes
    assert ("chunked prefill" in latent["phases"]) != ("chunked prefill" in latent.get("not tested", ""))


def test_smoke_depth_is_one_family_as_the_engine_compiles_it_and_a_simulated_card_has_no_engine(cli):
    done = cli.run("--backend", "cpu", "--backend", "sim", "--devices", "0", "--area", "engine", "--depth", "smoke")
    real, simulated = sorted(done.cases, key=lambda case: case.backend)
    assert (real.id, real.status) == (ENGINE_CASE, "passed")
    assert "compilation none" not in real.notes["engine"]
    assert "not tested" not in real.notes
    assert (simulated.status, simulated.message) == ("unsupported", "no engine serves a simulated card")


def test_each_planted_mistake_is_named(cli):
    names = {family: f"engine/family/model_type={family}" for family in (*PLANTED, "llama", "qwen3")}
    words = [f"--case={name}" for name in names.values()]
    done = cli.run("--backend", "cpu", *words, **with_plugin(cli, planted.in_the_models))
    rows = {case.id: case for case in done.cases}
    cases = {family: rows[name] for family, name in names.items()}
    for family, as_if in PLANTED.items():
        assert (cases[family].status, cases[family].rule) == ("failed", "engine.logits"), cases[family].message
        assert cases[family].cause == f"{family} is served {as_if}."
    assert cases["gpt_oss"].message.startswith("gpt_oss is wrong in prefix hit, decode, mixed decode, as if")
    assert cases["qwen3_next"].message.startswith("qwen3_next is wrong in chunked prefill, ")
    assert "mixed prefill" in cases["qwen3_next"].message
    # Both are refused in the same words.
    assert (cases["qwen3"].status, cases["llama"].status) == ("unsupported", "error")
    assert "Planted" in cases["qwen3"].message


def test_seeds_that_follow_the_place_in_the_batch_are_caught(cli):
    done = cli.run("--backend", "cpu", "--case", "engine/seeded/prompt=whole", **with_plugin(cli, planted.in_the_seeds))
    assert [(case.status, case.rule) for case in done.cases] == [("failed", "engine.seeded")]
    assert "seed" in done.cases[0].message


def test_a_vllm_that_cannot_be_imported_is_an_error(cli):
    (cli.folder / "site/vllm").mkdir(parents=True)
    (cli.folder / "site/vllm/__init__.py").write_text("raise ImportError('this processor is not supported')")
    path = f"{cli.folder / 'site'}{os.pathsep}{cli.env['PYTHONPATH']}"
    done = cli.run("--backend", "cpu", "--case", "engine/family/model_type=qwen3", "--", "-n0", PYTHONPATH=path)
    assert [case.status for case in done.cases] == ["error"]
    assert "this processor is not supported" in done.cases[0].message


def test_the_engine_s_own_processes_die_with_the_run(cli):
    pids = cli.folder / "pids"
    variables = with_plugin(cli, planted.hang_in_the_worker) | {"PLANTED_PIDS": str(pids)}
    with cli.start("run", "--backend", "cpu", "--case", "engine/dummy", "--", "-n0", **variables) as run:
        try:
            until(lambda: pids.exists() and pids.read_text())
            worker_and_scheduler = [psutil.Process(int(pid)) for pid in pids.read_text().split()]
        finally:
            run.kill()
    until(lambda: not any(map(is_alive, worker_and_scheduler)), seconds=10)
