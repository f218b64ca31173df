"""Read linear layers alike, whether they are nn.Linear, GPT-2's Conv1D or quantized."""

from collections.abc import Sequence
from typing import Any

import torch
from peft.utils.integrations import dequantize_module_weight
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from serve_app.base.experts import is_router
from serve_app.base.quantized import bitsandbytes
from serve_app.base.quantized.parameter import packed_of
from serve_app.base.quantized.weight import QuantizedWeight, join


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear | Conv1D) and not is_router(module)


def is_unquantized(module: nn.Module) -> bool:
    return type(module) in (nn.Linear, Conv1D) and type(module.weight) is nn.Parameter


def linear_shape(module: Any) -> tuple[int, int]:
    """The input and output widths."""
    if isinstance(module, Conv1D):
        return module.nx, module.nf
    return module.in_features, module.out_features


def inner_linears(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Every linear layer but the output head."""
    head = model.get_output_embeddings()
    return {name: m for name, m in model.named_modules() if is_linear(m) and m is not head}


def weight_matrix(module: Any) -> Tensor:
    """[outputs, inputs], dequantized if need be."""
    weight: Tensor = dequantize_module_weight(module).detach()
    return weight.T if isinstance(module, Conv1D) else weight


def quantized_weight(module: Any) -> QuantizedWeight | None:
    """In the form that kernels take, whichever format it came in. None if it has no such form."""
    weight = module.weight.T if isinstance(module, Conv1D) else module.weight
    return packed_of(weight) or bitsandbytes.weight_of(module)


def joined_weight(modules: Sequence[nn.Module]) -> QuantizedWeight | None:
    """Their outputs side by side. None unless all are quantized, and alike."""
    weights = [weight for weight in map(quantized_weight, modules) if weight]
    return join(weights) if len(weights) == len(modules) else None


def joined_bias(modules: Sequence[Any]) -> Tensor | None:
    present = [module.bias for module in modules if module.bias is not None]
    if not present:
        return None
    zeros = present[0].new_zeros
    biases = [zeros(linear_shape(m)[1]) if m.bias is None else m.bias for m in modules]
    return torch.cat(biases).detach()
