"""compressed-tensors, which llm-compressor saves: integers, FP8 and NVFP4."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from serve_app.base.quantized.format import (
    FLOATS,
    Layout,
    SavedFormat,
    SavedLayer,
    codes_in,
    unsupported,
)
from serve_app.base.quantized.weight import Coding, QuantizedWeight

_CODINGS = {
    ("int", 4): Coding.INT4,
    ("int", 8): Coding.INT8,
    ("float", 4): Coding.TABLE4,
    ("float", 8): Coding.FLOAT8,
}
_FORMATS = frozenset(
    f"{name}-quantized" for name in ("pack", "int", "float", "naive", "nvfp4-pack")
)
_STRATEGIES = ("tensor", "channel", "group", "tensor_group", "block")
_ZEROS = ".weight_zero_point"
_FLOAT4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # E2M1. The highest bit is the sign.


@dataclass(frozen=True)
class _Layout(Layout):
    block_outputs: int | None = 1
    """How many outputs share a scale. None is all of them."""


class CompressedTensors(SavedFormat):
    name = "compressed-tensors"
    marks = (".weight_scale",)
    endings = (
        *(".weight", ".weight_packed", ".weight_shape", ".weight_g_idx"),
        *(".weight_scale", ".weight_global_scale", _ZEROS),
    )

    def __init__(self, config: Mapping[str, Any]) -> None:
        if config.get("transform_config"):
            raise unsupported("compressed-tensors' transforms, such as SpinQuant and QuIP")
        sparsity = (config.get("sparsity_config") or {}).get("format", "dense")
        if sparsity != "dense":
            raise unsupported(f"compressed-tensors' format {sparsity!r}")
        self._ignored = config.get("ignore") or ()
        self._groups = [
            (group["targets"], _layout(group["weights"], group.get("format") or config["format"]))
            for group in (config.get("config_groups") or {}).values()
            if group.get("weights")
        ]

    def layout(self, layer: str) -> Layout | None:
        """A group that names the layer comes before one that names a class."""
        if _matches(layer, self._ignored):
            return None
        named = [layout for targets, layout in self._groups if _matches(layer, targets)]
        of_a_class = [layout for targets, layout in self._groups if _has_its_class(layer, targets)]
        return next(iter(named + of_a_class), None)

    def read(self, layer: SavedLayer, layout: Layout) -> QuantizedWeight:
        assert isinstance(layout, _Layout)
        codes = _codes(layer, layout.coding)
        outputs, inputs = codes.shape
        block = (layout.block_outputs or outputs, layout.group or inputs)
        scales = layer.block_scales(".weight_scale", codes.shape, block)
        zeros = None
        if layout.has_zeros:
            zeros = _zeros(layer, layout.coding, *scales.shape)
        elif _ZEROS in layer.tensors and layer.tensors[_ZEROS]().float().any():
            raise layer.damaged(_ZEROS, "is not symmetric")
        weight = layer.in_activation_order(".weight_g_idx", layout, codes, scales, zeros)
        if layout.coding is not Coding.TABLE4:
            return weight
        divisor = layer.get(".weight_global_scale", FLOATS).float()
        if divisor.numel() != 1 or not divisor > 0:
            raise layer.damaged(".weight_global_scale", "is not one positive number")
        sizes = divisor.new_tensor(_FLOAT4)
        gains = (1 / divisor).expand(outputs, 1).contiguous()
        return replace(weight, levels=torch.cat([sizes, -sizes]), gains=gains)


def _layout(weights: Mapping[str, Any], saved_as: str) -> _Layout:
    kind = weights.get("type", "int")
    bits = weights.get("num_bits", 8)
    strategy = weights.get("strategy") or "tensor"
    if saved_as not in _FORMATS:
        raise unsupported(f"compressed-tensors' format {saved_as!r}")
    if (kind, bits) not in _CODINGS or strategy not in _STRATEGIES:
        raise unsupported(f"compressed-tensors' {kind}{bits} weights by {strategy}")
    layout = _Layout(_CODINGS[kind, bits], None, has_zeros=not weights.get("symmetric", True))
    if strategy == "tensor":
        return replace(layout, block_outputs=None)
    if strategy == "block":
        outputs, inputs = weights["block_structure"]
        return replace(layout, block_outputs=outputs, group=inputs)
    return layout if strategy == "channel" else replace(layout, group=weights["group_size"])


def _codes(layer: SavedLayer, coding: Coding) -> Tensor:
    if coding is Coding.FLOAT8:
        return layer.get(".weight", [torch.float8_e4m3fn], None, None).view(torch.uint8)
    if coding is Coding.TABLE4:
        return codes_in(layer.get(".weight_packed", [torch.uint8], None, None), 4)
    if ".weight_packed" not in layer.tensors:
        return _unsigned(layer, ".weight", coding, None, None)
    outputs, inputs = layer.get(".weight_shape", [torch.int64, torch.int32], 2).tolist()
    words = math.ceil(inputs * coding.bits / 32)
    packed = layer.get(".weight_packed", [torch.int32], outputs, words)
    return codes_in(packed, coding.bits)[:, :inputs]


def _zeros(layer: SavedLayer, coding: Coding, outputs: int, groups: int) -> Tensor:
    """Newer releases pack them too, along the outputs."""
    saved = layer.get(_ZEROS, [torch.int32, torch.int8])
    if saved.dtype == torch.int32:
        words = layer.get(_ZEROS, [torch.int32], math.ceil(outputs * coding.bits / 32), groups)
        return codes_in(words.T, coding.bits).T[:outputs]
    if saved.numel() == 1:
        return _unsigned(layer, _ZEROS, coding).expand(outputs, groups)
    return _unsigned(layer, _ZEROS, coding, outputs, groups)


def _unsigned(layer: SavedLayer, ending: str, coding: Coding, *shape: int | None) -> Tensor:
    codes = layer.get(ending, [torch.int8], *shape).short() + coding.usual_zero
    if codes.min() < 0 or codes.max() >= 2**coding.bits:
        raise layer.damaged(ending, f"does not fit in {coding.bits} bits")
    return codes.byte()


def _matches(layer: str, targets: Iterable[str]) -> bool:
    patterns = (each[3:] if each.startswith("re:") else f"{re.escape(each)}$" for each in targets)
    return any(re.match(pattern, layer) for pattern in patterns)


def _has_its_class(layer: str, targets: Iterable[str]) -> bool:
    """Only its name tells whether a saved layer is an embedding."""
    is_embedding = "embed" in layer.rpartition(".")[2]
    classes = (each for each in targets if each.isidentifier() and each[0].isupper())
    return any(("Embedding" in each) == is_embedding for each in classes)
