"""The kernels of torch's ROCm build, on CPU or meta tensors, with the checks and conventions of their source.

Paths are under aten/src/ATen/ in pytorch/pytorch, or under modules/flash/ in ROCm/aotriton. Where the source checks
nothing and would read or write out of place, or where its releases disagree, a stand-in refuses the call.
"""

import warnings
from itertools import pairwise
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.adapters.cuda_stand_in import int4_product

NARROW = torch.float16, torch.bfloat16
#: The card that the kernels run on.
card = SimpleNamespace(target="")
#: evaluate_platform_supports_flash_attention, in torch/testing/_internal/common_cuda.py.
AOTRITON_TARGETS = "gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"
#: getHipblasltSupportedArchs, in cuda/detail/CUDAHooks.cpp.
HIPBLASLT_TARGETS = *AOTRITON_TARGETS, "gfx908", "gfx1101", "gfx1103", "gfx1150", "gfx1151", "gfx1200", "gfx1250"
#: MAX_BATCH_SIZE, in native/transformers/cuda/attention.cu. The batch is the third axis of AOTriton's grid.
MOST_SEQUENCES = 65535


def largest_head():
    """aotriton_max_hdim, in native/transformers/cuda/sdp_utils.cpp."""
    return 256 if card.target.startswith("gfx11") else 512


def choice(q, k, v, attn_mask=None, is_causal=False, scale=None, enable_gqa=False):
    """select_sdp_backend, in the same file."""
    switches, head = torch.backends.cuda, q.shape[3]
    same_heads = q.shape[1] == k.shape[1]
    assert enable_gqa or same_heads
    has_rows = q.shape[2] and k.shape[2] and all(t.stride(3) == 1 for t in (q, k, v))
    can_fuse = card.target in AOTRITON_TARGETS and has_rows and max(head, v.shape[3]) <= largest_head()
    has_triangle = not is_causal or q.shape[2] == k.shape[2]
    fits_flash = attn_mask is None and q.dtype in NARROW and head == v.shape[3] and has_triangle
    fits_efficient = same_heads and all(t.shape[3] * t.element_size() % 16 == 0 for t in (q, v))
    if switches.flash_sdp_enabled() and can_fuse and fits_flash:
        return SDPBackend.FLASH_ATTENTION.value
    if switches.mem_efficient_sdp_enabled() and can_fuse and fits_efficient:
        return SDPBackend.EFFICIENT_ATTENTION.value
    if switches.math_sdp_enabled():
        return SDPBackend.MATH.value
    warnings.warn("No. (Triggered internally at sdp_utils.cpp:1.)", stacklevel=1)
    raise RuntimeError("No available kernel. Aborting execution.")


def check_layout(t):
    """aot/_common.py and aot/attn_fwd.py compile for pointers aligned to 16 bytes and strides in multiples of 8."""
    assert t.stride(-1) == 1
    assert t.storage_offset() * t.element_size() % 16 == 0, "an unaligned tensor"
    # torch's own chooser lets float32 rows of a multiple of 4 through.
    multiple = 8 if t.shape[-1] % 8 == 0 or t.dtype in NARROW else 4
    steps = [stride for stride, size in zip(t.stride()[:-1], t.shape, strict=False) if size > 1]
    assert all(step % multiple == 0 for step in steps), "unaligned rows"


def attn_fwd(q, k, v, scale, left=None, right=None, bias=None):
    """kernel/fwd_kernel.py and fwd_kernel_inner.py, over `[B,S,H,D]`. Query m sees the keys m - left to m + right."""
    assert card.target in AOTRITON_TARGETS
    assert 0 < len(q) <= MOST_SEQUENCES
    assert max(q.shape[3], v.shape[3]) <= largest_head()
    assert q.dtype == k.dtype == v.dtype
    assert bias is None or right is None, "aot/_common.py leaves out the kernels with both a triangle and a bias"
    assert right is None or right >= 0, "a block of queries with no key writes whole padded heads"
    for t in (q, k, v):
        check_layout(t)
    (batch, queries, heads, _), dtype = q.shape, q.dtype
    if q.is_meta:
        return q.new_empty(batch, queries, heads, v.shape[3]), q.new_empty(batch, heads, queries, dtype=torch.float32)
    group = heads // k.shape[2]
    q, k, v = (t.transpose(1, 2).float() for t in (q, k.repeat_interleave(group, 2), v.repeat_interleave(group, 2)))
    scores = q @ k.mT * scale + (0.0 if bias is None else bias)
    ahead = torch.arange(k.shape[2]) - torch.arange(queries)[:, None]
    if right is not None:
        scores.masked_fill_(ahead > right, -torch.inf)
    if left is not None:
        scores.masked_fill_(ahead < -left, -torch.inf)
    # The running maximum starts finite, so the log-sum-exp of no key is finite too.
    peak = scores.amax(-1, keepdim=True).clamp(min=-2.36e38)
    weights = (scores - peak).exp()
    total = weights.sum(-1, keepdim=True).clamp(min=1)
    out = weights.to(dtype).float() @ v / total
    return out.transpose(1, 2).to(dtype), (peak + total.log())[..., 0]


def flash(q, k, v, totals, key_totals, most, most_keys, dropout, causal, debug, *, scale=None, **options):
    """mha_fwd_aot and mha_varlen_fwd_aot, in native/transformers/hip/flash_attn/aot/mha_all_aot.hip."""
    left, right = options.pop("window_size_left", None), options.pop("window_size_right", None)
    assert not options, "block_table_ must be nullopt"
    assert (dropout, debug, q.shape[-1] % 8) == (0, False, 0)
    assert q.dtype in NARROW
    assert q.shape[-1] == k.shape[-1] == v.shape[-1]
    assert torch.__version__ >= "2.8" or left is None, "a window is ignored before AOTriton 0.10"

    def launch(q, k, v):
        # calculate_swa: a window's sizes count from the top-left corner. So did the triangle, until a later release.
        assert not causal or left is not None or q.shape[1] == k.shape[1], "releases align this triangle differently"
        out, log_sums = attn_fwd(q, k, v, scale, left, 0 if causal and right is None else right)
        return out, log_sums if torch.__version__ >= "2.9" else log_sums / 0.693  # In base 2 before AOTriton 0.11.

    unused = [torch.empty(0)] * 3
    if totals is None:
        return *launch(q, k, v), *unused
    assert all(t.dtype == torch.int32 and t.is_contiguous() for t in (totals, key_totals))
    assert 0 < len(totals) - 1 <= MOST_SEQUENCES
    assert most >= totals.diff().max()
    assert most_keys >= key_totals.diff().max()
    parts = []
    for (start, end), (first, last) in zip(pairwise(totals.tolist()), pairwise(key_totals.tolist()), strict=True):
        if start < end:
            assert first < last, "queries with no key write the log-sum-exp of the sequences after theirs"
            parts.append(launch(q[None, start:end], k[None, first:last], v[None, first:last]))
    outs, log_sums = zip(*parts, strict=True)
    # Heads by tokens, since AOTriton 0.12. Before, it was padded by sequence.
    packed = torch.cat(log_sums, 2)[0] if torch.__version__ >= "2.13" else torch.empty(len(totals) - 1, 0, most)
    return torch.cat(outs, 1)[0], packed, *unused


def efficient(q, k, v, bias, totals, key_totals, most, most_keys, dropout, mask_type, lse=False, *, scale=None):
    """_efficient_attention_forward, in native/transformers/cuda/attention.cu."""
    assert (totals, dropout) == (None, 0)
    assert q.shape[2] == k.shape[2] == v.shape[2], "grouped heads"
    assert mask_type != 2 or torch.__version__ >= "2.8", "Unsupported mask type on ROCM, for now"
    if bias is not None:
        assert (bias.shape, bias.dtype) == ((len(q), q.shape[2], q.shape[1], k.shape[1]), q.dtype)
        assert bias.stride(3) == 1 or bias.shape[3] == 1
        assert all(step % 8 == 0 for step in (bias.storage_offset(), *bias.stride()[:3])), "an unaligned bias"
    right = [None, 0, k.shape[1] - q.shape[1]][mask_type]
    out, log_sums = attn_fwd(q, k, v, scale, right=right, bias=bias)
    log_sums = log_sums if torch.__version__ >= "2.9" else log_sums / 0.693
    return out, log_sums if lse else log_sums[..., :0], torch.empty(0), torch.empty(0), 0, 0


def front_end(q, k, v, attn_mask=None, *, scale, real=F.scaled_dot_product_attention, **options):
    """scaled_dot_product_attention, in native/transformers/attention.cpp. It pads the heads and the mask itself."""
    kernel = SDPBackend(choice(q, k, v, attn_mask, **options))
    if kernel == SDPBackend.MATH:
        with sdpa_kernel(SDPBackend.MATH):
            return real(q, k, v, attn_mask, scale=scale, **options)
    head, bias = v.shape[3], None
    if kernel == SDPBackend.FLASH_ATTENTION and head % 8:
        q, k, v = (F.pad(t, (0, -head % 8)) for t in (q, k, v))
    if attn_mask is not None:
        bias = torch.where(attn_mask, 0.0, -torch.inf)
    right = 0 if options.get("is_causal") else None
    out, _ = attn_fwd(*(t.transpose(1, 2) for t in (q, k, v)), scale, right=right, bias=bias)
    return out.transpose(1, 2)[..., :head]


def scaled_mm(a, b, *, scale_a, scale_b, out_dtype, use_fast_accum):
    """_scaled_mm_out_cuda, in native/cuda/ScaledBlas.cpp, and native/cuda/ScaledBlasDeviceUtils.cpp."""
    assert card.target in ("gfx942", "gfx950", "gfx1200", "gfx1201"), "only supported on ROCm MI300+"
    is_fnuz = card.target == "gfx942"
    assert is_fnuz or torch.version.hip >= "6.5", "Float8_e4m3fn is only supported for ROCm 6.5 and above"
    assert all(t.dtype.itemsize == 1 and str(t.dtype).endswith("fnuz") == is_fnuz for t in (a, b))
    assert (b.shape[0] % 16, b.shape[1] % 16, use_fast_accum) == (0, 0, False)
    assert a.is_contiguous(), "only row-major by column-major"
    assert b.t().is_contiguous(), "only row-major by column-major"
    assert scale_a.dtype == scale_b.dtype == torch.float32
    if not scale_a.numel() == scale_b.numel() == 1:
        assert torch.__version__ >= "2.7", "row-wise scales came with 2.7"
        assert (scale_a.shape, scale_b.shape) == ((len(a), 1), (1, b.shape[1])), "Invalid scaling configuration"
        assert all(t.is_contiguous() for t in (scale_a, scale_b))
        assert b.dtype == (torch.float8_e4m3fnuz if is_fnuz else torch.float8_e4m3fn)
        assert out_dtype == torch.bfloat16, "hipblaslt rowwise _scaled_mm only supports BFloat16 output"
    return (a.float() @ b.float() * scale_a * scale_b).to(out_dtype)


def int_mm(a, b, real=torch._int_mm):
    """_int_mm_out_cuda, in native/cuda/Blas.cpp. It calls hipBLASLt whether or not that has the card."""
    assert card.target in HIPBLASLT_TARGETS
    assert len(a) > 16
    assert all(size > 0 and size % 8 == 0 for size in b.shape)
    return real(a, b)


def grouped_mm(a, b, offs):
    """_grouped_mm_cuda, in native/cuda/GroupedBlas.cpp, and native/GroupedMMUtils.h. On ROCm it is always the loop."""
    assert a.dtype == b.dtype in (*NARROW, torch.float32)
    assert (offs.dtype, offs.shape, offs.stride()) == (torch.int32, (len(b),), (1,))
    for t in (a, b):
        step, pitch = sorted(t.stride()[-2:])
        assert step == 1
        assert all(start * t.element_size() % 16 == 0 for start in (t.storage_offset(), *t.stride()[:-2], pitch))
    out = a.new_full((len(a), b.shape[2]), torch.nan)  # Rows after the last group are never written.
    ends = offs.tolist()
    if not a.is_meta:
        for weight, (start, end) in zip(b, pairwise([0, *ends]), strict=True):
            out[start:end] = a[start:end].float() @ weight.float()
    return out


def pack_int4(pairs, inner_tiles):
    """_convert_weight_to_int4pack_cuda, in native/cuda/int4mm.cu. The order within the result is private."""
    assert card.target in ("gfx90a", "gfx942", "gfx950"), "only supported on CDNA2 or later"
    assert (pairs.dtype, pairs.dim(), pairs.is_contiguous()) == (torch.uint8, 2, True)
    assert inner_tiles in (2, 4, 8)
    assert pairs.shape[1] * 2 % (inner_tiles * 16) == 0
    assert len(pairs) % 16 == 0, "it writes tiles of 16 rows into a result that it sizes in tiles of 8"
    return pairs.clone().view(torch.int32).view(len(pairs) // 8, -1, 32, inner_tiles // 2)


def int4_mm(x, packed, group, scales_and_offsets):
    """_weight_int4pack_mm_cuda, in the same file."""
    n, k = len(packed) // 2 * 16, x.shape[1]
    assert (x.dtype, x.dim(), x.is_contiguous()) == (torch.bfloat16, 2, True)
    assert len(x), "a grid without blocks cannot be launched"
    assert x.storage_offset() % 4 == 0, "it loads four elements at a time"
    assert group in (32, 64, 128, 256)
    assert (scales_and_offsets.shape, scales_and_offsets.is_contiguous()) == ((k / group, n, 2), True)
    if x.is_meta:
        return x.new_empty(len(x), n)
    return int4_product(x, packed, group, scales_and_offsets)
