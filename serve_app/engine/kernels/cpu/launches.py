"""Queue kernels so that they run together, with no Python between them."""

import struct
import threading
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from serve_app.engine.kernels.cpu.threads import COUNTERS, HEADER, run_launches

_MOST_HELD_BYTES = 2**21  # queued kernels keep their tensors alive, which should stay in the cache


class _Queue(threading.local):
    def __init__(self) -> None:
        self.defers = False
        self.record: Callable[[Any, Sequence[Any]], None] | None = None
        """While a pass is recorded, launches go here and do not run."""
        self._launches = array("q")
        self._held: list[object] = []
        self._held_bytes = 0
        self._scratch = torch.empty(0)

    def launch(self, kernel: Any, arguments: tuple[Any, ...]) -> None:
        """The kernel's output comes first among its arguments."""
        if self.record:
            self.record(kernel, arguments)
            return
        self._launches.extend(encode(kernel, arguments))
        self._held += arguments
        self._held_bytes += arguments[0].nbytes
        if not self.defers or self._held_bytes > _MOST_HELD_BYTES:
            self.run()

    def run(self) -> None:
        launches = self._launches
        self._launches = array("q")
        run_launches(launches, torch.get_num_threads())
        self._held = []
        self._held_bytes = 0

    def scratch(self, floats: int) -> Tensor:
        """Memory for one kernel's intermediate results."""
        if floats > self._scratch.shape[0]:
            self._scratch = torch.empty(floats, dtype=torch.float32)
        return self._scratch


queue = _Queue()


def run_now(kernel: Any, arguments: Sequence[Any]) -> None:
    run_launches(array("q", encode(kernel, arguments)), torch.get_num_threads())


def new_activation(tokens: int, width: int) -> Tensor:
    return torch.empty(tokens, width, dtype=torch.float32)


def encode(kernel: Any, arguments: Sequence[Any]) -> list[int]:
    """A kernel gets each tensor as its address, and None as 0."""
    values = [each if type(each) is int else _address(each) for each in arguments]
    return [kernel.address, HEADER + len(arguments), *COUNTERS, *values]


def _address(tensor: Any) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def float_argument(value: float) -> int:
    """A float32's bits, which a kernel reads back with `from_bits`."""
    bits: int = struct.unpack("i", struct.pack("f", value))[0]
    return bits
