"""The kernels of routing and experts, written from the vendor's op reference."""

import torch
from ascend_checks import FLOAT, HALF, SCALAR_TYPES, contiguous, kernel, need, same_dtype

NIBBLES = torch.arange(0, 32, 4, dtype=torch.int32)


@kernel("npu::npu_moe_gating_top_k", since=(8, 3))
def gating_top_k(a):
    same_dtype(FLOAT, a.x, *([] if a.bias is None else [a.bias]))
    need(a.x.dim() == 2 and a.x.shape[1] % a.group_count == 0, "x is [tokens, experts], in equal groups")
    size = a.x.shape[1] // a.group_count
    need(size > 2 and (size + -size % 32) * a.group_count <= 2048, "groups of over 2, up to 2048 when 32-aligned")
    need(1 <= a.k_group <= a.group_count and 1 <= a.k <= size * a.k_group, "k must fit the chosen groups")
    need(a.renorm == 0 and a.norm_type in (0, 1) and a.group_select_mode in (0, 1), "renorm is 0; modes are 0 or 1")
    scores = a.x.float().sigmoid() if a.norm_type else a.x.float().softmax(1)
    ranks = (scores if a.bias is None else scores + a.bias).unflatten(1, (-1, size))
    worth = ranks.topk(1 + a.group_select_mode).values.sum(2)
    kept = worth.argsort(descending=True, stable=True)[:, : a.k_group]
    dropped = torch.ones_like(worth, dtype=torch.bool).scatter(1, kept, False)
    ids = ranks.masked_fill(dropped[..., None], -torch.inf).flatten(1).argsort(descending=True, stable=True)[:, : a.k]
    weights = scores.gather(1, ids)
    if a.norm_type:
        weights /= weights.sum(1, keepdim=True) + a.eps
    return (weights * a.routed_scaling_factor).to(a.x.dtype), ids.int(), scores


@kernel("npu::npu_moe_init_routing_v2")
def init_routing(a):
    same_dtype((*FLOAT, torch.int8), a.x)
    ids = a.expert_idx.flatten()
    need(a.x.dim() == a.expert_idx.dim() == 2 and len(a.x) == len(a.expert_idx), "x is [rows, H], and ids [rows, K]")
    need(ids.dtype == torch.int32 and ids.min() >= 0 and ids.max() < a.expert_num <= 10240, "ids are int32 experts")
    keeps_all = a.active_num in (-1, 0, len(ids)) and a.active_expert_range in ([], [0, a.expert_num])
    is_plain = (a.quant_mode, a.drop_pad_mode, a.row_idx_type) == (-1, 0, 0) and a.expert_tokens_num_type in (0, 1)
    need(keeps_all and is_plain, "only an unquantized gather of every row is stood in for")
    order, counts = ids.argsort(stable=True), ids.bincount(minlength=a.expert_num)
    if a.expert_tokens_num_type == 0:
        counts = counts.cumsum(0)
    if not a.expert_tokens_num_flag:
        counts = counts[:0]
    return a.x[order // a.expert_idx.shape[1]], order.argsort().int(), counts, torch.empty(len(ids))


# The public op is the wheel's own wrapper around this one.
@kernel("npu::_npu_moe_token_unpermute", since=(8, 2))
def unpermute(a):
    rows, places = a.permuted_tokens, a.sorted_indices
    same_dtype(FLOAT, rows)
    same_dtype(FLOAT, a.probs)
    need(rows.dim() == a.probs.dim() == 2 and a.probs.numel() == len(rows), "probs is [tokens, K], one a row")
    need(places.dtype == torch.int32 and places.sort().values.tolist() == list(range(len(rows))), "each row once")
    need(a.probs.shape[1] <= 512 and not a.padded_mode, "K is at most 512, with no padded mode")
    return (rows[places].float().unflatten(0, a.probs.shape) * a.probs[..., None]).sum(1).to(rows.dtype), torch.empty(0)


@kernel("npu::npu_convert_weight_to_int4pack")
def int4pack(a):
    same_dtype([torch.int32], a.weight)
    contiguous(a.weight)
    need(a.weight.dim() == 2 and a.weight.shape[1] % 8 == 0, "weight is 2-D, with a last axis that divides by 8")
    need(a.weight.min() >= -8 and a.weight.max() <= 7, "values are -8 to 7")
    return ((a.weight.unflatten(1, (-1, 8)) & 15) << NIBBLES).sum(2).int()


def only(tensors):
    need(not tensors or len(tensors) == 1, "only single tensors are stood in for")
    return tensors[0] if tensors else None


def product_of(a, x, weight):
    """The reference's table of dtypes. Gives the result's dtype, and the product for one group and its rows."""
    if x.dtype == torch.int8:
        dtype, scale, per_token = SCALAR_TYPES.get(a.output_dtype), only(a.scale), only(a.per_token_scale)
        need(dtype in HALF and weight.dtype == torch.int8 and not a.bias, "only 16-bit results, with no bias")
        same_dtype([torch.bfloat16 if dtype == torch.bfloat16 else torch.float32], scale)
        same_dtype([torch.float32], per_token)
        need(scale.shape == weight.shape[::2] and per_token.shape == x.shape[:1], "scales are [g, n] and [m]")

        def quantized(group, rows):
            return (x[rows].double() @ weight[group].double()).float() * scale[group] * per_token[rows, None]

        return dtype, quantized
    need(not a.scale and not a.per_token_scale, "scale and per_token_scale go with int8")
    if weight.dtype == torch.int32:
        scale, offset = only(a.antiquant_scale), only(a.antiquant_offset)
        same_dtype(HALF, x, scale, offset)
        contiguous(weight, scale, offset)
        need(scale.shape == offset.shape and scale.shape[::2] == (len(weight), 8 * weight.shape[2]), "[g, G, n]")
        need(weight.shape[1] % scale.shape[1] == 0, "G must divide k")

        def antiquantized(group, rows):
            values = (weight[group][..., None] << (28 - NIBBLES) >> 28).view(scale.shape[1], -1, scale.shape[2])
            wide = (values + offset[group][:, None]) * scale[group][:, None]
            return x[rows].float() @ wide.flatten(0, 1).float()

        return x.dtype, antiquantized
    same_dtype(FLOAT, x, weight)
    return x.dtype, lambda group, rows: x[rows].float() @ weight[group].float()


@kernel("npu::npu_grouped_matmul")
def grouped_matmul(a):
    x, weight, bias, sizes = only(a.x), only(a.weight), only(a.bias), a.group_list
    need(a.group_type == 0 and a.split_item in (2, 3) and not a.act_type, "only groups of rows are stood in for")
    need(x.dim() == 2 and weight.dim() == 3 and x.shape[1] == weight.shape[1], "x is [m, k], and weight [g, k, n]")
    need(x.is_contiguous() and (weight.is_contiguous() or weight.mT.is_contiguous()), "only weight may be transposed")
    need(x.shape[1] < 65536 and weight.shape[2 if weight.is_contiguous() else 1] < 65536, "last axes are under 65536")
    need(sizes.dtype == torch.int64 and sizes.shape == weight.shape[:1] and len(sizes) <= 1024, "up to 1024 groups")
    need(a.group_list_type == 0 or (a.group_list_type == 1 and len(sizes) > 1), "totals, or more than one count")
    if a.group_list_type == 0:
        sizes = sizes.diff(prepend=sizes.new_zeros(1))
    need(sizes.min() >= 0 and sizes.sum() == len(x), "the groups cover x")
    dtype, product = product_of(a, x, weight)
    parts = []
    for group, rows in enumerate(torch.arange(len(x)).split(sizes.tolist())):
        if len(rows):
            parts.append(product(group, rows))
    out = torch.cat(parts)
    if bias is not None:
        same_dtype([torch.float16 if dtype == torch.float16 else torch.float32], bias)
        need(bias.shape == (len(weight), out.shape[1]), "bias is [g, n]")
        out += bias.repeat_interleave(sizes, 0)
    return [out.to(dtype)]
