"""The half of a layer that works on each token alone: an MLP, or routed experts."""

import math

from conformance.models.parts import Activation, Elementwise, Experts, Matrix, Norm, Part, Router
from conformance.models.reading import Reading

EXPERT_COUNTS = "n_routed_experts", "moe_num_experts", "num_experts", "num_local_experts"
TOP_KS = "num_experts_per_tok", "top_k_experts", "moe_top_k", "moe_topk", "num_experts_per_token", "experts_per_token"
SHARED_WIDTHS = (
    "shared_expert_intermediate_size",
    "moe_shared_expert_intermediate_size",
    "shared_intermediate_size",
    "share_expert_dim",
)
SCORINGS = {"softmax": "softmax", "sigmoid": "sigmoid", "sqrtsoftplus": "sqrt_softplus"}
GELUS = {"gelu_pytorch_tanh": True, "gelu_new": True, "gelu": False}  #: Whether each is the tanh form.
MOST_EXPERTS = 4096


def activation(at: Reading, width: int) -> Activation:
    text, gated = at.text, at.family.gated
    key = text.which("hidden_activation", "mlp_hidden_act", "hidden_act")
    name = text.word(key, "silu")
    if gated and name in ("silu", "swish", "swigluoai"):
        options = {"limit": text.optional("swiglu_limit"), "alpha": text.optional("swiglu_alpha")}
        if name == "swigluoai" or at.kind == "gpt_oss":
            options["beta"] = 1.0
        return Activation("swiglu", width, tuple((option, value) for option, value in options.items() if value))
    if gated and name in GELUS:
        return Activation("geglu", width, (("tanh", GELUS[name]),))
    if not gated and name == "relu2":
        return Activation("relu2", width, gated=False)
    at.untested.append(f"the activation {name} ({key})")
    return Activation("", width, gated=gated)


def mlp(at: Reading, width: int, module: str) -> list[Part]:
    up, pieces = ("gate_up_proj", 2) if at.family.gated else ("up_proj", 1)
    return [
        Matrix(up, at.hidden, pieces * width, f"{module}.up_proj"),
        Matrix("down_proj", width, at.hidden, f"{module}.down_proj"),
        activation(at, width),
    ]


def dense(at: Reading, width: int = 0) -> list[Part]:
    name = at.text.which("intermediate_size_mlp", "dense_intermediate_size", "intermediate_size")
    if at.text.get(name) is None:
        name = "intermediate_size"
    _, module, _ = at.family.modules
    if module not in ("mixer", "feed_forward"):  # Any other name is that of the family's experts alone.
        module = "mlp"
    return mlp(at, at.split(name, width or at.text.size(name)), module)


def read_groups(at: Reading, experts: int, top_k: int, method: str) -> tuple[int, ...]:
    """The number of groups of experts and how many of them a token may use, or nothing if there are no groups."""
    text = at.text
    count, chosen = text.count("n_group", "num_expert_group"), text.count("topk_group")
    if not text.flag("use_grouped_topk", True) or method == "greedy" or not count or not chosen:
        return ()
    if experts % count or chosen > count or chosen * (experts // count) < top_k:
        raise text.wrong("n_group", "a number of equal groups of which topk_group hold enough experts")
    return count, chosen


def router(at: Reading) -> Router:
    text = at.text
    experts = text.size(text.which(*EXPERT_COUNTS), most=MOST_EXPERTS)
    top_k = text.size(text.which(*TOP_KS), most=experts)
    key = text.which("moe_router_activation_func", "moe_router_activation", "scoring_func")
    scoring, method = text.word(key, "softmax"), text.word("topk_method", "greedy")
    if scoring not in SCORINGS:
        at.untested.append(f"the routing score {scoring} ({key})")
    if method not in ("greedy", "group_limited_greedy", "noaux_tc"):
        at.untested.append(f"the routing {method} (topk_method)")
    groups = read_groups(at, experts, top_k, method)
    return Router(
        experts,
        top_k,
        SCORINGS.get(scoring, "softmax"),
        renormalize=text.flag(text.which("moe_renormalize", "norm_expert_weight", "norm_topk_prob")),
        bias=text.flag(text.which("use_routing_bias", "use_moe_router_bias"), method == "noaux_tc"),
        groups=groups,
        scale=text.number(text.which("routed_scaling_factor", "moe_router_scaling_factor"), 1.0),
    )


def experts(at: Reading) -> list[Part]:
    text, routing = at.text, router(at)
    _, module, shared_module = at.family.modules
    name = text.which("moe_intermediate_size", "expert_intermediate_size", "intermediate_size")
    count, width = routing.experts, text.size(name)
    shared_experts = text.count("n_shared_experts", "num_shared_experts")
    shared_width = text.count(*SHARED_WIDTHS) or shared_experts * width
    is_spread = at.expert_parallel and at.tp > 1
    if is_spread:
        count = math.ceil(count / at.tp)
    else:
        width = at.split(name, width)
    hidden = text.count("moe_latent_size", "routed_expert_hidden_size") or at.hidden
    gate = activation(at, width)
    if gate.options == (("tanh", False),):
        at.untested.append("experts with the exact GELU (hidden_act)")
    found: list[Part] = [
        Matrix("router", at.hidden, routing.experts, ""),
        routing,
        Experts(
            count,
            routing.top_k,
            hidden,
            gate,
            f"{module}.experts.0.up_proj",
            bias=at.kind == "gpt_oss",
            weight_input=at.kind == "llama4",
            remote=is_spread,
        ),
    ]
    if hidden != at.hidden:
        found.append(Matrix("to_latent", at.hidden, hidden, f"{module}.fc1_latent_proj"))
        found.append(Matrix("from_latent", hidden, at.hidden, f"{module}.fc2_latent_proj"))
    if text.flag("latent_moe_use_norm"):
        found.append(Norm(hidden))
    if shared_width:
        found += mlp(at, at.split("the shared experts' width", shared_width), f"{module}.{shared_module}")
    if text.count("shared_expert_intermediate_size"):
        found.append(Elementwise("gate", at.hidden))
    # Gemma 4 has its experts beside the MLP.
    return found + dense(at) if text.flag("enable_moe_block") else found
