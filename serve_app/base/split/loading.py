"""Keep only this rank's shard of each weight, from the moment that transformers has read it."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from transformers.pytorch_utils import Conv1D

from serve_app.base.experts import stores_inputs_first
from serve_app.base.quantized import bitsandbytes
from serve_app.base.quantized.parameter import QuantizedParameter
from serve_app.base.quantized.quantizer import group_by_inputs
from serve_app.base.split.parameter import SplitParameter, shard_of
from serve_app.base.split.shard import Shard, Split
from serve_app.private.torch import replace_parameter
from serve_app.private.transformers import mark_as_loaded, one_tensor_at_a_time
from serve_app.ranks.group import Ranks


@dataclass(frozen=True)
class SplitPlan:
    ranks: Ranks
    splits: Mapping[str, Split]
    """By the name of the weight. Every rank holds all of the others."""


@contextmanager
def keeping_shards(plan: SplitPlan) -> Iterator[None]:
    """Around the call that loads the model. It works alike for every format."""
    thread = threading.get_ident()
    places: dict[nn.Module, tuple[nn.Module, str]] = {}

    def note_place(parent: nn.Module, name: str, module: nn.Module) -> None:
        places[module] = (parent, name)

    def split_weight(module: nn.Module, key: str, weight: Any) -> Any:
        if threading.get_ident() != thread or weight.is_meta or shard_of(weight):
            return None
        name = key
        owner = module
        while owner in places:
            owner, step = places[owner]
            name = f"{step}.{name}"
        return _split(module, name, weight, plan) if name in plan.splits else None

    with (
        register_module_module_registration_hook(note_place),
        register_module_parameter_registration_hook(split_weight),
        one_tensor_at_a_time(),
    ):
        yield


def share_out_biases(model: nn.Module) -> None:
    """They are small, so the model keeps its whole ones too."""
    for module in model.modules():
        for key, weight in module.named_parameters(recurse=False):
            shard = shard_of(weight)
            bias = getattr(module, "bias" if key == "weight" else f"{key}_bias", None)
            if shard and bias is not None:
                shard.bias = nn.Parameter(shard.own_addend(bias).clone(), requires_grad=False)


def _split(module: nn.Module, name: str, weight: Any, plan: SplitPlan) -> SplitParameter:
    is_transposed = isinstance(module, Conv1D) or stores_inputs_first(module)
    if hasattr(weight, "quant_state"):
        weight = _without_bitsandbytes(module, weight)
    if isinstance(weight, QuantizedParameter) and weight.ndim == 3:
        group_by_inputs(weight, is_transposed)
    shard = Shard(weight.mT if is_transposed else weight, plan.splits[name], plan.ranks)
    plan.ranks.twins.add(shard, name)
    parameter = SplitParameter.of(shard, weight.shape, is_transposed)
    mark_as_loaded(parameter)
    return parameter


def _without_bitsandbytes(layer: Any, weight: Any) -> Tensor:
    """Its layers need their whole weight. The same codes go into a plain layer."""
    replace_parameter(layer, "weight", weight)
    packed = bitsandbytes.weight_of(layer)
    if packed is None:
        raise ValueError("a layer in 4 bits has an odd number of inputs")
    layer.__class__ = nn.Linear
    return QuantizedParameter.of(packed, weight.quant_state.dtype)
