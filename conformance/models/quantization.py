"""What a config's `quantization_config` asks of a device."""

from dataclasses import dataclass

from conformance.models.fields import Fields

FP8 = "float8_e4m3fn"
TYPES = {"int": "int8", "float": FP8}
#: By the strategies of activations and of weights.
SCALES = {("tensor", "tensor"): "tensor", ("token", "tensor"): "row"}
SCALES |= {("tensor", "channel"): "column", ("token", "channel"): "row+column"}
EXTRAS = {"kv_cache_scheme": "a quantized KV cache", "transform_config": "weight transforms"}
#: Fields that list the modules that stay in the model's dtype.
SPARING = "ignore", "ignored_layers", "modules_to_not_convert"


@dataclass(frozen=True)
class Scheme:
    """8-bit weights and activations, as `scaled_matmul` multiplies them."""

    dtype: str
    scales: str  #: What has a scale of its own: row, column, row+column, or only each tensor.


@dataclass(frozen=True)
class Quantization:
    schemes: tuple[Scheme, ...] = ()
    plain: bool = True  #: Some projections inside the layers go through `linear`.
    bits: int = 0  #: Per weight, at the least; 0 where the weights are in the model's dtype.
    untested: tuple[str, ...] = ()


def read_group(group: Fields) -> Scheme | str:
    """One group of compressed-tensors, or what it needs that no kernel of the contract does."""
    weights, inputs = group.part("weights"), group.part("input_activations")
    kind, bits = weights.word("type", "int"), weights.size("num_bits", 8)
    if not inputs.values:
        return f"weight-only {kind}{bits} quantization"
    if kind not in TYPES or (bits, inputs.size("num_bits", 8), inputs.word("type", "int")) != (8, 8, kind):
        return f"W{bits}A{inputs.size('num_bits', 8)} {kind} quantization"
    if not weights.flag("symmetric", True) or not inputs.flag("symmetric", True):
        return "asymmetric quantization"
    per_weight, per_input = weights.word("strategy", "tensor"), inputs.word("strategy", "tensor")
    if (per_input, per_weight) not in SCALES:
        return f"quantization with weight scales per {per_weight} and activation scales per {per_input}"
    return Scheme(TYPES[kind], SCALES[per_input, per_weight])


def read_quantization(config: Fields) -> Quantization:
    if not config.values:
        return Quantization()
    method, bits = config.word("quant_method", "unnamed").replace("_", "-"), 8
    found: list[Scheme | str]
    if method == "fp8" and config.get("weight_block_size"):
        found = ["fp8 quantization with a scale per block"]
    elif method == "fp8":
        found = [Scheme(FP8, "tensor")]
        # Engines scale dynamic activations per token where the device can, and per tensor elsewhere.
        if config.word("activation_scheme", "dynamic") == "dynamic":
            found.append(Scheme(FP8, "row"))
    elif method == "fbgemm-fp8":
        found = [Scheme(FP8, "row+column")]
    elif method == "compressed-tensors" and (groups := config.part("config_groups")).values:
        found = [read_group(groups.part(name)) for name in groups.values]
        bits = min(groups.part(name).part("weights").size("num_bits", 8) for name in groups.values)
    else:
        found, bits = [f"{method} quantization"], config.size("bits", 4)
    found += [f"{what} ({name})" for name, what in EXTRAS.items() if config.get(name)]
    if config.part("sparsity_config").word("format", "dense") != "dense":
        found.append("sparse weights (sparsity_config)")
    found = list(dict.fromkeys(found))
    schemes = tuple(item for item in found if isinstance(item, Scheme))
    untested = [item for item in found if isinstance(item, str)]
    if any(scheme.dtype == "int8" for scheme in schemes):
        untested.append("quantizing activations to int8")
    spared = [name for key in SPARING for name in config.words(key)]
    plain = not schemes or any("lm_head" not in name for name in spared)
    return Quantization(schemes, plain, bits, tuple(untested))
