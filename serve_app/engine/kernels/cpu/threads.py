"""Compile kernels, and run them on PyTorch's own OpenMP threads.

Numba's `prange` would start a second pool, and two pools of spinning threads slow each other.

A kernel takes one pointer to its arguments, which a NamedTuple names for it and for its caller.
Every thread runs all of it, and the threads share out its loops through `tasks`. They wait for
tasks and never for each other, so while the system has set one thread aside, the others carry on
through the queued kernels.
"""

import ctypes
import hashlib
from array import array
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import llvmlite.binding
import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from serve_app.private.torch import LIBRARY_FILE

Argument = Any
"""A tensor, None or an integer where a kernel is launched; an address or that integer inside it."""

# A launch is its function, its length, two counters for each loop, and its arguments.
COUNTERS = (0,) * 10
HEADER = 2 + len(COUNTERS)
_SPIN_S = 150e-6
_OPTIONS = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}
_SOURCES = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))

_ROUTINES: list[Any] = []  # whose code must stay in memory
_LIBRARIES = ctypes.CDLL(LIBRARY_FILE)
_run_on_threads = _LIBRARIES.GOMP_parallel
_run_on_threads.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
_run_on_threads.restype = None


def _by_name(name: str, location: int | None, signature: Any) -> Any:
    """Cached code cannot hold an address, so LLVM looks the function up when it loads that code."""
    llvmlite.binding.add_symbol(f"peft_serve_{name}", location)
    return types.ExternalFunction(f"peft_serve_{name}", signature)


def _external(name: str, signature: Any) -> Any:
    return _by_name(name, ctypes.cast(getattr(_LIBRARIES, name), ctypes.c_void_p).value, signature)


thread_index = _external("omp_get_thread_num", types.int32())
_seconds = _external("omp_get_wtime", types.float64())
_yield_the_core = _external("sched_yield", types.int32())
compiled: Any = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)
"""The decorator for the functions that kernels call."""
in_this_order: Any = numba.njit(no_cpython_wrapper=True, fastmath=False, error_model="numpy")
"""The same, for one whose rounding must be another library's."""


def kernel(body: Callable[[Any], None]) -> Any:
    return _compile(body, types.void(types.CPointer(types.int64)))


def shared_routine(*argument_types: Any) -> Callable[[Callable[..., None]], Any]:
    """For a large function, which Numba would otherwise optimize anew in each of its callers."""

    def decorate(body: Callable[..., None]) -> Any:
        signature = types.void(*argument_types)
        _ROUTINES.append(_compile(body, signature))
        return _by_name(body.__name__, _ROUTINES[-1].address, signature)

    return decorate


def _compile(body: Callable[..., None], signature: Any) -> Any:
    """Or read it from Numba's cache."""
    # That cache watches only the file of `body`, and not the files of what it calls.
    body.__qualname__ += "_" + hashlib.sha256(_SOURCES).hexdigest()[:8]
    return numba.cfunc(signature, cache=True, **_OPTIONS)(body)


def run_launches(launches: "array[int]", threads: int) -> None:
    if launches:
        launches.append(0)
        _run_on_threads(_run_all.address, launches.buffer_info()[0], threads, 0)


@intrinsic
def named(_: Any, integers: Any, names: Any) -> Any:
    """The integers at this pointer, as the NamedTuple `names`."""
    result = types.NamedUniTuple(
        types.int64, len(names.instance_class._fields), names.instance_class
    )

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        places = range(result.count)
        items = [builder.load(builder.gep(values[0], [ir.IntType(64)(at)])) for at in places]
        return context.make_tuple(builder, result, items)

    return result(integers, names), emit


@intrinsic
def _increment(_: Any, launch: Any, index: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        place = builder.gep(values[0], [values[1]])
        return builder.atomic_rmw("add", place, values[1].type(1), "acq_rel")

    return types.int64(launch, types.int64), emit


@intrinsic
def _read(_: Any, launch: Any, index: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return builder.load_atomic(builder.gep(values[0], [values[1]]), "acquire", 8)

    return types.int64(launch, types.int64), emit


@intrinsic
def _call(_: Any, launches: Any, start: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, values: Any) -> None:
        launch = builder.gep(values[0], [values[1]])
        signature = ir.FunctionType(ir.VoidType(), [launch.type])
        builder.call(builder.inttoptr(builder.load(launch), signature.as_pointer()), [launch])

    return types.void(launches, types.int64), emit


@compiled
def _wait(launch: Any, loop: int, count: int) -> None:
    began = _seconds() if _read(launch, 3 + 2 * loop) < count else 0.0
    while _read(launch, 3 + 2 * loop) < count:
        if _seconds() - began > _SPIN_S:
            _yield_the_core()  # sleeping was no faster, and a virtual machine may lose the core


@compiled
def tasks(launch: Any, loop: int, count: int) -> Iterator[int]:
    """This thread's share of range(count). It ends once every thread's tasks are done.

    Each of a kernel's loops needs its own `loop`, from 0 to 4.
    """
    task = _increment(launch, 2 + 2 * loop)
    while task < count:
        yield task
        _increment(launch, 3 + 2 * loop)
        task = _increment(launch, 2 + 2 * loop)
    _wait(launch, loop, count)


@compiled
def tasks_and_next(launch: Any, loop: int, count: int) -> Iterator[tuple[int, int]]:
    """Like `tasks`, with the task that this thread will take next, or else the same again."""
    task = _increment(launch, 2 + 2 * loop)
    while task < count:
        following = _increment(launch, 2 + 2 * loop)
        yield task, following if following < count else task
        _increment(launch, 3 + 2 * loop)
        task = following
    _wait(launch, loop, count)


@kernel
def _run_all(launches: Any) -> None:
    start = 0
    while launches[start]:
        _call(launches, start)
        start += launches[start + 1]
