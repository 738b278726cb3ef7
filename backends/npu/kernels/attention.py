"""Dense and packed attention, and the merge of two results."""

from typing import Any

import torch
from torch import Tensor

from backends.kernels import visible_keys
from backends.npu.kernels.common import steps
from backends.npu.kernels.infer import EXPANDED, GIVEN_MASK, LONGEST_DECODE, MOST_HEADS, MOST_SEQUENCES, NpuInfer
from backends.preconditions import require
from backends.spec import Unsupported

#: The most sequences in one packed call of `npu_fusion_attention`.
FUSION_BATCH = 1024
#: `inner_precise` for a mask that may hide a whole row.
HIDDEN_ROWS = 2


def too_few_keys(query_totals: list[int], lengths: list[int]) -> list[int]:
    """The lengths of the sequences that have more queries than keys."""
    return [length for queries, length in zip(steps(query_totals), lengths, strict=True) if queries > length]


def in_batches(totals: list[int], most: int) -> list[list[int]]:
    """Running totals, cut into those of at most so many sequences. Each part starts with the last one's end."""
    sequences = len(totals) - 1
    return [totals[first : first + most + 1] for first in range(0, max(1, sequences), most)]


def ends_within(totals: list[int]) -> list[int]:
    """A part's totals as both packed kernels take them: counted from its start, and without the leading 0."""
    return [total - totals[0] for total in totals[1:]]


class NpuAttention(NpuInfer):
    def _decline_cap(self, softcap: float | None) -> None:
        """The engine drops a cap without a word, so a pass in plain ops would mislead."""
        if softcap is not None:
            raise Unsupported("no attention kernel of Ascend's takes a soft cap")

    def infer_takes_lengths(self, query_totals: list[int], lengths: list[int]) -> bool:
        """In a causal call. Of a sequence with too few keys but some, infer would align the mask top left."""
        short = too_few_keys(query_totals, lengths)
        return not short or (not any(short) and self.infer_takes_padding)

    def fusion(
        self, q: Tensor, k: Tensor, v: Tensor, layout: str, causal: bool, window: int | None, **options: Any
    ) -> Tensor:
        require("npu_fusion_attention", q, k, not_empty=True)
        if q.shape[1] > MOST_HEADS:
            raise Unsupported(f"Ascend's attention takes at most {MOST_HEADS} heads")
        options |= self.sparsity(causal, window, "pre_tockens", "next_tockens")
        out: Tensor = self.fused("npu_fusion_attention", q, k, v, q.shape[1], layout, **options)[0]
        return out

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float,
        causal: bool,
        window: int | None,
        mask: Tensor | None,
        *,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        lse: bool = False,
        unequal_heads: bool = False,
    ) -> Any:
        self._decline_cap(softcap)
        queries, keys = q.shape[2], k.shape[2]
        # For a lone query infer ignores `sparse_mode`. Such a query sees every key, unless there is a window.
        has_sizes = len(q) <= MOST_SEQUENCES and (queries != 1 or (window is None and keys <= LONGEST_DECODE))
        infers = mask is None and has_sizes and self.infer_takes(q, k.shape[1])
        if not self.is_a2_or_later or (self.static and not infers):
            # torch's own attention leads to `npu_fusion_attention`, which older chips lack and graphs do not take.
            # The base class takes plain ops for unequal heads.
            unequal_heads = True
        # The engine has these options only in packed calls.
        if sinks is not None or lse or unequal_heads:
            return super().attend(
                q, k, v, scale, causal, window, mask, sinks=sinks, lse=lse, unequal_heads=unequal_heads
            )
        if mask is not None:
            visible = visible_keys(queries, keys, causal, window, mask, q.device)
            assert visible is not None
            # A mask with heads must have the batch too.
            hidden = (~visible).expand(len(q) if visible.shape[1] > 1 else -1, -1, -1, -1).contiguous()
            given = {"atten_mask": hidden, "sparse_mode": GIVEN_MASK, "inner_precise": HIDDEN_ROWS}
            return self.fusion(q, k, v, "BNSD", False, None, scale=scale, **given)
        if infers:
            return self.infer(q, k, v, causal and queries != 1, window, None, scale=scale, input_layout="BNSD")[0]
        return self.fusion(q, k, v, "BNSD", causal, window, scale=scale)

    def _infer_packed(
        self, q: Tensor, k: Tensor, v: Tensor, causal: bool, window: int | None, sinks: Tensor | None, **options: Any
    ) -> list[Tensor]:
        heads = q.shape[1]
        # The engine's latent prefill passes the rotary part on its own, where the heads are a power of two.
        if q.shape[2] != v.shape[2] and heads == k.shape[1] and heads.bit_count() == 1 and sinks is None:
            options |= {"query_rope": q[..., EXPANDED:].contiguous(), "key_rope": k[..., EXPANDED:].contiguous()}
            q, k = q[..., :EXPANDED], k[..., :EXPANDED]
        return self.infer(q, k, v, causal, window, sinks, input_layout="TND", **options)

    def varlen_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cu_seqlens_q: Tensor,
        cu_seqlens_k: Tensor,
        *,
        scale: float,
        causal: bool = False,
        window: int | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        lse: bool = False,
    ) -> Any:
        self._decline_cap(softcap)
        if self.static:
            raise Unsupported("packed prefill reads its lengths on the host, so it stays out of graphs")
        rows, keys = cu_seqlens_q.tolist(), cu_seqlens_k.tolist()
        lengths = steps(keys)
        is_equal = v.shape[2] == q.shape[2]
        if is_equal:
            has_heads = self.infer_takes_packed(q, k.shape[1], window, sinks)
        else:
            has_heads = self.infer_takes_expanded(q, v, sinks)
        has_keys = len(k) > 0 and (not causal or self.infer_takes_lengths(rows, lengths))
        # Whether the kernel's log-sum-exp counts the sink is not documented.
        infers = has_heads and has_keys and not (lse and sinks is not None)
        is_plain = is_equal and sinks is None and not lse
        fuses = self.is_a2_or_later and is_plain and not (causal and too_few_keys(rows, lengths))
        if not (infers or fuses):
            return super().varlen_attention(
                q, k, v, cu_seqlens_q, cu_seqlens_k, scale=scale, causal=causal, window=window, sinks=sinks, lse=lse
            )

        def call(rows: list[int], keys: list[int]) -> list[Tensor]:
            query, key, value = q[rows[0] : rows[-1]], k[keys[0] : keys[-1]], v[keys[0] : keys[-1]]
            ends, key_ends = ends_within(rows), ends_within(keys)
            if not infers:
                totals = {"actual_seq_qlen": ends, "actual_seq_kvlen": key_ends}
                return [self.fusion(query, key, value, "TND", causal, window, scale=scale, **totals)]
            options: dict[str, Any] = {"actual_seq_lengths": ends, "actual_seq_lengths_kv": key_ends}
            if lse:
                options["softmax_lse_flag"] = True
            return self._infer_packed(query, key, value, causal, window, sinks, scale=scale, **options)

        most = self.infer_batch if infers else FUSION_BATCH
        results = list(map(call, in_batches(rows, most), in_batches(keys, most)))
        out = results[0][0] if len(results) == 1 else torch.cat([result[0] for result in results])
        if not lse:
            return out
        log_sums = torch.cat([result[1] for result in results])[..., 0]
        # Infer marks a query with no key by +inf.
        return out, log_sums.masked_fill(log_sums == torch.inf, -torch.inf)

    def merge_attention(self, out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
        size = out_a.shape[2]
        # A graph could not decline the step in which a part has no keys.
        if self.static or size % 8 or size > 512 or not self.has("npu_attention_update"):
            return super().merge_attention(out_a, lse_a, out_b, lse_b)
        if (torch.minimum(lse_a, lse_b) == -torch.inf).any():
            raise Unsupported("npu_attention_update documents no way to ignore a part that has no keys")
        log_sums = [t.flatten().contiguous() for t in (lse_a, lse_b)]
        parts = [t.float().flatten(0, 1).contiguous() for t in (out_a, out_b)]  # The engine merges in float32.
        out, lse = self.fused("npu_attention_update", log_sums, parts, update_type=1)
        return out.reshape(out_a.shape).to(out_a.dtype), lse.reshape(lse_a.shape)
