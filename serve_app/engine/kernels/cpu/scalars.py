"""Pointers and scalar arithmetic for the kernels, written so that LLVM vectorizes their loops."""

import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload

from serve_app.engine.kernels.cpu.target import BFLOAT16, FLOAT32
from serve_app.engine.kernels.cpu.threads import compiled

Pointer = Any
f32 = np.float32
"""Numba takes a bare 1.0 for a float64, which would halve the width of the vectors."""


def _conversion(source: Any, result: Any, instruction: str) -> Any:
    @intrinsic
    def convert(_: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
            return getattr(builder, instruction)(values[0], context.get_value_type(result))

        return result(source), emit

    return convert


floats = _conversion(types.int64, types.CPointer(types.float32), "inttoptr")
integers = _conversion(types.int64, types.CPointer(types.int64), "inttoptr")
words = _conversion(types.int64, types.CPointer(types.uint32), "inttoptr")
halves = _conversion(types.int64, types.CPointer(types.uint16), "inttoptr")
octets = _conversion(types.int64, types.CPointer(types.uint8), "inttoptr")
address_of = _conversion(types.CPointer(types.float32), types.int64, "ptrtoint")
from_bits = _conversion(types.int32, types.float32, "bitcast")
to_bits = _conversion(types.float32, types.uint32, "bitcast")


@intrinsic
def _advance(_: Any, pointer: Any, count: Any) -> Any:
    return pointer(pointer, types.int64), lambda _, b, __, values: b.gep(values[0], [values[1]])


@overload(operator.add, strict=False)
def _pointer_plus_count(pointer: Any, count: Any) -> Any:
    """`pointer + count` moves by whole items, as in C."""
    if isinstance(pointer, types.CPointer):
        return lambda pointer, count: _advance(pointer, count)
    return None


@intrinsic
def maximum(_: Any, first: Any, second: Any) -> Any:
    """NaN if either is."""

    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        signature = ir.FunctionType(ir.FloatType(), [ir.FloatType()] * 2)
        function = cgutils.get_or_insert_function(builder.module, signature, "llvm.maximum.f32")
        return builder.call(function, values, fastmath=("nsz",))

    return types.float32(types.float32, types.float32), emit


@intrinsic
def _to_float16(_: Any, value: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return builder.bitcast(builder.fptrunc(values[0], ir.HalfType()), ir.IntType(16))

    return types.uint16(types.float32), emit


@intrinsic
def _from_float16(_: Any, bits: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return builder.fpext(builder.bitcast(values[0], ir.HalfType()), ir.FloatType())

    return types.float32(types.uint16), emit


@compiled
def rounded_to_float16(value: Any) -> Any:
    return _from_float16(_to_float16(value))


@compiled
def from_bfloat16(bits: Any) -> Any:
    return from_bits(np.int32(bits) << 16)


@compiled
def to_bfloat16(value: Any) -> Any:
    """Rounds to the nearest, and ties to even."""
    bits = to_bits(value)
    return np.uint16(
        np.uint32(bits + np.uint32(0x7FFF) + ((bits >> np.uint32(16)) & np.uint32(1)))
        >> np.uint32(16)
    )


@compiled
def store(kind: int, target: int, stride: int, source: Pointer, count: int) -> None:
    """Write `count` floats to the address `target` in the format `kind`, `stride` items apart."""
    if kind == FLOAT32:
        for i in range(count):
            floats(target)[i * stride] = source[i]
    elif kind == BFLOAT16:
        for i in range(count):
            halves(target)[i * stride] = to_bfloat16(source[i])
    else:
        for i in range(count):
            halves(target)[i * stride] = _to_float16(source[i])


@compiled
def load(kind: int, source: int, target: Pointer, count: int) -> None:
    """Read `count` floats from the address `source`, where they are in the format `kind`."""
    if kind == FLOAT32:
        for i in range(count):
            target[i] = floats(source)[i]
    elif kind == BFLOAT16:
        for i in range(count):
            target[i] = from_bfloat16(halves(source)[i])
    else:
        for i in range(count):
            target[i] = _from_float16(halves(source)[i])


@compiled
def largest(values: Pointer, count: int) -> Any:
    best = f32(-np.inf)
    for i in range(count):
        best = maximum(best, values[i])
    return best


@compiled
def exp(x: Any) -> Any:
    """For x <= 0, to within about two units in the last place. libm's would not be vectorized."""
    power = np.floor(maximum(x, f32(-87)) * f32(1.44269504) + f32(0.5))
    r = _less_logs(x, power)
    series = f32(1 / 720) + r * f32(1 / 5040)
    series = f32(1 / 6) + r * (f32(1 / 24) + r * (f32(1 / 120) + r * series))
    series = f32(1) + r * (f32(1) + r * (f32(1 / 2) + r * series))
    return f32(0) if x < f32(-87) else series * from_bits((np.int32(power) + 127) << 23)


@intrinsic
def _less_logs(_: Any, x: Any, power: Any) -> Any:
    """x - power * ln 2, with ln 2 in two parts. The compiler must not reorder this sum."""

    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        rest, power = values
        for part in (-0.693359375, 2.12194440e-4):
            rest = builder.fma(power, ir.FloatType()(part), rest)
        return rest

    return types.float32(types.float32, types.float32), emit
