"""The probes and their judge, with transformers in the engine's place."""

import os
import subprocess
import sys
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from backends.spec import Unsupported
from conformance.engine import library, probes, reference
from conformance.engine.checkpoint import generate
from conformance.engine.families import FAMILIES, VOCABULARY
from conformance.engine.judge import GROSS, Judge
from conformance.engine.mistakes import Mistake, known_mistakes
from conformance.engine.programs import Answer, Settings
from conformance.engine.schemes import SCHEMES, UNQUANTIZED
from conformance.oracle.draw import Draw
from conformance.oracle.rules import Observations, Violation

pytestmark = pytest.mark.heavy("vllm")

SETTINGS = Settings("", "cpu", probes.STEP_TOKENS, 128, "", "")


class Probed:
    """A probe model, with arbitrary tokens for those that an engine would generate."""

    def __init__(self, model_type, scheme=UNQUANTIZED):
        self.draw = Draw(0, model_type)
        self.checkpoint = generate(model_type, self.draw, scheme)
        self.served = probes.probe(lambda requests: list(map(self.answer, requests)), SETTINGS, self.draw)
        self.answers = [each.answer for each in self.served]
        self.want, self.limit = reference.logits_and_limit(self.checkpoint, self.answers, torch.bfloat16)

    def answer(self, request):
        rows = np.zeros((request.rows, VOCABULARY))
        return Answer(request, probes.tokens(self.draw, request.new_tokens), rows, cached=512)

    def verdict(self, logits, proven=False):
        """The rule that an engine with these logits breaks, and the message."""
        parts = logits.split([len(answer.rows) for answer in self.answers])
        served = [
            replace(each, answer=replace(each.answer, rows=rows.numpy()))
            for each, rows in zip(self.served, parts, strict=True)
        ]
        observed = Observations()
        try:
            Judge(self.checkpoint, SETTINGS, torch.bfloat16, proven).check(observed, served, "engine.logits", "it")
        except Violation as violation:
            return violation.rule, str(violation)
        return next(((shortfall.rule, str(shortfall)) for shortfall in observed.shortfalls), ("", ""))

    def noisy(self, error):
        noise = self.draw.normal(self.want.shape, torch.float64)
        return self.want + error * self.want.std(-1, keepdim=True) * noise / noise.std(-1, keepdim=True)


probed = cache(Probed)


@pytest.mark.parametrize(
    ("model_type", "scheme"), [*((name, "") for name in FAMILIES), *(("llama", name) for name in SCHEMES)]
)
def test_each_probe_sees_and_names_each_known_mistake(model_type, scheme, monkeypatch):
    model = Probed(model_type, SCHEMES.get(scheme, UNQUANTIZED))
    mistaken = {
        each.as_if: each.logits(model.checkpoint, model.answers) for each in known_mistakes(model.checkpoint, SETTINGS)
    }
    # Or each verdict would compute them all again.
    monkeypatch.setattr(Mistake, "logits", lambda mistake, *_: mistaken[mistake.as_if])
    monkeypatch.setattr(reference, "logits_and_limit", lambda *_: (model.want, model.limit))
    rounding = reference.rounded_logits(model.checkpoint, model.answers, torch.bfloat16) - model.want
    assert mistaken
    assert model.verdict(model.want + rounding, proven=True) == ("", "")
    for as_if, logits in mistaken.items():
        assert reference.errors(logits, model.want).max() > (2 if scheme else 3) * model.limit, as_if
        rule, message = model.verdict(logits + rounding)
        assert rule == "engine.logits"
        assert f", as if {as_if}: " in message


def test_a_recurrent_state_that_another_sequence_left_is_seen():
    def keep_state(model, _):
        def after_another(layer, args, kwargs, output):
            hidden = kwargs["hidden_states"]
            return layer.forward(torch.cat([hidden.flip(-1), hidden], 1))[:, hidden.shape[1] :]

        return [model.model.layers[0].linear_attn.register_forward_hook(after_another, with_kwargs=True)]

    model = probed("qwen3_next")
    rule, message = model.verdict(Mistake("", patch=keep_state).logits(model.checkpoint, model.answers))
    assert rule == "engine.logits"
    assert "as if" not in message


@pytest.mark.parametrize(
    ("times", "proven", "expected"),
    [
        (0.9, True, ""),
        (1.1, True, "engine.logits"),
        (1.1, False, "engine.precision"),
        (GROSS + 0.1, False, "engine.logits"),
    ],
)
def test_noise_is_never_explained_and_only_degrades_an_accelerator(times, proven, expected):
    model = probed("mistral")
    rule, message = model.verdict(model.noisy(times * model.limit), proven)
    assert rule == expected
    assert "as if" not in message


def test_a_mistake_in_one_row_fails_an_accelerator_if_it_is_known():
    model = probed("mistral")
    logits = known_mistakes(model.checkpoint, SETTINGS)[0].logits(model.checkpoint, model.answers)
    row = (reference.errors(logits, model.want) - 2 * model.limit).abs().argmin()
    got = model.want.clone()
    got[row] = logits[row]
    rule, message = model.verdict(got)
    assert rule == "engine.logits"
    assert "as if the window were 25, not 24: 1 of " in message


@pytest.mark.parametrize("filling", [0.0, torch.nan, -torch.inf])
def test_a_senseless_row_fails_under_the_widest_limit(filling):
    model = probed("llama", SCHEMES["fp8"])
    got = model.want.clone()
    got[-1] = filling
    rule, message = model.verdict(got)
    assert rule == "engine.logits"
    assert "in mixed decode" in message


def test_a_family_that_transformers_lacks_is_unsupported():
    with pytest.raises(Unsupported, match="too old for llama9"):
        library.new_model("llama9", {}, torch.float32)


REFERENCE = """
import pathlib, sys
from conformance.engine.checkpoint import generate
from conformance.oracle.draw import Draw
generate("qwen3_next", Draw(0, "")).write(pathlib.Path(sys.argv[1]))
assert "vllm" not in sys.modules
"""


def test_the_reference_loads_neither_vllm_nor_a_vendor_s_plugin(tmp_path):
    for name in ("torch_npu", "habana_frameworks", "fla"):
        (tmp_path / f"{name}.py").write_text("import os; os._exit(9)")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    assert subprocess.run([sys.executable, "-c", REFERENCE, tmp_path / "model"], env=environment).returncode == 0
