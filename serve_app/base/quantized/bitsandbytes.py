"""`quantization: 4bit` and `8bit`. Their layers stay bitsandbytes', since QLoRA trains on those."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from transformers import BitsAndBytesConfig

from serve_app.base.quantized.format import Format, Layout
from serve_app.base.quantized.weight import Coding, QuantizedWeight, even_group, from_codes
from serve_app.private.bitsandbytes import eight_bit_weight, four_bit_weight

LAYOUTS = {
    "4bit": Layout(Coding.TABLE4, group=64, scale_bytes=4),
    "8bit": Layout(Coding.INT8, group=None, scale_bytes=0),
}
_LARGEST_CODE = 127


class BitsAndBytes(Format):
    marks = ("absmax", "SCB")

    def __init__(self, name: str) -> None:
        self.name = name

    def layout(self, layer: str) -> Layout | None:
        return LAYOUTS[self.name]

    def config(self, dtype: torch.dtype) -> BitsAndBytesConfig:
        if self.name == "8bit":
            return BitsAndBytesConfig(load_in_8bit=True)
        return BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )


def set_compute_dtype(model: nn.Module, dtype: torch.dtype) -> None:
    """A checkpoint in 4 bits brings the dtype of its own machine, which this card may lack."""
    module: Any
    for module in model.modules():
        if type(module).__name__ == "Linear4bit":
            module.compute_dtype = dtype
            module.compute_type_is_set = True


def rounds_its_inputs(model: nn.Module) -> bool:
    """An 8-bit layer does. It waits for the card to find its outliers, among all its tokens."""
    return bool(getattr(model, "is_loaded_in_8bit", False))


def weight_of(module: Any) -> QuantizedWeight | None:
    """None unless it is a layer of bitsandbytes."""
    eight = eight_bit_weight(module)
    if eight:
        codes = eight.codes.view(torch.uint8) ^ Coding.INT8.usual_zero
        scales = eight.scales[:, None] / _LARGEST_CODE
        weight = from_codes(Coding.INT8, codes, scales, module.in_features)
        return replace(weight, outlier_size=eight.threshold or math.inf)
    four = four_bit_weight(module)
    if four is None or module.in_features % 2:
        return None
    # A block may run on into the next output, so scales go by smaller groups.
    group = even_group(four.block_size, module.in_features)
    count = module.out_features * module.in_features // group
    scales = four.scales.repeat_interleave(four.block_size // group)[:count]
    return QuantizedWeight(
        coding=Coding.TABLE4,
        codes=four.codes.view(module.out_features, -1),
        scales=scales.view(module.out_features, -1),
        levels=four.levels,
    )
