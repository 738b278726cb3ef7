"""What runs in the engine's process: vLLM, through its public API. It must be the first there to import torch."""

import os
import re
from dataclasses import dataclass
from multiprocessing import resource_tracker
from typing import Any

import numpy as np
from numpy.typing import NDArray

from backends.rocm.build import true_device_type
from backends.spec import Unsupported
from conformance.device.refusals import is_device_fault
from conformance.device.watched import Watched
from conformance.models.answer import REFUSED

REFUSAL = re.compile(
    r"unsupported|not (\w+ )?(support|implemented)|n't support|only support|support\w* only|failed to find a kernel",
    re.IGNORECASE,
)
#: This process's engine, once it has started.
started: list[Any] = []


@dataclass(frozen=True)
class Settings:
    """What the engine made of its arguments. A platform may change any of them."""

    version: str
    device_type: str
    chunk: int | None  #: The most tokens in one step, where longer prompts are cut to that.
    block_size: int
    compilation: str
    graphs: str

    def cuts(self, tokens: int) -> bool:
        """Whether a prompt of this length is prefilled in chunks."""
        return 0 < (self.chunk or 0) < tokens


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    new_tokens: int
    #: Also give the rows of the prompt, which keeps the request from reading the prefix cache.
    prompt_rows: bool = True
    seed: int | None = None  #: Sample with it, and do not take the best token.

    @property
    def prefill_rows(self) -> int:
        """The rows of logits that its prompt gives. The last of them gives the first new token."""
        return len(self.prompt) if self.prompt_rows else 1

    @property
    def rows(self) -> int:
        return self.prefill_rows + self.new_tokens - 1


@dataclass(frozen=True)
class Answer:
    request: Request
    generated: list[int]
    #: Log-probabilities of the whole vocabulary, up to the row that gave the last token. NaN where one is missing.
    rows: NDArray[np.float32]
    cached: int = 0  #: Tokens that the prefix cache supplied.

    @property
    def fed(self) -> list[int]:
        """The tokens that went through the model."""
        return self.request.prompt + self.generated[:-1]


def is_refusal(error: Exception) -> bool:
    """Whether the engine says that it does not serve this model here, as against breaking on it."""
    if isinstance(error, ImportError) or is_device_fault(str(error)):
        return False
    if isinstance(error, NotImplementedError):
        return True
    return isinstance(error, ValueError | AssertionError | RuntimeError) and bool(REFUSAL.search(str(error)))


def name_of(mode: object) -> str:
    return str(getattr(mode, "name", mode)).lower()


def track_shared_memory() -> None:
    """Start Python's tracker outside this process group, so that it outlives a kill and frees what the engine left."""
    os.setpgid(0, os.getpgid(os.getppid()))
    resource_tracker.ensure_running()
    os.setpgid(0, 0)


def start(_: Watched, arguments: dict[str, Any], may_refuse: bool) -> Settings:
    track_shared_memory()
    os.environ.pop("VLLM_CPU_KVCACHE_SPACE", None)  # It would override the size of the cache.
    import vllm
    from vllm import LLM

    try:
        started.append(LLM(**arguments))
    except Exception as error:
        if may_refuse and is_refusal(error):
            raise Unsupported(f"{REFUSED} it on this platform: {type(error).__name__}: {error}") from None
        raise
    config = started[0].llm_engine.vllm_config
    scheduler = config.scheduler_config
    return Settings(
        version=vllm.__version__,
        device_type=true_device_type(config.device_config.device_type),
        chunk=scheduler.max_num_batched_tokens if scheduler.enable_chunked_prefill else None,
        block_size=config.cache_config.block_size,
        compilation=name_of(config.compilation_config.mode),
        graphs=name_of(config.compilation_config.cudagraph_mode),
    )


def answer_of(request: Request, output: Any, vocabulary: int) -> Answer:
    completion = output.outputs[0]
    # Nothing predicts the first token, so its entry is empty.
    given = [*(output.prompt_logprobs or [])[1:], *(completion.logprobs or [])]
    rows = np.full((len(given), vocabulary), np.nan, np.float32)
    for row, entries in zip(rows, given, strict=True):
        for token, entry in (entries or {}).items():
            row[token] = entry.logprob
    return Answer(request, list(completion.token_ids), rows, output.num_cached_tokens or 0)


def generate(_: Watched, requests: list[Request], vocabulary: int) -> list[Answer]:
    """The requests arrive together, and the engine batches them as it sees fit."""
    from vllm import SamplingParams

    parameters = [
        SamplingParams(
            max_tokens=request.new_tokens,
            temperature=0.0 if request.seed is None else 1.0,
            seed=request.seed,
            logprobs=vocabulary,
            prompt_logprobs=vocabulary if request.prompt_rows else None,
            ignore_eos=True,
            detokenize=False,
        )
        for request in requests
    ]
    prompts = [{"prompt_token_ids": request.prompt} for request in requests]
    outputs = started[0].generate(prompts, parameters, use_tqdm=False)
    return [answer_of(request, output, vocabulary) for request, output in zip(requests, outputs, strict=True)]
