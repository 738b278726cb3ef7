"""`npu_fused_infer_attention_score`, which hands a call to one of several kernels.

Paths are under OT attention/fused_infer_attention_score/op_host, and `*` stands for that op's name. Its definition
makes every input contiguous, so strides are free.
"""

from itertools import pairwise

import torch
from ascend_checks import HALF, limits, same_dtype
from ascend_host import SINCE_A2, host, need

INFER = "npu_fused_infer_attention_score"
TRIANGLE, WORKSPACE = 2048, 512


def forms(op):
    return f"npu::{op}", f"npu::{op}.out", f"npu::_{op}_get_max_workspace"


def steps(totals, tokens):
    """arch22/*_tiling_check_feature.cpp, CheckFeatureActualSeqLensQData."""
    need(totals, "TND needs the lengths of its sequences")
    lengths = [end - start for start, end in pairwise([0, *totals])]
    need(min(lengths) >= 0 and totals[-1] == tokens, "lengths are running totals")
    return lengths


def with_first_names(a):
    """The second version of the op renames these arguments, and adds the sink."""
    if hasattr(a, "num_query_heads"):
        a.num_heads, a.scale, a.softmax_lse_flag = a.num_query_heads, a.softmax_scale, a.return_softmax_lse
        a.actual_seq_lengths, a.actual_seq_lengths_kv = a.actual_seq_qlen, a.actual_seq_kvlen
    else:
        a.learnable_sink = None
    a.kv_heads = a.num_key_value_heads or a.num_heads
    a.input_layout, _, a.output_layout = a.input_layout.partition("_")
    return a


def measure(a):
    """*_tiling_info_parser.cpp."""
    need(a.input_layout in ("BNSD", "TND"), "only BNSD and TND are stood in for")
    need(a.query.dim() == len(a.input_layout) and a.query.shape[1] == a.num_heads, "the query does not fit its layout")
    need(a.num_heads % a.kv_heads == 0, "query heads are a multiple of KV heads")
    a.is_packed, a.is_paged, a.has_rope = a.input_layout == "TND", a.block_table is not None, a.query_rope is not None
    a.size = a.query.shape[-1]
    a.value_size = a.value.shape[-1] * a.size // a.key.shape[-1]
    a.queries = steps(a.actual_seq_lengths, len(a.query)) if a.is_packed else [a.query.shape[2]] * len(a.query)
    if a.is_paged:
        a.keys = a.actual_seq_lengths_kv
    else:
        need(a.key.shape[1] == a.kv_heads and a.key.shape[-1] == a.size, "the key does not match the query")
        need(a.key.shape[:-1] == a.value.shape[:-1], "key and value must match")
        a.keys = steps(a.actual_seq_lengths_kv, len(a.key)) if a.is_packed else [a.key.shape[2]] * len(a.key)
    need(a.keys is not None and len(a.keys) == len(a.queries), "queries and keys name the same sequences")
    a.is_lone = max(a.queries) == 1


def check_pages(a):
    """arch22/*_tiling_check_consistency.cpp, and checkers/paged_attention_checker.cpp."""
    table = a.block_table
    cache = a.key.transpose(1, 2) if a.key.dim() == 4 else a.key.unflatten(2, (a.kv_heads, -1))
    need(table.dtype == torch.int32 and table.dim() == 2 and table.numel(), "the table is int32, 2-D and not empty")
    need(len(table) == len(a.keys), "the table has a row for each sequence")
    need(cache.shape[1:] == (a.block_size, a.kv_heads, a.size), "a cache is BnBsH or BnNBsD")
    need(0 <= min(a.keys) <= max(a.keys) <= table.shape[1] * a.block_size, "KV lengths are plain ones")


def check_mask(a):
    """arch22/*_tiling_check_consistency.cpp, CheckAttentionMask; checkers/mask_checker.cpp."""
    mask = a.atten_mask
    need(a.sparse_mode in range(5) and (mask is not None or a.sparse_mode == 0), "this sparse_mode needs a mask")
    if mask is None:
        return
    same_dtype((torch.bool, torch.int8, torch.uint8), mask)
    if a.sparse_mode >= 2:
        need(mask.shape[-2:] == (TRIANGLE, TRIANGLE) and mask.numel() == TRIANGLE**2, "the mask is 2048 x 2048")
        return
    need(not a.is_packed, "TND takes only the triangle")
    takes_2d = host.family != "950" and not a.has_rope and not a.is_lone
    leading = [(1,), (len(a.query),), (1, 1), (len(a.query), 1), *([()] if takes_2d else [])]
    need(mask.shape[:-2] in leading, "the mask is BSS or B1SS, with a batch of 1 or B")
    need(mask.shape[-2] >= a.queries[0] and mask.shape[-1] >= max(a.keys), "the mask covers every query and key")


def check_rope(a):
    """arch22/*_tiling_check_feature.cpp, CheckFeatureHeadDim and CheckFeatureAxisInfo; checkers/common_checker.cpp."""
    same_dtype(HALF, a.query, a.query_rope, a.key, a.key_rope)
    for rope, rest in (a.query_rope, a.query), (a.key_rope, a.key):
        need(rope.shape == (*rest.shape[:-1], 64), "a rotary part is 64 wide, and otherwise like its tensor")
    need(a.size == a.value_size and a.size in (128, 512), "with rotary parts, D is 128 or 512")
    if a.size == 512:
        need(a.num_heads in (1, 2, 4, 8, 16, 32, 64, 128) and a.kv_heads == 1, "N is a power of 2, over one KV head")
        need(a.sparse_mode in (0, 3, 4) and a.learnable_sink is None, "D of 512 takes modes 0, 3 and 4, and no sink")
        need(host.toolkit >= (8, 5) or not a.softmax_lse_flag, "D of 512 gives no softmax_lse")  # Page.


def check_int8(a):
    """OT attention/incre_flash_attention/op_host/*_tiling_check.cpp, and checkers/dequant_checker.cpp."""
    scales = a.key_antiquant_scale, a.value_antiquant_scale
    need(a.is_paged and not a.is_packed and a.is_lone, "int8 pages take lone queries, outside TND")
    need(a.block_size in range(32, 513, 32), "with int8, block_size is a multiple of 32, up to 512")
    need(a.size in range(32, 513, 32) and a.num_heads <= 64 * a.kv_heads, "D is 32-aligned; 64 heads a group")  # Page.
    need(a.key_antiquant_mode == a.value_antiquant_mode == 0, "only scales per channel are stood in for")
    need(all(t is not None and t.shape == (1, a.kv_heads, 1, a.size) for t in scales), "both scales are [1, Nkv, 1, D]")
    same_dtype(HALF, a.query, *scales)


def is_split_fuse(a):
    """*_tiling.cpp, IsUsingFAI: the kernel that takes any head size."""
    fits = a.is_packed and not a.has_rope and a.size == a.value_size <= 256
    fits = fits and (not a.is_paged or (a.key.dim() == 3 and a.block_size in range(16, 513, 16)))
    is_grouped, sink = a.num_heads > a.kv_heads, a.learnable_sink
    if not fits or host.toolkit < (8, 5) or (is_grouped and a.inner_precise):
        return False
    if host.toolkit < (9, 0):
        return is_grouped and sink is None and a.sparse_mode in (0, 3)
    return a.sparse_mode in (0, 3, 4) and not (sink is not None and a.size == 64 and sink.dtype == torch.bfloat16)


def check_split_fuse(a):
    """*_tiling.cpp, CheckFAILearnableSink."""
    if a.learnable_sink is not None:
        same_dtype(HALF, a.query, a.learnable_sink)
    # Nothing checks this. For more queries than keys, op_kernel/flash_attention_regular.h aligns the mask top left.
    need(not a.sparse_mode or all(q <= k or not k for q, k in zip(a.queries, a.keys, strict=True)), "too few keys")


def is_general(a):
    """arch22/*_tiling_v3.cpp, RouteToFia. From 9.0 it takes whatever is left."""
    if host.toolkit >= (9, 0):
        return True
    return host.toolkit >= (8, 5) and (a.has_rope or a.size != a.value_size or a.size in (64, 128))


def check_general(a):
    """arch22/*_tiling_check_feature.cpp."""
    need(not a.is_paged or a.block_size in range(16, 1025, 16), "block_size is a multiple of 16, up to 1024")
    need(a.size == a.value_size or (a.size, a.value_size) == (192, 128), "unequal head sizes are 192 and 128")
    need(a.has_rope or not a.is_packed or a.value_size in (64, 128, 192), "here TND takes heads of 64, 128 or 192")
    if a.learnable_sink is not None:
        same_dtype([torch.bfloat16], a.learnable_sink)


def check_oldest(a):
    """OT attention/prompt_flash_attention/op_host/*_tiling.cpp, CheckInputShapeWhenLayoutIsTND, and the page."""
    need(a.num_heads <= 256 and (a.has_rope or a.num_heads <= 64 * a.kv_heads), "256 heads, and 64 a group")
    if a.is_paged:
        sizes = (16, 128) if a.has_rope else (128, 512, 1024)
        need(a.block_size in sizes, f"block_size is one of {sizes}")
        need(sum(-(-keys // a.block_size) for keys in a.keys) <= len(a.key), "the batch outnumbers the blocks")
    if not a.is_packed:
        need(a.size == a.value_size, "key and value must match")
        need(not a.is_lone or max(a.keys) <= 262144, "a lone query has up to 262144 keys")
        return
    need(len(a.queries) <= 4096, "TND takes 4096 sequences")
    if a.size == 512:
        return
    same_dtype([torch.bfloat16], a.query)
    sizes = [(192, 192), (192, 128), *([(128, 128)] if host.toolkit >= (8, 3) or a.has_rope else [])]
    need((a.size, a.value_size) in sizes, f"TND takes head sizes {sizes}")
    if a.value_size == 192:
        is_plain = a.num_heads == a.kv_heads and not a.is_paged and a.sparse_mode != 4
        need(is_plain, "values of 192 take no grouped heads, pages or band")
    need(a.sparse_mode != 3 or all(q <= k for q, k in zip(a.queries, a.keys, strict=True)), "too few keys")
    if a.learnable_sink is not None:
        same_dtype([torch.bfloat16], a.learnable_sink)


def check_950(a):
    """checkers/{common,paged_attention,learnable_sink}_checker.cpp."""
    if a.size != a.value_size and (a.size, a.value_size) != (192, 128):
        need(max(a.size, a.value_size) <= 128 and not a.is_paged and a.sparse_mode != 4, "unequal head sizes")
    if a.is_paged:
        blocks = range(16, 513, 16) if a.is_lone else range(128, 1025, 128)
        blocks = range(16, 1025, 16) if a.has_rope or a.size in (64, 128) else blocks
        need(a.block_size in blocks, f"for this head size, block_size is in {blocks}")
    if a.learnable_sink is not None:
        same_dtype(HALF, a.query, a.learnable_sink)
        need(a.size in (64, 128, 192) and a.value_size in (64, 128), "learnable_sink needs values of 64 or 128")
        need(a.inner_precise == 0, "learnable_sink needs inner_precise=0")


@limits(*forms(INFER), on=SINCE_A2)
def infer_attention(a):
    with_first_names(a)
    same_dtype(HALF, a.query)
    same_dtype([a.query.dtype, torch.int8], a.key, a.value)
    need((a.query_rope is None) == (a.key_rope is None), "query_rope and key_rope go together")
    if hasattr(a, "out"):
        need(host.toolkit >= (8, 3), "the form for graphs is not in this CANN release")  # Page.
        need(a.workspace is not None and len(a.workspace) == WORKSPACE, "the workspace is the largest one")
    if not a.query.numel():
        return
    measure(a)
    # checkers/common_checker.cpp, CheckAxis; arch22/*_tiling_check_feature.cpp, CheckFeatureAxisInfo.
    need(len(a.queries) <= 65536 and a.size <= 512, "B is at most 65536, and D at most 512")
    need(a.size % 16 == 0, "D is 16-aligned")  # Checked for some kernels. The page asks it of all.
    need(not a.output_layout or a.size == 512, "only latent attention is stood in for with the heads first")
    need(a.learnable_sink is None or a.learnable_sink.shape == (a.num_heads,), "learnable_sink is [N]")
    check_mask(a)
    if a.is_paged:
        check_pages(a)
        need(not a.is_lone or a.key.numel() < 2**31, "in decode, a cache's size fits int32")  # Page.
        need(a.key.dim() == 4 or a.key.shape[2] <= 65535, "a token's keys are at most 65535 numbers")  # Page.
    if a.has_rope:
        check_rope(a)
    if a.key.dtype == torch.int8:
        check_int8(a)
    elif host.family == "950":
        check_950(a)
    elif is_split_fuse(a):
        check_split_fuse(a)
    elif is_general(a):
        check_general(a)
    else:
        check_oldest(a)


limits(*forms(f"{INFER}_v2"), on=SINCE_A2, since=(8, 3))(infer_attention)
