"""Real cases that between them take the adapter's other routes. test_npu.py runs this file inside the stand-in.

On an A2 with a new stack each must reach its kernel. On an older stack or chip it must pass by whatever route is left.
The 310P has tables of its own.
"""

import os
from functools import partial

import pytest
import torch

from backends import Unsupported
from backends.npu import NpuBackend
from benchmarks.direct import Direct
from conformance.ops.attention import inputs
from conformance.ops.judge import judge
from conformance.oracle.draw import Draw
from tests.model.local import serve
from tests.standins import local

NEWEST = os.environ["NPU_STAND_IN_SOC"] == "Ascend910B3" and os.environ["NPU_STAND_IN_TOOLKIT"] == "9.1.0"
IS_310P = os.environ["NPU_STAND_IN_SOC"] == "Ascend310P3"
newest_only = pytest.mark.skipif(not NEWEST, reason="an older stack lacks the kernel")
INFER, INFER_V2 = "npu_fused_infer_attention_score", "npu_fused_infer_attention_score_v2"
UNFUSED = "float32 matmul and softmax"
LARGE_K = "sampling/padded/op=sample,filters=both,vocabulary=50257,rows=7"
#: Patterns of case ids, under the kernel that serves them. The first match of each is run.
ROUTES = {
    "npu_swiglu": ["swiglu/options/dtype=bfloat16,tokens=3,width=12,limit=10.0"],
    "npu_clipped_swiglu": ["swiglu/options/dtype=bfloat16,limit=7.0,alpha=1.702,beta=1.0,interleaved=false"],
    "clamp, sigmoid, mul": ["swiglu/options/dtype=bfloat16,limit=7.0,alpha=1.702,beta=1.0,interleaved=true"],
    "npu_rms_norm": ["norm/range/dtype=float16,width=128,offset=0.0,weight=float32"],
    "npu_gemma_rms_norm": ["norm/range/dtype=float16,width=128,offset=1.0"],
    "npu_add_rms_norm": ["norm/add/dtype=float16,recipe=dominant", "norm/add/dtype=*,offset=1.0,weight=same*"],
    "npu_mrope": [
        "rope/values/dtype=bfloat16,sections=16+24+24",
        "rope/view/*argument=x,layout=columns*",
        "rope/view/*argument=positions,layout=steps*",
    ],
    "index_select, mul, cat": ["rope/values/*sections_interleaved=true*"],
    "npu_dynamic_quant": [
        "matmul/quantize/dtype=bfloat16,to=int8,group=none,power_of_two=false,recipe=wide",
        "moe/experts/dtype=bfloat16,scheme=int8,recipe=uneven*",
        "moe/experts/scheme=int8,gate=relu2,dtype=float16,bias=none*",
    ],
    INFER: [
        "attention/packed_features_empty/dtype=bfloat16,batch=no-keys,lse=true,sinks=false,causal=true",
        "attention/families/*op=varlen_attention,keys=40,lse=true,heads=16+16,head=192,value=128",
        "attention/paged_features/dtype=bfloat16,batch=idle,window=40,head=64",
        "attention/paged_features/dtype=bfloat16,batch=decode,cache=int8",
        "attention/heads/dtype=bfloat16,op=paged_attention,head=160,recipe=owned",
        "attention/heads/dtype=bfloat16,op=varlen_attention,head=192,recipe=owned",
        "attention/heads/dtype=bfloat16,op=paged_attention,head=192,recipe=owned",
        "attention/features_hidden/dtype=float16,op=paged_attention,window=17",
    ],
    INFER_V2: [
        "attention/families/dtype=bfloat16,op=varlen_attention,heads=8+1,head=64,sinks=true,window=none",
        "attention/families/dtype=bfloat16,op=paged_attention,heads=8+1,head=64,sinks=true,window=128",
        "latent/attention/dtype=float16,batch=ragged,chosen=none",
        "latent/attention/dtype=bfloat16,batch=drafts,block=256,head=576+512,chosen=none,heads=5",
    ],
    UNFUSED: ["attention/far_sinks/dtype=bfloat16,op=attention", "attention/far_sinks/*lse=true"],
    "gather, matmul and softmax, one call per length": ["latent/attention/dtype=bfloat16,batch=ragged,chosen=128"],
    "gather, one call per length": [
        "attention/packed_features_empty/dtype=bfloat16,batch=few-keys,lse=true,sinks=false,causal=true",
        "attention/packed_empty/dtype=float32,batch=no-keys,causal=true",
    ],
    "npu_attention_update": ["attention/merge/dtype=float16,recipe=apart,tokens=19"],
    "npu_scatter_pa_kv_cache": ["attention/scaled_write/dtype=bfloat16,cache=int8,saturating=true"],
    "npu_moe_gating_top_k": [
        "moe/route/dtype=float32,scoring=softmax,renormalize=true,bias=negative,groups=8+4,scale=2.5*",
        "moe/route/dtype=float32,tokens=67,experts=160,top_k=6,groups=8+3,scale=16.0",
        "moe/route/dtype=float32,recipe=close,scoring=sigmoid,renormalize=true",
    ],
    "npu_grouped_matmul": [
        "moe/experts/dtype=bfloat16,gate=gpt-oss,tokens=33",
        "moe/experts/scheme=float,gate=gelu,dtype=float16,bias=both,weight_input=true,routing=remote*",
        "moe/experts/dtype=bfloat16,weight_input=true,bias=both,tokens=33",
        "moe/experts/dtype=bfloat16,scheme=int4,group=32,*",
        "moe/experts_routing/dtype=bfloat16,experts=1,top_k=1",
        "moe/experts_padded/dtype=bfloat16,scheme=int4-zeros*",
    ],
    "sort, float32 matmul per expert, index_add": ["moe/experts/dtype=bfloat16,scheme=int8-blocks,recipe=positive*"],
    "npu_top_k_top_p": ["sampling/sample/filters=both,vocabulary=33,rows=4099", LARGE_K],
    "softmax, exponential_, div, argmax": ["sampling/sample/filters=none,vocabulary=33,rows=4099"],
}
ROUTES_310P = {
    "_npu_flash_attention_v3": [
        "attention/core_prefill/dtype=float16",
        "attention/dense/dtype=float16,*131,*131,*=true",
    ],
    "_npu_flash_attention": ["attention/packed/dtype=float16,batch=prefill,causal=false"],
    "_npu_paged_attention": ["attention/core_decode/dtype=float16,block=128"],
    "_npu_paged_attention_splitfuse_v2": [
        "attention/paged_features/dtype=float16,batch=mixed,window=none,recipe=owned",
        "attention/dense/dtype=float16,keys=131,queries=19,causal=true",
    ],
    "_npu_reshape_and_cache": ["attention/core_cache_write/dtype=float16,block=64"],
    "float32 mul, sum and softmax": ["attention/core_decode/dtype=float16,block=256"],
    "npu_apply_rotary_pos_emb": ["rope/core_rope/dtype=float16,heads=8"],
    "npu_rms_norm": ["norm/range/dtype=float16,width=128,offset=1.0"],
    "npu_dynamic_quant": ["matmul/quantize_range/dtype=float16,to=int8,group=none"],
    "npu_grouped_matmul": ["moe/experts/scheme=float,gate=gelu,dtype=float16,bias=both*"],
}
LIMITS_310P = {
    "attention/features_hidden/dtype=float16,op=paged_attention,window=17": "no window",
    "attention/packed/dtype=float16,batch=chunked,causal=false": "drop to float16",
    "latent/attention/dtype=float16,batch=ragged,chosen=none": "computes in float16",
    "matmul/linear/dtype=float32*": "computes in float16",
}
LIMITS = {
    "attention/cap_before_mask/dtype=bfloat16,op=attention,window=3": "soft cap",
    "attention/cap_before_mask/dtype=bfloat16,op=varlen_attention,window=3": "soft cap",
    "attention/cap_before_mask/dtype=bfloat16,op=paged_attention,window=3": "soft cap",
    "norm/empty/dtype=bfloat16,tokens=0": "no empty tensor",
    "attention/merge_empty_parts/dtype=float16,garbage=nan": "a part that has no keys",
    "latent/large_cache/dtype=bfloat16,batch=ragged,chosen=none,*": r"past 2\^31 elements",
}


def acquired():
    return local.acquired(NpuBackend, 1)


run = partial(local.run, acquired)
if IS_310P:
    ROUTES, LIMITS = ROUTES_310P, LIMITS_310P


@pytest.mark.parametrize(("kernel", "pattern"), [(kernel, pattern) for kernel in ROUTES for pattern in ROUTES[kernel]])
def test_a_case_passes_on_its_route(kernel, pattern):
    device = run(pattern)
    assert not device.observed.shortfalls
    assert kernel in device.backend.raw.kernels_run or not (NEWEST or IS_310P)


@pytest.mark.skipif(not (NEWEST or IS_310P), reason="an older stack lacks the kernel")
@pytest.mark.parametrize(("pattern", "reason"), LIMITS.items())
def test_a_limit_is_declined(pattern, reason):
    with pytest.raises(Unsupported, match=reason):
        run(pattern)


@newest_only
def test_routing_in_16_bits_meets_only_the_must():
    device = run("moe/route/dtype=bfloat16,scoring=softmax,bias=negative,groups=8+3")
    assert device.observed.shortfalls


@newest_only
def test_sinks_are_not_rounded_for_the_kernel():
    device, call = Direct(acquired), inputs.packed(Draw(0, ""), torch.bfloat16, causal=True, sinks=True)
    judge(device, call.given(sinks=call["sinks"] + 0.01))
    assert UNFUSED in device.backend.raw.kernels_run


@newest_only
def test_decode_over_a_cache_past_int32_is_declined():
    npu = acquired()
    q, block = (npu.to_device(torch.zeros(shape).half()) for shape in [(1, 2, 128), (1, 128, 1, 128)])
    table, lengths = (npu.to_device(torch.ones(shape).int()) for shape in [(1, 1), (1,)])
    cache = block.expand(2**17, -1, -1, -1)
    with pytest.raises(Unsupported, match=r"decode only over caches under 2\^31"):
        npu.paged_attention(q, cache, cache, table, lengths, scale=1.0)


@pytest.mark.skipif(not IS_310P, reason="other chips serve it in the smoke run")
def test_the_310p_serves_a_decoder():
    assert not serve(acquired, torch.float16).shortfalls


@pytest.mark.skipif(not IS_310P, reason="other chips broadcast")
def test_the_310p_gathers_in_place_of_a_broadcast(monkeypatch):
    npu, theirs = acquired(), torch.arange(6.0).view(2, 3)

    def gather(out, own, group):
        out.copy_(torch.cat([own, npu.to_device(theirs[None])]))

    monkeypatch.setattr(torch.distributed, "get_world_size", lambda group: 2)
    monkeypatch.setattr(torch.distributed, "get_group_rank", lambda group, rank: group.index(rank))
    monkeypatch.setattr(torch.distributed, "all_gather_single", gather, raising=False)
    t = npu.to_device(torch.zeros(2, 3))
    assert npu.broadcast(t, 5, group=[4, 5]) is t
    assert torch.equal(npu.to_host(t), theirs)
