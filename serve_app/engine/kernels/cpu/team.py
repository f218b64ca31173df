"""Compile a kernel, and run it on PyTorch's own OpenMP threads.

Numba's `prange` would start a second pool, and two pools of spinning threads slow each other.
A kernel takes one pointer to its integer arguments. Every thread runs all of it, takes tasks with
`claim`, and meets the others at `barrier`.
"""

import ctypes
import hashlib
import struct
from array import array
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import llvmlite.binding
import numba
import torch
from numba import types
from numba.extending import intrinsic

_COUNTERS = (0, 0, 0)
_OPTIONS = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}
_SOURCES = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))

_OPENMP = ctypes.CDLL(torch._C.__file__)
_run_on_threads = _OPENMP.GOMP_parallel
_run_on_threads.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
_run_on_threads.restype = None


def _from_openmp(name: str, signature: Any) -> Any:
    location = ctypes.cast(getattr(_OPENMP, name), ctypes.c_void_p).value
    llvmlite.binding.add_symbol(f"peft_serve_{name}", location)
    return types.ExternalFunction(f"peft_serve_{name}", signature)


barrier = _from_openmp("GOMP_barrier", types.void())
thread_index = _from_openmp("omp_get_thread_num", types.int32())
compiled: Any = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)
"""The decorator for the functions that kernels call."""


def kernel(body: Callable[[Any], None]) -> Callable[..., None]:
    """The result is called with a number of threads, then the integers that `body` unpacks."""
    # Numba's cache watches only the file of `body`, and not the files of what it calls.
    body.__qualname__ += "_" + hashlib.sha256(_SOURCES).hexdigest()[:8]
    entry = numba.cfunc(types.void(types.CPointer(types.int64)), cache=True, **_OPTIONS)(body)
    run_here = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(entry.address)

    def run(threads: int, *arguments: int) -> None:
        packed = array("q", _COUNTERS + arguments)
        if threads == 1:
            run_here(packed.buffer_info()[0])
        else:
            _run_on_threads(entry.address, packed.buffer_info()[0], threads, 0)

    return run


def float_argument(value: float) -> int:
    """A float32's bits, which a kernel reads back with `from_bits`."""
    bits: int = struct.unpack("i", struct.pack("f", value))[0]
    return bits


@intrinsic(prefer_literal=True)
def unpack(_: Any, arguments: Any, count: Any) -> Any:
    """A kernel's `count` arguments, as a tuple."""
    result = types.UniTuple(types.int64, count.literal_value)

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        places = range(len(_COUNTERS), len(_COUNTERS) + result.count)
        items = [builder.load(builder.gep(values[0], [values[1].type(at)])) for at in places]
        return context.make_tuple(builder, result, items)

    return result(arguments, count), emit


@intrinsic
def claim(_: Any, arguments: Any, counter: Any) -> Any:
    """The next of 0, 1, 2, ... that no thread has taken from this counter."""

    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        place = builder.gep(values[0], [values[1]])
        return builder.atomic_rmw("add", place, values[1].type(1), "monotonic")

    return types.int64(arguments, types.int64), emit


@compiled
def claimed(arguments: Any, counter: int, count: int) -> Iterator[int]:
    """The tasks below `count` that fall to this thread."""
    task = claim(arguments, counter)
    while task < count:
        yield task
        task = claim(arguments, counter)
