"""Hold each weight once, where the kernels keep it in a layout of their own.

The base then has only a placeholder for it. PEFT needs the usual layout to load an adapter, so
`with_weights` rebuilds that. It lasts for as long as some view still uses it.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from serve_app.base.views import Module, make_view

_REBUILD = "rebuild_weight"


def hand_over_weight(linear: Any, unpack: Callable[[], Tensor]) -> None:
    """Free the weight of `linear`, or of a view of it. `unpack` must give back the same values."""
    weight = linear.weight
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

    vars(linear)[_REBUILD] = rebuild
    drop_weight(linear)


def drop_weight(linear: Any) -> None:
    """The placeholder has the weight's shape and dtype. It is NaN, so no use goes unnoticed."""
    linear.weight.data = linear.weight.new_full([], torch.nan).expand(linear.weight.shape)


def with_weights(module: Module) -> Module:
    """A view of `module` in which every weight is real."""
    view = make_view(module)
    for linear in view.modules():
        rebuild = vars(linear).pop(_REBUILD, None)
        if rebuild:
            linear.get_parameter("weight").data = rebuild()
    return view
