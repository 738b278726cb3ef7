"""Models that `--model` knows offline: the fields of their public configs that decide shapes."""

from typing import Any

from conformance.models.families import SIZES


def config(kind: str, sizes: tuple[int, ...], kv_heads: int, positions: int, eps: float, **more: Any) -> dict[str, Any]:
    values = {"model_type": kind, "dtype": "bfloat16", "num_key_value_heads": kv_heads, "rms_norm_eps": eps}
    return values | dict(zip(SIZES, sizes, strict=True)) | {"max_position_embeddings": positions} | more


W8A8 = {
    "quant_method": "compressed-tensors",
    "config_groups": {
        "group_0": {
            "weights": {"num_bits": 8, "type": "int", "strategy": "channel"},
            "input_activations": {"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True},
        }
    },
    "ignore": ["lm_head"],
}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}

PRESETS = {
    "llama-3.1-8b": config("llama", (4096, 14336, 32, 32, 128256), 8, 131072, 1e-5),
    "qwen2.5-0.5b": config("qwen2", (896, 4864, 24, 14, 151936), 2, 32768, 1e-6, tie_word_embeddings=True),
    "qwen2.5-14b-w8a8": config("qwen2", (5120, 13824, 48, 40, 152064), 8, 32768, 1e-6, quantization_config=W8A8),
    "mistral-large-fp8": config(
        "mistral", (12288, 28672, 88, 96, 32768), 8, 131072, 1e-5, sliding_window=None, quantization_config=FP8
    ),
}
