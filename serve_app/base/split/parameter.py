"""A split weight in the place of a model's parameter.

So rank 0 has what looks like the whole model, on which PEFT loads adapters and gives the reference.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from serve_app.base.lazy import LazyParameter, held_bytes, is_packed, weight_bytes
from serve_app.base.packed import with_weights
from serve_app.base.split.shard import Shard, Split, Style
from serve_app.ranks.group import ALONE, Ranks


class SplitParameter(LazyParameter):
    shard: Shard
    is_transposed: bool

    @staticmethod
    def of(shard: Shard, shape: torch.Size, is_transposed: bool) -> "SplitParameter":
        """`is_transposed` is for a weight that has its inputs first."""
        placeholder = shard.weight.new_full([], torch.nan).expand(shape)
        parameter = SplitParameter(placeholder, requires_grad=False)
        vars(parameter).update(shard=shard, placeholder=placeholder, is_transposed=is_transposed)
        return parameter

    def unpack(self) -> Tensor:
        whole = self.shard.ranks.call(_gathered_weight, self.shard)
        return whole.mT.contiguous() if self.is_transposed else whole

    def with_values(self, whole: Tensor) -> "SplitParameter":
        """Another weight that is split as this one is, and kept on the host. Only `unpack` it."""
        ranks = self.shard.ranks
        lying = whole.mT if self.is_transposed else whole
        shard = ranks.mirror(_shard_on_the_host, lying, self.shard.split, ranks)
        return SplitParameter.of(shard, self.shape, self.is_transposed)

    @property
    def held_bytes(self) -> int:
        return held_bytes(self.shard.weight)

    @property
    def is_packed(self) -> bool:
        return is_packed(self.shard.weight)

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        nan = self.placeholder.new_full([], torch.nan).to(*args, **kwargs)
        return (
            self if (nan.device, nan.dtype) == (self.device, self.dtype) else self.unpack().to(nan)
        )

    mT = T = property(lambda self: self.unpack().mT)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """In a PEFT layer that is sent to the other ranks, it becomes theirs."""
        return SplitParameter.of, (self.shard, self.shape, self.is_transposed)


def shard_of(weight: Tensor) -> Shard | None:
    return weight.shard if isinstance(weight, SplitParameter) else None


def ranks_of(model: nn.Module) -> Ranks:
    shards = filter(None, map(shard_of, model.parameters()))
    return next((shard.ranks for shard in shards), ALONE)


def unsplit_bytes(model: nn.Module) -> int:
    """The weights that every rank holds whole."""
    return weight_bytes(model) - sum(map(held_bytes, filter(shard_of, model.parameters())))


def _own_weight(shard: Shard) -> Tensor:
    """Kernels may have taken it over."""
    weight = with_weights(shard).weight
    return weight.unpack() if isinstance(weight, LazyParameter) else weight.data


def _shard_on_the_host(whole: Tensor, split: Split, ranks: Ranks) -> Shard:
    return Shard(whole, split, ranks).cpu()


def _gathered_weight(shard: Shard) -> Tensor:
    return shard.gather(_own_weight(shard).to(shard.ranks.device), shard.split.axis)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """Activations travel to the weights, which is far less than the reverse.

    The names are those of PyTorch's function.
    """
    if not isinstance(weight, SplitParameter) or weight.is_transposed:
        return None
    out = weight.shard.ranks.call(_joint_product, weight.shard, input.detach())
    return out if bias is None else out + bias


def _joint_product(shard: Shard, x: Tensor) -> Tensor:
    weight = _own_weight(shard).to(x.dtype)
    if shard.split.style is not Style.ROW:
        return shard.gather(linear(x, weight), -1)
    partial_sums = linear(shard.own(x, -1), weight).float()
    return shard.ranks.sum(partial_sums).to(x.dtype)


SplitParameter.shortcuts = {"linear": _linear}
