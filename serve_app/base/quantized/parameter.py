"""A quantized weight in the place of a model's parameter."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from serve_app.base.lazy import LazyParameter
from serve_app.base.quantized.weight import QuantizedWeight, join, stack

Read = Callable[[], QuantizedWeight]


@dataclass
class _Store:
    """All views of a weight share it, so kernels can take the weight over for all at once."""

    read: Read
    nbytes: int


class QuantizedParameter(LazyParameter):
    store: _Store
    _is_transposed: bool

    @staticmethod
    def of(weight: QuantizedWeight, dtype: torch.dtype) -> "QuantizedParameter":
        placeholder = weight.codes.new_full([], torch.nan, dtype=dtype).expand(weight.shape)
        return _parameter(_Store(lambda: weight, weight.nbytes), placeholder, is_transposed=False)

    def packed(self) -> QuantizedWeight | None:
        """None if its groups do not lie along its last axis."""
        return None if self._is_transposed else self.store.read()

    def unpack(self) -> Tensor:
        unpacked = self.store.read().unpack(self.dtype)
        return unpacked.mT.contiguous() if self._is_transposed else unpacked

    @property
    def held_bytes(self) -> int:
        return self.store.nbytes

    @property
    def is_packed(self) -> bool:
        return True

    def to(self, *args: Any, **kwargs: Any) -> "QuantizedParameter":
        nan = self.placeholder.new_full([], torch.nan).to(*args, **kwargs)
        if nan.device != self.device:
            moved = QuantizedParameter.of(self.store.read().to(nan.device), nan.dtype)
            return moved.transposed() if self._is_transposed else moved
        if nan.dtype != self.dtype:
            return _parameter(self.store, nan.expand(self.shape), self._is_transposed)
        return self

    def transposed(self) -> "QuantizedParameter":
        return _parameter(self.store, self.placeholder.mT, not self._is_transposed)

    mT = T = property(transposed)

    def __getitem__(self, index: Any) -> Tensor:
        if index is Ellipsis:
            return self
        is_one = isinstance(index, int) or (isinstance(index, Tensor) and index.ndim == 0)
        if is_one and self.ndim == 3:
            expert = self.store.read().of_expert(int(index)).unpack(self.dtype)
            return expert.T if self._is_transposed else expert
        return self.unpack()[index]


def hand_over(weight: Tensor, read: Read) -> None:
    """Free a packed weight, which kernels now hold. `read` must give back the same."""
    if isinstance(weight, QuantizedParameter):
        weight.store.read = read


def packed_of(tensor: Tensor) -> QuantizedWeight | None:
    return tensor.packed() if isinstance(tensor, QuantizedParameter) else None


def _parameter(store: _Store, placeholder: Tensor, is_transposed: bool) -> QuantizedParameter:
    parameter = QuantizedParameter(placeholder, requires_grad=False)
    vars(parameter).update(
        store=store, placeholder=placeholder.detach(), _is_transposed=is_transposed
    )
    return parameter


def _combined(
    combine: Callable[[list[QuantizedWeight]], QuantizedWeight | None], tensors: Sequence[Tensor]
) -> Tensor | None:
    weights = [weight for weight in map(packed_of, tensors) if weight]
    combined = combine(weights) if len(weights) == len(tensors) else None
    return None if combined is None else QuantizedParameter.of(combined, tensors[0].dtype)


def _is_output_axis(tensor: Tensor, dim: int) -> bool:
    return dim % tensor.ndim == tensor.ndim - 2


def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor | None:
    return _combined(join, tensors) if _is_output_axis(tensors[0], dim) else None


def _stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor | None:
    return _combined(stack, tensors) if dim == 0 and tensors[0].ndim == 2 else None


def _chunk(tensor: Tensor, chunks: int, dim: int = 0) -> list[Tensor] | None:
    weight = packed_of(tensor)
    if weight is None or not _is_output_axis(tensor, dim):
        return None
    sizes = [len(each) for each in torch.empty(tensor.shape[dim], 0).chunk(chunks)]
    places = [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]
    return [QuantizedParameter.of(weight.of_outputs(place), tensor.dtype) for place in places]


def _transpose(tensor: Tensor, dim0: int, dim1: int) -> Tensor | None:
    axes = {dim0 % tensor.ndim, dim1 % tensor.ndim}
    return tensor.mT if axes == {tensor.ndim - 2, tensor.ndim - 1} else None


# With these transformers stacks, fuses and splits weights while it loads them. They stay packed.
QuantizedParameter.shortcuts = {
    "cat": _cat,
    "stack": _stack,
    "chunk": _chunk,
    "transpose": _transpose,
}
