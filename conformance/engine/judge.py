"""From an engine's answers to a verdict that names the phases, and the feature where a known mistake explains them.

A row's error is its distance from transformers in float64, over its size. The limit is 3 times the worst row of
transformers in the engine's dtype, with activations or cache rounded as the quantization has them.

A known mistake explains the wrong rows if the reference, making it too, at least halves their error:

    gpt_oss is wrong in prefix hit, decode, mixed decode, as if a sink were counted once per block of 128 keys in decode
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from backends.spec import Finding
from conformance.engine import reference
from conformance.engine.checkpoint import Checkpoint
from conformance.engine.mistakes import known_mistakes
from conformance.engine.probes import PHASES, Served
from conformance.engine.programs import Answer, Settings
from conformance.harness.errors import HostFault
from conformance.oracle.rules import Observations, Violation
from reports.record import UNBOUNDED

#: Where the limit is unproven, only an error of so many times it fails without an explanation.
GROSS = 3.0
#: So does this error under any limit. Equal logits have an error of 1, and unrelated ones of 1.4.
SENSELESS = 0.7
#: A mistake explains the wrong rows if it leaves at most this share of their error. Noise in 256 logits never does.
LEFT_UNEXPLAINED = 0.5
#: It explains them fully if it brings this share within the limit. A mistaken router has a few close choices.
FULLY_EXPLAINED = 0.9
NEXT_STEP = "Do not serve such a model on this stack, and report the case to the makers of the engine or its plugin."


def check_form(answer: Answer, rule: str) -> None:
    request = answer.request
    what = f"a prompt of {len(request.prompt)} tokens"
    if len(answer.generated) != request.new_tokens or len(answer.rows) != request.rows:
        got = f"{len(answer.generated)} new tokens and {len(answer.rows)} rows of logits"
        raise Violation(rule, f"{what} got {got}, not {request.new_tokens} and {request.rows}")
    for token, row in zip(answer.generated, answer.rows[-request.new_tokens :], strict=True):
        if not 0 <= token < len(row):
            raise Violation(rule, f"{what} got the token {token}, which is not in the vocabulary")
        if request.seed is None and row[token] < row.max():
            raise Violation(rule, f"at temperature 0, {what} got the token {token}, which is not the engine's best")


def worst_by_phase(served: list[Served], errors: Tensor) -> dict[str, float]:
    """The largest error in each phase that took place."""
    phases = np.array([phase for each in served for phase in each.phases])
    return {phase: float(errors[phases == phase].max()) for phase in PHASES if phase in phases}


def note_phases(observed: Observations, worst: dict[str, float], limit: float) -> None:
    observed.notes["limit"] = f"{limit:.3g}"
    observed.notes["phases"] = ", ".join(f"{phase} {error / limit:.2g}" for phase, error in worst.items())
    if missing := [phase for phase in PHASES if phase not in worst]:
        observed.notes["not tested"] = f"{', '.join(missing)}: the engine does without them for this model here"


@dataclass(frozen=True)
class Judge:
    checkpoint: Checkpoint
    settings: Settings
    dtype: torch.dtype
    #: The limit has been measured on this kind of device, so that any excess fails.
    proven: bool

    def check(self, observed: Observations, served: list[Served], rule: str, who: str) -> None:
        answers = [each.answer for each in served]
        got = torch.from_numpy(np.concatenate([answer.rows for answer in answers])).double()
        want, limit = reference.logits_and_limit(self.checkpoint, answers, self.dtype)
        if limit >= SENSELESS:
            raise HostFault(f"transformers' own rounding gives a limit of {limit:.3g}, which would admit anything")
        errors = reference.errors(got, want)
        worst = worst_by_phase(served, errors)
        largest = max(worst.values())
        observed.measured(min(largest / limit, UNBOUNDED))
        note_phases(observed, worst, limit)
        wrong = errors > limit
        if not wrong.any():
            return
        summary = f"{who} is wrong in {', '.join(phase for phase in worst if worst[phase] > limit)}"
        finding = None
        if explanation := self.explain(answers, got, errors, limit):
            summary += f", {explanation}"
            finding = Finding("engine-mistake", f"{who} is served {explanation}.", NEXT_STEP)
        rows = f"{int(wrong.sum())} of {len(wrong)} rows of logits exceed the limit of {limit:.3g}"
        message = f"{summary}: {rows}, by up to {largest / limit:.3g} times"
        is_certain = self.proven or explanation or largest >= min(GROSS * limit, SENSELESS)
        observed.breach(Violation(rule if is_certain else "engine.precision", message, finding=finding))

    def explain(self, answers: list[Answer], got: Tensor, errors: Tensor, limit: float) -> str:
        """Only the wrong rows count, since an engine may make a mistake in one phase alone."""
        if not errors.isfinite().all():
            return "with logits that are missing or not finite"
        wrong = errors > limit
        left = {
            mistake.as_if: reference.errors(got, mistake.logits(self.checkpoint, answers))[wrong]
            for mistake in known_mistakes(self.checkpoint, self.settings)
        }
        best = min(left, key=lambda as_if: float(left[as_if].norm()), default=None)
        if best is None or left[best].norm() > LEFT_UNEXPLAINED * errors[wrong].norm():
            return ""
        return f"as if {best}" if left[best].quantile(FULLY_EXPLAINED) <= limit else f"mostly as if {best}"
