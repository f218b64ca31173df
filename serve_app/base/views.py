"""Views: models of their own that share the base's weights until they write to them.

PEFT rewires the model that it is given, and some methods rewrite its weights. Giving each adapter
a view keeps adapters from changing each other, at the cost of only the tensors that they rewrite.
"""

import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import nn

from serve_app.base.lazy import LazyParameter
from serve_app.private.torch import TorchDispatchMode, written_arguments

Module = TypeVar("Module", bound=nn.Module)

_QUANTIZED_PARTS = frozenset(
    {"state", "quant_state"}  # bitsandbytes moves data between a weight and these at run time
    | {"gate_up_proj", "down_proj"}  # MXFP4 experts on a GPU are no parameters
    | {"gate_up_proj_precision_config", "down_proj_precision_config"}
)


def view_of(parameter: nn.Parameter) -> nn.Parameter:
    """Another parameter on the same memory. bitsandbytes' own are shared as they are."""
    if isinstance(parameter, LazyParameter):
        return parameter.detach()
    return nn.Parameter(parameter.data, False) if type(parameter) is nn.Parameter else parameter


def make_view(model: Module) -> Module:
    """Copy the modules and configs of `model`, but none of its tensors' memory."""
    copies: dict[int, object] = {}
    for parameter in model.parameters():
        copies[id(parameter)] = view_of(parameter)
    for module in model.modules():
        # LongRoPE writes each call's frequencies into its small buffers.
        is_written = "longrope" in str(vars(module).get("rope_type"))
        for buffer in module.buffers(recurse=False):
            copies[id(buffer)] = buffer.clone() if is_written else buffer.detach()
        for attribute, value in vars(module).items():
            if attribute in _QUANTIZED_PARTS:
                copies[id(value)] = value
    return copy.deepcopy(model, copies)


class CopyOnWrite(TorchDispatchMode):
    """While active, a write in place to a view's shared tensor goes to a private copy."""

    def __init__(self, view: nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._private: dict[int, torch.UntypedStorage] = {}
        self._sharers: defaultdict[int, list[torch.Tensor]] = defaultdict(list)
        # Held, or a new tensor could take a freed one's address and be mistaken for it.
        self._storages: list[torch.UntypedStorage] = []
        for tensor in chain(view.parameters(), view.buffers()):
            if tensor.numel():
                self._storages.append(storage := tensor.untyped_storage())
                self._sharers[storage.data_ptr()].append(tensor)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        for tensor in _written_by(func, args, kwargs):
            self._make_private(tensor)
        return func(*args, **kwargs)

    def _make_private(self, written: torch.Tensor) -> None:
        address = written.untyped_storage().data_ptr()
        if address not in self._sharers:
            return
        if address not in self._private:
            self._private[address] = written.untyped_storage().clone()
        for tensor in (*self._sharers[address], written):
            if tensor.untyped_storage().data_ptr() != address:
                continue
            if type(tensor) not in (torch.Tensor, nn.Parameter):
                raise RuntimeError("it rewrites quantized weights; serve it without `quantization`")
            tensor.data = tensor.new_empty(0).set_(
                self._private[address], tensor.storage_offset(), tensor.shape, tensor.stride()
            )


def _written_by(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[torch.Tensor]:
    if torch.Tag.inplace_view in func.tags:  # as `set_`, which PEFT calls on stacked experts
        return
    for place, name in written_arguments(func):
        value = args[place] if place < len(args) else kwargs.get(name)
        values = value if isinstance(value, list | tuple) else [value]
        for item in values:
            if isinstance(item, torch.Tensor) and item.layout == torch.strided:
                yield item


def private_bytes(modules: Iterable[nn.Module], base: nn.Module) -> int:
    """The memory of `modules` that is not shared with `base`."""
    shared = _storages([base])
    return sum(size for address, size in _storages(modules).items() if address not in shared)


def _storages(modules: Iterable[nn.Module]) -> dict[int, int]:
    tensors = (t for module in modules for t in chain(module.parameters(), module.buffers()))
    return {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}
