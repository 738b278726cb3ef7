"""Quantized checkpoints and caches: how each is stored, and what an engine rounds when it serves one."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from conformance.oracle.draw import Draw

#: The type that holds each kind of code, and the largest code.
CODES = {"int4": (torch.int8, 7.0), "int8": (torch.int8, 127.0), "fp8": (torch.float8_e4m3fn, 448.0)}
BLOCK = 128


def spread(scales: Tensor, shape: torch.Size) -> Tensor:
    """Each element's scale, from one for each tile."""
    rows, columns = shape[0] // scales.shape[0], shape[1] // scales.shape[1]
    return scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)


def least_scales(matrix: Tensor, code: str, rows: int, columns: int | None) -> Tensor:
    """For tiles of this size. With no `columns` a tile is as wide as the matrix."""
    tiles = matrix.abs().unflatten(1, (-1, columns or matrix.shape[1])).unflatten(0, (-1, rows))
    return tiles.amax((1, 3)) / CODES[code][1]


def encoded(matrix: Tensor, scales: Tensor, code: str) -> Tensor:
    dtype, largest = CODES[code]
    scaled = (matrix / spread(scales, matrix.shape)).clamp(-largest, largest)
    return (scaled if dtype.is_floating_point else scaled.round()).to(dtype)


def decoded(codes: Tensor, scales: Tensor) -> Tensor:
    return codes.float() * spread(scales, codes.shape)


@dataclass(frozen=True)
class Scheme:
    weights: str = ""  #: The code of the projections' weights, if they are quantized.
    rows: int = 1  #: This and `columns` give the tile that shares a scale.
    columns: int | None = None
    activations: str = ""  #: The code of the projections' inputs, scaled for each token and tile of columns.
    cache: str = ""

    def quantize(self, weight: Tensor, draw: Draw) -> tuple[Tensor, Tensor]:
        """Codes and scales. The scales differ far more than the tiles do, so that each one counts."""
        scales = least_scales(weight.float(), self.weights, self.rows, self.columns)
        scales = (scales * draw.uniform(scales.shape, torch.float32, 1.0, 2.0)).bfloat16().float()
        return encoded(weight.float(), scales, self.weights), scales

    def round_input(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, -2).float()
        scales = least_scales(tokens, self.activations, 1, self.columns)
        return decoded(encoded(tokens, scales, self.activations), scales).to(x.dtype).view(x.shape)

    def stored(self, name: str, codes: Tensor, scales: Tensor) -> dict[str, Tensor]:
        """A weight's tensors in the checkpoint."""
        if self.rows == BLOCK:
            return {name: codes, f"{name}_scale_inv": scales}
        if self.weights != "int4":
            return {name: codes, f"{name}_scale": scales.bfloat16()}
        nibbles = (codes + 8).to(torch.uint8)
        packed = (nibbles[:, 0::2] | nibbles[:, 1::2] << 4).view(torch.int32)
        return {
            f"{name}_packed": packed,
            f"{name}_scale": scales.bfloat16(),
            f"{name}_shape": torch.tensor(codes.shape),
        }

    def description(self) -> dict[str, Any]:
        """The checkpoint's `quantization_config`: DeepSeek's form for blocks, and compressed-tensors' otherwise."""
        if self.rows == BLOCK:
            return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}
        kind = "float" if self.weights == "fp8" else "int"
        number = {"type": kind, "num_bits": 4 if self.weights == "int4" else 8, "symmetric": True}
        if self.activations:
            layout = f"{kind}-quantized"
            group = {
                "weights": number | {"strategy": "channel"},
                "input_activations": number | {"strategy": "token", "dynamic": True},
            }
        else:
            layout = "pack-quantized"
            group = {"weights": number | {"strategy": "group", "group_size": self.columns}}
        return {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": layout,
            "config_groups": {"group_0": group | {"targets": ["Linear"]}},
            "ignore": ["lm_head"],
        }


UNQUANTIZED = Scheme()
SCHEMES = {
    "int4": Scheme("int4", columns=BLOCK),
    "int8": Scheme("int8", activations="int8"),
    "fp8": Scheme("fp8", activations="fp8"),
    "fp8-block": Scheme("fp8", BLOCK, BLOCK, activations="fp8"),
    "fp8-cache": Scheme(cache="fp8"),
}
