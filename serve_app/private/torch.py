"""The private parts of torch."""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

__all__ = ["TorchDispatchMode", "tree_map"]

LIBRARY_FILE = torch._C.__file__
"""Its symbols include those of the OpenMP that torch has loaded."""


def children_of(module: nn.Module) -> Mapping[str, nn.Module | None]:
    """`named_children` would leave out a child's second name."""
    return module._modules


def own_parameters(module: nn.Module) -> Mapping[str, Tensor | None]:
    return module._parameters


def replace_parameter(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
    """No hook is called."""
    module._parameters[name] = parameter


def own_tensors(module: nn.Module) -> Mapping[str, Tensor | None]:
    return module._parameters | module._buffers


def written_arguments(operation: Any) -> Iterator[tuple[int, str]]:
    """The places and names of the arguments that it changes."""
    for place, argument in enumerate(operation._schema.arguments):
        if argument.alias_info and argument.alias_info.is_write:
            yield place, argument.name


def function_named(name: str) -> Callable[..., object] | None:
    """The native one, which is called with less overhead than its operator."""
    return getattr(torch._C._VariableFunctions, name, None) or getattr(torch._C._nn, name, None)


def set_allocator_settings(settings: str) -> None:
    torch._C._accelerator_setAllocatorSettings(settings)


def collective_backend(meeting_file: str, rank: int, size: int, device: torch.device) -> Any:
    """NCCL for cards, and gloo for CPUs. They listen on loopback, on ports that the system picks.

    `init_process_group` would allow one group in a process, and choose gloo's address by itself.
    """
    store = distributed.FileStore(meeting_file, size)
    if device.type == "cuda":
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        return distributed.ProcessGroupNCCL(
            store, rank, size, distributed.ProcessGroupNCCL.Options()
        )
    options = distributed.ProcessGroupGloo._Options()
    options._devices = [distributed.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    return distributed.ProcessGroupGloo(store, rank, size, options)
