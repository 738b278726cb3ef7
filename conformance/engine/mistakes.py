"""Mistakes that engines are known to make, as changes to the reference. One that explains an error gives it a name."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from conformance.engine import reference
from conformance.engine.checkpoint import Checkpoint
from conformance.engine.families import CONTEXT, FAMILIES
from conformance.engine.programs import Answer, Settings
from conformance.engine.schemes import decoded

#: Hooks a model for one sequence, given the length of its prompt, and gives the hooks' handles.
Patch = Callable[[Any, int], list[Any]]


@dataclass(frozen=True)
class Mistake:
    as_if: str
    config: dict[str, Any] = field(default_factory=dict)
    weights: dict[str, Tensor] = field(default_factory=dict)
    patch: Patch = lambda model, prompt: []

    def logits(self, checkpoint: Checkpoint, answers: list[Answer]) -> Tensor:
        """In float32, which is ample beside a mistake."""
        changed = replace(checkpoint, config=checkpoint.config | self.config, weights=checkpoint.weights | self.weights)
        model = changed.model(torch.float32)
        hooks: list[Any] = []

        def prepare(answer: Answer) -> dict[str, Any]:
            for hook in hooks:
                hook.remove()
            hooks[:] = self.patch(model, len(answer.request.prompt))
            return {}

        return reference.logits(model, answers, prepare)


def count_sink_per_block(model: Any, prompt: int, *, block_size: int, in_prefill: bool) -> list[Any]:
    """A sink that is counted n times weighs as much as one beside scores that are lower by log n."""

    def lower_scores(_: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        mask = kwargs["attention_mask"]
        positions = torch.arange(mask.shape[-1])
        visible = (mask[0, 0] == 0).sum(-1)
        first_keys = positions + 1 - visible
        blocks = positions // block_size - first_keys // block_size + 1
        if not in_prefill:
            blocks[:prompt] = 1
        return args, kwargs | {"attention_mask": mask - blocks.log()[:, None]}

    return [layer.self_attn.register_forward_pre_hook(lower_scores, with_kwargs=True) for layer in model.model.layers]


def leak_choice_bias(model: Any, _: int) -> list[Any]:
    def reweigh(router: Any, _: Any, outputs: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        logits, _, experts = outputs
        weights = (logits.sigmoid() + router.e_score_correction_bias).gather(1, experts)
        if router.norm_topk_prob:
            weights /= weights.sum(-1, keepdim=True)
        return logits, weights * router.routed_scaling_factor, experts

    return [layer.mlp.gate.register_forward_hook(reweigh) for layer in model.model.layers]


def lose_state(model: Any, prompt: int, *, chunk: int | None) -> list[Any]:
    """After each chunk of the prompt, or with no `chunk` after the whole of it."""
    starts = list(range(0, prompt, chunk)) if chunk else [0, prompt]

    def in_pieces(layer: Any, args: Any, kwargs: dict[str, Any], whole: Tensor) -> Tensor:
        hidden = kwargs["hidden_states"]
        pieces = [hidden[:, start:end] for start, end in pairwise([*starts, None])]
        return torch.cat([layer.forward(piece) for piece in pieces if piece.numel()], 1)

    recurrent = [layer.linear_attn for layer in model.model.layers if hasattr(layer, "linear_attn")]
    return [layer.register_forward_hook(in_pieces, with_kwargs=True) for layer in recurrent]


def of_config(checkpoint: Checkpoint) -> Iterator[Mistake]:
    config = checkpoint.config
    if window := config.get("sliding_window"):
        for other in (window + 1, window - 1):
            yield Mistake(f"the window were {other}, not {window}", {"sliding_window": other})
    # For each key: what it is called, and the settings under which it has no effect.
    ignorable: dict[str, tuple[str, dict[str, Any]]] = {
        "sliding_window": ("the window", {"sliding_window": CONTEXT}),
        "attn_logit_softcapping": ("the soft cap on attention scores", {"attn_logit_softcapping": None}),
        "final_logit_softcapping": ("the soft cap on logits", {"final_logit_softcapping": None}),
        "query_pre_attn_scalar": ("query_pre_attn_scalar", {"query_pre_attn_scalar": config.get("head_dim")}),
        "rope_scaling": ("the scaling of rope", {"rope_scaling": {"rope_type": "default"}}),
        "rope_interleave": ("the interleaving of rope", {"rope_interleave": False}),
        "norm_topk_prob": ("the renormalization of the experts' weights", {"norm_topk_prob": False}),
        "n_group": ("the groups of experts", {"n_group": 1, "topk_group": 1}),
        "routed_scaling_factor": ("routed_scaling_factor", {"routed_scaling_factor": 1.0}),
        "swiglu_limit": ("the clamp in SwiGLU", {"swiglu_limit": 1e9}),
    }
    for key, (feature, without) in ignorable.items():
        if config.get(key):
            yield Mistake(f"{feature} were ignored", without)
    for key, usual in FAMILIES[checkpoint.model_type].config.items():
        if config[key] != usual:
            yield Mistake(f"{key} were {usual}, not {config[key]}", {key: usual})


def of_weights(checkpoint: Checkpoint) -> Iterator[Mistake]:
    # For the end of each name: what it is called, and how to fill it so that it has no effect.
    ignorable: dict[str, tuple[str, Callable[[Tensor], Tensor]]] = {
        # A norm that adds 1 to its weight has weights around 0.
        "k_norm.weight": ("the weight of the keys' norm", lambda t: torch.full_like(t, round(float(t.mean())))),
        "sinks": ("the sinks", lambda t: torch.full_like(t, -1e4)),
        "e_score_correction_bias": ("the bias on the choice of experts", torch.zeros_like),
        "router.bias": ("the router's bias", torch.zeros_like),
        "_proj_bias": ("the experts' biases", torch.zeros_like),
    }
    for ending, (feature, neutral) in ignorable.items():
        if weights := {name: neutral(t) for name, t in checkpoint.weights.items() if name.endswith(ending)}:
            yield Mistake(f"{feature} were ignored", weights=weights)
    quantized = checkpoint.quantized.items()
    if quantized:
        first = {name: decoded(codes, scales[:1, :1]) for name, (codes, scales) in quantized}
        yield Mistake("each weight's first scale held for all of it", weights=first)
    if checkpoint.scheme.weights == "int4":
        shifted = {name: decoded(codes + 1, scales) for name, (codes, scales) in quantized}
        yield Mistake("the zero point were 7, not 8", weights=shifted)


def of_serving(checkpoint: Checkpoint, settings: Settings) -> Iterator[Mistake]:
    endings = {name.rpartition(".")[2] for name in checkpoint.weights}
    if "sinks" in endings:
        per_block = partial(count_sink_per_block, block_size=settings.block_size)
        as_if = f"a sink were counted once per block of {settings.block_size} keys"
        yield Mistake(as_if, patch=partial(per_block, in_prefill=True))
        yield Mistake(f"{as_if} in decode", patch=partial(per_block, in_prefill=False))
    if "e_score_correction_bias" in endings:
        yield Mistake("the bias on the choice of experts were part of their weights", patch=leak_choice_bias)
    if "A_log" in endings:
        yield Mistake("the recurrent state were lost after the prompt", patch=partial(lose_state, chunk=None))
        step = settings.chunk or 0
        # An engine that caches states cuts prompts where a block ends.
        for chunk in sorted({step, step - step % settings.block_size} - {0}):
            as_if = f"the recurrent state were lost between chunks of {chunk} tokens"
            yield Mistake(as_if, patch=partial(lose_state, chunk=chunk))


def known_mistakes(checkpoint: Checkpoint, settings: Settings) -> list[Mistake]:
    """Those that an engine could make with this checkpoint."""
    return [*of_config(checkpoint), *of_weights(checkpoint), *of_serving(checkpoint, settings)]
