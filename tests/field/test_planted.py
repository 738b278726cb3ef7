"""Each check of the multi-process areas catches its planted fault, and accepts what is only awkward."""

import pytest

EXCHANGE = {
    "DropsTheTail": ("failed", "collectives.sum", "in all_reduce of [6, 1021] bfloat16"),
    "SumsInBfloat16": ("failed", "collectives.sum", "in reduce_scatter of"),
    "GathersBackwards": ("failed", "collectives.copy", "in all_gather of"),
    "BroadcastsFromZero": ("failed", "collectives.copy", "in broadcast from rank 1"),
    "ScattersInPlace": ("failed", "effects.memory", "reduce_scatter of"),
    "OvertakesKernels": ("failed", "collectives.order", "matmuls and all-reduces"),
    "OneRankRaises": ("error", "collectives.sum", "the link is down"),
    "OneRankCrashes": ("crashed", "collectives.sum", "SIGSEGV"),
}
VIEWS = {
    "RefusesViews": ("unsupported", "layout.aligned", "all_reduce refuses the layout"),
    "HasAMemoryErrorOnViews": ("error", "layout.aligned", "507054"),
}
BAD_INDEX = {"DeclinesABadIndex": ("passed", "acquire.bad-index", "")}
SHARING = {
    "BrokenByOutOfMemory and out_of_memory": ("failed", "sharing.out-of-memory", "ran out of memory"),
    "AttachesACopy and shared_tensor": ("failed", "sharing.ipc", "after the sender wrote"),
    "KeepsTheDeadsMemory and memory_returns": ("failed", "sharing.return", "256 MiB were not back"),
    "HasABusyNeighbour and memory_returns": ("passed", "sharing.return", ""),
    "HasABusyNeighbour and grows": ("passed", "sharing.memory", ""),
}
DEAD_RANK = {
    "IgnoresTheDead": ("failed", "collectives.dead-rank", "gave a result"),
    "WaitsForTheDead": ("failed", "collectives.dead-rank", "was still waiting"),
    "WatchdogAborts": ("passed", "collectives.dead-rank", ""),
}
POWER = {
    "WrongUnderLoad": ("failed", "power.results", "rank 0 under 1 card, prefills of 8192 tokens"),
    "BrakesUnderLoad": ("failed", "power.brake", "on card 0 under 1 card, prefills of 8192 tokens"),
    "CorrectsErrorsUnderLoad": ("degraded", "power.corrected", "corrected ECC errors rose"),
    "LosesDataUnderLoad": ("failed", "power.errors", "uncorrected ECC errors rose"),
    "HasNoPowerSensor": ("unsupported", "power.supply", "no power draw"),
}


@pytest.mark.parametrize(
    ("planted", "cards", "words"),
    [
        pytest.param(EXCHANGE, 2, ["--area", "collectives", "--depth", "smoke"], id="exchange"),
        pytest.param(VIEWS, 2, ["--case", "collectives/views"], id="views"),
        pytest.param(BAD_INDEX, 1, ["--case", "acquire/bad_index/index=far"], id="bad-index"),
        pytest.param(DEAD_RANK, 2, ["--case", "collectives/dead_rank", "--timeout", 8], id="dead-rank"),
        pytest.param(SHARING, 1, ["--area", "sharing"], id="sharing"),
        pytest.param(POWER, 1, ["--area", "power", "--power-budget", 1000, "--depth", "smoke"], id="power"),
    ],
)
def test_planted(cli, planted, cards, words):
    backends = [f"--backend=tests.field.planted:{key.split()[0]}" for key in planted]
    chosen = " or ".join(f"({key})" for key in planted)
    done = cli.run(*backends, *words, "--", "-n0", "-k", chosen, CONFORMANCE_SIM=f"cards={cards}")
    for key, (status, rule, text) in planted.items():
        name, _, test = key.partition(" and ")
        (case,) = (c for c in done.cases if c.backend.endswith(f":{name}") and test in c.id and c.device == "0")
        assert (case.status, case.rule) == (status, rule), f"{key}: {case.message}"
        assert text in case.message
