"""GPTQ, as AutoGPTQ, GPTQModel and auto-round save it."""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from serve_app.base.quantized.format import (
    FLOATS,
    Layout,
    SavedFormat,
    SavedLayer,
    codes_in,
    group_size,
    integer_coding,
    unsupported,
)
from serve_app.base.quantized.weight import QuantizedWeight

_ONE_IN_EACH_CODE = {4: 0x11111111, 8: 0x01010101}


class Gptq(SavedFormat):
    name = "gptq"
    marks = (".qweight",)
    endings = (".qweight", ".qzeros", ".scales", ".g_idx")

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config = config
        self._version = config.get("checkpoint_format") or config.get("format") or "gptq"
        if config.get("is_marlin_format"):
            self._version = "marlin"
        if self._version not in ("gptq", "gptq_v2"):
            raise unsupported(f"GPTQ in the format {self._version!r}")
        for key in ("adapter", "rotation"):
            if config.get(key):
                raise unsupported(f"GPTQ and its option {key!r}")
        integer_coding(config.get("bits"), "GPTQ")

    def layout(self, layer: str) -> Layout | None:
        config = self._config_of(layer)
        if config is None:
            return None
        coding = integer_coding(config["bits"], "GPTQ")
        return Layout(coding, group_size(config), has_zeros=not config.get("sym", True))

    def read(self, layer: SavedLayer, layout: Layout) -> QuantizedWeight:
        bits = layout.coding.bits
        codes = codes_in(layer.get(".qweight", [torch.int32], None, None).T, bits)
        outputs, inputs = codes.shape
        groups = math.ceil(inputs / (layout.group or inputs))
        scales = layer.get(".scales", FLOATS, groups, outputs).T
        zeros = None
        if layout.has_zeros or ".qzeros" in layer.tensors:
            words = layer.get(".qzeros", [torch.int32], groups, outputs * bits // 32)
            zeros = self._zeros(words, bits)
            if not layout.has_zeros and (zeros != layout.coding.usual_zero).any():
                raise layer.damaged(".qzeros", f"is not symmetric in the format {self._version}")
        is_reordered = self._config.get("desc_act") and not self._config.get("static_groups")
        if is_reordered and groups > 1 and ".g_idx" not in layer.tensors:
            raise layer.damaged(".g_idx", "is missing")
        return layer.in_activation_order(".g_idx", layout, codes, scales, zeros)

    def _zeros(self, words: Tensor, bits: int) -> Tensor:
        if self._version == "gptq":  # it takes one from each, and a 0 borrows from its neighbour
            words = words + _ONE_IN_EACH_CODE[bits]
        return codes_in(words, bits).T

    def _config_of(self, layer: str) -> Mapping[str, Any] | None:
        """GPTQModel's `dynamic` skips some layers, and changes the options of others."""
        for pattern, changes in (self._config.get("dynamic") or {}).items():
            if re.match(re.sub("^[+-]:", "", pattern), layer):
                return None if pattern.startswith("-:") else {**self._config, **changes}
        return self._config
