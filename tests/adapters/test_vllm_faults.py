"""No GPU and no vLLM: the calls on which its CUDA kernels would fault never reach them."""

import sys
from unittest.mock import MagicMock

import pytest
import torch

from backends import Unsupported
from backends.vllm.kernels import ON_DEVICE
from conformance.device.placing import framed
from conformance.ops.attention import features, inputs
from conformance.ops.declaration import declared
from conformance.oracle.draw import Draw

QUANTIZATION = "vllm.model_executor.layers.quantization.utils"
MODULES = ["vllm", "vllm.platforms", "vllm.v1.attention.backends", "vllm.model_executor.layers", QUANTIZATION]
MODULES += [f"{QUANTIZATION}.marlin_utils_fp4", f"{QUANTIZATION}.quant_utils"]
MODULES += [name for family in ON_DEVICE["cuda"] for name in family.imports]
MISALIGNED, PAST_THE_END = "start.* at .*multiple of", "past its end"
E4M3 = torch.float8_e4m3fn


class ReachedVllm(Exception):
    """Its arguments are the layer or function of vLLM's, and what that was given."""


class Adapter(*ON_DEVICE["cuda"]):
    def through(self, label, function, *args, **kwargs):
        raise ReachedVllm(function, args)


@pytest.fixture
def vllm(monkeypatch):
    """Every name that the adapter imports is one of its members. It shows an A100."""
    module = MagicMock()
    module.fa_utils.get_flash_attn_version.return_value = 2
    module.current_platform.has_device_capability.return_value = False
    module.current_platform.fp8_dtype.return_value = E4M3
    for name in MODULES:
        monkeypatch.setitem(sys.modules, name, module)
    return module


def sample(op, **row):
    return declared()[op].sample(Draw(0, "vllm"), **declared()[op].dtypes[0] | row)


def send(call, **views):
    for name, layout in views.items():
        buffer, view = framed(call[name], layout)
        call = call.given(**{name: view(buffer)})
    return getattr(Adapter(), call.method)(*call.args.values(), **call.kwargs)


@pytest.mark.parametrize(
    ("op", "argument"),
    [
        ("varlen_attention", "v"),
        ("paged_attention", "k_cache"),
        ("latent_attention", "q"),
        ("write_kv_cache", "k"),
        ("scaled_matmul", "a"),
        ("dequant_linear", "x"),
    ],
)
def test_an_unaligned_view_is_declined(vllm, op, argument):
    with pytest.raises(Unsupported, match="faults on a row"):
        send(sample(op), **{argument: "unaligned"})


@pytest.mark.parametrize(
    ("op", "row", "views", "reason"),
    [
        ("swiglu", {}, {"x": "unaligned"}, MISALIGNED),
        ("geglu", {}, {"x": "unaligned-rows"}, MISALIGNED),
        ("relu2", {}, {"x": "unaligned"}, MISALIGNED),
        ("swiglu", {}, {"x": "expanded"}, PAST_THE_END),
        ("rms_norm", {}, {"x": "unaligned-rows"}, MISALIGNED),
        ("quantize", {"to": E4M3}, {"x": "offset"}, MISALIGNED),
        ("route", {}, {"logits": "unaligned"}, MISALIGNED),
        ("route", {}, {"logits": "expanded"}, PAST_THE_END),
        ("merge_attention", {}, {"out_b": "unaligned"}, MISALIGNED),
        ("merge_attention", {}, {"out_a": "transposed", "out_b": "transposed"}, MISALIGNED),
        ("merge_attention", {}, {"out_a": "permuted", "out_b": "permuted"}, PAST_THE_END),
        ("merge_attention", {}, {"out_a": "expanded"}, PAST_THE_END),
    ],
)
def test_a_view_that_a_layers_kernel_faults_on_is_declined(vllm, op, row, views, reason):
    call = sample(op, **row)
    with pytest.raises(ReachedVllm):
        send(call)
    with pytest.raises(Unsupported, match=reason):
        send(call, **views)


@pytest.mark.parametrize(
    ("op", "views"),
    [
        ("swiglu", {"x": "offset"}),
        ("swiglu", {"x": "rows"}),  # The kernel misreads it, which the case is there to find.
        ("rms_norm", {"x": "rows"}),
        ("rms_norm", {"x": "expanded"}),
        ("add_rms_norm", {"x": "unaligned", "residual": "expanded"}),
        ("rope", {"x": "unaligned-rows"}),
        ("merge_attention", {"out_a": "rows", "out_b": "rows"}),
    ],
)
def test_any_other_view_reaches_the_kernel(vllm, op, views):
    with pytest.raises(ReachedVllm):
        send(sample(op), **views)


def test_a_long_batch_of_activations_needs_twice_the_alignment(vllm):
    x = torch.zeros(8 + 129 * 64, dtype=torch.bfloat16)[8:].view(129, 64)
    with pytest.raises(ReachedVllm):
        Adapter().relu2(x[:128])
    with pytest.raises(Unsupported, match="32 bytes"):
        Adapter().relu2(x)


def test_the_added_norm_declines_heads_that_it_would_write_past(vllm):
    x = torch.zeros(2, 3, 8).transpose(0, 1)
    with pytest.raises(Unsupported, match=PAST_THE_END):
        Adapter().add_rms_norm(x, x, torch.ones(8), eps=1e-6)


def test_a_norms_weight_is_moved_to_an_aligned_address(vllm):
    with pytest.raises(ReachedVllm) as reached:
        send(sample("rms_norm"), weight="unaligned")
    layer, _ = reached.value.args
    assert layer.weight.storage_offset() == 0


def test_int8_codes_start_as_their_input_does(vllm):
    vllm._custom_ops.scaled_int8_quant = lambda x: (x.storage_offset(), None, None)
    assert send(sample("quantize", to=torch.int8), x="offset")[0] == 0


def test_only_a_packed_query_with_no_key_is_kept_from_flash_attention_2(vllm):
    chunks = inputs.paged(Draw(0, "vllm"), torch.bfloat16, queries=[2, 1, 5])
    send(chunks, q="rows", k_cache="offset")
    send(inputs.paged(Draw(0, "vllm"), torch.bfloat16, keys=[70, 0]))
    with pytest.raises(Unsupported, match="out of bounds"):
        send(features.padded(chunks, 4, width=8))
    assert vllm.fa_utils.flash_attn_varlen_func.call_count == 2
