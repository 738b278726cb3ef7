"""The unmodified npu adapter, on the real torch-npu wheel and pretend devices.

The wheel runs on generated CANN libraries, with limits from CANN's and ATB's validation code, and CPU arithmetic. Calls
pass through its own argument checks, allocator, generators and task queue. Its graph replays only the recorded kernels,
and in a capture a read on the host raises. The wheel's own `npugraph_ex` traces the decoder whole.

The tests also show that the suites reject an inverted mask, top-left causal alignment and swapped arguments.
With a 910ProB and the kernel package of an A2, the wheel's own `aclnnSwiGlu` launch fails late with `EZ1001`, and the
suite names the cause.

It needs gcc, `nm` and x86-64 Linux.
"""

import pytest

from tests.standins.npu import cann

pytestmark = pytest.mark.heavy("standins")
FIELD_CASES = [
    "acquire/preflight",
    "swiglu/values/dtype=float*,tokens=83,width=13",
    "norm/range/dtype=float16,width=128",
]


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    return cann.build_libraries(tmp_path_factory.mktemp("cann"))


@pytest.fixture
def run(cli, tmp_path, libraries):
    """`conformance run` on a pretend host, which the remaining keywords describe."""

    def run(*words, backend="npu", cases=(), visible=None, **host):
        variables = cann.install(tmp_path / "host", libraries, **host)
        variables |= {"ASCEND_RT_VISIBLE_DEVICES": visible} if visible else {}
        done = cli.run("--backend", backend, *words, *(f"--case={case}" for case in cases), **variables)
        print(done.stdout, done.stderr)
        assert {case.simulated for case in done.cases} == {True}
        return done

    return run


@pytest.mark.parametrize(
    ("host", "forbid_fallback"),
    [
        ({}, "1"),
        ({"toolkit": "8.3.RC1"}, "1"),
        ({"toolkit": "8.2.RC1"}, "0"),
        ({"soc": "Ascend310P3"}, "1"),
    ],
    ids=["a2", "a2-cann-8.3", "a2-older-stack", "310p"],
)
def test_every_route_of_the_adapter(tmp_path, libraries, host, forbid_fallback):
    variables = cann.install(tmp_path, libraries, devices=4, **host)
    variables |= {"ASCEND_RT_VISIBLE_DEVICES": "1,3", "TORCH_NPU_FALLBACK_CPU_DISABLE": forbid_fallback}
    assert cann.run_inside(variables, *(cann.HERE / name for name in ("routes.py", "cases.py", "modes.py"))) == 0


def test_the_adapter_conforms(run):
    # Not collectives: HCCL has no stand-in.
    areas = {"generator", "swiglu", "attention", "weights", "norm", "rope", "matmul", "model", "acquire", "sharing"}
    areas |= {"moe", "latent", "recurrent", "sampling"}
    done = run("--depth=smoke", "--devices=1", *(f"--area={area}" for area in areas))
    assert (done.status, {case.status for case in done.cases}) == (0, {"passed", "unsupported", "degraded"})
    # The router's weights are rounded to the logits' dtype.
    assert all("npu_moe_gating_top_k" in case.kernels for case in done.cases if case.status == "degraded")
    assert {case.area for case in done.cases if case.status == "passed"} == areas
    fused = {"npu_swiglu", "npu_rms_norm", "npu_mrope", "npu_quant_matmul", "npu_fused_infer_attention_score"}
    assert fused <= {kernel for case in done.cases for kernel in case.kernels}


def test_cards_are_told_apart_under_the_users_own_visible_list(run):
    done = run(cases=["acquire/identity/*", "acquire/visible_subset*"], devices=4, visible="1,3")
    assert (done.status, {case.status for case in done.cases}) == (0, {"passed"})
    assert [card.id for card in done.run.stack.backends["npu"].cards] == ["1", "3"]


def test_a_host_with_no_usable_device_gives_the_runtimes_error(run):
    done = run(cases=FIELD_CASES, visible="1,0")
    assert done.status != 0
    assert "107001" in done.run.stack.backends["npu"].reason


def test_mistaken_conventions_are_rejected(run):
    wanted = {
        "attention/dense_mask/dtype=bfloat16,mask=bhqk,causal=false,queries=19,keys=131": "failed",
        "attention/dense/dtype=bfloat16,keys=131,queries=19,causal=true": "failed",
        # The control: on a square, top-left and bottom-right are the same.
        "attention/dense/dtype=bfloat16,keys=131,queries=131,causal=true": "passed",
        "attention/families/dtype=bfloat16,op=paged_attention,head=512,queries=1,recipe=normal": "error",
    }
    done = run(backend="tests.standins.npu.careless:Careless", cases=wanted, devices=1)
    assert (done.status, {case.id: case.status for case in done.cases}) == (1, wanted)
    assert all("head counts do not match" in case.message for case in done.cases if case.status == "error")


def test_kernels_for_another_chip_fail_swiglu_with_one_cause(run):
    done = run(cases=FIELD_CASES, soc="Ascend910ProB", kernels="ascend910b", devices=1)
    broken = [case for case in done.cases if case.status != "passed"]
    assert (done.status, sorted(case.area for case in broken)) == (1, ["acquire", "swiglu", "swiglu"])
    assert {case.diagnosis.id for case in broken} == {"npu-kernels-missing"}
    assert len({case.cause for case in broken}) == 1
    for case in (case for case in broken if case.area == "swiglu"):
        # The launch had returned: the error came out of the wait that followed it.
        assert "in synchronize" in case.stderr
        assert "EZ1001" in case.stderr
        assert case.op == "swiglu"


def test_the_same_chip_passes_with_its_own_kernels(run):
    done = run(cases=FIELD_CASES, soc="Ascend910ProB", devices=1)
    assert (done.status, [case.status for case in done.cases]) == (0, ["passed"] * 4)
