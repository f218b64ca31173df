"""One rank's part of a linear layer or of stacked experts, and how its results are joined."""

import copy
import math
from dataclasses import dataclass, replace
from enum import Enum, auto

import torch
from torch import Tensor, nn

from serve_app.base.quantized.parameter import QuantizedParameter, packed_of
from serve_app.ranks.group import Ranks

_LEAST_GROUP = 8
OUTPUT_AXIS = -2
INPUT_AXIS = -1


class Style(Enum):
    """The first two come in pairs, as in Megatron: one all-reduce follows both layers."""

    COLUMN = auto()
    """Split by outputs. Each rank goes on with its own part of them."""
    ROW = auto()
    """Split by inputs, of which each rank has only its part. The results are added up."""
    GATHER = auto()
    """Split by outputs, which are then gathered. Any layer can be split this way."""
    GATHER_TWICE = auto()
    """In the place of ROW, where quantized inputs cannot be cut. They are gathered first."""


@dataclass(frozen=True)
class Split:
    style: Style
    pieces: int
    """Fewer than the ranks, where several hold the same KV head."""
    parts: int = 1
    """The outputs are so many projections side by side, each of which is cut."""

    @property
    def axis(self) -> int:
        return INPUT_AXIS if self.style is Style.ROW else OUTPUT_AXIS


class Shard(nn.Linear):
    """Its weight is [..., outputs, inputs], however the whole one lies."""

    def __init__(self, whole: Tensor, split: Split, ranks: Ranks) -> None:
        self.split = _possible_split(whole, split)
        self.ranks = ranks
        weight = self._own_weight(whole)
        super().__init__(weight.shape[-1], weight.shape[-2], bias=False, device="meta")
        self.weight = weight

    def __deepcopy__(self, copies: dict[int, object]) -> "Shard":
        """For a view, which shares the ranks."""
        view = copies[id(self)] = object.__new__(Shard)
        copies[id(self.ranks)] = self.ranks
        view.__setstate__(copy.deepcopy(vars(self), copies))  # type: ignore[no-untyped-call]
        return view

    def own(self, whole: Tensor, axis: int) -> Tensor:
        """This rank's part along that axis, counted from the last."""
        split = self.split
        pieces: Tensor = whole.unflatten(axis, (split.parts, split.pieces, -1))
        piece = pieces.select(axis - 1, self.ranks.own_heads(split.pieces).start)
        return piece.flatten(axis - 1, axis)

    def own_addend(self, whole: Tensor) -> Tensor:
        """Of what is added to the outputs, such as a bias. A sum must count it only once."""
        if self.split.style is Style.ROW:
            return whole * (self.ranks.rank == 0)
        return self.own(whole, -1)

    def gather(self, own: Tensor, axis: int) -> Tensor:
        """The inverse of `own`."""
        split = self.split
        pieces = self.ranks.gather(own)[:: self.ranks.size // split.pieces]
        parts: Tensor = pieces.unflatten(axis, (split.parts, -1))
        return parts.movedim(0, axis - 1).flatten(axis - 2, axis).contiguous()

    def inputs(self, x: Tensor) -> Tensor:
        """What it multiplies, from what the layer before it has left on this rank."""
        return self.gather(x, -1) if self.split.style is Style.GATHER_TWICE else x

    def outputs(self, out: Tensor) -> Tensor:
        """What the next layer takes, from this rank's product."""
        if self.split.style is Style.COLUMN:
            return out
        if self.split.style is Style.ROW:
            return self.ranks.sum(out)
        return self.gather(out, -1)

    def _own_weight(self, whole: Tensor) -> nn.Parameter:
        def cut(tensor: Tensor) -> Tensor:
            return self.own(tensor, self.split.axis).clone(memory_format=torch.contiguous_format)

        packed = packed_of(whole)
        if packed is None:
            return nn.Parameter(cut(whole.detach()), requires_grad=False)
        if self.split.axis == OUTPUT_AXIS:
            return QuantizedParameter.of(packed.map_outputs(cut), whole.dtype)
        group = math.gcd(packed.group, whole.shape[-1] // self.split.pieces)
        return QuantizedParameter.of(packed.map_inputs(cut, group), whole.dtype)


def _possible_split(whole: Tensor, split: Split) -> Split:
    """Inputs that were quantized in another order, as by GPTQ's `desc_act`, share their groups."""
    packed = packed_of(whole)
    if packed is None or split.style is not Style.ROW:
        return split
    if packed.order is None and whole.shape[-1] % (split.pieces * _LEAST_GROUP) == 0:
        return split
    return replace(split, style=Style.GATHER_TWICE)
