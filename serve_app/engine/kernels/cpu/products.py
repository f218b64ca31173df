"""The base's weights as the CPU's kernels hold them."""

from collections.abc import Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

from serve_app.base.linears import (
    is_unquantized,
    joined_bias,
    joined_weight,
    linear_shape,
    weight_matrix,
)
from serve_app.base.quantized.parameter import QuantizedParameter
from serve_app.base.quantized.weight import QuantizedWeight
from serve_app.engine.kernels.cpu import product, target
from serve_app.engine.kernels.cpu.launches import queue
from serve_app.engine.kernels.cpu.packing import ExpertPanels, Panels, pack
from serve_app.engine.kernels.cpu.quantized import LEAST_GROUP, QuantizedPanels
from serve_app.engine.kernels.weights import ExpertWeights

Held = TypeVar("Held", bound=Panels | ExpertPanels | QuantizedPanels)

_WORTH_AMX = 192  # tokens, from which it should repay unpacking the weights for one product


class InPanels(Generic[Held]):
    def __init__(self, panels: Held, bias: Tensor | None) -> None:
        self.panels: Held = panels
        self.matrix = panels.matrix()
        self.bias = None if bias is None else bias.float().contiguous()


class PanelProduct(InPanels[Held]):
    def __init__(self, panels: Held, modules: Sequence[nn.Module]) -> None:
        super().__init__(panels, joined_bias(modules))
        self._inputs = linear_shape(modules[0])[0]
        self._outputs = sum(linear_shape(module)[1] for module in modules)

    def runs_in_our_kernel(self, tokens: int) -> bool:
        return True

    def __call__(self, x: Tensor) -> Tensor:
        tokens = x.shape[0]
        floats = product.scratch_floats(tokens, self._inputs, 0, torch.get_num_threads())
        arguments = product.ProjectArguments(
            out=x.new_empty(tokens, self._outputs),
            x=x.view(tokens, self._inputs).contiguous(),
            tokens=tokens,
            scratch=queue.scratch(floats),
            inputs=self._inputs,
            threads=torch.get_num_threads(),
            matrix=self.matrix,
            bias=self.bias,
            first_width=self._outputs,
        )
        queue.launch(product.project, arguments)
        out: Tensor = arguments.out
        return out


class _UnquantizedProduct(PanelProduct[Panels]):
    def unpack(self, columns: slice) -> Tensor:
        return self.panels.unpack(columns)

    def runs_in_our_kernel(self, tokens: int) -> bool:
        """oneDNN multiplies bfloat16 on the CPU's matrix unit, which vector code cannot match."""
        return not (target.HAS_AMX and self.panels.kind in target.PAIRED and tokens >= _WORTH_AMX)

    def __call__(self, x: Tensor) -> Tensor:
        if self.runs_in_our_kernel(x.shape[0]):
            return super().__call__(x)
        weight = self.unpack(slice(0, self._outputs))
        out = nn.functional.linear(x.to(weight.dtype), weight).float()
        return out if self.bias is None else out + self.bias


class _QuantizedProduct(PanelProduct[QuantizedPanels]):
    def quantized(self, columns: slice) -> QuantizedWeight:
        return self.panels.quantized(columns)


class _UnquantizedExperts(InPanels[ExpertPanels]):
    def unpack(self, columns: slice) -> Tensor:
        return self.panels.unpack(columns)


class _QuantizedExperts(InPanels[QuantizedPanels]):
    def quantized(self, columns: slice) -> QuantizedWeight:
        return self.panels.quantized(columns)


def pack_product(
    modules: Sequence[nn.Module], dtype: torch.dtype
) -> _UnquantizedProduct | _QuantizedProduct | None:
    """None if only the modules themselves can multiply."""
    if all(map(is_unquantized, modules)):
        matrix = torch.cat([weight_matrix(module) for module in modules])
        return _UnquantizedProduct(pack(matrix.to(dtype)), modules)
    weight = joined_weight(modules)
    if weight is None or weight.group < LEAST_GROUP:
        return None
    return _QuantizedProduct(QuantizedPanels(weight, dtype), modules)


def pack_experts(
    experts: ExpertWeights, dtype: torch.dtype
) -> _UnquantizedExperts | _QuantizedExperts | None:
    if not isinstance(experts.weight, QuantizedParameter):
        return _UnquantizedExperts(ExpertPanels(experts.weight.to(dtype)), experts.bias)
    weight = experts.weight.packed()
    if weight is None or weight.group < LEAST_GROUP:
        return None
    return _QuantizedExperts(QuantizedPanels(weight, dtype), experts.bias)
