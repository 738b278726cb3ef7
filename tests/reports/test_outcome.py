import pytest

from reports.outcome import Exit, exit_status
from tests.reports.records import DENSE, IDS, change, make_run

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
