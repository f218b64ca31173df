"""A weight that is held in another form, in the place of a model's parameter.

To transformers and PEFT it is an ordinary tensor: each operation unpacks it, and nothing keeps the
result. So they give the reference for any method, a layer at a time.
"""

from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any, ClassVar, Self

from torch import Tensor, nn

from serve_app.private.torch import tree_map

# These need no values. Nor do properties, but for those that a subclass defines.
_ABOUT_THE_TENSOR = frozenset(
    """__get__ __set__ __len__ __hash__ size dim numel nelement element_size is_floating_point
    is_complex data_ptr untyped_storage new_empty new_zeros new_ones new_full
    _has_compatible_shallow_copy_type""".split()
)


class LazyParameter(nn.Parameter):
    """A write turns it into an ordinary parameter, and changes no other view of the weight."""

    placeholder: Tensor
    """It has the shape, dtype and device. It is NaN, so no use of it goes unnoticed."""
    shortcuts: ClassVar[Mapping[str, Callable[..., object]]] = {}
    """Operations that need not unpack it, by name. Where one returns None, it is unpacked."""

    def unpack(self) -> Tensor:
        raise NotImplementedError

    @property
    def held_bytes(self) -> int:
        """The memory that this process holds for it."""
        raise NotImplementedError

    @property
    def is_packed(self) -> bool:
        """Whether it is held quantized."""
        raise NotImplementedError

    def detach(self) -> Self:
        view = type(self)(self.placeholder, requires_grad=False)
        vars(view).update(vars(self))
        return view

    def __deepcopy__(self, copies: dict[int, object]) -> object:
        return copies.setdefault(id(self), self.detach())

    def requires_grad_(self, *_: Any, **__: Any) -> Self:
        return self

    def contiguous(self, *_: Any, **__: Any) -> Self:
        return self

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, values: Tensor) -> None:
        if isinstance(values, type(self)):
            vars(self).update(vars(values))
            return
        vars(self).clear()
        self.__class__ = nn.Parameter  # type: ignore[assignment]
        self.data = values

    def set_(self, values: Any) -> Tensor:  # type: ignore[override]
        """PEFT sets stacked experts to themselves, in each forward pass."""
        self.data = values
        return self

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = func.__name__
        if name in _ABOUT_THE_TENSOR:
            return func(*_each_parameter(lambda each: each.placeholder, args), **kwargs)
        if name in cls.shortcuts:
            result = cls.shortcuts[name](*args, **kwargs)
            if result is not None:
                return result
        if _writes(name) and isinstance(args[0], cls):
            args[0].data = args[0].unpack()
        args, kwargs = _each_parameter(lambda each: each.unpack(), (args, kwargs))
        return func(*args, **kwargs)


def held_bytes(tensor: Tensor) -> int:
    return tensor.held_bytes if isinstance(tensor, LazyParameter) else tensor.nbytes


def is_packed(tensor: Tensor) -> bool:
    return isinstance(tensor, LazyParameter) and tensor.is_packed


def weight_bytes(model: nn.Module) -> int:
    """The memory that its parameters and buffers take in this process."""
    return sum(map(held_bytes, chain(model.parameters(), model.buffers())))


def packed_bytes(model: nn.Module) -> int:
    return sum(map(held_bytes, filter(is_packed, model.parameters())))


def _each_parameter(function: Callable[[LazyParameter], Tensor], values: Any) -> Any:
    def convert(value: object) -> object:
        return function(value) if isinstance(value, LazyParameter) else value

    return tree_map(convert, values)


def _writes(name: str) -> bool:
    is_in_place = name.endswith("_") and not name.endswith("__")
    return is_in_place or name in ("__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__")
