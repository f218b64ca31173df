"""The one form of a quantized weight. Formats are read into it, and kernels start from it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

import torch
from torch import Tensor

LARGEST_GROUP = 128
"""Larger groups are split, so that a kernel's tile or integer sum can hold a whole one."""
_PER_OUTPUT = ("codes", "scales", "zeros", "gains")


class Coding(Enum):
    """What a code stands for."""

    INT4 = auto()
    TABLE4 = auto()  # one of `levels`
    INT8 = auto()
    FLOAT8 = auto()  # E4M3

    @property
    def bits(self) -> int:
        return 4 if self in (Coding.INT4, Coding.TABLE4) else 8

    @property
    def usual_zero(self) -> int:
        """Integer codes are unsigned, and stand for 0 in the middle of their range."""
        return {Coding.INT4: 8, Coding.INT8: 128}.get(self, 0)


@dataclass(frozen=True, eq=False, kw_only=True)
class QuantizedWeight:
    """weight[output, input] = (value of its code - zero) * scale * gain

    Stacked experts have one more axis in front of each tensor but `levels`.
    """

    coding: Coding
    codes: Tensor  # uint8 [outputs, inputs * bits / 8]; a byte's high half comes first
    scales: Tensor  # [outputs, groups]
    zeros: Tensor | None = None  # uint8 [outputs, groups]
    gains: Tensor | None = None  # float32 [outputs, 1]
    levels: Tensor | None = None  # float32 [16]
    order: Tensor | None = None  # int64 [inputs]: the input that each column of `codes` is for
    outlier_size: float = 0
    """If it is set, the product rounds all smaller inputs to 8 bits, as LLM.int8() does."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], self.codes.shape[-1] * 8 // self.coding.bits)

    @property
    def group(self) -> int:
        """How many inputs share a scale. It is a power of two."""
        return self.shape[-1] // self.scales.shape[-1]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors().values())

    def to(self, device: torch.device) -> "QuantizedWeight":
        return self._with({name: each.to(device) for name, each in self._tensors().items()})

    def of_outputs(self, outputs: slice) -> "QuantizedWeight":
        return self.map_outputs(lambda tensor: tensor[..., outputs, :])

    def map_inputs(self, function: Callable[[Tensor], Tensor], group: int) -> "QuantizedWeight":
        """Apply it to each tensor that runs along the inputs, in groups of this smaller size."""
        grouped = {"scales": self.scales, "zeros": self.zeros}
        tensors = {"codes": function(self.codes)}
        for name, values in grouped.items():
            if values is not None:
                tensors[name] = function(values.repeat_interleave(self.group // group, dim=-1))
        return self._with(tensors)

    def of_expert(self, expert: int) -> "QuantizedWeight":
        order = None if self.order is None else self.order[expert]
        return replace(self.map_outputs(lambda tensor: tensor[expert]), order=order)

    def map_outputs(self, function: Callable[[Tensor], Tensor]) -> "QuantizedWeight":
        """Apply it to each tensor that has a line for each output."""
        tensors = self._tensors().items()
        return self._with({name: function(each) for name, each in tensors if name in _PER_OUTPUT})

    def unpack(self, dtype: torch.dtype) -> Tensor:
        if self.codes.ndim == 3:  # one at a time, which needs less memory
            unpacked = self.codes.new_empty(self.shape, dtype=dtype)
            for expert, place in enumerate(unpacked):
                place.copy_(self.of_expert(expert).unpack(dtype))
            return unpacked
        values = self._values().view(*self.scales.shape, -1)
        values -= self.coding.usual_zero if self.zeros is None else self.zeros[..., None]
        scales = self.scales.float() if self.gains is None else self.scales * self.gains
        unpacked = values.mul_(scales[..., None]).flatten(1).to(dtype)
        return unpacked if self.order is None else unpacked[:, self.order.argsort()]

    def _values(self) -> Tensor:
        if self.coding is Coding.FLOAT8:
            return self.codes.view(torch.float8_e4m3fn).float()
        if self.coding is Coding.INT8:
            return self.codes.float()
        levels = self.levels
        if levels is None:
            levels = torch.arange(16.0, device=self.codes.device)
        # Both values of a byte are looked up at once, as one 64-bit item.
        pairs = torch.cartesian_prod(levels, levels).view(torch.int64).flatten()
        return pairs.index_select(0, self.codes.flatten().int()).view(torch.float32)

    def _tensors(self) -> dict[str, Tensor]:
        return {name: each for name, each in vars(self).items() if isinstance(each, Tensor)}

    def _with(self, tensors: dict[str, Tensor]) -> "QuantizedWeight":
        return replace(self, **tensors)  # type: ignore[arg-type]


def from_codes(
    coding: Coding, codes: Tensor, scales: Tensor, group: int, zeros: Tensor | None = None
) -> QuantizedWeight:
    """`codes` has a byte for each weight. The last group of a line may be shorter."""
    inputs = codes.shape[-1]
    if coding.bits == 4:
        codes = codes[..., ::2] << 4 | codes[..., 1::2]
    if zeros is not None and (zeros == coding.usual_zero).all():
        zeros = None
    return QuantizedWeight(
        coding=coding,
        codes=codes.contiguous(),
        scales=in_even_groups(scales, group, inputs),
        zeros=None if zeros is None else in_even_groups(zeros, group, inputs),
    )


def even_group(group: int, inputs: int) -> int:
    return math.gcd(group, inputs, LARGEST_GROUP)


def in_even_groups(values: Tensor, group: int, inputs: int) -> Tensor:
    """Repeat each group's value, for smaller groups that divide the inputs."""
    smaller = even_group(group, inputs)
    return values.repeat_interleave(group // smaller, dim=-1)[..., : inputs // smaller].contiguous()


def transposed(weight: QuantizedWeight) -> QuantizedWeight | None:
    """Its outputs become inputs. None unless it is FP8 with a scale for each block."""
    if weight.coding is not Coding.FLOAT8:
        return None
    group = even_group(LARGEST_GROUP, weight.shape[-2])
    while group > 1:
        blocks = weight.scales[..., ::group, :]
        if torch.equal(blocks.repeat_interleave(group, dim=-2), weight.scales):
            scales = blocks.repeat_interleave(weight.group, dim=-1).mT
            return from_codes(Coding.FLOAT8, weight.codes.mT, scales, group)
        group //= 2
    return None


def join(parts: Sequence[QuantizedWeight]) -> QuantizedWeight | None:
    """Their outputs side by side. None if they differ in more than their values."""
    if not all(_equal(part.order, parts[0].order) for part in parts):
        return None
    if len(parts) == 1:
        return parts[0]
    return _combine(parts, lambda tensors: torch.cat(tensors, dim=-2))


def stack(experts: Sequence[QuantizedWeight]) -> QuantizedWeight | None:
    """None if they differ in more than their values and their orders."""
    stacked = _combine(experts, torch.stack)
    if stacked is None or all(each.order is None for each in experts):
        return stacked
    unchanged = torch.arange(stacked.shape[-1], device=stacked.codes.device)
    orders = [unchanged if each.order is None else each.order for each in experts]
    return replace(stacked, order=torch.stack(orders))


def _combine(
    parts: Sequence[QuantizedWeight], combine: Callable[[list[Tensor]], Tensor]
) -> QuantizedWeight | None:
    first = parts[0]
    kinds = {(part.coding, part.group, part.gains is None, part.outlier_size) for part in parts}
    if len(kinds) > 1 or not all(_equal(part.levels, first.levels) for part in parts):
        return None
    if any(part.zeros is not None for part in parts):
        parts = [_with_zeros(part) for part in parts]
    names = [name for name in _PER_OUTPUT if getattr(parts[0], name) is not None]
    return first._with({name: combine([getattr(part, name) for part in parts]) for name in names})


def _with_zeros(weight: QuantizedWeight) -> QuantizedWeight:
    if weight.zeros is not None:
        return weight
    zeros = weight.codes.new_full(weight.scales.shape, weight.coding.usual_zero)
    return replace(weight, zeros=zeros)


def _equal(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None:
        return first is second
    return torch.equal(first, second)
