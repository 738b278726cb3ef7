"""The installed vLLM, serving tiny checkpoints of the real families. A case is one model and one start.

- `family`: `llama`, `mistral`, `qwen3`, `qwen3_moe`, `gemma2`, `gemma3_text`, `gpt_oss`, `deepseek_v3`, `qwen3_next`
  and `glm4_moe`.
- `config`: A family with one unusual value, which an engine may ignore or take another path for.
- `quantized`: Llama with `int4`, `int8`, `fp8` or `fp8-block` weights, or an `fp8-cache`.
- `dummy`: Dummy weights, with the scheduler in a process of its own.
- `seeded`: 16 seeds, twice, with whole and with chunked prompts.
- `tensor_parallel`: Llama on two cards, or on two ranks of a CPU.
- `two_on_one_card`: Two Llamas on a shared card.

A model that vLLM refuses at its start is `unsupported`, with vLLM's message. A plain Llama has to run.

Each case starts its own engine, on loopback and with usage reports off. It gets a fifth of the card's memory, and five
times `--timeout` for its start and for each batch. Nothing that an earlier run compiled is reused.
"""

from typing import Any

import numpy as np

import markers
from backends.spec import Unsupported
from conformance.engine.checkpoint import generate
from conformance.engine.families import FAMILIES
from conformance.engine.probes import STEP_SEQUENCES, STEP_TOKENS, tokens
from conformance.engine.programs import Answer, Request
from conformance.engine.schemes import SCHEMES
from conformance.engine.serving import serving
from conformance.harness.catalogue import cases, rule
from conformance.harness.launcher import Launcher
from conformance.oracle.draw import Draw
from conformance.system.health import must_work

#: Values that the family's published models do not have, so that an engine may never have read the key.
UNUSUAL = [
    {"model_type": "gpt_oss", "swiglu_limit": 3.0},
    {"model_type": "deepseek_v3", "rope_interleave": False},
    {"model_type": "qwen3_moe", "norm_topk_prob": False},
]
MORE_UNUSUAL = [
    {"model_type": "glm4_moe", "norm_topk_prob": False},
    {"model_type": "gemma3_text", "attn_logit_softcapping": 3.0},
]
#: Dummy weights are within 1e-3, which keeps logits within 3e-4 of zero. Weights that were never filled seldom do.
DUMMY_SPREAD = 0.01


@rule("engine.logits")
@cases([{"model_type": name} for name in FAMILIES], smoke=1)
@cases([{"model_type": "deepseek_v3", "rope_scaling": None}], name="config")  # As in Moonlight.
@cases(UNUSUAL, name="config", reach="hardening")
@cases(MORE_UNUSUAL, name="config", reach="hardening", depth="full")
def test_family(launcher: Launcher, draw: Draw, model_type: str, **settings: Any) -> None:
    checkpoint = generate(model_type, draw, **settings)
    with serving(launcher, checkpoint, "engine.logits", may_refuse=model_type != "llama") as engine:
        engine.check_logits(draw, model_type)


@rule("engine.logits")
@cases([{"scheme": name} for name in SCHEMES])
def test_quantized(launcher: Launcher, draw: Draw, scheme: str) -> None:
    with serving(launcher, generate("llama", draw, SCHEMES[scheme]), "engine.logits", may_refuse=True) as engine:
        engine.check_logits(draw, f"llama with {scheme}")


@rule("engine.dummy")
@cases()
def test_dummy(launcher: Launcher, draw: Draw) -> None:
    """It is also the case in which a lone engine has its default processes."""
    with (
        must_work("engine.dummy", "with dummy weights"),
        serving(launcher, generate("llama", draw), "engine.dummy", own_processes=True, load_format="dummy") as engine,
    ):
        (answer,) = engine.generate([Request(tokens(draw, 20), 4)])
    spread = float(np.ptp(answer.rows))
    assert spread <= DUMMY_SPREAD, f"the logits lie {spread:.3g} apart, which weights within 1e-3 cannot give"


def parts_without_cause(first: Answer, second: Answer) -> bool:
    """Whether two answers first differ at a token that both drew from the very same logits."""
    steps = np.flatnonzero(np.not_equal(first.generated, second.generated))
    return len(steps) > 0 and np.array_equal(first.rows[steps[0]], second.rows[steps[0]])


@rule("engine.seeded")
@cases([{"prompt": "whole"}, {"prompt": "chunked"}])
def test_seeded(launcher: Launcher, draw: Draw, prompt: str) -> None:
    """One prompt under several seeds, and then the same requests in the opposite order."""
    text = tokens(draw, STEP_TOKENS + 44 if prompt == "chunked" else 12)
    requests = [Request(text, 6, prompt_rows=False, seed=draw.seed()) for _ in range(2 * STEP_SEQUENCES)]
    with serving(launcher, generate("llama", draw), "engine.seeded", enable_prefix_caching=False) as engine:
        if prompt == "chunked" and not engine.settings.cuts(len(text)):
            raise Unsupported("the engine does not cut prompts into chunks on this platform")
        with must_work("engine.seeded", f"requests with a seed and a {prompt} prompt were not served"):
            first, second = engine.generate(requests), engine.generate(requests[::-1])[::-1]
    assert len({tuple(answer.generated) for answer in first}) == len(first), "different seeds gave the same tokens"
    pairs = list(zip(first, second, strict=True))
    assert not any(parts_without_cause(*pair) for pair in pairs), "one seed drew different tokens from the same logits"
    # Another batch may round otherwise, and that changes about one token in a hundred.
    changed = sum(one.generated != other.generated for one, other in pairs)
    assert changed <= len(pairs) // 2, f"{changed} of {len(pairs)} seeds gave other tokens in another batch"


@rule("engine.parallel")
@markers.devices(1)
@cases([{"ranks": 2}])
def test_tensor_parallel(launcher: Launcher, draw: Draw, ranks: int) -> None:
    who = f"llama over {ranks} ranks"
    with (
        must_work("engine.parallel", who),
        serving(launcher, generate("llama", draw), "engine.parallel", ranks=ranks, own_processes=True) as engine,
    ):
        launcher.observed.notes["cards"] = ",".join(str(card.index) for card in launcher.group_cards(ranks))
        engine.check_logits(draw, who)


@rule("engine.sharing")
@markers.capability("shared")
@cases()
def test_two_on_one_card(launcher: Launcher, draw: Draw) -> None:
    """The second sizes its cache beside the first. Their weights differ, so that neither can serve the other's."""
    with (
        serving(launcher, generate("llama", draw), "engine.sharing") as first,
        must_work("engine.sharing", "with two engines on the card"),
        serving(launcher, generate("llama", draw), "engine.sharing") as second,
    ):
        first.check_logits(draw, "the first engine")
        second.check_logits(draw, "the second engine")
