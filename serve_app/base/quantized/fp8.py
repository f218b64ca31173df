"""FP8 with a scale for each block, as DeepSeek and Qwen publish it, or for each tensor."""

from collections.abc import Mapping
from typing import Any

import torch

from serve_app.base.quantized.format import Layout, SavedFormat, SavedLayer, is_listed, unsupported
from serve_app.base.quantized.weight import Coding, QuantizedWeight, from_codes


class Fp8(SavedFormat):
    name = "fp8"
    # The short ones are for experts that were saved stacked.
    marks = (".weight_scale_inv", ".weight_scale", "_scale_inv")
    endings = (*marks, ".weight", "")

    def __init__(self, config: Mapping[str, Any]) -> None:
        if config.get("fmt", "e4m3") != "e4m3":
            raise unsupported(f"FP8 in the format {config['fmt']!r}")
        self._block = config.get("weight_block_size")
        self._skipped = config.get("modules_to_not_convert") or config.get("ignored_layers") or ()

    def layout(self, layer: str) -> Layout | None:
        if is_listed(layer, self._skipped):
            return None
        return Layout(Coding.FLOAT8, self._block[1] if self._block else None, scale_bytes=4)

    def read(self, layer: SavedLayer, layout: Layout) -> QuantizedWeight:
        codes = layer.get("" if "" in layer.tensors else ".weight", [torch.float8_e4m3fn])
        block = self._block or codes.shape[-2:]
        ending = next(mark for mark in self.marks if mark in layer.tensors)
        scales = layer.block_scales(ending, codes.shape, block)  # `inv` too, they multiply
        return from_codes(Coding.FLOAT8, codes.view(torch.uint8), scales, block[1])
