"""Routers whose choice no rounding can change.

Under a random router a right engine picks another expert for some tokens, and those rows are as far off as any
mistake's. So each router reads lanes of the residual stream that only the embedding writes, and each token has
values there whose choice is clear.
"""

from typing import Any

import torch
from torch import Tensor

from conformance.engine.families import EXPERTS, LAYERS, VOCABULARY, WIDTH
from conformance.oracle.draw import Draw

#: The norm before a router multiplies the lanes by a factor in this range.
FACTORS = (0.33, 0.4, 0.5, 0.65, 0.8, 1.0, 1.1)
#: The least lead of what is chosen over what is not: about five times what bfloat16 can move it.
LOGIT_LEAD, SIGMOID_LEAD = 0.08, 0.03
#: Rows of logits that are drawn, of which the tokens get those whose choice is clear.
CANDIDATES = 40_000
#: The lanes of all the routers.
RESERVED = slice(0, LAYERS * EXPERTS)


def best(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Which are the best, and their lead over the next."""
    *_, last_chosen, first_left_out = scores.topk(count + 1).values.unbind(1)
    return scores >= last_chosen[:, None], last_chosen - first_left_out


def choice(logits: Tensor, bias: Tensor, config: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Each row's experts, and whether that choice is clear."""
    if "n_group" not in config:
        chosen, lead = best(logits + bias, config["num_experts_per_tok"])
        return chosen, lead > LOGIT_LEAD
    groups = (logits.sigmoid() + bias).unflatten(1, (config["n_group"], -1))
    open_groups, group_lead = best(groups.topk(2).values.sum(-1), config["topk_group"])
    scores = groups.masked_fill(~open_groups[:, :, None], -torch.inf).flatten(1)
    chosen, lead = best(scores, config["num_experts_per_tok"])
    return chosen, torch.minimum(lead, group_lead) > SIGMOID_LEAD


def clear_logits(draw: Draw, bias: Tensor, config: dict[str, Any]) -> Tensor:
    """A row for each token."""
    candidates = draw.normal([CANDIDATES, EXPERTS], torch.bfloat16).float()
    for factor in FACTORS:
        chosen, is_clear = choice(candidates * factor, bias, config)
        unchanged = (chosen == choice(candidates, bias, config)[0]).all(-1)
        candidates = candidates[is_clear & unchanged]
    return candidates[torch.arange(VOCABULARY) % len(candidates)]


def reserve_lanes(weights: dict[str, Tensor], config: dict[str, Any], unit_norm: float, draw: Draw) -> None:
    """In place. `unit_norm` is the weight at which the family's norms scale by 1."""
    for name, weight in weights.items():
        is_transposed = name.endswith("down_proj") and f"{name}_bias" in weights  # As gpt-oss stores its experts.
        if is_transposed or name.endswith(("o_proj.bias", "down_proj_bias")):
            weight[..., RESERVED] = 0
        elif name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight", "down_proj")):
            weight[..., RESERVED, :] = 0
    for layer in range(LAYERS):
        prefix = f"model.layers.{layer}"
        lanes = slice(layer * EXPERTS, (layer + 1) * EXPERTS)
        router = f"{prefix}.mlp.gate" if f"{prefix}.mlp.gate.weight" in weights else f"{prefix}.mlp.router"
        bias = weights.get(f"{router}.bias", weights.get(f"{router}.e_score_correction_bias", torch.zeros(EXPERTS)))
        weights[f"{router}.weight"][:] = torch.eye(WIDTH)[lanes]
        weights[f"{prefix}.post_attention_layernorm.weight"][lanes] = unit_norm
        weights["model.embed_tokens.weight"][:, lanes] = clear_logits(draw, bias.float(), config)
