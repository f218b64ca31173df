"""Queue kernels so that they run together, with no Python between them, and replay such a queue."""

import struct
import threading
import weakref
from array import array
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from serve_app.engine.kernels.contract import Pass
from serve_app.engine.kernels.cpu.threads import COUNTERS, HEADER, run_launches

_LARGEST_RECORDING = 32  # with more tokens, Python's share of a step is small
_MOST_HELD_BYTES = 2**21  # queued kernels keep their tensors alive, which should stay in the cache


class _Queue(threading.local):
    def __init__(self) -> None:
        self.defers = False
        self._launches = array("q")
        self._held: list[object] = []
        self._held_bytes = 0
        self._scratch = torch.empty(0)
        self._free: defaultdict[object, list[Tensor]] | None = None
        """While a pass is recorded, the activations that it has finished with, by their shape."""

    def launch(self, kernel: Any, arguments: tuple[Any, ...]) -> None:
        """A kernel gets each tensor as its address, and None as 0. Its output comes first."""
        values = [kernel.address, HEADER + len(arguments), *COUNTERS]
        values += [each if type(each) is int else _address(each) for each in arguments]
        self._launches.extend(values)
        if self._free is not None:
            self._held += [t.untyped_storage() for t in arguments if isinstance(t, Tensor)]
            return
        self._held += arguments
        self._held_bytes += arguments[0].nbytes
        if not self.defers or self._held_bytes > _MOST_HELD_BYTES:
            self.run()

    def run(self) -> None:
        if self._free is None:
            launches = self._launches
            self._launches = array("q")
            run_launches(launches, torch.get_num_threads())
            self._held = []
            self._held_bytes = 0

    def activation(self, tokens: int, width: int) -> Tensor:
        if self._free is None:
            return torch.empty(tokens, width, dtype=torch.float32)
        # Kernels run in order, so a later one may write where an earlier one has read.
        free = self._free[tokens, width]
        memory = free.pop() if free else torch.empty(tokens, width, dtype=torch.float32)
        handle = memory.detach()
        weakref.finalize(handle, free.append, memory)
        return handle

    def scratch(self, floats: int) -> Tensor:
        """Memory for one kernel's intermediate results."""
        if floats > self._scratch.shape[0]:
            self._scratch = torch.empty(floats, dtype=torch.float32)
        return self._scratch

    def record(self, run: Pass) -> Pass | None:
        """A pass can be replayed only if PyTorch computes none of it."""
        self._free = defaultdict(list)
        threads = torch.get_num_threads()
        try:
            with _OnlyKernels():  # type: ignore[no-untyped-call]
                output = run()
            # `held` must live as long as the replay, which uses the addresses of its tensors.
            recording: dict[str, Any] = {"launches": self._launches, "held": self._held}
        except _UsesPyTorchError:
            return None
        finally:
            self._free = None
            self._launches = array("q")
            self._held = []

        def replay() -> Tensor:
            # A copy, because running uses up the counters.
            run_launches(array("q", recording["launches"]), threads)
            return output

        return replay


queue = _Queue()


class QueueRecorder:
    def sizes(self, most_tokens: int) -> list[int]:
        return list(range(1, min(most_tokens, _LARGEST_RECORDING) + 1))

    def record(self, run: Pass) -> Pass | None:
        return queue.record(run)


class _UsesPyTorchError(Exception):
    pass


class _OnlyKernels(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket not in (torch.ops.aten.empty, torch.ops.aten.detach):
            raise _UsesPyTorchError
        return func(*args, **kwargs or {})


def _address(tensor: Any) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def float_argument(value: float) -> int:
    """A float32's bits, which a kernel reads back with `from_bits`."""
    bits: int = struct.unpack("i", struct.pack("f", value))[0]
    return bits
