"""The inner state of bitsandbytes' layers."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel


def settle_quantized_layers(model: PreTrainedModel) -> None:
    """Keep bitsandbytes from rearranging a layer at run time, since every adapter shares it."""
    for module in model.modules():
        # With AVX512-BF16 it would repack 4-bit weights at the first forward pass. That raises on
        # some widths, and PEFT's DoRA then dequantizes the repacked bytes as if they were not.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
        # On a CPU, DoRA swaps in an 8-bit weight that has no scales. Moving that weight's scales
        # into the layer's state a second time would erase them.
        if hasattr(module, "init_8bit_state") and module.weight.CB is not None:
            module.init_8bit_state()
            module.init_8bit_state = lambda: None


@dataclass(frozen=True)
class FourBitWeight:
    """weight[i] = levels[codes[i]] * scales[i // block_size], over the flattened matrix."""

    codes: Tensor
    """Two in a byte, the first in its high half."""
    levels: Tensor
    scales: Tensor
    block_size: int


def four_bit_weight(module: Any) -> FourBitWeight | None:
    """The parts of a bitsandbytes 4-bit layer, or None for any other layer."""
    if type(module).__name__ != "Linear4bit":
        return None
    state = module.weight.quant_state
    scales = state.absmax
    if state.nested:  # the scales are themselves quantized, to 8 bits
        outer = state.state2.absmax.repeat_interleave(state.state2.blocksize)[: len(scales)]
        scales = state.state2.code[scales.long()] * outer + state.offset
    codes = module.weight.data.view(torch.uint8).flatten()
    return FourBitWeight(codes, state.code.float(), scales.float(), state.blocksize)


@dataclass(frozen=True)
class EightBitWeight:
    """weight[o, i] = codes[o, i] * scales[o] / 127"""

    codes: Tensor
    scales: Tensor
    threshold: float
    """Inputs of this size are not rounded. 0 rounds all."""


def eight_bit_weight(module: Any) -> EightBitWeight | None:
    """The parts of a bitsandbytes 8-bit layer, or None for any other layer."""
    if type(module).__name__ != "Linear8bitLt" or module.state.has_fp16_weights:
        return None
    return EightBitWeight(module.state.CB, module.state.SCB.float(), module.state.threshold)
