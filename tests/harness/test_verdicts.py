"""The specification's table of verdicts, and whose kernel a result is of."""

import pytest
import torch

from backends import Unsupported, require
from conformance.device.watched import Watched
from tests.harness import misbehaving

MISBEHAVING = "tests.harness.misbehaving"
HARDENING, SERVING = (f"swiglu/values/dtype=bfloat16,tokens=3,width={width}" for width in (13, 3420))


def run(cli, backends, cases, *words):
    chosen = [f"--backend={MISBEHAVING}:{name}" for name in backends] + [f"--case={case}" for case in cases]
    done = cli.run(*chosen, *words, "--", "-n0")
    return done, {(case.backend.partition(":")[2], case.id): case for case in done.cases}


def test_only_a_clean_refusal_of_what_no_engine_sends_is_excused(cli):
    statuses = {"Refuses": "unsupported", "RefusesEverything": "unsupported", "FaultsInstead": "error"}
    statuses |= dict.fromkeys(["RefusesAfterWriting", "RefusesForGood", "RefusesLate", "FaultsObscurely"], "error")
    statuses |= {"RefusesItsGrid": "unsupported", "ExitsInstead": "error", "GarbageOnce": "error"}
    _, rows = run(cli, statuses, [HARDENING, SERVING])
    assert {name: rows[name, HARDENING].status for name in statuses} == statuses
    assert {rows[name, SERVING].status for name in statuses} == {"error"}
    assert (rows["Refuses", HARDENING].reach, rows["Refuses", SERVING].reach) == ("hardening", "serving")
    assert "multiple of 8" in rows["Refuses", HARDENING].message
    assert "changed its inputs" in rows["RefusesAfterWriting", HARDENING].message
    assert "an ordinary call went wrong too" in rows["RefusesForGood", HARDENING].message


def test_garbage_fails_at_any_layout(cli):
    case = "swiglu/unaligned/dtype=bfloat16,layout=unaligned"
    done, rows = run(cli, ["GarbageWhenUnaligned"], [case])
    assert [(row.status, row.rule, row.reach) for row in rows.values()] == [("failed", "layout.any", "hardening")]
    assert done.status == 1


def test_a_should_excuses_only_what_it_speaks_of(cli):
    nan, padded = "swiglu/nan/dtype=bfloat16", "swiglu/nan_row/dtype=bfloat16,op=swiglu"
    _, rows = run(cli, ["GarbageBesideNan", "RefusesNan", "FaultsOnNan"], [nan, padded])
    assert {key: (row.status, row.rule) for key, row in rows.items()} == {
        ("GarbageBesideNan", nan): ("failed", "precision.bound"),
        ("GarbageBesideNan", padded): ("failed", "edges.nan-row"),
        ("RefusesNan", nan): ("degraded", "range.nan"),
        ("RefusesNan", padded): ("error", "edges.nan-row"),
        ("FaultsOnNan", nan): ("error", "range.nan"),
        ("FaultsOnNan", padded): ("error", "edges.nan-row"),
    }


def test_a_row_has_every_should_that_was_broken(cli):
    _, rows = run(cli, ["CoarseAndUnsteady"], ["swiglu/core_swiglu/dtype=float16,tokens=1"])
    assert [(row.rule, row.also_broken) for row in rows.values()] == [("precision.float32", ["effects.repeat"])]


def test_reach_selects_the_calls_that_engines_make(cli):
    everything, serving = (
        cli.run("--backend", "cpu", "--case", "swiglu/[ev][mi]*", *words, "--", "-n0")
        for words in ([], ["--reach", "serving"])
    )
    reaches = {case.id: case.reach for case in everything.cases}
    assert {case.id for case in serving.cases} == {name for name, reach in reaches.items() if reach == "serving"}
    assert reaches["swiglu/empty/dtype=bfloat16,tokens=0"] == "serving"
    assert reaches["swiglu/view/dtype=bfloat16,layout=rows"] == "serving"
    assert reaches["swiglu/view/dtype=bfloat16,layout=columns"] == "hardening"


@pytest.mark.parametrize(("name", "status"), [("DeclinesDecode", 3), ("DecodesOneWay", 0)])
def test_a_core_call_needs_one_dtype_and_block_size(cli, name, status):
    done, _ = run(cli, [name], ["attention/core_*"])
    assert done.status == status
    assert ("paged_attention (paged decode)" in done.stdout) == bool(status)


def test_an_adapter_of_the_first_release_declines_only_the_options_that_it_lacks(cli):
    name = "WrittenForTheFirstRelease"
    plain, paired = (f"rope/values/dtype=bfloat16,interleaved={word},rotary=none" for word in ("false", "true"))
    cases = {
        plain: ("passed", "own"),
        paired: ("unsupported", "own"),
        "norm/core_norm/dtype=bfloat16,tokens=1": ("error", "own"),
        "attention/dense_window/dtype=bfloat16,window=64,keys=300,queries=37": ("passed", "own"),
        "attention/core_prefill/dtype=bfloat16": ("passed", "composed"),
    }
    _, rows = run(cli, [name], cases, "--overridden")
    assert {case: (rows[name, case].status, rows[name, case].origin) for case in cases} == cases
    assert "`interleaved`" in rows[name, paired].message


def test_an_option_that_the_base_class_hands_to_an_old_attend_is_declined():
    class Grown(misbehaving.WrittenForTheFirstRelease):
        def attend(self, q, k, v, scale, causal, window):
            return q

        def attention(self, q, k, v, *, scale, **options):
            return self.attend(q, k, v, scale, False, None, **options)

    backend, t = Watched(), torch.ones(1, 1, 1, 8)
    backend.watch(Grown())
    assert backend.attention(t, t, t, scale=1.0) is t
    with pytest.raises(Unsupported, match="`mask`"):
        backend.attention(t, t, t, scale=1.0, mask=t.bool())


def test_an_override_that_only_hands_options_on_declines_those_that_its_kernel_lacks():
    def old_kernel(x):
        return x

    class Forwards(misbehaving.CpuBackend):
        def swiglu(self, *args, **kwargs):
            return old_kernel(*args, **kwargs)

    backend = Watched()
    backend.watch(Forwards())
    with pytest.raises(Unsupported, match="`limit`"):
        backend.swiglu(torch.ones(1, 8), limit=7.0)


def test_overridden_runs_a_backends_own_methods_and_each_row_says_whose_kernel_ran(cli):
    done, _ = run(cli, ["OwnPagedAndNorm"], ["*/core_*"], "--overridden")
    assert {(case.core, case.origin) for case in done.cases} == {
        ("paged decode", "own"),
        ("RMSNorm in prefill", "composed"),
        ("RMSNorm in decode", "inherited"),
    }
    assert done.status == 0


def test_a_library_that_lacks_an_option_is_an_error_and_a_loop_over_attend_is_composed(cli):
    paired, decode = (
        "rope/values/dtype=bfloat16,interleaved=true,rotary=none",
        "attention/core_decode/dtype=float16,block=16",
    )
    _, rows = run(cli, ["CallsAnOldLibrary", "GathersOverAttend"], [paired, decode], "--overridden")
    assert [(row.status, row.origin) for row in rows.values()] == [("error", "own"), ("passed", "composed")]


def test_a_secret_that_is_a_word_of_the_suite_changes_no_verdict(cli):
    cli.env |= {"A_PASSWORD": "attention", "B_PASSWORD": "swiglu", "C_PASSWORD": "present", "D_PASSWORD": "violation"}
    decode = "attention/core_decode/dtype=float16,block=16"
    _, rows = run(cli, ["OwnPaged", "Refuses"], [decode, HARDENING], "--overridden")
    assert [(row.status, row.origin) for row in rows.values()] == [("passed", "own"), ("unsupported", "own")]


def test_overridden_without_an_override_is_no_pass(cli):
    done, _ = run(cli, ["SlowToAcquire"], [], "--overridden")
    assert (done.status, done.cases) == (3, [])
    assert "overrides no selected method" in done.stdout


WHOLE = torch.zeros(4, 64, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("condition", "good", "bad", "words"),
    [
        ({"dtypes": [torch.bfloat16]}, WHOLE, WHOLE.float(), "only bfloat16"),
        ({"sizes": [64, 128]}, WHOLE, WHOLE[:, :32], "64, 128"),
        ({"multiple_of": 8}, WHOLE, WHOLE[:, :12], "multiple of 8"),
        ({"unit_stride": True}, WHOLE[::2], WHOLE[:, ::2], "side by side"),
        ({"contiguous": True}, WHOLE[1:], WHOLE[::2], "contiguous"),
        ({"aligned": 16}, WHOLE[:, 8:], WHOLE[:, 1:], "16 bytes"),
        ({"aligned": 16}, torch.zeros(1, 13), torch.zeros(2, 13), "16 bytes"),
        ({"not_empty": True}, WHOLE, WHOLE[:0], "empty"),
    ],
)
def test_a_precondition_names_the_kernel_and_what_it_needs(condition, good, bad, words):
    require("acme", good, good, **condition)
    with pytest.raises(Unsupported, match=f"^acme .*{words}"):
        require("acme", good, bad, **condition)
