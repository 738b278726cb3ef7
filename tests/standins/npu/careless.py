"""The npu adapter with three of Ascend's conventions mistaken, each in calls of its own."""

from types import SimpleNamespace

from backends.npu import NpuBackend


class Careless(NpuBackend):
    @property
    def ops(self):
        real = super().ops

        def true_attends(*args, atten_mask, **options):
            return real.npu_fusion_attention(*args, atten_mask=~atten_mask, **options)

        def top_left(*args, **options):
            return real.npu_fused_infer_attention_score(*args, **options | {"sparse_mode": 2})

        def query_heads_first(num_heads, num_kv_heads, **options):
            real._npu_paged_attention(num_kv_heads=num_heads, num_heads=num_kv_heads, **options)

        return SimpleNamespace(
            npu_fusion_attention=true_attends,
            npu_fused_infer_attention_score=top_left,
            _npu_paged_attention=query_heads_first,
        )
