"""One row of the table of known errors, and the rows that belong to no single vendor."""

from dataclasses import dataclass
from typing import Literal

from backends.spec import Finding


@dataclass(frozen=True)
class Signature:
    """A diagnosis, and the texts that point to it.

    A clue is a lower-case regular expression that opens with literal words, by which a long log is searched. A space
    in it stands for any white space or none. Gaps are bounded, because a pasted log may be a single line.
    """

    id: str
    cause: str
    next_step: str
    clues: tuple[str, ...]
    severity: Literal["error", "warning"] = "error"
    #: It says that something failed but not why, so it is reported only where no other error is recognised.
    symptom: bool = False

    def finding(self, evidence: str = "", severity: Literal["error", "warning"] | None = None) -> Finding:
        return Finding(self.id, self.cause, self.next_step, evidence, severity or self.severity)


SIGNATURES = (
    Signature(
        "no-device-generator",
        "This torch build cannot make a torch.Generator on the device. Engines ask for one to load dummy weights "
        "(`--load-format dummy`) and to seed requests, so both fail.",
        "Move to a plugin release that has one, or have the engine use the plugin's own generator (on Gaudi, "
        "habana_frameworks.torch.hpu.random.default_generators[0]). Real weights load without it.",
        (
            r"is not supported for torch\.generator\(\)",
            r"support getnewgenerator\(\)",
            r"cannot execute getnewgenerator\(\)",
            r"generator without \w+ library",
            r"please register a generator to the privateuse1",
            # torch uses the next two wordings for other calls too, so the call must be in sight.
            r"torch\.generator\([\s\S]{0,400}?(device type not an accelerator|register privateuse1hooksinterface)",
            r"device type not an accelerator[\s\S]{0,2000}?torch\.generator\(",
            r"register privateuse1hooksinterface[\s\S]{0,2000}?torch\.generator\(",
            r"getnewgenerator.{0,80}?(not implemented|pure virtual)",
            r"pure virtual function.{0,80}?get_?new_?generator",
            r"you should register `privateuse1hooksinterface`.{0,160}?getnewgenerator",
        ),
    ),
    Signature(
        "memory-charged-to-neighbour",
        "The engine found no memory left for its KV cache. If the card is shared, it probably charged a neighbour's "
        "memory to this instance, as whole-device accounting does (vLLM 0.8, V1). On a card of its own, the model "
        "does not fit the fraction given.",
        "Upgrade the engine and start instances one after another, or set kv_cache_memory_bytes. On vLLM 0.8 give "
        "cumulative fractions (0.3, then 0.6) or set VLLM_USE_V1=0. With no neighbour, raise the fraction.",
        (r"no available memory for the cache blocks",),
    ),
    Signature(
        "power-supply-trip",
        "The host's power supplies tripped or failed. Under load they may be too small for the bursts that all "
        "cards draw together when serving, which a vendor's diagnostics can pass without provoking.",
        "Read the BMC's event log (`ipmitool sel elist`) and compare the supplies' rating with the cards' limits. "
        "Lower the cards' power limit until they fit; the opt-in power area finds the load that trips them.",
        (
            r"power suppl(?<!no\spower\ssuppl)(y|ies) ((still|all|are|is|were|was|have|has|keeps?|then) ){0,2}"
            r"(trip|shut(s|ting)? (off|down)|(turn|switch)(s|ed|ing)? off)",
            r"psu(?<!no\spsu)(?<![a-z]psu)s? \d? trip",
            r"power supply[^|\n]{0,40}\| (power supply )?(failure detected|ac lost)[^|\n]{0,20}\| asserted",
        ),
    ),
    Signature(
        "memory-freed-by-neighbour",
        "Another process released device memory while the engine was measuring its own.",
        "Start again once the card's use is steady, or set kv_cache_memory_bytes.",
        (r"error in memory profiling",),
    ),
    Signature(
        "forked-after-init",
        "The process was forked after its parent had touched the device; asking for the device's name is enough.",
        "Start workers with spawn (VLLM_WORKER_MULTIPROC_METHOD=spawn).",
        (r"cannot re-initialize \w+ in forked subprocess",),
    ),
    Signature(
        "shared-memory-full",
        "/dev/shm is full. A container gets 64 MiB unless told otherwise.",
        "Use `--ipc=host` or a larger `--shm-size`; in Kubernetes, mount a Memory emptyDir at /dev/shm.",
        (
            r"posix_fallocate failed : no space left",
            r"error while creating shared memory segment",
            r"failed to extend /dev/shm",
            r"unable to allocate shared memory.{0,120}?no space left",
        ),
    ),
    Signature(
        "two-accelerators",
        "torch was built for one accelerator and a plugin for another was loaded into it.",
        "Keep one environment per vendor. torch-npu needs the CPU build of torch.",
        (r"two accelerators cannot be used at the same time",),
    ),
    Signature(
        "out-of-device-memory",
        "The device had too little free memory for an allocation.",
        "Stop other users of the card, or shrink the batch or sequence, or shard the model.",
        (
            r"out of memory\. tried to allocate",
            r"cuda error: out of memory",
            r"allocation failed for size::",
            r"error code is 207001\b",
            r"el0004:",
        ),
    ),
    Signature(
        "plugin-import-failed",
        "No device platform could be loaded, usually because the vendor's torch plugin failed to import.",
        "Import the plugin alone to see the real error, or run `conformance doctor` on that machine. On Ascend, "
        "source both set_env.sh scripts.",
        (r"failed to infer device type", r"failed to load the backend extension"),
        symptom=True,
    ),
)
