"""Write down what a pass does: its launches, and PyTorch's operations between them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from serve_app.engine.kernels.contract import Pass
from serve_app.engine.kernels.cpu.launches import queue
from serve_app.private.torch import TorchDispatchMode, written_arguments

_ALLOCATIONS = ("empty", "empty_like", "new_empty")
_READS = (Tensor.tolist, Tensor.numpy)  # which the dispatcher does not see
_UNREPEATABLE = {torch.Tag.data_dependent_output, torch.Tag.inplace_view}


class NotReplayableError(Exception):
    """What the pass does depends on its values, or on its batch."""


@dataclass(frozen=True)
class Call:
    function: Any
    """A kernel, or one of PyTorch's operations."""
    args: Sequence[Any]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    results: Sequence[Tensor] = ()
    """The tensors that it has made. A kernel, or an operation in place, makes none."""
    is_kernel: bool = False

    def tensors(self) -> Iterator[Tensor]:
        return tensors_in([*self.args, *self.kwargs.values(), *self.results])


@dataclass(frozen=True)
class Trace:
    calls: list[Call]
    """Views are left out, since a replay always finds each tensor in the same place."""
    temporaries: dict[int, torch.UntypedStorage]
    """The memory that the pass has allocated, by its address."""
    output: Tensor


def trace(run: Pass) -> Trace:
    """The kernels do not run meanwhile, so the values of its tensors mean nothing."""
    operations = _Operations()
    queue.record = lambda kernel, args: operations.calls.append(Call(kernel, args, is_kernel=True))
    try:
        with _NoReads(), operations:
            output = run()
    finally:
        queue.record = None
    return Trace(operations.calls, operations.temporaries, output)


def tensors_in(values: Sequence[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class _Operations(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[Call] = []
        self.temporaries: dict[int, torch.UntypedStorage] = {}

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = list(tensors_in([*args, *kwargs.values()]))
        if not _is_repeatable(func, inputs):
            raise NotReplayableError(func)
        returned = func(*args, **kwargs)
        results = list(tensors_in([returned]))
        if any(written_arguments(func)):
            self.calls.append(Call(func, args, kwargs))
        elif not results and inputs:
            raise NotReplayableError(func)
        elif set(map(memory_of, inputs)).isdisjoint(map(memory_of, results)):
            self.temporaries |= {memory_of(each): each.untyped_storage() for each in results}
            if func.overloadpacket.__name__ not in _ALLOCATIONS:
                self.calls.append(Call(func, args, kwargs, results))
        return returned


def _is_repeatable(func: Any, inputs: list[Tensor]) -> bool:
    if func.namespace != "aten" or not _UNREPEATABLE.isdisjoint(func.tags):
        return False
    if func is torch.ops.aten.index.Tensor:  # only a mask makes its shape depend on values
        return all(each.dtype != torch.bool for each in inputs[1:])
    return torch.Tag.dynamic_output_shape not in func.tags


class _NoReads(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _READS:
            raise NotReplayableError(func)
        return func(*args, **kwargs or {})
