"""Repack a weight matrix once, into panels that the product kernel reads from end to end."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from serve_app.base.linears import four_bit_weight, is_unquantized, linear_shape, weight_matrix
from serve_app.engine.kernels.cpu import target
from serve_app.engine.kernels.cpu.target import LANES, PAIRS, PANEL
from serve_app.engine.kernels.weights import ExpertWeights, address

KINDS = {
    torch.float32: target.FLOAT32,
    torch.bfloat16: target.BFLOAT16,
    torch.float16: target.FLOAT16,
}


@dataclass(frozen=True)
class Panels:
    kind: int
    """The format of the weights, or the one that 4-bit weights are expanded to."""
    weights: Tensor  # [panels, inputs, PANEL] or its equivalent in pairs or nibbles
    bias: Tensor | None
    scales: Tensor | None = None  # [panels, groups of inputs, PANEL], for 4-bit weights
    levels: Tensor | None = None

    def arguments(self) -> dict[str, int]:
        """Its part of the product kernel's."""
        return {
            "kind": self.kind,
            "panel_bytes": self.weights[0].nbytes,
            "groups": 0 if self.scales is None else self.scales.shape[1],
            "panels": address(self.weights),
            "bias": address(self.bias),
            "scales": address(self.scales),
            "levels": address(self.levels),
        }

    def unpack(self, outputs: slice) -> Tensor:
        """The inverse of packing, for weights that are not quantized: [outputs, inputs]."""
        first_panel = outputs.start // PANEL
        panels = self.weights[first_panel : math.ceil(outputs.stop / PANEL)]
        matrix = panels.transpose(1, 2).reshape(len(panels) * PANEL, -1)
        first = outputs.start - first_panel * PANEL
        return matrix[first : first + outputs.stop - outputs.start]


@dataclass(frozen=True)
class ExpertPanels:
    kind: int
    weights: Tensor  # for each expert, as in Panels
    bias: Tensor | None
    outputs: int

    def unpack(self, columns: slice) -> Tensor:
        experts, panels = self.weights.shape[:2]
        matrices = self.weights.transpose(2, 3).reshape(experts, panels * PANEL, -1)
        return matrices[:, : self.outputs][:, columns]


@torch.no_grad()
def pack_experts(experts: ExpertWeights, dtype: torch.dtype) -> ExpertPanels:
    _, outputs, inputs = experts.weight.shape
    in_pairs = _fits_pairs(dtype, inputs)
    panels = torch.stack([_arrange(matrix.to(dtype), in_pairs) for matrix in experts.weight])
    bias = None if experts.bias is None else experts.bias.float().contiguous()
    return ExpertPanels(PAIRS if in_pairs else KINDS[dtype], panels, bias, outputs)


@torch.no_grad()
def pack(modules: Sequence[Any], dtype: torch.dtype) -> Panels | None:
    """The modules' weights side by side, or None if only the modules themselves can multiply."""
    inputs = linear_shape(modules[0])[0]
    in_pairs = _fits_pairs(dtype, inputs)
    bias = None
    if any(module.bias is not None for module in modules):
        biases = [torch.zeros(linear_shape(m)[1]) if m.bias is None else m.bias for m in modules]
        bias = torch.cat(biases).float()
    if all(map(is_unquantized, modules)):
        weight = torch.cat([weight_matrix(module) for module in modules]).to(dtype)
        return Panels(PAIRS if in_pairs else KINDS[dtype], _arrange(weight, in_pairs), bias)

    parts = [part for module in modules if (part := four_bit_weight(module))]
    if len(parts) < len(modules) or inputs % 4:
        return None
    # A block of bitsandbytes may run on into the next output, so scales go by smaller groups.
    group = math.gcd(inputs, *(part.block_size for part in parts))
    scales = [
        p.scales.repeat_interleave(p.block_size // group)[: len(p.codes) // group] for p in parts
    ]
    codes = _arrange(torch.cat([part.codes for part in parts]).view(-1, inputs), in_pairs)
    nibbles = codes.view(len(codes), -1, 4, 2, LANES)
    lines = (nibbles[..., 0, :] | nibbles[..., 1, :] << 4).transpose(-1, -2).contiguous()
    by_panel = _arrange(torch.cat(scales).view(-1, inputs // group), in_pairs=False)
    return Panels(PAIRS if in_pairs else target.FLOAT32, lines, bias, by_panel, parts[0].levels)


def _fits_pairs(dtype: torch.dtype, inputs: int) -> bool:
    return dtype == torch.bfloat16 and target.HAS_BFLOAT16_DOT and inputs % 2 == 0


def _arrange(matrix: Tensor, in_pairs: bool) -> Tensor:
    """[outputs, inputs] to [panels, inputs, PANEL], or to [panels, inputs / 2, PANEL, 2]."""
    extra = -len(matrix) % PANEL
    if extra:
        matrix = pad(matrix, (0, 0, 0, extra))
    panels = matrix.reshape(len(matrix) // PANEL, PANEL, -1, 2 if in_pairs else 1)
    return panels.transpose(1, 2).contiguous()
