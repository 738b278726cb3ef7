"""CPU forms of the kernels in torch's CUDA build, with the conventions of its source. It shows an H100."""

import warnings
from contextlib import contextmanager
from functools import cached_property
from itertools import cycle, pairwise
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from backends.cuda import CudaBackend
from tests.standins import graphs
from tests.standins.cuda import checks

NEEDS_SCHEMAS = pytest.mark.skipif(torch.__version__ < "2.13", reason="the stand-in follows torch 2.13's schemas")


def choice(q, k, v, attn_mask=None, is_causal=False, scale=None, enable_gqa=False):
    switches, heads = torch.backends.cuda, (q.shape[3], v.shape[3])
    assert enable_gqa or q.shape[1] == k.shape[1]
    can_fuse = q.shape[2] and k.shape[2] and all(t.stride(3) == 1 for t in (q, k, v))
    fits_flash = attn_mask is None and q.dtype in checks.NARROW and heads[0] == heads[1] <= 256
    fits_efficient = not enable_gqa and all(head * q.element_size() % 16 == 0 for head in heads)
    fits_cudnn = q.dtype in checks.NARROW and k.shape[2] > 1 and all(head in range(8, 129, 8) for head in heads)
    if switches.cudnn_sdp_enabled() and can_fuse and fits_cudnn:
        return SDPBackend.CUDNN_ATTENTION.value
    if switches.flash_sdp_enabled() and can_fuse and fits_flash:
        return SDPBackend.FLASH_ATTENTION.value
    if switches.mem_efficient_sdp_enabled() and can_fuse and fits_efficient:
        return SDPBackend.EFFICIENT_ATTENTION.value
    if switches.math_sdp_enabled():
        return SDPBackend.MATH.value
    for text in ("cuDNN attention kernel not used because:", "cuDNN attention has been runtime disabled.", "No."):
        warnings.warn(f"{text} (Triggered internally at sdp_utils.cpp:1.)", stacklevel=1)
    raise RuntimeError("No available kernel. Aborting execution.")


def front_end(q, k, v, attend=F.scaled_dot_product_attention, **options):
    if options.get("attn_mask") is None and q.shape[3] % 8 == 0:  # torch pads the others into new tensors.
        kernel = choice(q, k, v, **options)
        if kernel == SDPBackend.FLASH_ATTENTION.value:
            checks.front_end_flash(q, k, v)
        elif kernel == SDPBackend.EFFICIENT_ATTENTION.value:
            checks.front_end_efficient(q, k, v, None)
        elif kernel == SDPBackend.CUDNN_ATTENTION.value:
            checks.cudnn(q, k, v)
    with sdpa_kernel(SDPBackend.MATH):
        return attend(q, k, v, **options)


def attend(q, k, v, scale, no_key, causal, left=None, bias=0.0):
    """Over `[...,S,H,D]`, with weights rounded to the dtype. `no_key` is the log-sum-exp where nothing is seen."""
    dtype, group = q.dtype, q.shape[-2] // k.shape[-2]
    q, k, v = (t.transpose(-2, -3).float() for t in (q, k.repeat_interleave(group, -2), v.repeat_interleave(group, -2)))
    scores = q @ k.mT * scale + bias
    behind = torch.arange(k.shape[-2] - q.shape[-2], k.shape[-2])[:, None] - torch.arange(k.shape[-2])
    if causal:
        scores.masked_fill_(behind < 0, -torch.inf)
    if left is not None:
        scores.masked_fill_(behind > left, -torch.inf)
    peak = F.pad(scores, (0, 1), value=-torch.inf).amax(-1, keepdim=True).nan_to_num(torch.nan, neginf=0.0)
    weights = (scores - peak).exp()
    total = weights.sum(-1, keepdim=True)
    out = weights.to(dtype).float() @ v / total.masked_fill(total == 0, 1.0)
    return out.transpose(-2, -3).to(dtype), (peak + total.log()).masked_fill(total == 0, no_key)[..., 0]


def flash(q, k, v, totals, key_totals, most, most_keys, dropout, causal, debug, *, scale, **options):
    left, table = options.get("window_size_left"), options.get("block_table")
    assert (dropout, options.get("window_size_right", 0)) == (0, 0)
    checks.flash(q, k, v, totals, key_totals, most, most_keys, dropout, causal, debug, **options)
    unused = [torch.empty(0)] * 3
    if totals is None:
        return *attend(q, k, v, scale, torch.inf, causal, left), *unused
    if table is None:
        keys = [(k[start:end], v[start:end]) for start, end in pairwise(key_totals.tolist())]
    else:
        used = zip(table, options["seqused_k"], strict=True)
        keys = [[cache[blocks].flatten(0, 1)[:length] for cache in (k, v)] for blocks, length in used]
    sequences = zip(q.split(totals.diff().tolist()), keys, strict=True)
    outs, log_sums = zip(
        *(attend(rows, *seen, scale, torch.inf, causal, left) for rows, seen in sequences), strict=True
    )
    # The paged kernel's log-sum-exp has no one layout.
    return torch.cat(outs), torch.cat(log_sums, 1) if table is None else torch.empty(0), *unused


def efficient(q, k, v, bias, totals, key_totals, most, most_keys, dropout, mask_type, lse=False, *, scale):
    assert (totals, dropout) == (None, 0)
    assert mask_type == 0 or (mask_type == 2 and q.shape[1] <= k.shape[1])
    checks.efficient(q, k, v, bias)
    out, log_sums = attend(q, k, v, scale, 0.0, mask_type == 2, bias=0.0 if bias is None else bias)
    padded = F.pad(log_sums, (0, -q.shape[1] % 32), value=torch.inf)
    return out, padded if lse else padded[..., :0], torch.empty(0), torch.empty(0), 0, 0


def grouped_mm(a, b, offs):
    checks.grouped_mm(a, b, offs)
    out = torch.ops.aten._grouped_mm(a, b, offs)
    out[offs[-1] :] = torch.nan  # Never written.
    return out


def grouped_mm_or_loop(a, b, offs):
    """Only bfloat16 has a kernel. Other dtypes get a loop, which reads the offsets on the host."""
    return (graphs.one_kernel(grouped_mm) if a.dtype == torch.bfloat16 else grouped_mm)(a, b, offs)


def scaled_mm(a, b, scales_a, recipe_a, swizzle_a, scales_b, recipe_b, swizzle_b, bias, dtype, dims, fast):
    (m, k), n, (scale_a,), (scale_b,) = a.shape, b.shape[1], scales_a, scales_b
    assert (bias, fast) == (None, False)
    assert [*recipe_a, *recipe_b] == [F.ScalingType.BlockWise1x128.value, F.ScalingType.BlockWise128x128.value]
    checks.block_scaled_mm(a, b, scales_a, recipe_a, swizzle_a, scales_b)
    blocks = k // 128
    products = a.float().view(m, blocks, 128).transpose(0, 1) @ b.float().reshape(blocks, 128, n)
    return (products * scale_a.T[:, :, None] * scale_b[:blocks, None].repeat_interleave(128, 2)).sum(0).to(dtype)


def pack_int4(pairs, inner_tiles):
    """The real shape. The order within it is private to the two kernels."""
    checks.pack_int4(pairs, inner_tiles)
    whole = F.pad(pairs, (0, 0, 0, -len(pairs) % 8))
    return whole.view(torch.int32).view(len(whole) // 8, -1, 32, inner_tiles // 2)


def int4_mm(x, packed, group, scales_and_offsets):
    checks.int4_mm(x, packed, group, scales_and_offsets)
    return int4_product(x, packed, group, scales_and_offsets)


def int4_product(x, packed, group, scales_and_offsets):
    """The arithmetic alone, which is ROCm's too."""
    n, k = len(packed) * 8, x.shape[1]
    pairs = packed.view(torch.uint8).view(n, k // 2)
    codes = torch.stack([pairs >> 4, pairs & 15], 2).view(n, k).float()
    scales, offsets = scales_and_offsets.float().repeat_interleave(group, 0).permute(2, 1, 0)
    weight = ((codes - 8) * scales + offsets).bfloat16()
    return (x.float() @ weight.float().T).bfloat16()


def after(check, op):
    """For the ops that the CPU has too."""

    def call(*args, **options):
        check(*args, **options)
        return op(*args, **options)

    return call


class CUDAGraph(graphs.Graph):
    refusal = "operation not permitted when stream is capturing"
    current_stream = None

    def capture_begin(self):
        assert self.current_stream is not None, "CUDA graphs must be captured on a non-default stream"
        others = [vars(graph).get("stream") for graph in self.alive]
        assert self.current_stream not in others, "the first of two graphs to go frees their stream's workspace"
        self.stream = self.current_stream
        super().capture_begin()

    def meets_host(self, op, given, made):
        # The device's tensors are the CPU's here, so one that is made of Python's numbers stands for a copy.
        return op is torch.ops.aten.lift_fresh.default or super().meets_host(op, given, made)


@contextmanager
def on_stream(stream):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CUDAGraph, "current_stream", stream)
        yield


class Gpu(CudaBackend):
    """The adapter, with a runtime that keeps its tensors on the CPU."""

    device = torch.device("cpu")

    @cached_property
    def runtime(self):
        pool = cycle([object() for _ in range(32)])
        return SimpleNamespace(
            CUDAGraph=CUDAGraph, Stream=pool.__next__, stream=on_stream, synchronize=graphs.synchronize
        )

    def traits(self):
        return SimpleNamespace(dtypes=self.dtypes)


@contextmanager
def installed():
    with pytest.MonkeyPatch.context() as patch, torch.library._scoped_library("aten", "IMPL") as library:
        patch.setattr(torch.version, "cuda", "12.9")
        patch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
        patch.setattr(F, "scaled_dot_product_attention", front_end)
        # The CPU has ops of these names.
        patch.setattr(torch, "_fused_sdp_choice", choice)
        patch.setattr(torch, "_grouped_mm", grouped_mm_or_loop)
        patch.setattr(torch, "_int_mm", after(checks.int_mm, torch._int_mm))
        patch.setattr(torch, "_scaled_mm", after(checks.scaled_mm, torch._scaled_mm))
        patch.setattr(torch, "_scaled_mm_v2", scaled_mm)
        library.impl("_flash_attention_forward", flash, "CPU")
        library.impl("_efficient_attention_forward", efficient, "CPU")
        library.impl("_convert_weight_to_int4pack", pack_int4, "CPU")
        library.impl("_weight_int4pack_mm", int4_mm, "CPU")
        yield
