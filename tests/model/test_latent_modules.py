"""The references of latent attention, the indexer and the sampler's filters against Hugging Face transformers."""

from types import SimpleNamespace

import pytest
import torch

from conformance.ops.latent import reference
from conformance.ops.sampling import choices
from conformance.ops.sampling.reference import nucleus

pytestmark = pytest.mark.heavy("weights")

TOKENS, BLOCK, HEADS, RANK, PLAIN, ROTATED, INDEX_HEAD = 24, 4, 4, 32, 16, 8, 16


def run_layer(monkeypatch, index_topk):
    """One layer of DeepSeek V3.2, with what went into its attention and indexer and what came out."""
    from transformers.models.deepseek_v32 import modeling_deepseek_v32 as modeling

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 32, "vocab_size": 64, "num_hidden_layers": 1, "q_lora_rank": 24}
    sizes |= {"num_attention_heads": HEADS, "num_key_value_heads": HEADS, "kv_lora_rank": RANK, "v_head_dim": 12}
    sizes |= {"qk_nope_head_dim": PLAIN, "qk_rope_head_dim": ROTATED, "index_head_dim": INDEX_HEAD, "index_n_heads": 16}
    config = modeling.DeepseekV32Config(**sizes, index_topk=index_topk, initializer_range=0.3)
    model = modeling.DeepseekV32Model(config).eval()
    seen = SimpleNamespace(modeling=modeling, attention=model.layers[0].self_attn)
    select = modeling.select_indexer_tokens

    def noting_scores(scores, *args, **kwargs):
        seen.scores = scores[0].clone()
        return select(scores, *args, **kwargs)

    def note(_, args, kwargs, out):
        seen.x, seen.rotation, seen.out = kwargs["hidden_states"], kwargs["position_embeddings"], out[0][0]

    monkeypatch.setattr(modeling, "select_indexer_tokens", noting_scores)
    seen.attention.register_forward_hook(note, with_kwargs=True)
    seen.attention.indexer.register_forward_hook(lambda _, args, out: setattr(seen, "indices", out[0]))
    model(torch.randint(64, (1, TOKENS)), use_cache=False)
    seen.compressed_q = seen.attention.q_a_layernorm(seen.attention.q_a_proj(seen.x))
    return seen


def paged(rows):
    order = torch.randperm(TOKENS // BLOCK)
    return rows.unflatten(0, (-1, BLOCK))[order], order.argsort().int()[None]


@pytest.mark.parametrize("index_topk", [TOKENS, 7])
@torch.no_grad()
def test_latent_attention_with_absorbed_weights_is_deepseeks_attention(monkeypatch, index_topk):
    seen = run_layer(monkeypatch, index_topk)
    layer = seen.attention
    q = layer.q_b_proj(seen.compressed_q).view(1, TOKENS, HEADS, -1).transpose(1, 2)
    latent, k_rotated = layer.kv_a_proj_with_mqa(seen.x).split([RANK, ROTATED], -1)
    rotated = seen.modeling.apply_rotary_pos_emb_interleave(q[..., PLAIN:], k_rotated[:, None], *seen.rotation)
    up_k, up_v = layer.kv_b_proj.weight.view(HEADS, -1, RANK).split(PLAIN, 1)
    absorbed = torch.cat([q[0, ..., :PLAIN] @ up_k, rotated[0][0]], -1).transpose(0, 1).contiguous()
    cache, table = paged(torch.cat([layer.kv_a_layernorm(latent)[0], rotated[1][0, 0]], -1))
    options = {"cu_seqlens_q": torch.tensor([0, TOKENS]), "indices": seen.indices if index_topk < TOKENS else None}
    mixed = reference.latent_attention(
        absorbed, cache, table, torch.tensor([TOKENS]), scale=layer.scaling, value_size=RANK, **options
    ).values()
    out = layer.o_proj(torch.einsum("thr,hvr->thv", mixed.float(), up_v).flatten(1))
    torch.testing.assert_close(out, seen.out, rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_index_scores_and_top_k_are_deepseeks_indexer(monkeypatch):
    seen = run_layer(monkeypatch, 7)
    indexer = seen.attention.indexer
    q = indexer.wq_b(seen.compressed_q).view(1, TOKENS, -1, INDEX_HEAD)
    k = indexer.k_norm(indexer.wk(seen.x))[:, :, None]
    rotated = seen.modeling.apply_rotary_pos_emb(q[..., :ROTATED], k[..., :ROTATED], *seen.rotation, unsqueeze_dim=2)
    q[..., :ROTATED], k[..., :ROTATED] = rotated
    weights = indexer.weights_proj(seen.x)[0] * indexer.n_heads**-0.5 * indexer.softmax_scale
    cache, table = paged(k[0, :, 0])
    lengths = torch.arange(1, TOKENS + 1)
    scores = reference.index_scores(q[0], weights, cache, table.expand(TOKENS, -1), lengths).values().float()
    torch.testing.assert_close(scores.tril(), seen.scores.tril(), rtol=1e-4, atol=1e-4)
    assert torch.equal(choices.top_k(scores, 7, lengths=lengths).sort().values, seen.indices.sort().values)


@pytest.mark.parametrize(("top_k", "top_p"), [(5, 1.0), (0, 0.6), (20, 0.8), (500, 0.95), (3, 1e-6)])
def test_the_nucleus_is_what_the_logits_processors_keep(top_k, top_p):
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    logits = 2 * torch.randn(16, 100, generator=torch.Generator().manual_seed(0))
    kept = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 100)(None, logits))
    for row, theirs in zip(logits, kept, strict=True):
        ours = nucleus(row, top_k, top_p)
        stays = theirs.isfinite().numpy()
        assert set(ours.tokens[ours.is_sure]) <= set(stays.nonzero()[0]) <= set(ours.tokens)
        assert ours.is_sure[:-1].all(), "without ties, rounding leaves at most the last token in doubt"
        weights = ours.weights * stays[ours.tokens]
        assert weights / weights.sum() == pytest.approx(theirs.softmax(0)[ours.tokens].numpy(), rel=1e-5)
