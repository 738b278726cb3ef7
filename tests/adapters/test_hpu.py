"""What needs no bridge: the choice of cards, limits, and paged attention, which is made of plain torch ops."""

from types import SimpleNamespace

import pytest
import torch

from backends import Card, Unsupported
from backends.hpu import HpuBackend, adapter, host
from backends.hpu.kernels import paged
from backends.machine import LOOPBACK
from tests.adapters import expected


@pytest.fixture
def backend(monkeypatch):
    monkeypatch.setattr(host, "cards", lambda: [Card(index, module, "GAUDI2") for index, module in enumerate("562")])
    for name in (adapter.MODULES, adapter.MODULE):
        monkeypatch.delenv(name, raising=False)
    return HpuBackend()


@pytest.mark.parametrize(
    ("variables", "modules"),
    [
        ({}, "562"),
        ({"HABANA_VISIBLE_MODULES": "2, 5"}, "25"),
        ({"HLS_MODULE_ID": "6"}, "6"),
        ({"HLS_MODULE_ID": ""}, "562"),
        ({"HABANA_VISIBLE_MODULES": "5,6", "HLS_MODULE_ID": "5"}, "56"),
    ],
)
def test_cards_honour_the_users_choice(backend, monkeypatch, variables, modules):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert [(card.index, card.id) for card in backend.cards()] == list(enumerate(modules))


@pytest.mark.parametrize("value", ["", "0,1", "all"])
def test_a_list_that_is_not_of_mounted_modules_is_explained(backend, monkeypatch, value):
    monkeypatch.setenv("HABANA_VISIBLE_MODULES", value)
    with pytest.raises(RuntimeError, match="those mounted are 5, 6, 2"):
        backend.cards()


def test_a_card_is_pinned_by_both_variables(backend):
    cards = backend.cards()
    assert backend.pin(cards[1:2]) == {"HABANA_VISIBLE_MODULES": "6", "HLS_MODULE_ID": "6"}
    assert backend.rank_environment(cards[1:], 1)["HLS_MODULE_ID"] == "2"


@pytest.mark.parametrize(
    ("version", "installed", "modes"),
    [
        ("2.5.1a0+git6fc067b", True, ["hpu-lazy", "hpu-eager"]),
        ("2.7.1+cpu", True, ["hpu-eager"]),
        ("2.7.1", True, ["hpu-eager"]),
        ("2.5.1a0+git6fc067b", False, []),
    ],
)
def test_lazy_mode_needs_the_fork(monkeypatch, version, installed, modes):
    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.setattr(adapter, "find_spec", lambda name: installed or None)
    assert HpuBackend.modes() == modes


@pytest.mark.parametrize(
    ("release", "chosen", "is_lazy"), [("1.20.1", None, True), ("1.21.0", None, False), ("1.24.0", "1", True)]
)
def test_the_environment_is_the_engines_for_the_mode(monkeypatch, release, chosen, is_lazy):
    monkeypatch.setattr(adapter.machine, "package_version", lambda name: release)
    monkeypatch.setattr(adapter.os, "environ", {"PT_HPU_LAZY_MODE": chosen} if chosen else {})
    wanted = {"PT_HPU_PLACE_ON_CPU": "none", "HCCL_SOCKET_IFNAME": LOOPBACK, "PT_HPU_WEIGHT_SHARING": "0"}
    if is_lazy:
        wanted |= {"PT_HPU_ENABLE_LAZY_COLLECTIVES": "true"}
    else:
        wanted |= {"RUNTIME_SCALE_PATCHING": "1", "FUSER_ENABLE_MULTI_THREADED_INVOCATIONS": "1"}
    assert HpuBackend.environment() == wanted


def test_the_users_settings_stay_but_a_fallback_is_never_allowed(monkeypatch):
    monkeypatch.setenv("PT_HPU_ENABLE_LAZY_COLLECTIVES", "false")
    monkeypatch.setenv("PT_HPU_PLACE_ON_CPU", "")
    found = adapter.HpuLazyBackend.environment()
    assert (found["PT_HPU_ENABLE_LAZY_COLLECTIVES"], found["PT_HPU_PLACE_ON_CPU"]) == ("false", "none")


@pytest.mark.parametrize(
    ("name", "kind", "family"), [("GAUDI2B", 4, "GAUDI2"), ("X", 5, "GAUDI3"), ("GAUDI", 2, "GAUDI")]
)
def test_the_device_type_decides_the_chip(monkeypatch, name, kind, family):
    kinds = SimpleNamespace(synDeviceGaudi2=4, synDeviceGaudi3=5)
    utilities = SimpleNamespace(synDeviceType=kinds, _get_device_type=lambda: kind)
    monkeypatch.setattr(adapter, "bridge", lambda module: utilities)
    assert adapter.chip_family(name) == family


@pytest.mark.parametrize(("chip", "static"), [("GAUDI", False), ("GAUDI2", False), ("GAUDI2", True)])
@pytest.mark.parametrize("window", [None, 1, 16, 21])
@pytest.mark.parametrize("lengths", [[48, 0, 17, 1], [0, 0, 0, 0]])
def test_paged_attention_merges_blocks_by_sequence(backend, monkeypatch, lengths, window, chip, static):
    backend.chip, backend.static = chip, static
    monkeypatch.setattr(paged, "BATCH", 3)
    q, caches = 3 * torch.randn(4, 6, 8), torch.randn(2, 12, 16, 2, 8)
    table, lengths = torch.randperm(12).int().view(4, 3), torch.tensor(lengths, dtype=torch.int32)
    got = backend.paged_attention(q, *caches, table, lengths, scale=0.5, window=window)
    torch.testing.assert_close(got, expected.paged(q, *caches, table, lengths, 0.5, window).float())


@pytest.mark.parametrize("static", [False, True])
def test_a_sink_counts_once_and_nan_stays_in_its_row(backend, static):
    backend.static = static
    q, caches = torch.tensor([0.0, torch.nan]).view(2, 1, 1), torch.ones(2, 6, 4, 1, 1)
    table, lengths = torch.arange(6).view(2, 3), torch.tensor([9, 5])
    got = backend.paged_attention(q, *caches, table, lengths, scale=1.0, sinks=torch.zeros(1))
    torch.testing.assert_close(got.flatten(), torch.tensor([9 / 10, torch.nan]), equal_nan=True)


def test_each_draft_sees_the_keys_up_to_its_own(backend):
    q, caches = 3 * torch.randn(5, 6, 8), torch.randn(2, 6, 16, 2, 8)
    table, totals = torch.randperm(6).int().view(3, 2), torch.tensor([0, 3, 3, 5])
    got = backend.paged_attention(q, *caches, table, torch.tensor([18, 9, 2]), scale=0.5, window=4, cu_seqlens_q=totals)
    one_by_one = table[[0, 0, 0, 2, 2]], torch.tensor([16, 17, 18, 1, 2])
    torch.testing.assert_close(got, expected.paged(q, *caches, *one_by_one, 0.5, 4).float())


def test_a_soft_cap_and_an_int8_cache_are_declined(backend):
    q, cache, totals = torch.ones(1, 1, 8), torch.ones(1, 4, 1, 8), torch.tensor([0, 1])
    paging, codes = (totals[None, :1], totals[1:]), cache.to(torch.int8)
    for method, arguments in [
        (backend.attention, [cache] * 3),
        (backend.varlen_attention, [q, q, q, totals, totals]),
        (backend.paged_attention, [q, cache, cache, *paging]),
    ]:
        with pytest.raises(Unsupported, match="no soft cap"):
            method(*arguments, scale=1.0, softcap=50.0)
    with pytest.raises(Unsupported, match="quantized KV cache"):
        backend.paged_attention(q, codes, codes, *paging, scale=1.0, k_scale=1.0, v_scale=1.0)
    with pytest.raises(Unsupported, match="quantized KV cache"):
        backend.write_kv_cache(q, q, codes, codes, totals[:1], k_scale=1.0, v_scale=1.0)


def test_reserved_weights_are_neither_copied_nor_read_whole(backend, monkeypatch):
    backend.release, weights = (1, 24), torch.empty(512, 2048, 2048, dtype=torch.bfloat16, device="meta")
    monkeypatch.setattr(HpuBackend, "lazy", True)
    backend.check_experts(weights, is_repacked=False)
    with pytest.raises(Unsupported, match="repacked"):
        backend.check_experts(weights, is_repacked=True)
    codes = weights.flatten(0, 1)
    with pytest.raises(Unsupported, match="repacked"):
        backend.dequant_linear(codes[:1], codes.to(torch.uint8), codes[:, :16], format="int4")
    monkeypatch.setattr(HpuBackend, "lazy", False)
    with pytest.raises(Unsupported, match="reads every expert"):
        backend.check_experts(weights, is_repacked=False)


@pytest.mark.parametrize("slots", [[5, -1, 0], [5, 3, 0], [-1, -1, -1]])
def test_padding_writes_nothing(backend, slots):
    new, caches, slots = torch.randn(2, 3, 2, 8), torch.randn(2, 2, 4, 2, 8), torch.tensor(slots)
    wanted = caches.flatten(1, 2).clone()
    wanted[:, slots[slots >= 0]] = new[:, slots >= 0]
    backend.write_kv_cache(*new, *caches, slots)
    assert torch.equal(caches.flatten(1, 2), wanted)


def test_only_a_forbidden_fallback_counts_as_a_limit(backend):
    assert "silu" in backend.documented_limit(RuntimeError("aten::silu is not yet supported on HPU."))
    assert backend.documented_limit(RuntimeError("synStatus=26 [Generic failure] Device acquire failed.")) is None
    with pytest.raises(Unsupported, match="int8"):
        backend.scaled_matmul(*[torch.ones(1, 1, dtype=torch.int8)] * 4, out_dtype=torch.bfloat16)


def test_lazy_mode_declines_only_the_int64_values_that_it_would_cut_short(backend, monkeypatch):
    monkeypatch.setattr(HpuBackend, "lazy", True)
    backend.device = torch.device("cpu")
    widest = backend.to_device(torch.tensor([-(2**31), 2**31 - 1]))
    assert backend.random_(widest, 0, 2**31, generator=None).min() >= 0
    with pytest.raises(Unsupported, match="int32"):
        backend.to_device(torch.tensor([2**31]))
    with pytest.raises(Unsupported, match="int32"):
        backend.random_(widest, 0, 2**31 + 1, generator=None)


@pytest.mark.parametrize(("lazy", "switch", "holds"), [(True, "True", True), (False, "0", False), (False, "", True)])
def test_the_bridges_switch_decides_on_int64(backend, monkeypatch, lazy, switch, holds):
    monkeypatch.setattr(HpuBackend, "lazy", lazy)
    monkeypatch.setenv("PT_ENABLE_INT64_SUPPORT", switch)
    assert backend.holds_int64() == holds
