"""The requests that an engine gets, and the phase of serving that each row of its answers comes from.

A model has two layers of width 256, real head sizes, and weights that make each feature count. It gives 1,680 rows of
logits, from prefill, chunked prefill, a prefix hit, decode and a mixed batch. The result's notes give the worst row of
each phase, and name a phase that the platform turned off as `not tested`.
"""

from collections.abc import Callable
from dataclasses import dataclass

from conformance.engine.families import VOCABULARY
from conformance.engine.programs import Answer, Request, Settings
from conformance.oracle.draw import Draw

#: The most tokens and sequences in one step. A hybrid model's cache block has to fit beside a few decodes.
STEP_TOKENS, STEP_SEQUENCES = 384, 8
#: The tokens of two prompts that come alone, and how many of the second's a third one repeats.
SHORT, LONG, SHARED = 60, 600, 570
#: Prompt and new tokens of a batch. It outlasts a step, so that prompts and chunks join sequences that decode.
MIXED = [(1, 24), (7, 5), (17, 24), (33, 9), (64, 24), (120, 24), (3, 16), (400, 24), (40, 12), (129, 8)]
PHASES = ("prefill", "chunked prefill", "prefix hit", "decode", "mixed prefill", "mixed decode")


@dataclass(frozen=True)
class Served:
    """An answer, and the phase of each of its rows."""

    answer: Answer
    phases: list[str]


def tokens(draw: Draw, count: int) -> list[int]:
    return draw.integers([count], VOCABULARY).tolist()


def served(answer: Answer, prefill: str, decode: str) -> Served:
    request = answer.request
    return Served(answer, [prefill] * request.prefill_rows + [decode] * (request.new_tokens - 1))


def probe(generate: Callable[[list[Request]], list[Answer]], settings: Settings, draw: Draw) -> list[Served]:
    """A phase is named only where the engine's settings, or its answer, show that it took place."""
    long_prompt = tokens(draw, LONG)
    (short,) = generate([Request(tokens(draw, SHORT), 16)])
    (long,) = generate([Request(long_prompt, 16)])
    (again,) = generate([Request(long_prompt[:SHARED] + tokens(draw, 20), 16, prompt_rows=False)])
    batch = generate([Request(tokens(draw, length), new) for length, new in MIXED])
    long_phase = "chunked prefill" if settings.cuts(LONG) else "prefill"
    # What the cache supplied shows in every later row.
    phases_again = ("prefix hit", "prefix hit") if again.cached else (long_phase, "decode")
    alone = [served(short, "prefill", "decode"), served(long, long_phase, "decode"), served(again, *phases_again)]
    return alone + [served(answer, "mixed prefill", "mixed decode") for answer in batch]
