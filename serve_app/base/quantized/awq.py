"""AWQ, as AutoAWQ and auto-round save it."""

import math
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
    is_listed,
    unsupported,
)
from serve_app.base.quantized.weight import Coding, QuantizedWeight, from_codes


class Awq(SavedFormat):
    name = "awq"
    marks = (".qweight",)
    endings = (".qweight", ".qzeros", ".scales")

    def __init__(self, config: Mapping[str, Any]) -> None:
        version = str(config.get("version") or config.get("format") or "gemm").lower()
        if version != "gemm":
            raise unsupported(f"AWQ in the version {version!r}")
        if config.get("backend") == "llm-awq":
            raise unsupported("AWQ for the backend 'llm-awq'")
        if config.get("bits", 4) != 4:
            raise unsupported(f"AWQ in {config['bits']} bits")
        self._layout = Layout(Coding.INT4, group_size(config), config.get("zero_point", True))
        self._skipped = config.get("modules_to_not_convert") or ()

    def layout(self, layer: str) -> Layout | None:
        return None if is_listed(layer, self._skipped) else self._layout

    def read(self, layer: SavedLayer, layout: Layout) -> QuantizedWeight:
        codes = _by_output(layer.get(".qweight", [torch.int32], None, None))
        outputs, inputs = codes.shape
        group = layout.group or inputs
        groups = math.ceil(inputs / group)
        scales = layer.get(".scales", FLOATS, groups, outputs).T
        zeros = None
        if layout.has_zeros or ".qzeros" in layer.tensors:
            zeros = _by_output(layer.get(".qzeros", [torch.int32], groups, outputs // 8))
        return from_codes(Coding.INT4, codes, scales, group, zeros)


def _by_output(words: Tensor) -> Tensor:
    """A word holds the outputs 0, 2, 4, 6, 1, 3, 5 and 7."""
    return codes_in(words, 4).view(len(words), -1, 2, 4).mT.flatten(1).T
