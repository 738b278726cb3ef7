"""The bridge's custom ops, on host tensors. They poison what Intel leaves undefined.

Paths are in HabanaAI/gaudi-pytorch-bridge: 1.19, or a later revision for what that lacks. Its C++ checks little and
leaves the rest to the closed graph compiler, so there only what Intel's tests, its manual or vllm-gaudi send is taken.
"""

import torch
import torch.nn.functional as F

from . import card

WIDE = (torch.float32, torch.bfloat16)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
#: No CPU kernel is registered, so only device tensors get here.
KERNELS = {}
library = torch.library.Library("hpu", "DEF")


def op(schema, scales="", scalars=""):
    """Register an op. Where it has `scales`, overloads take floats or lists of floats in their place."""

    def register(kernel):
        full_name, _, arguments = schema.partition("(")
        name = full_name.partition(".")[0]
        forms = {full_name.removeprefix(name): arguments}
        if scales:
            forms[".scalar"] = arguments.replace(scales, scalars)
            forms[".scalar_list"] = arguments.replace(scales, scalars.replace("float", "float[]"))
        for overload, text in forms.items():
            library.define(f"{name}{overload}({text}")
            KERNELS[getattr(getattr(torch.ops.hpu, name), overload[1:] or "default")] = kernel
        return kernel

    return register


def require(condition, rule):
    if not condition:
        raise RuntimeError(f"the Gaudi stand-in rejects this call: {rule}")


@op(
    "sdpa(Tensor q, Tensor k, Tensor v, Tensor? mask, bool causal, float scale, str mode, "
    "Tensor? lengths, str side, int[] window, Tensor? sink) -> Tensor"
)
def sdpa(q, k, v, mask, causal, scale, mode, lengths, side, window, sink):
    """Intel's manual and tests/pytest_working/any_mode/FusedSDPA. hpu_ops/backend/sdpa_gen.cpp checks only batches."""
    require(q.numel() and k.numel(), "no tensor is empty")
    here = {"device": q.device}
    require(q.dtype in WIDE and q.dtype == k.dtype == v.dtype, "FusedSDPA takes float32 or bfloat16, all alike")
    require(q.dim() == k.dim() == v.dim() == 4, "q, k and v are [batch, heads, seq, head_dim]")
    require(q.shape[0] == k.shape[0] and k.shape[:3] == v.shape[:3], "the batch does not broadcast; k and v match")
    require(q.shape[3] == k.shape[3] and q.shape[1] % k.shape[1] == 0, "head sizes match and heads divide")
    require(mode == "none" or (mode in ("fast", "fp32") and q.dtype == torch.bfloat16), f"softmax_mode {mode}")
    batch, heads, queries, _ = q.shape
    keys = k.shape[2]
    query, key = torch.arange(queries, **here)[:, None], torch.arange(keys, **here)
    if mask is not None:
        require(mask.dtype in (torch.bool, q.dtype), "a mask is boolean or of q's dtype")
        require(not causal or card.RELEASE >= (1, 23), "is_causal and a mask exclude each other in this release")
        require(
            torch.broadcast_shapes(mask.shape, (batch, heads, queries, keys)) == (batch, heads, queries, keys),
            "mask shape",
        )
    # The triangle starts at the top left, whatever the two lengths.
    rules = [key <= query] if causal and (mask is not None or lengths is not None or window != [-1, -1]) else []
    if window != [-1, -1]:
        sizes = [queries, keys, *(reach for reach in window if reach >= 0)]
        require(min(queries, keys) >= 32768 and not any(size % 1024 for size in sizes), "a window needs slicing")
        require(mode != "fp32", "a window excludes the fp32 softmax")
        before, after = window
        if before >= 0:
            rules.append(key >= query - before)
        if after >= 0:
            rules.append(key <= query + after)
    undefined = torch.tensor(False, **here)
    if lengths is not None:
        require(lengths.dtype == torch.int32 and lengths.shape == (batch,), "valid_seq_len is int32 [batch]")
        require(side in ("left", "right"), "the padding side")
        length = lengths.view(-1, 1, 1, 1)
        rules.append(key < length if side == "right" else key >= keys - length)
        undefined = query >= length if side == "right" else query < queries - length
    if mask is not None and mask.dtype == torch.bool:
        rules, mask = [*rules, mask], None
    for visible in rules:
        mask = torch.where(visible, q.new_zeros(()) if mask is None else mask, -torch.inf)
    if mask is not None:
        mask = mask[(None,) * (4 - mask.dim())]
        undefined = undefined | mask.amax(-1, keepdim=True).isneginf()
    if sink is not None:
        require(sink.shape == (heads,) and sink.dtype == q.dtype, "the sink has one logit a head, of q's dtype")
        # It is one more key, of zeros and with no value, whose mask is the logit.
        if mask is None:
            mask = torch.where(key <= query, 0.0, -torch.inf).to(q.dtype) if causal else q.new_zeros(())
        columns = mask.expand(batch, heads, queries, keys), sink.view(-1, 1, 1).expand(batch, -1, queries, 1)
        mask, k, v = torch.cat(columns, -1), F.pad(k, (0, 0, 0, 1)), F.pad(v, (0, 0, 0, 1))
    # Intel does not say how much less accurate the fast softmax is, so every mode computes alike here.
    out = F.scaled_dot_product_attention(q, k, v, mask, 0.0, causal and mask is None, scale=scale, enable_gqa=True)
    return out.masked_fill(undefined, torch.nan).contiguous()


@op("rms_norm(Tensor data_in, Tensor gamma, float epsilon) -> (Tensor, Tensor)")
def rms_norm(x, gamma, epsilon):
    """The result's dtype is from hpu_ops/backend/rms_norm_gen.cpp, and the axes from vllm-gaudi's hpu_layernorm.py."""
    require(x.dtype != torch.float16 or card.NAME != "GAUDI", "float16 needs Gaudi 2 or later")
    require(x.dtype in (*WIDE, torch.float16), "FusedRMSNorm takes float32, bfloat16 or float16")
    require(3 <= x.dim() <= 5 and gamma.shape == x.shape[-1:], "the input has 3 to 5 axes, and gamma the last")
    inverse = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + epsilon)
    return (x * inverse * gamma).to(x.dtype if x.dtype == gamma.dtype else torch.float32), inverse


@op("rotary_pos_embedding(Tensor input, Tensor sin, Tensor cos, Tensor? position_ids, int offset, int mode) -> Tensor")
def rotary_pos_embedding(x, sin, cos, position_ids, offset, mode):
    """The two modes are those of the docstring in hpex/kernels/RotaryPosEmbeddingHelper.py."""
    require(x.dtype == sin.dtype == cos.dtype and sin.shape == cos.shape, "the input and both tables are alike")
    require(cos.shape[-1] == x.shape[-1], "the tables are as wide as the input: slice it, and widen them")
    require(position_ids is None and offset == 0, "only tables gathered by position are modelled")
    require(cos.dim() == x.dim() and torch.broadcast_shapes(cos.shape, x.shape) == x.shape, "the tables broadcast")
    wide = x.float()
    if mode == 0:
        first, second = wide.chunk(2, -1)
        turned = torch.cat([-second, first], -1)
    else:
        turned = torch.stack([-wide[..., 1::2], wide[..., ::2]], -1).flatten(-2)
    return (wide * cos + turned * sin).to(x.dtype)


def largest(dtype):
    require(dtype in FP8 and card.NAME != "GAUDI", "an fp8 dtype, on Gaudi 2 or later")
    return 240.0 if dtype == torch.float8_e4m3fn and card.NAME == "GAUDI2" else torch.finfo(dtype).max


def decoded(t):
    """On Gaudi 2, the e4m3 codes above 240 are infinities and NaNs."""
    values = t.float()
    return values.masked_fill((values.abs() > largest(t.dtype)) & values.isfinite(), torch.nan)


def factor(scale):
    return scale.float() if torch.is_tensor(scale) else torch.tensor(1.0 if scale is None else scale)


def scaled_by(t, scale):
    result = t * factor(scale)
    require(result.shape == t.shape, "a scale broadcasts to what it scales")
    return result


@op(
    "cast_to_fp8_v2(Tensor input, Tensor? scale=None, bool stochastic_rounding=False, bool is_amax=False, "
    "ScalarType? dtype=None, int[]? scale_shape=None) -> (Tensor, Tensor)",
    "Tensor? scale=None",
    "float scale",
)
def cast_to_fp8_v2(x, scale=None, stochastic_rounding=False, is_amax=False, dtype=None, scale_shape=None):
    """It multiplies by the scale, and saturates. The dtypes of these three are checked in backend/fp8_ops.cpp."""
    require(x.dtype in WIDE and not stochastic_rounding, "float32 or bfloat16 in, rounded to nearest")
    amax = x.abs().max().float() if is_amax else torch.empty(0)
    return scaled_by(x.float(), scale).clamp(-largest(dtype), largest(dtype)).to(dtype), amax


@op(
    "cast_from_fp8(Tensor input, Tensor? scale, ScalarType out_dtype, int[]? scale_shape=None) -> Tensor",
    "Tensor? scale",
    "float scale",
)
def cast_from_fp8(x, scale, out_dtype, scale_shape=None):
    require(out_dtype in WIDE, "float32 or bfloat16 out")
    return scaled_by(decoded(x), scale).to(out_dtype)


@op(
    "fp8_gemm_v2(Tensor A, bool trans_A, Tensor B, bool trans_B, Tensor? D, ScalarType out_dtype, "
    "Tensor? A_scale_inv=None, Tensor? B_scale_inv=None, Tensor? bias=None, bool accumulate=False, "
    "int[]? B_scale_shape=None) -> Tensor",
    "Tensor? A_scale_inv=None, Tensor? B_scale_inv=None",
    "float A_scale_inv, float B_scale_inv",
)
def fp8_gemm_v2(
    a, trans_a, b, trans_b, d, out_dtype, a_scale=None, b_scale=None, bias=None, accumulate=False, shape=None
):
    """Despite their names, the scales are the dequantisation multipliers."""
    require(out_dtype in WIDE, "float32 or bfloat16 out")
    require(d is not None or not accumulate, "accumulating needs D")
    product = decoded(a.mT if trans_a else a) @ decoded(b.mT if trans_b else b)
    scaled = scaled_by(scaled_by(product, a_scale), b_scale)
    return (scaled + (0 if bias is None else bias) + (d if accumulate else 0)).to(out_dtype)


def nibbles(packed):
    require(packed.dtype == torch.int32, "eight 4-bit values are packed into each int32")
    return torch.stack([packed >> shift & 15 for shift in range(0, 32, 4)], -1).flatten(-2)


@op("convert_from_uint4(Tensor input, Tensor scale, Tensor? zero_point, ScalarType out_dtype) -> Tensor")
def convert_from_uint4(packed, scale, zero_point, out_dtype):
    """Packed along the last axis, lowest first, in groups along the first (any_mode/test_hpu_convert_from_int4.py)."""
    require(card.builds_graph() and card.NAME != "GAUDI", "int4 needs a graph, on Gaudi 2 or later")
    require(out_dtype in WIDE and scale.dtype == out_dtype, "the scales have the result's dtype, float32 or bfloat16")
    codes = nibbles(packed)
    zeros = torch.zeros_like(scale) if zero_point is None else nibbles(zero_point)
    require(zeros.shape == scale.shape and scale.shape[1:] == codes.shape[1:], "scales and zeros are [groups, N]")
    require(len(codes) % len(scale) == 0, "the groups are whole")
    grouped = codes.unflatten(0, (len(scale), -1))
    return ((grouped - zeros[:, None]).to(out_dtype) * scale[:, None]).flatten(0, 1)


def block_softmax_adjustment(maxes, sums, groups, batch_size, out_shape=None):
    """Each block's factor. The checks are those of BlockSoftmaxAdjustmentMeta, in hpu_ops/backend.

    The arithmetic is that of any_mode/test_hpu_block_softmax_adjustment.py, which leaves out Gaudi 2. Its precision
    inside is not known, and is float32 here.
    """
    require(card.NAME == "GAUDI3", "block_softmax_adjustment needs Gaudi 3")
    require(maxes.dtype in WIDE and sums.dtype == maxes.dtype, "maxima and sums are alike, float32 or bfloat16")
    require(out_shape is not None or (maxes.dim() == 5 and maxes.shape == sums.shape), "5 axes, or an out_shape")
    require(groups.shape == maxes.shape[:1], "one group for each block")
    require(groups.is_meta or bool(((groups >= -1) & (groups < batch_size)).all()), "a group is a sequence, or -1")
    groups, peaks = groups.long() % (batch_size + 1), maxes.float()
    blank = peaks.new_zeros(batch_size + 1, *maxes.shape[1:])
    spread = groups.view(-1, *[1] * (maxes.dim() - 1)).expand_as(peaks)
    factors = (peaks - (blank - torch.inf).scatter_reduce(0, spread, peaks, "amax")[groups]).exp()
    factors = factors / blank.index_add(0, groups, factors * sums)[groups]
    return factors.masked_fill(spread == batch_size, torch.nan).to(maxes.dtype).view(out_shape or maxes.shape)


# vllm-gaudi's extension/features.py has the release.
if card.RELEASE >= (1, 22):
    op(
        "block_softmax_adjustment(Tensor block_maxes, Tensor block_sums, Tensor block_groups, int batch_size, "
        "int[]? out_shape=None) -> Tensor"
    )(block_softmax_adjustment)
