"""How a checkpoint's matrices are quantized: `quantization_config`, or ModelOpt's `hf_quant_config.json`.

Less the modules that it excludes, each kind is tested as:

- Symmetric W8A8 in int8 or fp8, scaled per tensor, channel, token or block of 128: `quantize` and `scaled_matmul`, or
  `experts`.
- AWQ, GPTQ or compressed-tensors in int4; MXFP4; NVFP4: `dequant_linear`, or `experts`, with 16-bit activations.
- An fp8 KV cache: decode and cache writes, with and without it.
- Anything else: `linear`, and named as untested.
"""

import fnmatch
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import combinations

from conformance.models.fields import Fields
from conformance.models.parts import Scheme, Storage
from reports.outcome import UsageError

#: By the strategies of activations and of weights.
SCALES = {
    ("tensor", "tensor"): "tensor",
    ("token", "tensor"): "row",
    ("tensor", "channel"): "column",
    ("token", "channel"): "row+column",
}
#: Fields that list the modules that stay in the model's dtype.
SPARING = "ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules", "llm_int8_skip_modules"
#: What checkpoints put before `layers`.
ROOTS = "model.language_model.", "language_model.model.", "language_model.", "model.", "backbone.", ""
ROOT = re.compile("|".join(map(re.escape, ROOTS)))
BLOCK = 128
FP4_ACTIVATIONS = "4-bit activations: its 4-bit weights are tested beside 16-bit ones"


def eight_bit(format: str, *scales: str) -> Storage:
    return Storage(8, tuple(Scheme(format, each) for each in scales))


def blocks(format: str, power_of_two: bool = False) -> Storage:
    return Storage(8, (Scheme(format, "block", BLOCK, power_of_two=power_of_two),))


def four_bit(format: str, group: int, zeros: bool = False) -> Storage:
    scale_bits = 16 if format == "int4" else 8
    return Storage(4 + (scale_bits / group if group else 0), (Scheme(format, group=group, zeros=zeros),))


MXFP4, NVFP4 = four_bit("mxfp4", 32), four_bit("nvfp4", 16)
MODELOPT = {
    "fp8": eight_bit("fp8", "tensor"),
    "fp8_per_channel_per_token": eight_bit("fp8", "row+column"),
    "fp8_pb_wo": blocks("fp8"),
    "fp8_block_scales": blocks("fp8"),
    "nvfp4": NVFP4,
    "w4a16_nvfp4": NVFP4,
    "mxfp4": MXFP4,
    "w4a16_mxfp4": MXFP4,
}


class Modules:
    """A list of modules, each given by a run of its name's pieces, by a glob, or by `re:` and an expression."""

    def __init__(self, names: Iterable[str]) -> None:
        self.runs: set[str] = set()
        patterns = []
        for name in names:
            if name.startswith("re:"):
                patterns.append(name.removeprefix("re:"))
            elif "*" in name:
                patterns += [fnmatch.translate(name), fnmatch.translate(f"{name}.*")]
            else:
                self.runs.add(ROOT.sub("", name, count=1))
        try:
            self.pattern = re.compile("|".join(f"(?:{each})" for each in patterns), re.I) if patterns else None
        except re.error as error:
            raise UsageError(f"the quantization names modules by an expression that is wrong: {error}") from None

    def __contains__(self, module: str) -> bool:
        pieces = module.split(".")
        runs = (".".join(pieces[start:end]) for start, end in combinations(range(len(pieces) + 1), 2))
        if not self.runs.isdisjoint(runs):
            return True
        return self.pattern is not None and any(self.pattern.match(root + module) for root in ROOTS)


@dataclass
class Quantization:
    #: Of any projection in a layer that `named` and `spared` do not have.
    usual: Storage = field(default_factory=Storage)
    named: list[tuple[Modules, Storage]] = field(default_factory=list)
    spared: Modules = field(default_factory=lambda: Modules([]))
    fp8_cache: bool = False
    untested: list[str] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)

    def storage(self, module: str) -> Storage:
        if module in self.spared:
            return Storage()
        usual = Storage() if module == "lm_head" else self.usual
        return next((storage for modules, storage in self.named if module in modules), usual)

    def unknown(self, what: str, bits: int) -> Storage:
        """For a kind that no case tests: it counts at its size, and is tested in the model's dtype."""
        self.untested.append(what)
        return Storage(bits)

    def read_weight_only(self, weights: Fields, kind: str, bits: int) -> Storage:
        group = read_group_size(weights, 0)
        if (kind, bits) == ("int", 4):
            return four_bit("int4", group, zeros=not weights.flag("symmetric", True))
        if (kind, bits) == ("float", 4) and group in (16, 32):
            return NVFP4 if group == 16 else MXFP4
        return self.unknown(f"weight-only {kind}{bits} quantization", bits)

    def read_group(self, group: Fields) -> Storage:
        """One group of compressed-tensors."""
        weights, inputs = group.part("weights"), group.part("input_activations")
        for part in (weights, inputs):
            part.ignore("strategy", "dynamic", "symmetric", "group_size", "block_structure")
        group.ignore("format")
        kind, bits = weights.word("type", "int"), weights.size("num_bits", 8)
        input_kind, input_bits = inputs.word("type", "int"), inputs.size("num_bits", 8)
        if not inputs.values:
            return self.read_weight_only(weights, kind, bits)
        if (kind, bits) == (input_kind, input_bits) == ("float", 4):
            self.gaps.append(FP4_ACTIVATIONS)
            return self.read_weight_only(weights, kind, bits)
        if kind not in ("int", "float") or (bits, input_bits, input_kind) != (8, 8, kind):
            return self.unknown(f"W{bits}A{input_bits} {kind} quantization", bits)
        if not weights.flag("symmetric", True) or not inputs.flag("symmetric", True):
            return self.unknown("asymmetric quantization", bits)
        format = "int8" if kind == "int" else "fp8"
        per_weight, per_input = weights.word("strategy", "tensor"), inputs.word("strategy", "tensor")
        if (per_input, per_weight) in SCALES:
            return eight_bit(format, SCALES[per_input, per_weight])
        if (weights.get("block_structure"), inputs.get("group_size")) == ([BLOCK, BLOCK], BLOCK):
            return blocks(format)
        scales = f"weight scales per {per_weight} and activation scales per {per_input}"
        return self.unknown(f"quantization with {scales}", 8)

    def read_groups(self, groups: Fields) -> None:
        for group in map(groups.part, groups.values):
            storage, targets = self.read_group(group), group.words("targets")
            if "linear" in targets or not targets:
                self.usual = storage
            self.named.append((Modules(targets), storage))

    def read_algorithm(self, config: Fields) -> Storage:
        algorithm = config.word("quant_algo")
        config.ignore("group_size")
        if algorithm == "nvfp4":
            self.gaps.append(FP4_ACTIVATIONS)
        if algorithm in MODELOPT:
            return MODELOPT[algorithm]
        return self.unknown(f"{algorithm} quantization", 4 if "4" in algorithm else 8)

    def read_modelopt(self, config: Fields) -> None:
        layers = config.part("quantized_layers")
        if config.word("quant_algo") == "mixed_precision" and layers.values:
            by_storage: dict[Storage, list[str]] = {}
            for name in layers.values:
                by_storage.setdefault(self.read_algorithm(layers.part(name)), []).append(name.lower())
            self.named = [(Modules(names), storage) for storage, names in by_storage.items()]
        elif config.word("quant_algo") not in ("", "mixed_precision"):
            self.usual = self.read_algorithm(config)
        elif config.get("config_groups"):
            self.read_groups(config.part("config_groups"))
        elif not config.get("kv_cache_quant_algo"):
            self.untested.append("a ModelOpt quantization that names no algorithm (quant_algo)")
        config.ignore("config_groups", "group_size")

    def read_fp8(self, config: Fields) -> Storage:
        is_dynamic = config.word("activation_scheme", "dynamic") == "dynamic"
        if block := config.get("weight_block_size"):
            if block != [BLOCK, BLOCK]:
                return self.unknown(f"fp8 quantization with a scale per block of {block!r:.40}", 8)
            return blocks("fp8", power_of_two=config.word("scale_fmt") == "ue8m0")
        # Engines scale dynamic activations per token where the device can, and per tensor elsewhere.
        return eight_bit("fp8", "tensor", "row") if is_dynamic else eight_bit("fp8", "tensor")

    def read_cache(self, config: Fields) -> None:
        scheme = config.get("kv_cache_scheme") or config.get("kv_cache_quant_algo")
        if isinstance(scheme, dict):
            is_fp8 = scheme.get("type") == "float" and scheme.get("num_bits") == 8
            self.fp8_cache = is_fp8 and scheme.get("strategy") in (None, "tensor")
        else:
            self.fp8_cache = scheme in ("FP8", "fp8")
        if scheme and not self.fp8_cache:
            self.untested.append("a KV cache in another format than fp8 with one scale")


def read_group_size(config: Fields, default: int) -> int:
    name = config.which("group_size", "q_group_size")
    return 0 if config.get(name, default) in (-1, 0) else config.size(name, default)


def read_quantization(config: Fields) -> Quantization:
    found = Quantization(spared=Modules(name for key in SPARING for name in config.words(key)))
    if not config.values:
        return found
    method = config.word("quant_method", "unnamed").replace("_", "-")
    config.ignore("format", "kv_cache_quant_algo")
    if method.startswith("modelopt") or config.get("quant_algo") or config.get("kv_cache_quant_algo"):
        found.read_modelopt(config)
    elif method == "fp8":
        found.usual = found.read_fp8(config)
    elif method == "fbgemm-fp8":
        found.usual = eight_bit("fp8", "row+column")
    elif method == "mxfp4":
        found.named = [(Modules(["experts"]), MXFP4)]
    elif method in ("awq", "gptq") and config.size(config.which("bits", "w_bit"), 4) == 4:
        zeros = config.flag("zero_point", True) if method == "awq" else not config.flag("sym", True)
        found.usual = four_bit("int4", read_group_size(config, 128), zeros)
    elif method == "compressed-tensors" and config.get("config_groups"):
        found.read_groups(config.part("config_groups"))
    else:
        bits = 8 if config.get("load_in_8bit") or "8" in method else 4
        found.usual = found.unknown(f"{method} quantization", config.size("bits", bits))
        config.ignore(*config.values)
    found.read_cache(config)
    sparsity = config.part("sparsity_config")
    sparsity.ignore(*sparsity.values)
    if sparsity.word("format", "dense") != "dense":
        found.untested.append("sparse weights (sparsity_config)")
    return found


def with_fp4_experts(found: Quantization) -> Quantization:
    """DeepSeek V4 says so outside its `quantization_config`."""
    return replace(found, named=[*found.named, (Modules(["experts"]), MXFP4)])
