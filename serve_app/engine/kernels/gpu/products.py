"""The base's weights as the GPU's kernels hold them: fused, and packed if they are quantized."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear as matrix_product
from triton import cdiv

from serve_app.base.linears import is_unquantized, joined_bias, joined_weight
from serve_app.base.quantized.parameter import QuantizedParameter
from serve_app.base.quantized.weight import QuantizedWeight
from serve_app.engine.kernels.gpu import quantized
from serve_app.engine.kernels.weights import Product


@dataclass(frozen=True)
class _Tiling:
    most_tokens: int
    tokens: int
    outputs: int
    inputs: int


# For more tokens than these take, cuBLAS repays unpacking the whole matrix.
_TILINGS = (
    _Tiling(most_tokens=16, tokens=16, outputs=64, inputs=256),
    _Tiling(most_tokens=256, tokens=64, outputs=64, inputs=128),
)
_WANTED_PROGRAMS = 512
_MOST_SPLITS = 8
_SUM_TILE = 1024
_UNPACK_OUTPUTS = 16
_UNPACK_INPUTS = 256


class QuantizedProduct:
    def __init__(self, weight: QuantizedWeight, bias: Tensor | None, dtype: torch.dtype) -> None:
        self._weight = weight
        self._bias = bias
        self._outputs, self._inputs = weight.shape
        self._arguments = arguments_for(weight)
        self._arguments |= {"output_width": self._outputs, "width": self._inputs}
        for tokens in (1, *(tiling.most_tokens + 1 for tiling in _TILINGS)):
            self(weight.codes.new_zeros(tokens, self._inputs, dtype=dtype))  # compiles each way

    def quantized(self, columns: slice) -> QuantizedWeight:
        return self._weight.of_outputs(columns)

    def __call__(self, x: Tensor) -> Tensor:
        order = self._weight.order
        x = x.contiguous() if order is None else x.index_select(1, order)
        tiling = next((each for each in _TILINGS if len(x) <= each.most_tokens), None)
        if tiling is None:
            return matrix_product(x, self._unpacked(x.dtype), self._bias)
        out = self._multiply(x, tiling)
        return out if self._bias is None else out.add_(self._bias)

    def _multiply(self, x: Tensor, tiling: _Tiling) -> Tensor:
        tokens = len(x)
        input_tile = tiling.inputs * 2 // x.element_size()  # so that it fits in shared memory
        programs = cdiv(self._outputs, tiling.outputs)
        splits = min(cdiv(_WANTED_PROGRAMS, programs), cdiv(self._inputs, input_tile), _MOST_SPLITS)
        out = x.new_empty(tokens, self._outputs)
        parts = out if splits == 1 else x.new_empty(splits, *out.shape, dtype=torch.float32)
        quantized.quantized_product_kernel[cdiv(tokens, tiling.tokens), programs, splits](
            inputs=x,
            outputs=parts,
            tokens=tokens,
            splits=splits,
            token_tile=tiling.tokens,
            output_tile=tiling.outputs,
            input_tile=input_tile,
            **self._arguments,
        )
        if splits > 1:
            quantized.sum_splits_kernel[tokens, cdiv(self._outputs, _SUM_TILE)](
                parts=parts,
                outputs=out,
                tokens=tokens,
                width=self._outputs,
                splits=splits,
                column_tile=_SUM_TILE,
            )
        return out

    def _unpacked(self, dtype: torch.dtype) -> Tensor:
        weight = self._weight.codes.new_empty(self._outputs, self._inputs, dtype=dtype)
        grid = (cdiv(self._inputs, _UNPACK_INPUTS), cdiv(self._outputs, _UNPACK_OUTPUTS))
        quantized.unpack_kernel[grid](
            outputs=weight,
            output_tile=_UNPACK_OUTPUTS,
            input_tile=_UNPACK_INPUTS,
            **self._arguments,
        )
        return weight


def arguments_for(weight: QuantizedWeight) -> dict[str, Any]:
    """Those of `unpacked_tile`. The scales stand in for tensors that are not read."""
    scales = weight.scales.contiguous()
    optional = {"zeros": weight.zeros, "gains": weight.gains, "levels": weight.levels}
    return {
        **{name: scales if each is None else each.contiguous() for name, each in optional.items()},
        "codes": weight.codes.contiguous(),
        "scales": scales,
        "coding": weight.coding.value,
        "group": weight.group,
        "usual_zero": weight.coding.usual_zero,
        "has_zeros": weight.zeros is not None,
        "has_gains": weight.gains is not None,
    }


def fused_product(modules: Sequence[Any], dtype: torch.dtype) -> Product | None:
    """None if each module must multiply for itself."""
    if all(isinstance(module.weight, QuantizedParameter) for module in modules):
        packed = joined_weight(modules)
        return QuantizedProduct(packed, joined_bias(modules), dtype) if packed else None
    is_plain = all(is_unquantized(module) and type(module) is nn.Linear for module in modules)
    if len(modules) == 1 or not is_plain:
        return None
    weight = _join([module.weight for module in modules])
    bias = joined_bias(modules)
    return lambda x: matrix_product(x, weight, bias)


@torch.inference_mode(False)
def _join(parameters: Sequence[Any]) -> Tensor:
    """One tensor of which the parameters become parts, so that the weights are not held twice."""
    lengths = [len(parameter) for parameter in parameters]
    first: Tensor = parameters[0].data
    if _lie_side_by_side(parameters):  # as kernels that were tried earlier have left them
        return first.as_strided((sum(lengths), *first.shape[1:]), first.stride())
    joined = torch.cat([parameter.data for parameter in parameters])
    for parameter, part in zip(parameters, joined.split(lengths), strict=True):
        parameter.data = part
    return joined


def _lie_side_by_side(tensors: Sequence[Tensor]) -> bool:
    storages = {tensor.untyped_storage().data_ptr() for tensor in tensors}
    are_adjacent = all(a.data_ptr() + a.nbytes == b.data_ptr() for a, b in pairwise(tensors))
    return len(storages) == 1 and are_adjacent and all(t.is_contiguous() for t in tensors)
