"""Read linear layers alike, whether they are nn.Linear, GPT-2's Conv1D or quantized."""

from typing import Any

from peft.utils.integrations import dequantize_module_weight
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from serve_app.base.experts import is_router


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
