"""Hold each weight once, where the kernels keep it in a layout of their own.

The base then has only a placeholder for it. PEFT needs the usual layout to load an adapter, so
`with_weights` rebuilds that. It lasts for as long as some view still uses it.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from serve_app.base.views import Module, make_view

_REBUILD = "rebuild_weights"


def hand_over_weight(model: nn.Module, name: str, unpack: Callable[[], Tensor]) -> None:
    """Free the parameter of this name. `unpack` must give back the same values."""
    weight: Any = model.get_parameter(name)
    shape = weight.shape
    empty = weight.new_empty(0)
    last_built: Callable[[], UntypedStorage | None] = weakref.ref(weight.untyped_storage())
    last_offset = weight.storage_offset()

    def rebuild() -> Tensor:
        nonlocal last_built, last_offset
        storage = last_built()
        if storage is None:
            with torch.inference_mode(False):
                built = unpack().contiguous()
            storage = built.untyped_storage()
            last_built = weakref.ref(storage)
            last_offset = built.storage_offset()
        rebuilt: Tensor = empty.new_empty(0).set_(storage, last_offset, shape)
        return rebuilt

    module, _, leaf = name.rpartition(".")
    vars(model.get_submodule(module)).setdefault(_REBUILD, {})[leaf] = rebuild
    drop_weight(model, name)


def drop_weight(model: nn.Module, name: str) -> None:
    """The placeholder has the weight's shape and dtype. It is NaN, so no use goes unnoticed."""
    weight = model.get_parameter(name)
    weight.data = weight.new_full([], torch.nan).expand(weight.shape)


def with_weights(module: Module) -> Module:
    """A view of `module` in which every weight is real."""
    view = make_view(module)
    for part in view.modules():
        for name, rebuild in vars(part).pop(_REBUILD, {}).items():
            part.get_parameter(name).data = rebuild()
    return view
