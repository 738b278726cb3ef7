import pytest

from reports.outcome import CORE_OPS, Exit, exit_status, gaps
from tests.reports.records import DENSE, IDS, as_released, change, core_id, core_run, make_run

OTHER = "attention/other/dtype=bfloat16"


@pytest.mark.parametrize(
    ("passing", "status"),
    [
        ({"rule": "precision.bound"}, Exit.OK),
        ({"rule": "edges.empty"}, Exit.INCOMPLETE),
        ({"op": "write_kv_cache"}, Exit.INCOMPLETE),
    ],
)
def test_a_pass_that_needs_no_kernel_does_not_make_up_for_declined_attention(passing, status):
    run = change(make_run(ids=[*IDS, OTHER]), DENSE, status="unsupported")
    assert exit_status(change(run, OTHER, **passing)) == status


@pytest.mark.parametrize(("area", "op"), CORE_OPS)
def test_a_core_call_must_be_taken_in_some_dtype_on_every_card(area, op):
    run = change(core_run(), core_id(area, op, "float16"), status="unsupported")
    assert exit_status(run) == Exit.OK
    (gap,) = gaps(change(run, core_id(area, op), "1", status="unsupported"))
    assert "cuda:1" in gap
    assert f"{op} (a call of {area})" in gap


def test_one_call_of_an_op_does_not_make_up_for_another():
    run = change(core_run(), core_id("matmul", "linear"), core="linear, 33 tokens", status="unsupported")
    assert "33 tokens" in gaps(run)[0]


@pytest.mark.parametrize(("area", "op"), [("rope", "rope"), ("attention", "paged_attention"), ("weights", "uniform_")])
def test_a_record_without_core_marks_is_judged_by_op(area, op):
    run = as_released(core_run(cards=1))
    for dtype in ("bfloat16", "float16"):
        change(run, core_id(area, op, dtype), status="unsupported")
    assert exit_status(run) == Exit.OK
    (gap,) = gaps(change(run, f"{area}/other/op={op},dtype=bfloat16", rule="edges.empty"))
    assert gap.endswith(CORE_OPS[area, op])
